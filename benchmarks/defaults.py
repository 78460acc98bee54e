"""python benchmarks/defaults.py FOLDER --out DIR: what each of the quickstart's settings is worth, on the race's data.

Every row of the table is a run of a sweep that changes one setting of `recipe=smollm2_135m`. The row `race` changes
all that our side of race.py does. The runs are scored on prompts of the bundled sample, so the race's own prompts
choose nothing. A finished run in DIR is used again.
"""

import json
from pathlib import Path
from typing import Any

from race_job import OUR_SETTINGS, job_parser, race_recipe

from draftsmith import Recipe, sweep
from draftsmith.engine.counters import interval_text
from draftsmith.experiments.compare import ComparedRun
from draftsmith.runs.folder import BY_PROMPT, read_metrics
from draftsmith.scoring.intervals import Tally, paired_difference

ALTERNATIVES: dict[str, list[Any]] = {
    "seed": [1],
    "head.start_copying": [False],
    "head.classic": [True],
    "head.aux_layers": [[2, 21, 27]],
    "train.optimizer": ["adamw"],
    "train.learning_rate": [1e-3],
    "train.weight_decay": [0.0, 3.0],
    "train.muon_momentum": [0.95],
    "train.teacher_temperature": [1.0],
    "train.step_decay": [0.8],
    "train.freeze_output_head": [False],
}


def swept(base: Recipe, changes: dict[str, Any]) -> ComparedRun:
    (run,) = sweep(base, {key: [value] for key, value in changes.items()}).runs
    return run


def as_typed(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def tallies(folder: Path) -> list[Tally]:
    """Each prompt's rounds and accepted drafts. A run of the race validates only at its end."""
    (by_prompt,) = (line[BY_PROMPT] for line in read_metrics(folder) if BY_PROMPT in line)
    return [Tally(*by_prompt[prompt]) for prompt in sorted(by_prompt)]


def table_row(label: str, run: ComparedRun, base: ComparedRun) -> str:
    length, difference = run.counters.acceptance_length, ""
    if run is not base:
        gap = paired_difference(tallies(run.folder), tallies(base.folder))
        difference = f"{length - base.counters.acceptance_length:+.3f} ({interval_text(gap, '+')})"
    return f"| {label} | {length:.3f} ({interval_text(run.counters.interval)}) | {difference} |"


def main() -> None:
    parser = job_parser(__doc__)
    choices = [*ALTERNATIVES, "race"]
    parser.add_argument("--settings", nargs="+", choices=choices, default=choices, help="default: all")
    parser.add_argument("--prompts", type=int, default=200, help="how many prompts score the heads")
    options = parser.parse_args()
    # With one data.seed, runs with other seeds have the same packs and the same prompts.
    shared = {"data.seed": 0, "validation.prompts": options.prompts}
    recipe = race_recipe(options.folder, options.out, options.rows, shared)

    base = swept(recipe, {"seed": recipe.seed})
    changes = [(key, value) for key in options.settings for value in ALTERNATIVES.get(key, [])]
    runs = {f"`{key}={as_typed(value)}`": swept(recipe, {key: value}) for key, value in changes}
    if "race" in options.settings:
        runs["the race's"] = swept(recipe, OUR_SETTINGS)
    print("\n| setting | acceptance length | against the quickstart, paired |\n|---|---|---|")
    print(table_row("the quickstart's", base, base))
    for label, run in runs.items():
        print(table_row(label, run, base))


if __name__ == "__main__":
    main()
