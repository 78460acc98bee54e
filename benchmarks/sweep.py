"""python benchmarks/sweep.py: the time of a sweep of four SmolLM2 heads, and of the same four runs one after another.

No states are stored, so the verifier runs for every update, as it does in a large job.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from draftsmith import load_recipe, sweep, train
from draftsmith.recipe.grid import expand
from draftsmith.runs.folder import read_metrics

GRID = {"train.learning_rate": [1e-3, 3e-3], "train.ttt_steps": [3, 5]}
# The first weights and the validation would take most of so short a run, and take little of a real one.
SETTINGS = {
    "train.state_budget_gb": 0,
    "head.start_copying": False,
    "validation.prompts": 3,
    "validation.max_tokens": 8,
}


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def losses(folder: Path) -> list[float]:
    return [line["loss"] for line in read_metrics(folder) if "loss" in line]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=12)
    recipe = load_recipe("smollm2_135m", SETTINGS | {"train.max_steps": parser.parse_args().updates})
    with TemporaryDirectory() as alone, TemporaryDirectory() as together:
        # The sweep goes first, so that it pays for the imports and for tokenizing the data.
        shared = seconds(partial(sweep, load_recipe(recipe, {"output_dir": together}), GRID))
        _, runs = expand(load_recipe(recipe, {"output_dir": alone}), GRID)
        separate = sum(seconds(partial(train, run)) for run in runs)
        folders = [Path(run.output_dir) for run in runs]
        equal = sum(losses(folder) == losses(Path(together) / folder.name) for folder in folders)
    print(
        f"\nThe sweep took {shared:.0f} s and the separate runs {separate:.0f} s, a ratio of {shared / separate:.2f}."
    )
    print(f"{equal} of {len(runs)} heads had exactly the same losses in both.")


if __name__ == "__main__":
    main()
