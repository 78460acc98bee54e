"""python benchmarks/defaults.py FOLDER --out DIR: what each default is worth, on the race's data.

The table's first row is a run with the defaults for 2 epochs, and every other row differs from it in one setting. The
runs are scored on prompts of the bundled sample, so the race's own prompts choose nothing. A finished run in DIR is
used again.
"""

import json
import re
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from race_job import VERIFIER, job_parser, race_recipe, with_constants

from draftsmith import train
from draftsmith.engine.counters import interval_text
from draftsmith.runs.folder import BY_PROMPT, earlier_identity
from draftsmith.scoring.intervals import Tally, paired_difference
from draftsmith.training.run import Result


def alternatives(derived: dict[str, Any]) -> list[tuple[str, Any]]:
    """The last two are constants, and no settings."""
    return [
        ("seed", 1),
        ("train.epochs", 3),
        ("train.tokens_per_update", 2 * derived["train.tokens_per_update"]),
        ("train.learning_rate", derived["train.learning_rate"] / 2),
        ("train.learning_rate", derived["train.learning_rate"] * 2),
        ("train.weight_decay", 0.1),
        ("train.optimizer", "adamw"),
        ("head.start_copying", False),
        ("head.classic", True),
        ("head.aux_layers", [2, 15, 27]),
        ("train.freeze_output_head", False),
        ("train.teacher_temperature", 0.6),
        ("muon_momentum", 0.85),
        ("step_decay", 0.6),
    ]


def as_typed(key: str, value: Any) -> str:
    return f"{key}={value if isinstance(value, str) else json.dumps(value, separators=(',', ':'))}"


def tallies(result: Result) -> list[Tally]:
    """Each prompt's rounds and accepted drafts. A run of the race validates only at its end."""
    by_prompt = result.history[-1][BY_PROMPT]
    return [Tally(*by_prompt[prompt]) for prompt in sorted(by_prompt)]


def table_row(label: str, result: Result, base: Result) -> str:
    length = result.counters.acceptance_length
    difference = ""
    if result is not base:
        gap = paired_difference(tallies(result), tallies(base))
        difference = f"{length - base.counters.acceptance_length:+.3f} ({interval_text(gap, '+')})"
    return f"| {label} | {length:.3f} ({interval_text(result.counters.interval)}) | {difference} |"


def main() -> None:
    parser = job_parser(__doc__)
    parser.add_argument("--settings", nargs="+", default=[""], help="only the rows that begin with one of these")
    parser.add_argument("--prompts", type=int, default=200, help="how many prompts score the heads")
    parser.add_argument("--verifier", default=VERIFIER)
    parser.add_argument("--bfloat16", action="store_true", help="as on a GPU; for a CPU that has such instructions")
    options = parser.parse_args()

    # With one data.seed, runs with other seeds have the same packs and the same prompts.
    shared = {"verifier.name": options.verifier, "data.seed": 0, "validation.prompts": options.prompts}
    shared["train.epochs"] = 2

    def run(name: str, settings: dict[str, Any]) -> Result:
        folder: Path = options.out / re.sub(r"[^\w.=-]", "_", name)
        in_half_precision = patch("draftsmith.training.head.compute_dtype", return_value=torch.bfloat16)
        with with_constants(settings) as of_the_recipe, in_half_precision if options.bfloat16 else nullcontext():
            return train(race_recipe(options.folder, options.out, options.rows, of_the_recipe | {"output_dir": folder}))

    if options.bfloat16:
        shared["verifier.dtype"] = "bfloat16"
    base = run("first", shared)
    identity = earlier_identity(base.head.parent)
    assert identity
    shared["train.pack_tokens"] = identity.derived["train.pack_tokens"]  # so that the stored states serve all

    rows = [table_row("the defaults for 2 epochs", base, base)]
    for key, value in alternatives(identity.derived):
        label = as_typed(key, value)
        if label.startswith(tuple(options.settings)):
            rows.append(table_row(f"`{label}`", run(label, shared | {key: value}), base))
    print("\n| setting | acceptance length | against the first row, paired |\n|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
