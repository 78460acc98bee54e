"""python benchmarks/step.py [--json]: forward and backward of our head and of speculators', at equal shapes.

It needs only torch and transformers. Without speculators it measures our side alone. All weights are random.
"""

import argparse
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers as hf
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

sys.path.insert(0, str(Path(__file__).parents[1]))

from draftsmith.data.packs import Pack, build_pack
from draftsmith.data.sample import Sample
from draftsmith.head.loss import Objective
from draftsmith.head.start import new_head
from draftsmith.spec import HeadSpec, derive_spec
from draftsmith.verifier.capture import Verifier
from draftsmith.verifier.teacher import States

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "B200": 2250}  # dense bfloat16
HEAD = {"norm_before_residual": False, "norm_before_fc": False, "fc_norm": True, "norm_output": True, "qk_norm": False}
IMAGE_TOKEN = 151655


@dataclass(frozen=True)
class Workload:
    name: str
    conversations: int
    length: int
    supervised: float
    steps: int
    image_side: int = 0  # in tokens; with it the verifier is Qwen3-VL, and every conversation has an image

    def pack(self) -> Pack:
        tokens = torch.randint(1000, (self.conversations, self.length), generator=torch.Generator().manual_seed(0))
        tokens[:, 8 : 8 + self.image_side**2] = IMAGE_TOKEN
        answer = (round(self.length * (1 - self.supervised)), self.length)
        grid = torch.tensor([[1, 2 * self.image_side, 2 * self.image_side]] * self.conversations)
        pixels = {"pixel_values": torch.randn(int(grid.prod(1).sum()), 1536), "image_grid_thw": grid}
        return build_pack([Sample(ids, [answer]) for ids in tokens.tolist()], pixels if self.image_side else None)


CPU_WORKLOADS = [
    Workload("chat, 3 steps", 4, 512, 0.75, 3),
    Workload("chat, 7 steps", 4, 512, 0.75, 7),
    Workload("image-like, 3 steps", 2, 1024, 0.2, 3),
]
GPU_WORKLOADS = [
    Workload("Qwen3-8B chat, 3 steps", 8, 1024, 0.75, 3),
    Workload("Qwen3-8B chat, 7 steps", 8, 1024, 0.75, 7),
    Workload("Qwen3-VL-8B images, 3 steps", 8, 1024, 0.2, 3, image_side=27),
]


