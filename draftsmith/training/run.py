"""A recipe -> a trained head on disk. The parts are built in order: what can fail cheaply first, the verifier last."""

import time
import uuid
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from draftsmith.batch import flash
from draftsmith.batch.fast_paths import compiles_on
from draftsmith.data.chat.template import check_arguments, data_template
from draftsmith.data.corpus import load_corpus
from draftsmith.data.split import Split, split_corpus
from draftsmith.devices import compute_dtype, out_of_memory
from draftsmith.engine.counters import Counters
from draftsmith.engine.support import NEEDS_V2, engine_findings, serve_command
from draftsmith.errors import UserError, counted
from draftsmith.files import exclusive, user_path
from draftsmith.formats.folder import Pairing, Record
from draftsmith.formats.hub import base_model_id, open_repository, push
from draftsmith.formats.tensors import from_tensors
from draftsmith.heads.block.model import BlockSpec
from draftsmith.heads.eagle3.first_weights import ROWS_PER_DIMENSION, start_copying
from draftsmith.heads.eagle3.model import Eagle3Head
from draftsmith.heads.kinds import new_head
from draftsmith.heads.loss import Objective
from draftsmith.heads.proofs import prove_compiled_step
from draftsmith.progress import Meter, Say
from draftsmith.recipe.arguments import checked
from draftsmith.recipe.schema import Recipe, VerifierSettings
from draftsmith.training.batches import BatchLoader
from draftsmith.training.checkpoints import (
    OWN_ANSWERS,
    Progress,
    difference,
    lockstep_settings,
    reads_as_format_1,
    run_identity,
    with_earlier_shape,
)
from draftsmith.training.faults import PACK_TOO_LARGE, Watchdog, lost_ranks, report_fallbacks
from draftsmith.training.folder import RunFolder, earlier_identity, unscored_record
from draftsmith.training.metrics import require_trackers, tracking
from draftsmith.training.own_answers import OwnAnswers
from draftsmith.training.plan import InitialHead, head_kind, plan_initial_head
from draftsmith.training.ranks import Ranks, join_ranks, require_compiler
from draftsmith.training.schedule import LearningRateClock, UpdatePlan, per_rank
from draftsmith.training.states import open_states, open_store, remove_scratch_states
from draftsmith.training.step import build_train_step, choose_optimizer
from draftsmith.training.trainer import Trainer
from draftsmith.verifier.config import checkpoint_dtype, read_config
from draftsmith.verifier.loading import require_dequantizer
from draftsmith.verifier.served import ServerSource
from draftsmith.verifier.sources import HookSource

FEW_UPDATES = 100


@dataclass(frozen=True)
class Result:
    head: Path
    counters: Counters  # of that head, on the verifier's greedy answers to the held-out prompts
    sampled_counters: Counters | None  # the same on answers that the verifier has sampled
    serve_command: str


