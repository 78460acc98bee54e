"""Recipes -> trained heads on disk. `train` has one recipe, and a sweep several that share the verifier's passes."""

import time
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from draftsmith.data.split import Split
from draftsmith.engine.counters import TOO_RARE, Counters
from draftsmith.engine.support import NEEDS_V2, serve_command
from draftsmith.errors import Diverged, UserError, counted
from draftsmith.files import exclusive, user_path
from draftsmith.formats.folder import Pairing
from draftsmith.formats.hub import base_model_id, open_repository, push
from draftsmith.heads.block.model import BlockSpec
from draftsmith.progress import Say
from draftsmith.recipe.arguments import checked
from draftsmith.recipe.loading import GivenRecipe, Overrides, as_recipe
from draftsmith.recipe.schema import Recipe
from draftsmith.scoring.intervals import FEWEST_PROMPTS
from draftsmith.training.checkpoints import (
    PLANS_AS_FORMAT_1,
    Progress,
    difference,
    lockstep_settings,
    run_identity,
    with_earlier_shape,
)
from draftsmith.training.faults import Watchdog, lost_ranks
from draftsmith.training.folder import RunFolder, earlier_identity, read_metrics, unscored_record
from draftsmith.training.head_run import HeadRun
from draftsmith.training.initial import InitialHead, head_kind
from draftsmith.training.metrics import require_trackers, tracking
from draftsmith.training.parts import (
    Learner,
    build_learner,
    choose_verifier,
    plan_head,
    read_data,
    read_verifier_config,
    with_pinned_verifier,
)
from draftsmith.training.ranks import Ranks, join_ranks, require_compiler
from draftsmith.training.schedule import LearningRateClock, UpdatePlan
from draftsmith.training.states import open_states, remove_scratch_states
from draftsmith.training.step import choose_optimizer
from draftsmith.training.trainer import Trainer
from draftsmith.training.validation import Validator, plan_prompt_sets
from draftsmith.verifier.commit import as_served
from draftsmith.verifier.config import checkpoint_dtype
from draftsmith.verifier.served import ServerSource
from draftsmith.verifier.sources import HookSource

FEW_UPDATES = 100


@dataclass(frozen=True)
class Result:
    head: Path
    counters: Counters  # of that head, on the verifier's greedy answers to the held-out prompts
    sampled_counters: Counters | None  # the same on answers that the verifier has sampled
    serve_command: str
    history: list[dict[str, Any]] = field(default_factory=list, compare=False, repr=False)  # metrics.jsonl's lines


class Ending(NamedTuple):
    """A finished run's result, and the text that tells the user of it."""

    result: Result
    text: str


class PlannedRun(NamedTuple):
    recipe: Recipe
    initial: InitialHead
    folder: RunFolder
    progress: Progress
    is_finished: bool
    say: Say


@checked
@lost_ranks()
def train(recipe: GivenRecipe, overrides: Overrides = ()) -> Result:
    """Train a head as the recipe says, or resume the run in `output_dir`. The best head is left in its `head`."""
    recipe, ranks = as_recipe(recipe, overrides), join_ranks()
    if recipe.push.repo_id:
        base_model_id(recipe.verifier.reference, recipe.push.base_model, "push.base_model")
    with ExitStack() as locks:
        (ending,) = train_together([recipe], recipe.output_dir, ranks, locks)
        if isinstance(ending, Diverged):
            raise ending
        if ranks.is_first_on_node:
            remove_scratch_states(recipe)
    ranks.leave()

    ranks.say(ending.text)
    if (to := recipe.push).repo_id and ranks.is_main:
        try:
            url = push(ending.result.head, to.repo_id, public=to.public, base_model=to.base_model, license=to.license)
        except UserError as error:
            raise UserError(f"{error} Training has finished, so the command will then only push.") from None
        ranks.say(f"\nPushed to {url}")
    return ending.result


