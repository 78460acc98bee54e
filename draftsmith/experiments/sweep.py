"""`sweep`: a run for each combination of some settings. The heads that can share the verifier's passes do."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Annotated, Any

from pydantic import Field

from draftsmith.errors import UserError, counted
from draftsmith.experiments.compare import PLOT, Comparison, compare
from draftsmith.files import exclusive, refuse_to_overwrite, user_path
from draftsmith.recipe.arguments import checked
from draftsmith.recipe.grid import expand
from draftsmith.recipe.loading import GivenRecipe
from draftsmith.recipe.schema import Recipe
from draftsmith.runs.folder import LOCK, earlier_identity
from draftsmith.training.faults import lost_ranks
from draftsmith.training.ranks import join_ranks
from draftsmith.training.states import remove_scratch_states
from draftsmith.training.summary import summary
from draftsmith.training.train import train_together

TRACKERS_OF_SEVERAL_RUNS = {"wandb", "tensorboard"}
# Heads that differ only in these settings see the same packs in the same order.
PER_HEAD_SETTINGS: dict[str, Any] = {
    "output_dir": True,
    "head": True,
    "export": True,
    "validation": {"every", "max_tokens", "draft_tokens", "temperature"},
    "train": {
        "ttt_steps",
        "teacher_temperature",
        "freeze_output_head",
        "optimizer",
        "learning_rate",
        "warmup_share",
        "weight_decay",
        "max_grad_norm",
        "compile",
    },
}


@checked
@lost_ranks()
def sweep(recipe: GivenRecipe, grid: Mapping[str, Annotated[Sequence[Any], Field(min_length=1)]]) -> Comparison:
    """Train or resume a run for each combination of the values in `grid`, and compare the runs."""
    output_dir, recipes = expand(recipe, grid)
    _require_sweepable(recipes)
    ranks = join_ranks()
    folder = user_path(output_dir)
    has_begun = ranks.on_main(lambda: any(folder.glob("*/run.json")))
    if not has_begun:
        ranks.on_main(partial(refuse_to_overwrite, folder, [PLOT], "Pass another output_dir=."))
    # A run that has begun keeps the defaults that it began with, which may put it into another group.
    for number, run_recipe in enumerate(recipes):
        earlier = ranks.on_main(partial(earlier_identity, user_path(run_recipe.output_dir)))
        if earlier:
            recipes[number] = earlier.with_its_defaults(run_recipe, ranks.log)
    groups = sharing_groups(recipes)
    if ranks.zero_stage:
        raise UserError("A sweep runs on one process or under DDP. Launch it with train/ddp.yaml, not with DeepSpeed.")
    ranks.log(describe_groups(groups))

    summaries = {}  # of the runs that have finished, by folder
    with ExitStack() as locks:
        ranks.on_main(lambda: locks.enter_context(exclusive(folder / LOCK, folder)))
        for group in groups:
            for run in train_together(group, output_dir, ranks, locks):
                if run.failure:
                    ranks.log(f"\n{run.recipe.output_dir} is left out of the comparison. {run.failure}")
                else:
                    summaries[run.folder.path] = summary(run, ranks.on_main(run.serve_line))
            ranks.accelerator.free_memory()
        if ranks.is_first_on_node:
            remove_scratch_states(recipes[0].model_copy(update={"output_dir": output_dir}))
    if not summaries:
        raise UserError("Every head of the sweep has diverged, for the reasons above.")
    ranks.on_main(partial((folder / PLOT).unlink, missing_ok=True))  # of this sweep's earlier start
    comparison = ranks.on_main(partial(compare, list(summaries), folder / PLOT))
    ranks.leave()

    leader = comparison.runs[0]
    ranks.log(f"\nThe first run of the comparison below is {leader.name}.{summaries[leader.folder]}\n\n{comparison}")
    return comparison


def _require_sweepable(recipes: Sequence[Recipe]) -> None:
    if any(recipe.push.repo_id for recipe in recipes):
        raise UserError("A sweep pushes nothing. Pass push.repo_id=null, and afterwards push the head that you choose.")
    trackers = {name for recipe in recipes for name in recipe.tracking.to or []}
    unsupported = sorted(trackers - TRACKERS_OF_SEVERAL_RUNS)
    if unsupported:
        raise UserError(
            f"A sweep can record its runs only with wandb and tensorboard. Take {unsupported[0]} out of tracking.to."
        )


def sharing_groups(recipes: Sequence[Recipe]) -> list[list[Recipe]]:
    """Group the recipes whose heads can train on the same passes of the verifier."""
    groups = defaultdict(list)
    for recipe in recipes:
        groups[recipe.model_dump_json(exclude=PER_HEAD_SETTINGS)].append(recipe)
    return list(groups.values())


def describe_groups(groups: Sequence[Sequence[Recipe]]) -> str:
    lines = []
    for group in groups:
        lines.append(f"{counted(len(group), 'head')} on one pass of the verifier:")
        lines += [f"  {recipe.output_dir}" for recipe in group]
    if len(groups) > 1:
        lines.append("These groups differ in their data or their updates, so they train one after another.")
    return "\n".join(lines)