@checked
@lost_ranks()
def train(recipe: Recipe) -> Result:
    """Train a head as the recipe says, or resume the run in `output_dir`. The best head is left in its `head`."""
    started, ranks = time.monotonic(), join_ranks()
    _require_same_on_all_ranks(lockstep_settings(recipe), ranks)
    optimizer = choose_optimizer(recipe.train.optimizer, ranks.zero_stage)
    require_compiler(ranks.device, recipe.train)
    ranks.on_main(partial(require_trackers, recipe.tracking))
    if recipe.push.repo_id:
        base_model_id(recipe.verifier.reference, recipe.push.base_model, "push.base_model")
        kind = head_kind(recipe.head)
        ranks.on_main(partial(open_repository, recipe.push.repo_id, public=recipe.push.public, kind=kind))

    earlier = ranks.on_main(partial(earlier_identity, user_path(recipe.output_dir)))
    initial, split, verifier = read_inputs(recipe, ranks, earlier)
    corpus, config, weights_digest = split.corpus, verifier.config, verifier.origin["verifier_weights"]
    initial, recipe = with_earlier_shape(initial, earlier, weights_digest), initial.settle(recipe)
    identity = run_identity(recipe, initial=initial, corpus=corpus, weights_digest=weights_digest, optimizer=optimizer)
    folder = RunFolder(
        path=user_path(recipe.output_dir),
        identity=identity,
        spec=initial.spec,
        pairing=Pairing(recipe.verifier.reference, config.architectures or [], recipe.validation.draft_tokens),
        record=ranks.on_main(partial(unscored_record, recipe, config=config, spec=initial.spec, corpus=corpus)),
        export_dtype=checkpoint_dtype(config) if recipe.export.dtype == "auto" else torch.float32,
        keep_checkpoints=recipe.train.keep_checkpoints,
    )
    _require_same_on_all_ranks(identity, ranks)

    with ExitStack() as stack:
        ranks.on_main(lambda: stack.enter_context(exclusive(folder.path / ".lock", folder.path)))
        progress, finished = ranks.on_main(partial(folder.earlier_run, ranks.say))
        if finished:
            ranks.say(f"The run in {folder.path} has already finished.")
        else:
            trainer = _build_trainer(recipe, initial, split, verifier, folder, progress, started, ranks, stack)
            progress.tracker_run = progress.tracker_run or uuid.uuid4().hex[:12]
            with tracking(recipe, progress.tracker_run, ranks) as trackers:
                trainer.fit(trackers)
            ranks.on_main(folder.finish)
        if ranks.is_first_on_node:
            remove_scratch_states(recipe)
    ranks.leave()

    result = _report_best(progress.best, folder=folder, split=split, verifier=recipe.verifier, say=ranks.say)
    if recipe.push.repo_id and ranks.is_main:
        try:
            url = push(folder.head, recipe.push.repo_id, public=recipe.push.public, base_model=recipe.push.base_model)
        except UserError as error:
            raise UserError(f"{error} Training has finished, so the command will then only push.") from None
        ranks.say(f"\nPushed to {url}")
    return result


def read_inputs(
    recipe: Recipe, ranks: Ranks, earlier: dict[str, Any]
) -> tuple[InitialHead, Split, HookSource | ServerSource]:
    """The head's shape, the tokenized data, and the verifier, whose weights are not loaded yet.

    `earlier` is the identity of the run, if it has begun.
    """
    config, as_in_format_1 = read_config(recipe.verifier), reads_as_format_1(earlier)
    has_store = recipe.train.states_dir and user_path(recipe.train.states_dir).exists()
    if recipe.verifier.states == "hooks" and not has_store:
        require_dequantizer(config)  # a run on stored states may never load the verifier
    initial = plan_initial_head(recipe.head, recipe.verifier, config)
    for finding in engine_findings(initial.spec, config):
        ranks.say(f"Warning: {finding.text}")
    if initial.tensors:
        kept = "norms" if initial.spec.kind == "eagle3" else "number of layers"
        ranks.say(f"Starting from {recipe.head.init_from}, and keeping its vocabulary, aux layers and {kept}")
    elif recipe.head.start_copying and initial.spec.kind != "eagle3":
        ranks.say("Note: head.start_copying is only for an Eagle3 head, so it has no effect here.")
    for finding in initial.findings:
        ranks.say(f"  `check` says of that head: {finding}")

    ranks.say("Preparing the data")
    template = data_template(recipe.data, recipe.verifier, config)
    for warning in [] if as_in_format_1 else check_arguments(template):
        ranks.say(warning)
    names = earlier.get(OWN_ANSWERS, []) if earlier else None
    answers = OwnAnswers(recipe=recipe, config=config, template=template, ranks=ranks, earlier=names)
    corpus = load_corpus(recipe.data, recipe.verifier, template, own_answers=answers, as_in_format_1=as_in_format_1)
    split = split_corpus(corpus, recipe.data, prompts=recipe.validation.prompts, seed=recipe.data_seed)
    split.require_training_samples()
    for report in corpus.reports:
        ranks.say("\n".join(report.lines()))

    ranks.say(f"Reading {recipe.verifier.name}")
    kind = ServerSource if recipe.verifier.states == "vllm" else HookSource
    return initial, split, kind(recipe.verifier, config, initial.spec.aux_layers, template.vision, ranks.device)