def verifier_config(full_size: bool, sees: bool) -> hf.PreTrainedConfig:
    if not full_size:
        widths = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 4, "num_key_value_heads": 1}
        return hf.LlamaConfig(**widths, num_hidden_layers=24, vocab_size=32000, max_position_embeddings=16384)
    text = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32, "num_key_value_heads": 8}
    text |= {"head_dim": 128, "num_hidden_layers": 36, "vocab_size": 151936, "max_position_embeddings": 40960}
    if not sees:
        return hf.Qwen3Config(**text, rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
    return hf.Qwen3VLConfig(text_config=text | {"rope_parameters": rope}, vision_config={"out_hidden_size": 4096})


def random_verifier(config: hf.PreTrainedConfig) -> tuple[Verifier, HeadSpec]:
    draft_vocab_size = 32000 if config.get_text_config().vocab_size > 32000 else 4096
    settings: Any = SimpleNamespace(**HEAD, aux_layers=None, draft_vocab_size=draft_vocab_size, classic=False)
    spec = derive_spec(config, settings)
    kind = hf.AutoModelForImageTextToText if hasattr(config, "vision_config") else hf.AutoModelForCausalLM
    with DEVICE:
        model = kind.from_config(config, dtype=DTYPE).eval().requires_grad_(False)
    return Verifier(model, spec.aux_layers), spec


def our_step(verifier: Verifier, spec: HeadSpec, pack: Pack, states: States, steps: int) -> Callable[[], None]:
    draft_ids = torch.arange(spec.draft_vocab_size)
    head = new_head(spec, draft_ids, verifier.ends).to(DEVICE)
    head.lm_head.requires_grad_(False)  # as on the other side
    settings: Any = SimpleNamespace(ttt_steps=steps, step_decay=0.8, teacher_temperature=1.0, compile="auto")
    objective = Objective(head, verifier.ends.output_head, settings, DTYPE)

    def step() -> None:
        objective(pack, states, verifier.ends.embed(pack.input_ids)).total.backward()
        head.zero_grad()

    return step


def their_step(verifier: Verifier, spec: HeadSpec, pack: Pack, states: States, steps: int) -> Callable[[], None]:
    import peer

    model, given = peer.build_model(spec, torch.arange(spec.draft_vocab_size), verifier.ends), peer.inputs(pack, states)

    def step() -> None:
        peer.loss(model, given, steps).backward()
        model.zero_grad()

    return step


def seconds(actions: dict[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """Medians. The actions take turns, so that a change in the machine's speed meets them all."""
    times: dict[str, list[float]] = {name: [] for name in actions}
    for _ in range(1 + repeats):
        for name, action in actions.items():
            start = time.perf_counter()
            action()
            if DEVICE.type == "cuda":
                torch.cuda.synchronize()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(taken[1:]) for name, taken in times.items()}


def peak_mib(action: Callable[[], object]) -> float:
    """Of tensors, above the weights and the inputs."""
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        action()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        action()
    events = sorted((e for e in profile.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns())
    return max(accumulate(event.nbytes() for event in events)) / 2**20


def gigaflops(action: Callable[[], object]) -> float:
    """Of matrix products and attention. torch counts a causal block as a full one."""

    def wide(query: torch.Size, keys: torch.Size) -> tuple[int, ...]:
        return *query[:2], *keys[2:]

    aten = torch.ops.aten
    cpu_attention = {
        aten._scaled_dot_product_flash_attention_for_cpu: lambda q, k, v, *rest, **more: sdpa_flop_count(
            q, wide(q, k), wide(q, v)
        ),
        aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda grad, q, k, v, *rest, **more: (
            sdpa_backward_flop_count(grad, q, wide(q, k), wide(q, v))
        ),
    }
    with (
        torch.compiler.set_stance("force_eager"),
        FlopCounterMode(display=False, custom_mapping=cpu_attention) as count,
    ):
        action()
    return count.get_total_flops() / 1e9


def bare_inputs(verifier: Verifier, workload: Workload, pack: Pack) -> dict[str, torch.Tensor]:
    inputs = {"input_ids": pack.input_ids.view(workload.conversations, -1), **pack.pixel_inputs}
    if workload.image_side:
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == IMAGE_TOKEN).int()
    return verifier.on_device(inputs)


def measure(workload: Workload, repeats: int, peak_tflops: float | None) -> dict[str, Any]:
    verifier, spec = random_verifier(verifier_config(DEVICE.type == "cuda", bool(workload.image_side)))
    pack = workload.pack()
    states, bare = verifier.capture(pack), bare_inputs(verifier, workload, pack)
    sides = {"ours": our_step} | ({"speculators": their_step} if find_spec("speculators") else {})
    actions = {name: build(verifier, spec, pack.to(DEVICE), states, workload.steps) for name, build in sides.items()}
    actions["capture"] = lambda: verifier.capture(pack)
    passes = {
        "bare": torch.no_grad()(lambda: verifier.model(**bare, use_cache=False)),
        "layers": torch.no_grad()(lambda: verifier.model.base_model(**bare, use_cache=False)),
    }
    taken = seconds(actions | passes, repeats)

    result: dict[str, Any] = {"workload": workload.name, "tokens": len(pack.input_ids), "speculators": None}
    for name, action in actions.items():
        # Uncompiled, FlexAttention holds every score, which does not fit.
        flops = None if name == "speculators" and DEVICE.type == "cuda" else gigaflops(action)
        result[name] = {"seconds": taken[name], "peak_mib": peak_mib(action), "gigaflops": flops}
        result[name]["tokens_per_second"] = len(pack.input_ids) / taken[name]
        result[name]["share_of_peak"] = flops and peak_tflops and flops / 1e3 / taken[name] / peak_tflops
    ours, theirs = result["ours"], result["speculators"]
    return result | {
        "time_ratio": theirs and theirs["seconds"] / ours["seconds"],
        "memory_ratio": theirs and ours["peak_mib"] / theirs["peak_mib"],
        "verifier_share": taken["capture"] / (taken["capture"] + taken["ours"]),
        "capture_ratio": taken["capture"] / taken["bare"],
        "capture_ratio_without_logits": taken["capture"] / taken["layers"],
    }


def memory_by_length() -> dict[int, float]:
    """Our step's peak for one conversation."""
    verifier, spec = random_verifier(verifier_config(DEVICE.type == "cuda", False))
    peaks = {}
    for length in (2048, 4096, 8192, 16384):
        pack = replace(CPU_WORKLOADS[0], conversations=1, length=length).pack().to(DEVICE)
        aux = torch.randn(length, 3 * spec.hidden_size, device=DEVICE, dtype=DTYPE)
        final = aux[pack.chain_rows, : spec.hidden_size]
        step = our_step(verifier, spec, pack, States(aux, final, *verifier.ends.output_head.summarise(final)), 3)
        peaks[length] = peak_mib(step)
    return peaks


def show(result: dict[str, Any]) -> None:
    print(f"{result['workload']}, {result['tokens']:,} tokens")
    for name in ("speculators", "ours", "capture"):
        if side := result[name]:
            line = f"  {name:12} {side['seconds']:7.3f} s {side['peak_mib']:8,.0f} MiB"
            line += f" {side['tokens_per_second']:9,.0f} tokens/s"
            line += f" {side['gigaflops']:10,.0f} GFLOP" if side["gigaflops"] else ""
            print(line + (f" {side['share_of_peak']:5.0%} of peak" if side["share_of_peak"] else ""))
    if result["speculators"]:
        print(f"  time, theirs / ours: {result['time_ratio']:.2f}; memory, ours / theirs: {result['memory_ratio']:.2f}")
    print(
        f"  the verifier is {result['verifier_share']:.0%} of an online step; capture / its bare forward pass: "
        f"{result['capture_ratio']:.2f}, and {result['capture_ratio_without_logits']:.2f} if that makes no logits",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print a list with an object for each workload")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--lengths", action="store_true", help="print our peak memory from 2k to 16k tokens instead")
    parser.add_argument("--peak-tflops", type=float, help="of a GPU that is not known by its name")
    options = parser.parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "9")  # the profiler that counts memory
    torch.backends.cuda.enable_cudnn_sdp(False)  # as in training
    if options.lengths:
        for length, peak in memory_by_length().items():
            print(f"{length:6,} tokens: {peak:6,.0f} MiB, {1024 * peak / length:.0f} KiB for each")
        return

    gpu = torch.cuda.get_device_name() if DEVICE.type == "cuda" else ""
    peak = options.peak_tflops or next((tflops for name, tflops in PEAK_TFLOPS.items() if name in gpu), None)
    results = []
    for workload in GPU_WORKLOADS if gpu else CPU_WORKLOADS:
        torch.compiler.reset()
        results.append({"device": gpu or "cpu"} | measure(workload, options.repeats, peak))
        if not options.json:
            show(results[-1])
    if options.json:
        print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
