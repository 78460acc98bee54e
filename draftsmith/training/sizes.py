"""The sizes that follow from the data and the devices: the largest tree, the updates, and the head's window."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from transformers import PreTrainedConfig

from draftsmith.data.trees import TreeLimit, Trees, work_of
from draftsmith.engine.support import has_only_full_attention, inherited_window
from draftsmith.errors import counted
from draftsmith.heads.kinds import Spec
from draftsmith.recipe.schema import SHORTEST_WINDOW
from draftsmith.training.defaults import Epoch, draft_steps, update_settings
from draftsmith.training.memory import work_that_fits
from draftsmith.training.room import Room, planned_room
from draftsmith.training.run import Run

SHORTEST_DERIVED_WINDOW = 128
SHARE_BEYOND_THE_WINDOW = 0.1  # of the answers' tokens


def fit_to_memory(
    runs: Sequence[Run], config: PreTrainedConfig, room: Room, *, answer_tokens: float, work: ArrayLike = ()
) -> TreeLimit:
    """Give the new runs their draft steps, and return the largest prefix tree that then fits.

    `answer_tokens` are those of an epoch, and `work` is that of each request.

    A large job learns more draft steps by default, unless fewer steps would let more of its requests fit.
    """
    new_eagle3_runs = [run for run in runs if not run.earlier and run.spec.kind == "eagle3"]

    def set_draft_steps(steps: list[int]) -> tuple[TreeLimit, int]:
        """Give the runs these draft steps. Returns the limit, and how many requests are beyond it."""
        for run, count in zip(new_eagle3_runs, steps, strict=True):
            run.set({"train.ttt_steps": count})
        limit = _tree_limit(runs, config, room)
        return limit, int(np.greater(work, limit.work or math.inf).sum())

    longer = [draft_steps(run.given, answer_tokens) for run in new_eagle3_runs]
    shorter = [run.given.draft_steps for run in new_eagle3_runs]
    limit, lost = set_draft_steps(longer)
    if not lost or longer == shorter:
        return limit
    limit, still_lost = set_draft_steps(shorter)
    if still_lost == lost:
        limit, _ = set_draft_steps(longer)
        return limit
    saved = counted(lost - still_lost, "request")
    runs[0].log(f"The head learns {max(shorter)} draft steps. With {max(longer)}, {saved} would not fit the device.")
    return limit


def _tree_limit(runs: Sequence[Run], config: PreTrainedConfig, room: Room) -> TreeLimit:
    for run in runs:
        if run.earlier:
            return run.earlier.tree_limit
    given_recipe = runs[0].given
    specs = [run.spec for run in runs]
    work = work_that_fits(runs[0].recipe, config, specs, room.memory, room.most_shards(given_recipe, config))
    return TreeLimit(work, given_recipe.train.pack_tokens)


def fit_to_data(run: Run, trees: Trees, epoch: Epoch, config: PreTrainedConfig, world_size: int) -> None:
    """Give a new run the settings that only its data can tell. A pack grows to the size of the usual tree."""
    usual_tree = _quantile(0.5, trees.tokens, weights=trees.tokens)
    values = update_settings(
        run.given, epoch, world_size=world_size, usual_tree=usual_tree, largest_pack=_largest_pack(trees.limit)
    )
    head = run.given.head
    if head.sliding_window == "auto" and not head.classic and has_only_full_attention(config):
        window = _window_for(trees, run.spec.max_positions)
        if not run.warm_start:
            run.spec = run.spec.with_window(window)
        elif window and run.spec.window and window >= 4 * run.spec.window:
            run.log(f"Note: the head keeps its window. This data would also teach it head.sliding_window={window}.")
    values["head.sliding_window"] = window_setting(run.spec, config)
    run.set(values)


def fit_to_estimate(run: Run, epoch: Epoch, row_tokens: float, config: PreTrainedConfig, world_size: int = 1) -> None:
    """Give a new run its draft steps and its update size from an estimate of the data, for planned GPUs.

    `row_tokens` is the mean length of a row, which stands in for that of the usual tree.
    """
    limit = fit_to_memory([run], config, planned_room(world_size), answer_tokens=epoch.answer_tokens)
    values = update_settings(
        run.given, epoch, world_size=world_size, usual_tree=math.ceil(row_tokens), largest_pack=_largest_pack(limit)
    )
    run.set(values)


def _largest_pack(limit: TreeLimit) -> int | None:
    """How many tokens fit into a pack if all of them belong to answers."""
    return limit.work // int(work_of(1, 1)) if limit.work else None


def window_setting(spec: Spec, config: PreTrainedConfig) -> int | None:
    """The value of head.sliding_window for this head. A window that it inherits from the verifier does not count."""
    if spec.window and spec.window >= SHORTEST_WINDOW and spec.window != inherited_window(config):
        return spec.window
    return None


def _window_for(trees: Trees, max_positions: int) -> int | None:
    """The power of two nearest to the longest context that the data covers well. A head drafts badly beyond that."""
    covered = _quantile(1 - SHARE_BEYOND_THE_WINDOW, *trees.answer_positions())
    window = max(SHORTEST_DERIVED_WINDOW, 2 ** round(math.log2(covered)))
    return window if window < max_positions else None


def _quantile(share: float, values: np.ndarray, weights: np.ndarray) -> int:
    order = np.argsort(values)
    so_far = weights[order].cumsum()
    return int(values[order[so_far.searchsorted(share * so_far[-1])]])