def _build_trainer(
    recipe: Recipe,
    initial: InitialHead,
    split: Split,
    verifier: HookSource | ServerSource,
    folder: RunFolder,
    progress: Progress,
    started: float,
    ranks: Ranks,
    servers: ExitStack,
) -> Trainer:
    spec, settings, plan = initial.spec, recipe.train, UpdatePlan(split.corpus, split.train, recipe)
    packs = [number for update in plan.remaining(progress) for number in update.packs]
    loader, validator = open_states(
        recipe, verifier=verifier, spec=spec, split=split, plan=plan, packs=packs, ranks=ranks, servers=servers
    )
    source, dtype = loader.source, compute_dtype(ranks.device)
    optimizer = choose_optimizer(settings.optimizer, ranks.zero_stage)

    with out_of_memory("building the head", "Lower head.draft_vocab_size, or launch with train/zero2.yaml."):
        checkpoint = folder.checkpoint(progress.step) if progress.step else None
        torch.manual_seed(recipe.seed)
        if checkpoint:
            ranks.say(f"Resuming from {checkpoint.folder}")
            head = from_tensors(spec, ranks.tensors_from_main(partial(checkpoint.read_head, spec)))
        elif initial.tensors:
            head = from_tensors(spec, initial.tensors)
        else:
            head = new_head(spec, initial.draft_ids(split), source.io)
            if recipe.head.start_copying and isinstance(head, Eagle3Head):
                ranks.say("Fitting the head's first weights to the states of the first packs")
                start_copying(head, source.io, *_first_states(loader, plan, ROWS_PER_DIMENSION * spec.hidden_size))
        ranks.say("\n".join(split.lines(head.draft_ids)))
        head.lm_head.requires_grad_(not settings.freeze_output_head)

        objective = Objective(
            head.to(ranks.device),
            source.io.output_head,
            steps=spec.draft_tokens if isinstance(spec, BlockSpec) else settings.ttt_steps,
            step_decay=settings.step_decay,
            temperature=settings.teacher_temperature,
            dtype=dtype,
            compile=compiles_on(ranks.device, settings.compile),
        )
        if objective.compiled_step.on:
            ranks.say("Compiling the head's step, and comparing it with the uncompiled one")
        prove_compiled_step(objective, head, source.io)
        fast_paths = [flash.KERNEL] * flash.runs_on(ranks.device, dtype) + [*source.fast_paths, objective.compiled_step]
        report_fallbacks(fast_paths, ranks)

        step = build_train_step(
            objective,
            optimizer=optimizer,
            max_grad_norm=settings.max_grad_norm,
            packs_per_rank=per_rank(plan.packs_per_update, ranks.size),
            empty=loader.empty_batch(),
            ranks=ranks,
        )
        if checkpoint:
            step.restore(ranks.tensors_from_main(checkpoint.read_optimizer), progress.step - len(progress.skipped))

    launch = {
        "world_size": ranks.size,
        "device": ranks.device.type,
        "wrapper": None if step.module is objective else type(step.module).__name__,
        "zero_stage": ranks.zero_stage,
        "verifier_shards": source.shards,
        "optimizer": optimizer,
        "fast_paths": [path.name for path in fast_paths if path.on],
    }
    ranks.on_main(partial(folder.begin, progress, recipe=recipe, launch=launch))
    if isinstance(spec, BlockSpec) and (length := recipe.validation.draft_tokens) != spec.draft_tokens:
        ranks.say(
            f"Note: the head learns {spec.draft_tokens} drafts, and validation.draft_tokens has it serve {length}."
        )
    _announce(recipe, launch, updates=len(plan.updates), say=ranks.say)
    return Trainer(
        head=head,
        step=step,
        plan=plan,
        loader=loader,
        clock=LearningRateClock(settings, updates=len(plan.updates), progress=progress, started=started),
        validator=validator,
        watchdog=Watchdog(plan=plan, corpus=split.corpus, progress=progress, ranks=ranks),
        folder=folder,
        progress=progress,
        ranks=ranks,
        fast_paths=fast_paths,
        validate_every=recipe.validation.every,
        validate_first=bool(initial.tensors) and not progress.step,
    )


