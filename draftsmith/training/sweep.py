"""`sweep`: a run for each combination of some settings. The heads that can share the verifier's passes do."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Annotated, Any

from pydantic import Field

from draftsmith.errors import Diverged, UserError, counted
from draftsmith.files import exclusive, user_path
from draftsmith.recipe.arguments import checked
from draftsmith.recipe.grid import expand
from draftsmith.recipe.loading import GivenRecipe
from draftsmith.recipe.schema import Recipe
from draftsmith.training.compare import PLOT, Comparison, compare
from draftsmith.training.faults import lost_ranks
from draftsmith.training.ranks import join_ranks
from draftsmith.training.run import Ending, train_together
from draftsmith.training.states import remove_scratch_states

TRACKERS_OF_SEVERAL_RUNS = {"wandb", "tensorboard"}
# Heads that differ only in these settings see the same packs in the same order.
OF_ONE_HEAD: dict[str, Any] = {
    **dict.fromkeys(("output_dir", "head", "export"), True),
    "validation": {"every", "max_tokens", "draft_tokens", "temperature"},
    "train": {
        *("ttt_steps", "step_decay", "teacher_temperature", "freeze_output_head"),
        *("optimizer", "learning_rate", "warmup_share", "weight_decay", "muon_momentum", "max_grad_norm", "compile"),
    },
}


@checked
@lost_ranks()
def sweep(recipe: GivenRecipe, grid: Mapping[str, Annotated[Sequence[Any], Field(min_length=1)]]) -> Comparison:
    """Train or resume a run for each combination of the values in `grid`, and compare the runs."""
    output_dir, recipes = expand(recipe, grid)
    if any(one.push.repo_id for one in recipes):
        raise UserError("A sweep pushes nothing. Pass push.repo_id=null, and afterwards push the head that you choose.")
    if others := sorted({name for one in recipes for name in one.tracking.to or []} - TRACKERS_OF_SEVERAL_RUNS):
        raise UserError(
            f"A sweep can record its runs only with wandb and tensorboard. Take {others[0]} out of tracking.to."
        )
    ranks, folder, groups = join_ranks(), user_path(output_dir), sharing_groups(recipes)
    if ranks.zero_stage:
        raise UserError("A sweep runs on one process or under DDP. Launch it with train/ddp.yaml, not with DeepSpeed.")
    ranks.say(describe_groups(groups))

    endings: list[Ending] = []
    with ExitStack() as locks:
        ranks.on_main(lambda: locks.enter_context(exclusive(folder / ".lock", folder)))
        for group in groups:
            for one, ending in zip(group, train_together(group, output_dir, ranks, locks), strict=True):
                if isinstance(ending, Diverged):
                    ranks.say(f"\n{one.output_dir} is left out of the comparison. {ending}")
                else:
                    endings.append(ending)
            ranks.accelerator.free_memory()
        if ranks.is_first_on_node:
            remove_scratch_states(recipes[0].model_copy(update={"output_dir": output_dir}))
    if not endings:
        raise UserError("Every head of the sweep has diverged, for the reasons above.")
    comparison = ranks.on_main(partial(compare, [ending.result.head.parent for ending in endings], folder / PLOT))
    ranks.leave()

    leader = next(ending for ending in endings if ending.result.head.parent == comparison.runs[0].folder)
    ranks.say(f"\nThe first run of the comparison below is {comparison.runs[0].name}.{leader.text}\n\n{comparison}")
    return comparison


def sharing_groups(recipes: Sequence[Recipe]) -> list[list[Recipe]]:
    groups = defaultdict(list)
    for recipe in recipes:
        groups[recipe.model_dump_json(exclude=OF_ONE_HEAD)].append(recipe)
    return list(groups.values())


def describe_groups(groups: Sequence[Sequence[Recipe]]) -> str:
    lines = []
    for group in groups:
        lines += [f"{counted(len(group), 'head')} on one pass of the verifier:", *(f"  {r.output_dir}" for r in group)]
    if len(groups) > 1:
        lines.append("These groups differ in their data or their updates, so they train one after another.")
    return "\n".join(lines)
