"""Recipes -> trained heads on disk. `train_together` has all that happens between a recipe and the first update."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain

from draftsmith.errors import UserError
from draftsmith.formats.hub import base_model_id, open_repository, push, require_worth_serving
from draftsmith.recipe.arguments import checked
from draftsmith.recipe.loading import GivenRecipe, Overrides, as_recipe
from draftsmith.recipe.schema import Recipe
from draftsmith.runs.folder import LOCK
from draftsmith.runs.tracking import TrackedRun, require_trackers, tracking
from draftsmith.scoring.replay import longest_window
from draftsmith.training.batches import BatchLoader
from draftsmith.training.faults import lost_ranks
from draftsmith.training.head import HeadInTraining, build_step
from draftsmith.training.ranks import Ranks, join_ranks, require_compiler
from draftsmith.training.run import Result, Run
from draftsmith.training.schedule import UpdatePlan
from draftsmith.training.setup import choose_verifier, plan_runs, prepare_data, report_on_data, require_servable
from draftsmith.training.states import open_states, remove_scratch_states
from draftsmith.training.summary import summary
from draftsmith.training.trainer import Trainer
from draftsmith.training.validation import Validator, plan_prompt_sets


@checked
@lost_ranks()
def train(recipe: GivenRecipe, overrides: Overrides = ()) -> Result:
    """Train a head as the recipe says, or resume the run in `output_dir`. The best head is left in its `head`."""
    recipe = as_recipe(recipe, overrides)
    ranks = join_ranks()
    hub = recipe.push
    if hub.repo_id:  # a base model that cannot be named on the Hub fails now, and not after training
        base_model_id(recipe.verifier.reference, hub.base_model, "push.base_model")
    with ExitStack() as locks:
        (run,) = train_together([recipe], recipe.output_dir, ranks, locks)
        if run.failure:
            raise run.failure
        if ranks.is_first_on_node:
            remove_scratch_states(recipe)
    result = ranks.on_main(run.result)
    ranks.leave()

    ranks.log(summary(run, result.serve_command))
    if hub.repo_id and ranks.is_main:
        require_worth_serving(run.best, hub.repo_id)
        try:
            url = push(result.head, hub.repo_id, public=hub.public, base_model=hub.base_model, license=hub.license)
        except UserError as error:
            raise UserError(f"{error} Training has finished, so the command will then only push.") from None
        ranks.log(f"\nPushed to {url}")
    return result


def train_together(recipes: Sequence[Recipe], output_dir: str, ranks: Ranks, locks: ExitStack) -> list[Run]:
    """Train a head for each recipe, on one pass of the verifier. What they share goes into `output_dir`.

    The recipes must agree on the verifier, the data and the updates. What can fail cheaply comes first.
    """
    # The settings: a run that has begun keeps its own, in whatever format it stored them, and other ones are refused.
    config, runs = plan_runs(recipes, ranks, resumes=True)
    for run in runs:
        require_servable(run, config)
    shared_recipe = runs[0].recipe
    require_compiler(ranks.device, shared_recipe.train)
    ranks.on_main(partial(require_trackers, shared_recipe.tracking))
    hub = shared_recipe.push
    if hub.repo_id:
        ranks.on_main(partial(open_repository, hub.repo_id, public=hub.public, kind=runs[0].spec.kind))

    # The data: rows -> the verifier's own answers -> tokens -> the split -> prefix trees, and the sizes that suit them.
    ranks.log("Preparing the data")
    split = prepare_data(runs, config, ranks)
    shared_recipe = runs[0].recipe.model_copy(update={"output_dir": output_dir})
    report_on_data(split, shared_recipe, ranks.log)

    # The folders: a finished run stays as it is, and a run with other data or another verifier is refused.
    verifier = choose_verifier(shared_recipe, config, runs, split, ranks)
    for run in runs:
        run.open(verifier, split, ranks, locks)
    unfinished = [run for run in runs if not run.is_finished]
    if not unfinished:
        return runs

    # The work that is left: the updates' packs, and the prompts that the verifier answers for validation.
    window = longest_window(run.spec for run in runs)
    plan = UpdatePlan(split, shared_recipe, window, [run.progress for run in unfinished])
    prompt_sets_by_run = [
        plan_prompt_sets(run.recipe, config=config, split=split, window=window, ranks=ranks) for run in unfinished
    ]
    all_prompt_sets = list(chain.from_iterable(prompt_sets_by_run))
    specs = [run.spec for run in unfinished]

    with ExitStack() as stack:
        # The states: from the store where it has them, and else from the verifier or its servers.
        states = open_states(shared_recipe, verifier, specs, plan, plan.packs_left(), all_prompt_sets, ranks, stack)
        validators = [Validator(prompt_sets, split.corpus, states, ranks) for prompt_sets in prompt_sets_by_run]
        for validator in validators:
            validator.store_answers()
        loader = BatchLoader(shared_recipe, split.corpus, plan, specs, states, ranks)

        # The heads: new, from a warm start or from a checkpoint, each with its optimizer and its trackers.
        steps = [build_step(run, number, split, plan, states, loader, ranks) for number, run in enumerate(unfinished)]
        for run, step in zip(unfinished, steps, strict=True):
            run.begin(step, verifier_shards=states.shards, updates=len(plan.updates), ranks=ranks)
        tracked = [_tracked(run) for run in unfinished]
        trackers = stack.enter_context(tracking(tracked, ranks.log)) if ranks.is_main else [None] * len(tracked)
        heads = [
            HeadInTraining(run, step, validator, run_trackers, plan, split.corpus, ranks)
            for run, step, validator, run_trackers in zip(unfinished, steps, validators, trackers, strict=True)
        ]
        Trainer(heads, plan, loader, states, ranks).fit()

    for run in unfinished:
        if not run.failure:
            ranks.on_main(run.folder.finish)
    return runs


def _tracked(run: Run) -> TrackedRun:
    """A sweep's run may be started alone, and a run that resumes may have been moved out of a sweep's folder."""
    is_of_a_sweep = (run.folder.path.resolve().parent / LOCK).exists()  # the sweep's lock file is never removed
    is_named_by_the_user = not (is_of_a_sweep or run.earlier)
    return TrackedRun(run.recipe, str(run.progress.tracker_run), is_named_by_the_user)