def _first_states(loader: BatchLoader, plan: UpdatePlan, tokens: int) -> tuple[Tensor, Tensor]:
    """The token ids and the aux states of the run's first packs, on the CPU. They are the same on every rank."""
    packs = [number for update in plan.updates if not update.epoch for number in update.packs]
    with loader.load(packs[: 1 + int(plan.tokens[packs].cumsum().searchsorted(tokens))]) as batches:
        input_ids, aux = zip(*((batch.pack.input_ids.cpu(), batch.states.aux.cpu()) for batch in batches), strict=True)
    return torch.cat(input_ids), torch.cat(aux)


def _require_same_on_all_ranks(own: dict[str, Any], ranks: Ranks) -> None:
    for rank, theirs in enumerate(everyones := ranks.gather(own)):
        if change := difference(everyones[0], theirs):
            raise UserError(f"Rank {rank} was started for another run than rank 0: {change}.")


def _announce(recipe: Recipe, launch: dict[str, Any], *, updates: int, say: Say) -> None:
    wrapper = f" under {launch['wrapper']}" if launch["wrapper"] else ""
    say(
        f"Training with {launch['optimizer']} on {launch['world_size']} x {launch['device']}{wrapper}. "
        f"Each update has {counted(recipe.packs_per_update, 'pack')} of up to {recipe.pack_tokens:,} tokens."
    )
    if recipe.packs_per_update % launch["world_size"]:
        say("Some ranks will idle. Make train.tokens_per_update a multiple of the number of ranks times the pack size.")
    if updates < FEW_UPDATES and not (recipe.train.max_steps or recipe.head.init_from):
        say(
            f"This run has only {counted(updates, 'update')}, and a new head needs hundreds. Give it more data or "
            "more train.epochs, or lower train.tokens_per_update."
        )


def _report_best(
    best: Record | None, *, folder: RunFolder, split: Split, verifier: VerifierSettings, say: Say
) -> Result:
    assert best and best.validation  # the last step is always validated
    prompts = counted(len(split.held_out), "held-out prompt")
    say(f"\nThe best head is from step {best.step}. On {prompts}: {best.validation}")
    for number, counters in (best.validation_by_source or {}).items():
        say(f"  {split.corpus.sources[number - 1].name}: {counters}")
    if sampled := best.sampled_validation:
        say(f"Sampled at temperature {sampled.temperature}: {sampled}")
    head, draft_tokens = str(folder.head.resolve()), folder.pairing.draft_tokens
    line = serve_command(head, "speculators", verifier, best, draft_tokens, folder.spec.kind)
    if folder.spec.kind != "eagle3":
        say(NEEDS_V2)
    say(f"The head is in {folder.head}. Serve it with vLLM {best.oldest_vllm} or newer:\n\n{line}")
    return Result(folder.head, best.validation, sampled, line)


@lost_ranks()
def store_states(recipe: Recipe) -> None:
    """`prepare --states`: fill `train.states_dir` with all that a run of this recipe needs from the verifier."""
    if not recipe.train.states_dir:
        raise UserError("Say where the states go: train.states_dir=FOLDER. Give `train` the same setting.")
    ranks = join_ranks()
    initial, split, verifier = read_inputs(recipe, ranks, earlier={})
    recipe = initial.settle(recipe)
    plan, store = UpdatePlan(split.corpus, split.train, recipe), open_store(recipe, verifier.origin)
    missing = ranks.on_main(lambda: [number for number, key in enumerate(plan.keys) if key not in store])

    own = plan.share(missing, per_rank(len(missing), ranks.size), ranks.rank, ranks.size)
    tokens = int(plan.tokens[missing].sum())
    with ExitStack() as servers:
        loader, _ = open_states(
            recipe,
            verifier=verifier,
            spec=initial.spec,
            split=split,
            plan=plan,
            packs=missing,
            ranks=ranks,
            servers=servers,
        )
        meter = Meter("pack", len(own), work=tokens, unit="tokens", say=ranks.say, bar=ranks.is_main)
        with loader.load(own) as batches, meter, out_of_memory("capturing states", PACK_TOO_LARGE):
            for done, batch in enumerate(batches, start=1):
                meter.advance(done, len(batch.pack.input_ids) * ranks.size)
        report_fallbacks([flash.KERNEL, *loader.source.fast_paths], ranks)  # this also waits for the slowest rank
    ranks.leave()
    ranks.say(f"The states of {counted(len(plan.packs), 'pack')} are in {store.folder}")
