"""`benchmarks/step.py --on-paper`: an estimate of each part of a GPU's step, made without a GPU.

The library's own code runs at full size, with a ledger in place of the arithmetic.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from fusion import FusionPlanner
from ledger import BYTES_PER_SECOND, FLOPS_PER_SECOND, Cost, Ledger
from torch import Tensor, nn
from workloads import Workload, head_spec, head_step, new_objective, random_model, verifier_config, vision_example

from draftsmith.batch import flash
from draftsmith.batch.fast_paths import FastPath
from draftsmith.batch.packs import Pack
from draftsmith.batch.states import LOGITS_PER_CHUNK, OutputHead
from draftsmith.heads.proofs import prove_compiled_step
from draftsmith.training.optimizer import Muon, build_optimizers, share_out
from draftsmith.verifier.hooks import Verifier, hook_verifier
from draftsmith.verifier.loading import decoder_layers, tower_layers

WORKLOADS = [
    Workload("Qwen3-8B", 8, 2000, 0.75, 3),
    Workload("Qwen3-VL-8B with pictures", 16, 1000, 0.2, 3, image_side=27),
]
RANKS = 8
TOWER, DECODER, AROUND = "the vision tower's layers", "the verifier's layers", "the rest of the verifier"
SUMMARY, HEAD = "the teacher's summary", "the head, forward and backward"
MUON, SHARED_MUON = "Muon on one rank", f"Muon on the busiest of {RANKS} ranks"
PARTS = (TOWER, DECODER, AROUND, SUMMARY, HEAD, MUON, SHARED_MUON)


def estimate(workload: Workload) -> dict[str, Any]:
    parts, later_graphs = _count(workload, fast=True)
    plain_parts, _ = _count(workload, fast=False)
    return {
        "workload": workload.name,
        "tokens": workload.conversations * workload.length,
        "pictures": workload.conversations if workload.image_side else 0,
        "verifier_other_ms": sum(parts[name].other_ms for name in (TOWER, DECODER, AROUND) if name in parts),
        "graphs_after_start_up": later_graphs,
        "parts": [{"part": name} | asdict(cost) for name, cost in parts.items()],
        "plain_parts": [{"part": name} | asdict(cost) for name, cost in plain_parts.items()],
    }


def show(result: dict[str, Any]) -> None:
    pictures = f" and {result['pictures']} pictures" if result["pictures"] else ""
    print(
        f"{result['workload']}, one pack of {result['tokens']:,} tokens{pictures}. An estimate, for "
        f"{FLOPS_PER_SECOND / 1e12:.0f} TFLOP/s and {BYTES_PER_SECOND / 1e12:.0f} TB/s."
    )
    for title, key in (("as it runs by default", "parts"), ("uncompiled, pictures one by one", "plain_parts")):
        print(f"  {title:36}{'TFLOP':>8}{'GB':>8}{'launches':>10}{'waits':>7}{'ms':>8}{'other ms':>10}")
        for row in result[key]:
            print(
                f"    {row['part']:34}{row['flops'] / 1e12:8.1f}{row['bytes'] / 1e9:8.1f}{row['launches']:10,}"
                f"{row['waits']:7}{row['ms']:8.1f}{row['other_ms']:10.1f}"
            )
    print('  "other ms" is the part of "ms" that is neither a matrix product nor attention.')
    print(f"  Graphs compiled after start-up, for packs of three sizes: {result['graphs_after_start_up']}", flush=True)


def _count(workload: Workload, fast: bool) -> tuple[dict[str, Cost], int]:
    """The cost of each part, and how many graphs were compiled after start-up."""
    ledger, config = Ledger(), verifier_config(full_size=True, sees=bool(workload.image_side))
    planner, spec = FusionPlanner(ledger), head_spec(config)
    with _as_on_a_gpu(planner), ledger.counting():
        model = random_model(config, torch.device("cpu"), torch.bfloat16)
        verifier = hook_verifier(model, spec.aux_layers, compile=fast)
        if workload.image_side and fast:
            verifier.check_vision(vision_example)
        objective = new_objective(spec, verifier.io, workload.steps, compile=fast)
        prove_compiled_step(objective, objective.head, verifier.io)
        start_up_graphs = planner.graphs

        def step(pack: Pack) -> None:
            states = verifier.capture(pack)
            with ledger.charged_to(HEAD):
                head_step(objective, verifier.io, pack, states)()

        if fast:
            for conversations in (1, workload.conversations // 2 + 1):
                step(replace(workload, conversations=conversations).pack(torch.bfloat16))
        ledger.costs.clear()
        with _verifier_parts(ledger, model):
            step(workload.pack(torch.bfloat16))
        _count_muon(ledger, objective)

    for path in (flash.KERNEL, *verifier.fast_paths, objective.compiled_step):
        if path.fault:
            raise RuntimeError(f"{path.name} has failed, so the estimate would be the plain path's: {path.fault}")
    return {name: ledger.costs[name] for name in PARTS if name in ledger.costs}, planner.graphs - start_up_graphs


def _count_muon(ledger: Ledger, objective: nn.Module) -> None:
    """For each update, and without the time that the updates take to travel. Rank 0 gets the costliest matrix."""
    muon = next(o for o in build_optimizers(objective, "muon", torch.bfloat16, world_size=1) if isinstance(o, Muon))
    matrices = muon.param_groups[0]["params"]
    for matrix in matrices:
        matrix.grad = torch.empty_like(matrix)
    muon.step()  # allocates the momenta
    for part, ranks in ((MUON, 1), (SHARED_MUON, RANKS)):
        muon.owners = share_out([matrix.shape for matrix in matrices], ranks)
        with ledger.charged_to(part):
            muon.step()


@contextmanager
def _as_on_a_gpu(planner: FusionPlanner) -> Iterator[None]:
    """The choices that the library makes on CUDA. Nothing has a value here, so each start-up check runs and passes."""

    def trust(path: FastPath, compute: Callable[[], dict[str, Tensor]], tolerance: float) -> None:
        path.on = path.fault is None
        compute()

    torch.compiler.reset()
    with (
        patch.object(torch, "compile", partial(torch.compile, backend=planner)),
        patch.object(flash, "runs_on", return_value=True),
        patch.dict(LOGITS_PER_CHUNK, clear=True),
        patch.object(Verifier, "_matches_own_logits", return_value=True),
        patch.object(FastPath, "prove", trust),
    ):
        yield


@contextmanager
def _verifier_parts(ledger: Ledger, model: Any) -> Iterator[None]:
    """What capture does outside these modules is the host's work."""

    def charge(modules: Sequence[nn.Module], part: str, afterwards: str | None) -> None:
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(lambda *call: setattr(ledger, "part", part)))
            stack.enter_context(module.register_forward_hook(lambda *call: setattr(ledger, "part", afterwards)))

    summarise = ledger.charged_to(SUMMARY)(OutputHead.summarise)
    with ExitStack() as stack:
        stack.enter_context(patch.object(OutputHead, "summarise", summarise))
        charge([model.base_model], AROUND, None)
        charge(decoder_layers(model.get_decoder()), DECODER, AROUND)
        charge(tower_layers(model), TOWER, AROUND)
        yield