def train_together(
    recipes: Sequence[Recipe], output_dir: str, ranks: Ranks, locks: ExitStack
) -> list[Ending | Diverged]:
    """The recipes must agree on the verifier, the data and the updates. What they share goes into `output_dir`."""
    started = time.monotonic()
    recipes = with_pinned_verifier(recipes, ranks)
    shared = recipes[0].model_copy(update={"output_dir": output_dir})
    for recipe in recipes:
        _require_same_on_all_ranks(lockstep_settings(recipe), ranks)
        choose_optimizer(recipe.train.optimizer, ranks.zero_stage)
    require_compiler(ranks.device, shared.train)
    ranks.on_main(partial(require_trackers, shared.tracking))
    if shared.push.repo_id:
        kind = head_kind(shared.head)
        ranks.on_main(partial(open_repository, shared.push.repo_id, public=shared.push.public, kind=kind))

    config = read_verifier_config(shared)
    earlier = [ranks.on_main(partial(earlier_identity, user_path(recipe.output_dir))) for recipe in recipes]
    says = [ranks.say if r.output_dir == output_dir else _named(ranks.say, Path(r.output_dir).name) for r in recipes]
    heads = [plan_head(r, config, identity, say) for r, identity, say in zip(recipes, earlier, says, strict=True)]
    split = read_data(shared, config, ranks, next(filter(None, earlier), {}))
    verifier = choose_verifier(shared, config, [initial.spec for _, initial in heads], split, ranks)
    planned = [
        _open_run(*head, earlier=identity, verifier=verifier, split=split, ranks=ranks, locks=locks, say=say)
        for head, identity, say in zip(heads, earlier, says, strict=True)
    ]

    failures = {}
    if unfinished := [run for run in planned if not run.is_finished]:
        with ExitStack() as stack:
            trainer = _build_trainer(shared, unfinished, split, verifier, started, ranks, stack)
            trainer.fit()
        failures = {run.folder.path: run.failure for run in trainer.runs}
        for folder in (run.folder for run in trainer.runs if not run.failure):
            ranks.on_main(folder.finish)
    return [failures.get(run.folder.path) or _ending(run, split, ranks) for run in planned]


def _named(say: Say, name: str) -> Say:
    return lambda text: say(f"[{name}] {text}")


def _open_run(
    recipe: Recipe,
    initial: InitialHead,
    *,
    earlier: dict[str, Any],
    verifier: HookSource | ServerSource,
    split: Split,
    ranks: Ranks,
    locks: ExitStack,
    say: Say,
) -> PlannedRun:
    """Lock the run's folder, and find how far the run has got. A folder that holds another run is refused."""
    corpus, config, weights_digest = split.corpus, verifier.config, verifier.origin["verifier_weights"]
    initial = with_earlier_shape(initial, earlier, weights_digest)
    optimizer = choose_optimizer(recipe.train.optimizer, ranks.zero_stage)
    identity = run_identity(recipe, initial=initial, corpus=corpus, weights_digest=weights_digest, optimizer=optimizer)
    folder = RunFolder(
        path=user_path(recipe.output_dir),
        identity=identity,
        spec=initial.spec,
        pairing=Pairing(recipe.verifier.reference, config.architectures or [], recipe.validation.draft_tokens),
        record=ranks.on_main(
            partial(unscored_record, recipe, config=config, initial=initial, corpus=corpus, optimizer=optimizer)
        ),
        export_dtype=checkpoint_dtype(config) if recipe.export.dtype == "auto" else torch.float32,
        keep_checkpoints=recipe.train.keep_checkpoints,
    )
    _require_same_on_all_ranks(identity, ranks)
    ranks.on_main(lambda: locks.enter_context(exclusive(folder.path / ".lock", folder.path)))
    progress, is_finished = ranks.on_main(partial(folder.earlier_run, say))
    if is_finished:
        ranks.say(f"The run in {folder.path} has already finished.")
    return PlannedRun(recipe, initial, folder, progress, is_finished, say)


def _build_trainer(
    shared: Recipe,
    planned: Sequence[PlannedRun],
    split: Split,
    verifier: HookSource | ServerSource,
    started: float,
    ranks: Ranks,
    stack: ExitStack,
) -> Trainer:
    """`stack` ends the servers and the trackers that are started here."""
    corpus, as_in_format_1 = split.corpus, planned[0].folder.identity[PLANS_AS_FORMAT_1]
    plan = UpdatePlan(corpus, split.train, shared, as_in_format_1=as_in_format_1)
    remaining = plan.updates[plan.first_step([run.progress for run in planned]) :]
    prompt_sets = [plan_prompt_sets(run.recipe, config=verifier.config, split=split, ranks=ranks) for run in planned]
    loader = open_states(
        shared,
        verifier=verifier,
        specs=[run.initial.spec for run in planned],
        prompt_sets=[one for own in prompt_sets for one in own],
        split=split,
        plan=plan,
        packs=[number for update in remaining for number in update.packs],
        ranks=ranks,
        servers=stack,
    )

    learners = []
    for number, (recipe, initial, folder, progress, _, say) in enumerate(planned):
        learner = build_learner(
            recipe,
            initial=initial,
            checkpoint=folder.checkpoint(progress.step) if progress.step else None,
            updates_made=progress.step - len(progress.skipped),
            number=number,
            loader=loader,
            split=split,
            plan=plan,
            ranks=ranks,
            say=say,
        )
        _begin(planned[number], learner, verifier_shards=loader.source.shards, updates=len(plan.updates), ranks=ranks)
        learners.append(learner)

    trackers = stack.enter_context(tracking([(run.recipe, str(run.progress.tracker_run)) for run in planned], ranks))
    runs = [
        HeadRun(
            head=learner.head,
            step=learner.step,
            clock=LearningRateClock(
                run.recipe.train, updates=len(plan.updates), progress=run.progress, started=started
            ),
            validator=Validator(own_sets, corpus=corpus, source=loader.source, store=loader.reader.store, ranks=ranks),
            watchdog=Watchdog(
                plan=plan, corpus=corpus, progress=run.progress, say=run.say, checks_data=run is planned[0]
            ),
            folder=run.folder,
            progress=run.progress,
            trackers=own_trackers,
            ranks=ranks,
            say=run.say,
            validate_every=run.recipe.validation.every,
            validate_first=bool(run.initial.tensors) and not run.progress.step,
            saved_step=run.progress.step,
        )
        for run, learner, own_sets, own_trackers in zip(planned, learners, prompt_sets, trackers, strict=True)
    ]
    fast_paths = [path for learner in learners for path in learner.fast_paths]
    return Trainer(runs=runs, plan=plan, loader=loader, ranks=ranks, fast_paths=fast_paths)


