"""python benchmarks/race.py FOLDER --out DIR: our trainer against speculators' model, scored in real vLLM.

FOLDER has train.jsonl and eval.jsonl. Both sides train a head for SmolLM2-135M-Instruct for 2 epochs, with a draft
vocabulary of 8,192, on the same rows. Only the heads' training is timed: the states are captured beforehand. A side
that has its result in DIR is not run again. On two cores the whole takes about two hours.
"""

import argparse
import json
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import peer
import torch
from transformers import get_linear_schedule_with_warmup

from draftsmith import Recipe, load_recipe, train
from draftsmith.data.prompts import read_prompt_rows
from draftsmith.engine.client import Client
from draftsmith.engine.server import started
from draftsmith.engine.support import serve_arguments
from draftsmith.evaluation.run import build_requests, head_counters
from draftsmith.files import read_json, write_json
from draftsmith.formats.convert import write_head
from draftsmith.formats.folder import Pairing, Record
from draftsmith.formats.tensors import read_tensors, rounded
from draftsmith.training.ranks import join_ranks
from draftsmith.training.run import open_states, read_inputs, store_states
from draftsmith.training.schedule import UpdatePlan
from draftsmith.training.step import Muon

THEIR_HEAD = ["head.aux_layers=[2,15,27]", *(f"head.{flag}={on}" for flag, on in peer.FLAGS.items())]
SIDES = {
    "ours": [],
    # The schedule falls to zero, so a short run is a better head than the start of a long one.
    "ours-short": ["train.max_steps={short_steps}"],
    "speculators": [*THEIR_HEAD, "train.learning_rate=1e-3", "train.pack_tokens=2048", "train.tokens_per_update=2048"],
    "speculators-at-our-settings": THEIR_HEAD,
}


def train_ours(recipe: Recipe) -> tuple[Path, float]:
    """The whole call counts, with its start-up, its one validation and its checkpoints."""
    start = time.perf_counter()
    return train(recipe).head, time.perf_counter() - start


def train_theirs(recipe: Recipe) -> tuple[Path, float]:
    """Its command line needs an accelerator, so this is a plain loop with its defaults, but for input noise."""
    initial, split, hooks = read_inputs(recipe, ranks := join_ranks(), earlier={})
    plan, spec = UpdatePlan(split.corpus, split.train, recipe), initial.spec
    order = [number for update in plan.updates for number in update.packs]
    loader, _ = open_states(
        recipe, verifier=hooks, spec=spec, split=split, plan=plan, packs=order, ranks=ranks, servers=ExitStack()
    )
    torch.manual_seed(recipe.seed)
    model = peer.build_model(spec, initial.draft_ids(split), loader.source.io)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    matrices, rate = [weight for weight in weights if weight.ndim == 2], recipe.train.learning_rate
    # torch's Muon, which it uses, is forty times slower on a CPU. Ours is the same but for the weight decay.
    muon, adamw = Muon(matrices, torch.float32), torch.optim.AdamW([w for w in weights if w.ndim < 2], rate)
    muon.param_groups[0]["lr"] = rate
    schedules = [get_linear_schedule_with_warmup(each, len(order) // 100, len(order)) for each in (muon, adamw)]

    start = time.perf_counter()
    with loader.load(order) as batches:
        for _, pack, states, _ in batches:
            peer.loss(model, peer.inputs(pack, states), steps=3).backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            for matrix in matrices:
                matrix.data *= 1 - peer.MUON_WEIGHT_DECAY * muon.param_groups[0]["lr"]
            for each in (muon, adamw, *schedules):
                each.step()
            model.zero_grad()
    seconds = time.perf_counter() - start

    own = {name: tensor for name, tensor in model.state_dict().items() if not name.startswith(("verifier_", "embed_"))}
    tensors, findings = read_tensors(spec, own)
    assert not findings, findings
    head, pairing = Path(recipe.output_dir) / "head", Pairing(recipe.verifier.name, hooks.config.architectures)
    write_head(head, spec, rounded(tensors, torch.bfloat16), "speculators", pairing, Record())
    return head, seconds


def score(recipe: Recipe, head: Path, prompts: Path, vllm: str, vllm_args: list[str]) -> dict[str, Any]:
    arguments = [*serve_arguments(recipe.verifier, str(head.resolve()), 3), *vllm_args]
    with started(vllm, arguments, head.parent / "vllm.log") as server:
        client = Client(server, {"max_tokens": 96, "temperature": 0})
        _, refused = build_requests(client, read_prompt_rows(str(prompts)), concurrency=16)
        assert not refused, refused
        return head_counters(client).as_dict()


def add_vllm_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--vllm", default="vllm")
    parser.add_argument("--vllm-args", type=str.split, default="--dtype=float32 --enforce-eager --max-model-len=2048")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--short-steps", type=int, default=120, help="the updates of ours-short")
    parser.add_argument("--rows", default="null", help="train on the first so many only")
    add_vllm_arguments(parser)
    options = parser.parse_args()

    data = {"path": str(options.folder / "train.jsonl"), "rows": json.loads(options.rows)}
    shared = [f"data.train={json.dumps(data)}", "head.draft_vocab_size=8192", "validation.every=100000"]
    shared += ["validation.prompts=1", f"train.states_dir={options.out}/states"]
    for side in options.sides:
        if not (file := options.out / f"{side}.json").exists():
            own = [word.format(short_steps=options.short_steps) for word in SIDES[side]]
            recipe = load_recipe("smollm2_135m", [*shared, *own, f"output_dir={options.out / side}"])
            store_states(recipe)
            head, seconds = (train_ours if side.startswith("ours") else train_theirs)(recipe)
            counters = score(recipe, head, options.folder / "eval.jsonl", options.vllm, options.vllm_args)
            write_json(file, counters | {"training_seconds": seconds})
    for side in options.sides:
        result = read_json(options.out / f"{side}.json")
        counts = f"{result['accepted_per_position']} of {result['drafts']}"
        print(f"{side:28} {result['acceptance_length']:.3f}  {counts}  {result['training_seconds']:,.0f} s")


if __name__ == "__main__":
    main()
