"""The parts of a run, in the order in which they are built: what can fail cheaply first, and the head last."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from draftsmith.batch import flash
from draftsmith.batch.fast_paths import FastPath, compiles_on
from draftsmith.data.chat.template import check_arguments, data_template
from draftsmith.data.corpus import load_corpus
from draftsmith.data.split import Split, split_corpus
from draftsmith.devices import compute_dtype, out_of_memory
from draftsmith.engine.support import engine_findings
from draftsmith.files import user_path
from draftsmith.formats.tensors import from_tensors
from draftsmith.heads.kinds import AnyHead, Spec, fit_first_weights, new_head
from draftsmith.heads.loss import Objective
from draftsmith.heads.proofs import prove_compiled_step
from draftsmith.heads.regression import ROWS_PER_DIMENSION
from draftsmith.progress import Say
from draftsmith.recipe.schema import Recipe, VerifierSettings
from draftsmith.training.batches import BatchLoader
from draftsmith.training.checkpoints import (
    OWN_ANSWERS,
    Checkpoint,
    plans_as_format_1,
    reads_as_format_1,
    with_format_1_optimizer,
)
from draftsmith.training.faults import report_fast_paths
from draftsmith.training.folder import earlier_pin
from draftsmith.training.initial import InitialHead, plan_initial_head
from draftsmith.training.own_answers import OwnAnswers
from draftsmith.training.ranks import Ranks
from draftsmith.training.schedule import UpdatePlan, per_rank
from draftsmith.training.step import TrainStep, build_train_step, choose_optimizer
from draftsmith.verifier.commit import pin
from draftsmith.verifier.config import read_config
from draftsmith.verifier.loading import require_dequantizer
from draftsmith.verifier.served import ServerSource
from draftsmith.verifier.sources import HookSource

HEAD_TOO_LARGE = "Lower head.draft_vocab_size, or launch with train/zero2.yaml. In a sweep, train fewer heads at once."


class Learner(NamedTuple):
    """A head that is ready for its updates."""

    head: AnyHead
    step: TrainStep
    fast_paths: list[FastPath]


def with_pinned_verifier(recipes: Sequence[Recipe], ranks: Ranks) -> list[Recipe]:
    """The recipes share a verifier. All ranks read it at one commit, which for a run that has begun is the run's."""

    def pinned() -> VerifierSettings:
        earlier = (earlier_pin(user_path(recipe.output_dir)) for recipe in recipes)
        return pin(recipes[0].verifier, next(filter(None, earlier), None))

    commit = ranks.on_main(pinned).commit
    return [recipe.model_copy(update={"verifier": recipe.verifier.at_commit(commit)}) for recipe in recipes]


def read_verifier_config(recipe: Recipe) -> PreTrainedConfig:
    config = read_config(recipe.verifier)
    has_store = recipe.train.states_dir and user_path(recipe.train.states_dir).exists()
    if recipe.verifier.states == "hooks" and not has_store:
        require_dequantizer(config)  # a run on stored states may never load the verifier
    return config


def plan_head(
    recipe: Recipe, config: PreTrainedConfig, earlier: dict[str, Any], say: Say
) -> tuple[Recipe, InitialHead]:
    """The recipe with the defaults that depend on its head, and that head.

    `earlier` is the identity of the run, if it has begun.
    """
    initial = plan_initial_head(recipe.head, recipe.verifier, config, as_in_format_1=plans_as_format_1(earlier))
    settled = initial.settle(recipe)
    if initial.as_in_format_1:
        settled = with_format_1_optimizer(settled, say)
    for finding in engine_findings(initial.spec, config):
        say(f"Warning: {finding.text}")
    for line in initial.lines(recipe):
        say(line)
    return settled, initial


def read_data(
    recipe: Recipe, config: PreTrainedConfig, ranks: Ranks, earlier: dict[str, Any], *, is_sample: bool = False
) -> Split:
    """The tokenized data. The verifier first answers the sources that ask for that.

    A sample of a few rows may have more than its share of unusable ones. The limit still holds for the rows that the
    verifier fails to answer, because those failures are stored for later runs.
    """
    ranks.say("Preparing the data")
    template, as_in_format_1 = data_template(recipe.data, recipe.verifier, config), reads_as_format_1(earlier)
    for warning in [] if as_in_format_1 else check_arguments(template):
        ranks.say(warning)
    names = earlier.get(OWN_ANSWERS, []) if earlier else None
    answers = OwnAnswers(recipe=recipe, config=config, template=template, ranks=ranks, earlier=names)
    data = recipe.data.model_copy(update={"max_bad_share": 1}) if is_sample else recipe.data
    corpus = load_corpus(data, recipe.verifier, template, own_answers=answers, as_in_format_1=as_in_format_1)
    split = split_corpus(corpus, recipe.data, prompts=recipe.validation.prompts, seed=recipe.data_seed)
    split.require_training_samples()
    for report in corpus.reports:
        ranks.say("\n".join(report.lines()))
    if len(split.held_out) < recipe.validation.prompts and not (recipe.data.validation or is_sample):
        ranks.say(
            f"Only {len(split.held_out):,} of the {recipe.validation.prompts:,} validation.prompts can be held out of "
            "so little data. For more, give prompts in data.validation."
        )
    return split


