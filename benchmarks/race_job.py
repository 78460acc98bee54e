"""The race's job, which several benchmarks share: its recipe, and a head's score on its prompts."""

import argparse
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from draftsmith import Recipe, load_head, load_recipe
from draftsmith.data.prompts import read_prompts
from draftsmith.data.split import Split
from draftsmith.engine.client import Client
from draftsmith.engine.launch import started
from draftsmith.engine.support import drafting_arguments, serve_arguments
from draftsmith.evaluation.measure import build_requests, head_counters
from draftsmith.formats.record import read_record
from draftsmith.recipe.prompts import prompts_source
from draftsmith.runs.identity import Constants
from draftsmith.scoring.intervals import Tally
from draftsmith.training.batches import BatchLoader
from draftsmith.training.ranks import join_ranks
from draftsmith.training.run import Run
from draftsmith.training.schedule import UpdatePlan
from draftsmith.training.setup import choose_verifier, plan_runs, prepare_data
from draftsmith.training.states import open_states
from draftsmith.training.validation import Validator, plan_prompt_sets
from draftsmith.verifier.sources import StoredStates

MAX_TOKENS = 96
VERIFIER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The base of every comparison that must not move with the defaults. The last two are constants, and no settings.
FIXED_SETTINGS = {
    "head.aux_layers": [2, 15, 27],
    "head.draft_vocab_size": 8192,
    "head.sliding_window": None,
    "train.epochs": 2,
    "train.tokens_per_update": 1024,
    "train.learning_rate": 3e-3,
    "train.weight_decay": 1.5,
    "train.teacher_temperature": 0.6,
    "muon_momentum": 0.85,
    "step_decay": 0.6,
}


@contextmanager
def with_constants(settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Give the runs that begin meanwhile the constants among `settings`, and yield the other settings."""
    constants = {name: settings[name] for name in Constants.model_fields if name in settings}
    with patch("draftsmith.training.run.Constants", partial(Constants, **constants)):
        yield {name: value for name, value in settings.items() if name not in constants}


def default_recipe(folder: Path, out: Path, rows: int | None) -> Recipe:
    """Only the verifier and the data. The folder for the states changes nothing that is learned."""
    data = {"path": str(folder / "train.jsonl"), "rows": rows}
    settings = {"verifier.name": VERIFIER, "data.train": data, "train.states_dir": out / "states", "output_dir": out}
    return load_recipe("default", settings)


def race_recipe(folder: Path, out: Path, rows: int | None, settings: dict[str, Any]) -> Recipe:
    """Heads with the same aux layers and the same pack size share their states, which are captured once.

    A run validates once, at its end, on prompts of the bundled sample. So the race's own prompts never choose a head.
    """
    validation = {"every": 100_000, "prompts": 100, "max_tokens": MAX_TOKENS, "temperature": 0}
    shared = {"data.validation": "bundled:sample", "validation": validation}
    return load_recipe(default_recipe(folder, out, rows), shared | settings)


class Job(NamedTuple):
    run: Run
    split: Split
    plan: UpdatePlan
    states: StoredStates
    loader: BatchLoader
    validator: Validator


def open_job(recipe: Recipe, *, for_training: bool) -> Job:
    """The parts of a run, without its trainer."""
    ranks = join_ranks()
    config, (run,) = plan_runs([recipe], ranks)
    split = prepare_data([run], config, ranks)
    recipe = run.recipe
    plan = UpdatePlan(split, recipe, run.spec.window)
    prompt_sets = [] if for_training else plan_prompt_sets(recipe, config=config, split=split, window=None, ranks=ranks)
    verifier = choose_verifier(recipe, config, [run], split, ranks)
    packs = list(range(len(plan.packs))) if for_training else []
    states = open_states(recipe, verifier, [run.spec], plan, packs, prompt_sets, ranks, ExitStack())
    validator = Validator(prompt_sets, split.corpus, states, ranks)
    validator.store_answers()
    loader = BatchLoader(recipe, split.corpus, plan, [run.spec], states, ranks)
    return Job(run, split, plan, states, loader, validator)


def score_by_replay(recipe: Recipe, head: Path, prompts: Path, draft_tokens: int) -> dict[str, Any]:
    """The counters as training reports them, with each prompt's rounds and accepted drafts."""
    validation = {"prompts": 1000, "max_tokens": MAX_TOKENS, "draft_tokens": draft_tokens, "temperature": 0}
    on_prompts = {"data.validation": str(prompts), "validation": validation, "head.sliding_window": None}
    validator = open_job(load_recipe(recipe, on_prompts), for_training=False).validator
    scores, by_prompt, _, _ = validator.score(load_head(head), step=0, log=lambda text: None)
    return scores.validation.as_dict() | {"by_prompt": [Tally.of(by_prompt[key]) for key in sorted(by_prompt)]}


def score_in_vllm(recipe: Recipe, head: Path, prompts: Path, vllm: str, vllm_args: list[str]) -> dict[str, Any]:
    """The counters of an Eagle3 head with 3 draft tokens."""
    drafting = drafting_arguments(str(head.resolve()), "eagle3", 3, read_record(head))
    arguments = [*serve_arguments(recipe.verifier, drafting), *vllm_args]
    with started(vllm, arguments, head.parent / "vllm.log") as server:
        client = Client(server, {"max_tokens": MAX_TOKENS, "temperature": 0})
        _, refused = build_requests(client, read_prompts(prompts_source(prompts)).rows, concurrency=16)
        assert not refused, refused
        return head_counters(client).as_dict()


def job_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--rows", type=int, help="train on the first so many only")
    return parser


def add_vllm_arguments(parser: argparse.ArgumentParser, default: str | None) -> None:
    parser.add_argument("--vllm", default=default, help="the vllm executable that scores the heads")
    parser.add_argument("--vllm-args", type=str.split, default="--dtype=float32 --enforce-eager --max-model-len=2048")