def _begin(run: PlannedRun, learner: Learner, *, verifier_shards: int, updates: int, ranks: Ranks) -> None:
    """Make the run's folder ready, and tell the user how the head will train."""
    recipe, spec, say, module = run.recipe, run.initial.spec, run.say, learner.step.module
    wrapper = type(module).__name__ if hasattr(module, "module") else None
    optimizer = choose_optimizer(recipe.train.optimizer, ranks.zero_stage)
    launch = {
        "world_size": ranks.size,
        "device": ranks.device.type,
        "wrapper": wrapper,
        "zero_stage": ranks.zero_stage,
        "verifier_shards": verifier_shards,
        "optimizer": optimizer,
        "fast_paths": [path.name for path in learner.fast_paths if path.on],
        "fast_paths_off": {path.name: path.why_off for path in learner.fast_paths if path.why_off},
    }
    ranks.on_main(partial(run.folder.begin, run.progress, recipe=recipe, launch=launch))
    run.progress.tracker_run = run.progress.tracker_run or uuid.uuid4().hex[:12]

    learned, served = run.initial.trained_drafts(recipe), recipe.validation.draft_tokens
    if served > learned or (isinstance(spec, BlockSpec) and served < learned):
        say(f"Note: the head learns {counted(learned, 'draft')}, and validation.draft_tokens has it serve {served}.")
    say(
        f"Training with {optimizer} on {ranks.size} x {ranks.device.type}{f' under {wrapper}' if wrapper else ''}. "
        f"Each update has {counted(recipe.packs_per_update, 'pack')} of up to {recipe.pack_tokens:,} tokens."
    )
    if recipe.packs_per_update % ranks.size:
        say("Some ranks will idle. Make train.tokens_per_update a multiple of the number of ranks times the pack size.")
    if updates < FEW_UPDATES and not (recipe.train.max_steps or recipe.head.init_from):
        say(
            f"This run has only {counted(updates, 'update')}, and a new head needs hundreds. Give it more data or "
            "more train.epochs, or lower train.tokens_per_update."
        )


def _require_same_on_all_ranks(own: dict[str, Any], ranks: Ranks) -> None:
    for rank, theirs in enumerate(everyones := ranks.gather(own)):
        if change := difference(everyones[0], theirs):
            raise UserError(f"Rank {rank} was started for another run than rank 0: {change}.")


def _ending(run: PlannedRun, split: Split, ranks: Ranks) -> Ending:
    best, folder = run.progress.best, run.folder
    assert best and best.validation  # the last step is always validated
    prompts = counted(len(split.held_out), "held-out prompt")
    lines = [f"\nThe best head is from step {best.step}. On {prompts}: {best.validation}"]
    for number, counters in (best.validation_by_source or {}).items():
        lines.append(f"  {split.corpus.sources[number - 1].name}: {counters}")
    if sampled := best.sampled_validation:
        lines.append(f"Sampled at temperature {sampled.temperature}: {sampled}")
    if len(split.held_out) < FEWEST_PROMPTS:
        lines.append("So few prompts say little. Score the head on more of them with `draftsmith check --prompts`.")
    if folder.spec.kind != "eagle3":
        lines.append(NEEDS_V2)
    if best.validation.can_pay:
        lines.append(f"The head is in {folder.head}. Serve it with vLLM {best.oldest_vllm} or newer:")
    else:
        lines.append(f"Do not deploy the head in {folder.head}. {TOO_RARE}")
        lines.append(f"This line only shows whether vLLM {best.oldest_vllm} or newer loads it:")
    head, draft_tokens = str(folder.head.resolve()), folder.pairing.draft_tokens
    verifier = ranks.on_main(partial(as_served, run.recipe.verifier))
    line = serve_command(head, "speculators", verifier, best, draft_tokens, folder.spec.kind)
    history = ranks.on_main(partial(read_metrics, folder.path))
    return Ending(Result(folder.head, best.validation, sampled, line, history), "\n".join([*lines, "", line]))