def choose_verifier(
    recipe: Recipe, config: PreTrainedConfig, specs: Sequence[Spec], split: Split, ranks: Ranks
) -> HookSource | ServerSource:
    """The source of every aux state that any of the heads reads. No weights are loaded yet."""
    ranks.say(f"Reading {recipe.verifier.name}")
    aux_layers = tuple(sorted({layer for spec in specs for layer in spec.aux_layers}))
    kind = ServerSource if recipe.verifier.states == "vllm" else HookSource
    return kind(recipe.verifier, config, aux_layers, split.corpus.template.vision, ranks.device)


@out_of_memory("building the head", HEAD_TOO_LARGE)
def build_learner(
    recipe: Recipe,
    *,
    initial: InitialHead,
    checkpoint: Checkpoint | None,
    updates_made: int,
    number: int,  # of the head, among those that `loader` feeds
    loader: BatchLoader,
    split: Split,
    plan: UpdatePlan,
    ranks: Ranks,
    say: Say,
) -> Learner:
    spec, settings, source, dtype = initial.spec, recipe.train, loader.source, compute_dtype(ranks.device)
    torch.manual_seed(recipe.seed)
    if checkpoint:
        say(f"Resuming from {checkpoint.folder}")
        head = from_tensors(spec, ranks.tensors_from_main(partial(checkpoint.read_head, spec)))
    elif initial.tensors:
        head = from_tensors(spec, initial.warm_tensors(split, source.io))
    else:
        head = new_head(spec, initial.draft_ids(split), source.io)
        if recipe.head.start_copying:
            say("Fitting the head's first weights to the states of the first packs")
            input_ids, aux = _first_states(loader, number, plan, ROWS_PER_DIMENSION * spec.hidden_size)
            with ranks.all_own_cores():
                fit_first_weights(head, source.io, input_ids, aux)
    for line in split.lines(head.draft_ids, kept=initial.kept_ids):
        say(line)
    head.lm_head.requires_grad_(not settings.freeze_output_head)

    objective = Objective(
        head.to(ranks.device),
        source.io.output_head,
        steps=initial.trained_drafts(recipe),
        step_decay=settings.step_decay,
        temperature=settings.teacher_temperature,
        dtype=dtype,
        compile=compiles_on(ranks.device, settings.compile),
    )
    if objective.compiled_step.on:
        say("Compiling the head's step, and comparing it with the uncompiled one")
    prove_compiled_step(objective, head, source.io)
    fast_paths = [*flash.fast_paths(ranks.device, dtype), *source.fast_paths, objective.compiled_step]
    report_fast_paths(fast_paths, ranks)

    step = build_train_step(
        objective,
        optimizer=choose_optimizer(settings.optimizer, ranks.zero_stage),
        muon_momentum=settings.muon_momentum,
        weight_decay=settings.weight_decay,
        max_grad_norm=settings.max_grad_norm,
        packs_per_rank=per_rank(plan.packs_per_update, ranks.size),
        empty=loader.empty_batch().for_head(number),
        ranks=ranks,
    )
    if checkpoint:
        step.restore(ranks.tensors_from_main(checkpoint.read_optimizer), updates_made)
    return Learner(head, step, fast_paths)


def _first_states(loader: BatchLoader, number: int, plan: UpdatePlan, tokens: int) -> tuple[Tensor, Tensor]:
    """The token ids and the aux states of the run's first packs, on the CPU. They are the same on every rank."""
    packs = [pack for update in plan.updates if not update.epoch for pack in update.packs]
    with loader.load(packs[: 1 + int(plan.tokens[packs].cumsum().searchsorted(tokens))]) as shared:
        batches = (batch.for_head(number) for batch in shared)
        input_ids, aux = zip(*((batch.pack.input_ids.cpu(), batch.states.aux.cpu()) for batch in batches), strict=True)
    return torch.cat(input_ids), torch.cat(aux)
