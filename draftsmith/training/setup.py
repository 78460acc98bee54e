"""The first steps of every job. `train`, sweeps, the probe, the dry run and `prepare` each go as far as they need."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial
from operator import attrgetter
from pathlib import Path
from statistics import median_low
from typing import Any

import numpy as np
from transformers import GenerationConfig, PreTrainedConfig

from draftsmith.data.cache import first_read
from draftsmith.data.chat.template import Template, check_arguments, data_template
from draftsmith.data.corpus import Corpus, CorpusReader, TrainingSource
from draftsmith.data.split import NO_PROMPTS, Split, hold_out
from draftsmith.data.trees import TreeLimit, Trees
from draftsmith.engine.architectures import UNTRAINABLE, served_architecture
from draftsmith.engine.support import MTP_NOTE, engine_findings, has_mtp_layers, has_transformers_backend
from draftsmith.errors import UserError, counted
from draftsmith.files import digest, user_path
from draftsmith.heads.block.model import BlockSpec
from draftsmith.heads.eagle3.model import HEAD_FLAGS
from draftsmith.heads.kinds import Spec
from draftsmith.pretrained import position_limit, read_generation_config
from draftsmith.progress import Log
from draftsmith.recipe.arguments import MAX_DRAFT_TOKENS
from draftsmith.recipe.loading import with_settings
from draftsmith.recipe.schema import Recipe
from draftsmith.recipe.secrets import without_keys
from draftsmith.runs.folder import earlier_identity, earlier_pin, trained_prompts
from draftsmith.runs.identity import CONTENT, Identity, another_run, first_difference
from draftsmith.training.defaults import Epoch, learning_rate
from draftsmith.training.own_answers import AnswerNames, OwnAnswers, restore_answers
from draftsmith.training.ranks import Ranks
from draftsmith.training.room import planned_room, room_of
from draftsmith.training.run import Run, spec_from
from draftsmith.training.sizes import fit_to_data, fit_to_memory, window_setting
from draftsmith.training.step import choose_optimizer
from draftsmith.training.warm_start import read_warm_start
from draftsmith.verifier.answers import default_temperature, servers_temperature
from draftsmith.verifier.commit import pin
from draftsmith.verifier.config import derive_spec, read_config
from draftsmith.verifier.loading import require_dequantizer
from draftsmith.verifier.served import ServerSource
from draftsmith.verifier.sources import HookSource

# These may change when a run resumes, but they decide when the ranks of one job wait for each other.
LOCKSTEP_SETTINGS = (
    "validation.every",
    "verifier.shard",
    "verifier.compile",
    "engine.urls",
    "push.repo_id",
    "train.save_every",
    "train.save_minutes",
    "train.max_hours",
)


def plan_runs(recipes: Sequence[Recipe], ranks: Ranks, *, resumes: bool = False) -> tuple[PreTrainedConfig, list[Run]]:
    """The verifier's config, and a run for each of the recipes, which share that verifier. No weights are read.

    If the job `resumes`, a run that has begun keeps its settings, its head's shape and its verifier's commit.
    """
    folders = [user_path(recipe.output_dir) for recipe in recipes]
    earlier: list[Identity | None] = [None] * len(recipes)
    pinned = None
    if resumes:
        earlier = ranks.on_main(lambda: [earlier_identity(folder) for folder in folders])
        begun = [folder for folder, identity in zip(folders, earlier, strict=True) if identity]
        pinned = ranks.on_main(lambda: next(filter(None, map(earlier_pin, begun)), None))
    commit = ranks.on_main(partial(pin, recipes[0].verifier, pinned)).commit
    config = read_config(recipes[0].verifier.at_commit(commit))
    architecture = served_architecture(config)
    if architecture in UNTRAINABLE:
        raise UserError(f"A head cannot be trained for {architecture}: {UNTRAINABLE[architecture]}.")

    runs = []
    for recipe, identity in zip(recipes, earlier, strict=True):
        _require_lockstep(recipe, ranks)
        recipe = recipe.model_copy(update={"verifier": recipe.verifier.at_commit(commit)})
        log: Log = ranks.log
        if len(recipes) > 1:
            log = partial(_log_under_name, ranks.log, Path(recipe.output_dir).name)
        runs.append(_plan_run(recipe, config, identity, ranks.zero_stage, log))
    return config, runs


def _plan_run(
    given_recipe: Recipe, config: PreTrainedConfig, earlier: Identity | None, zero_stage: int | None, log: Log
) -> Run:
    if earlier:
        given_recipe = earlier.with_its_defaults(given_recipe, log)
    if given_recipe.head.init_from:
        warm_start = read_warm_start(given_recipe.head, given_recipe.verifier, config)
        spec = warm_start.spec
    else:
        warm_start = None
        spec = derive_spec(config, given_recipe.head)
    values = _derived_settings(given_recipe, spec, config, zero_stage)

    if earlier:
        change = earlier.changed_setting(given_recipe, values)
        if change:
            raise another_run(user_path(given_recipe.output_dir), change)
        values |= earlier.values_in_effect()
        spec = spec_from(earlier.head)
    else:
        if warm_start:
            for line in warm_start.describe(given_recipe):
                log(line)
        for name in given_recipe.removed_settings:
            log(f"Note: {name} is no longer a setting, and has no effect. Take it out of the recipe.")
        if has_mtp_layers(config):
            log(MTP_NOTE)
    for finding in engine_findings(spec, config):
        log(f"Warning: {finding.text}")
    recipe = with_settings(given_recipe, values)
    # This raises if a run that began with Muon is resumed under DeepSpeed.
    choose_optimizer(recipe.train.optimizer, zero_stage)
    return Run(given=given_recipe, recipe=recipe, spec=spec, warm_start=warm_start, earlier=earlier, log=log)


def require_servable(run: Run, config: PreTrainedConfig) -> None:
    """Refuse a new run whose head vLLM would not serve, before any time is spent on it."""
    if run.earlier or has_transformers_backend(run.recipe.engine.args):
        return
    for finding in engine_findings(run.spec, config):
        if finding.level == "error":
            advice = "If it does, add that flag to engine.args, and a head is trained."
            raise UserError(f"A head for {run.recipe.verifier.name} could not be served. {finding.text}\n{advice}")


def _derived_settings(recipe: Recipe, spec: Spec, config: PreTrainedConfig, zero_stage: int | None) -> dict[str, Any]:
    """The values that follow from the head, the verifier and the launch."""
    rate = recipe.train.learning_rate or learning_rate(spec, is_warm_start=bool(recipe.head.init_from))
    values: dict[str, Any] = {
        "head.kind": spec.kind,
        "head.aux_layers": list(spec.aux_layers),
        "head.draft_vocab_size": spec.draft_vocab_size,
        "head.sliding_window": window_setting(spec, config),
        "data.max_length": recipe.data.max_length or position_limit(config),
        "data.seed": recipe.data_seed,
        "train.pack_tokens": recipe.pack_tokens,
        "train.learning_rate": rate,
        "train.optimizer": choose_optimizer(recipe.train.optimizer, zero_stage),
    }
    if isinstance(spec, BlockSpec):
        values |= {"head.layers": spec.layers, "head.block_size": spec.block_size}
        if "draft_tokens" not in recipe.validation.model_fields_set:
            values["validation.draft_tokens"] = min(spec.draft_tokens, MAX_DRAFT_TOKENS)
    else:
        values |= {f"head.{flag}": getattr(spec, flag) for flag in HEAD_FLAGS}
    if recipe.validation.temperature is None:
        values["validation.temperature"] = default_temperature(read_generation_config(recipe.verifier, config))
    return values


def _require_lockstep(recipe: Recipe, ranks: Ranks) -> None:
    settings = {name: attrgetter(name)(without_keys(recipe)) for name in LOCKSTEP_SETTINGS}
    # The URLs may hold logins. Those must match too, but no message may show them, so their digest is compared.
    settings[f"{CONTENT}engine.urls"] = digest(recipe.engine.urls)
    settings["whether train.states_dir is set"] = bool(recipe.train.states_dir)
    ranks.require_same_run(settings, first_difference)


def _log_under_name(log: Log, name: str, text: str) -> None:
    log(f"[{name}] {text}")


def prepare_data(
    runs: Sequence[Run],
    config: PreTrainedConfig,
    ranks: Ranks,
    *,
    asks_verifier: bool = True,
    sample_of: Epoch | None = None,
    planned_ranks: int | None = None,
    retry_downloads: bool = False,
) -> Split:
    """The tokenized data that the runs share, and its split. Each new run gets the settings that follow from it.

    A run that has begun keeps its answers, its date and its prompts.

    Without `asks_verifier`, only the answers that are already in the store are used. If the rows are only a sample,
    `sample_of` is the size of the whole data: the settings follow from it, and any share of the rows may be unusable.
    With `planned_ranks`, the settings are those of a job with so many ranks.
    """
    resumed = next((run for run in runs if run.earlier), None)
    earlier = resumed.earlier if resumed else None
    recipe = (resumed or runs[0]).recipe
    has_store = recipe.train.states_dir and user_path(recipe.train.states_dir).exists()
    if asks_verifier and recipe.verifier.states == "hooks" and not has_store:
        require_dequantizer(config)  # checked now, because the answers may take hours

    # Rows -> the verifier's own answers -> tokens.
    template = _load_template(recipe, config, earlier, ranks)
    max_bad_share = 1 if sample_of or earlier else recipe.data.max_bad_share
    data = recipe.data
    if earlier and earlier.ignores_unread_keys:
        data = data.ignoring_unread_keys()
    reader = CorpusReader(data, recipe.verifier, template, max_bad_share, retry_downloads, not asks_verifier)
    sources = reader.open_sources()
    own_answers = OwnAnswers(recipe, config, template, ranks, max_bad_share)
    if earlier:
        answers = _earlier_answers(sources, earlier, user_path(recipe.output_dir), ranks)
    elif asks_verifier:
        answers = own_answers.ask_for_missing(sources)
    else:
        answers = own_answers.find_in_store(sources)
    corpus = reader.tokenize(sources, answers)
    if not len(corpus.requests):
        return Split.without_answers(corpus)

    # The largest prefix tree that fits the device. Larger requests are left out, unless data.max_length decides.
    room = room_of(ranks, runs[0].recipe, config) if asks_verifier else planned_room(planned_ranks or 1)
    limit = fit_to_memory(
        runs,
        config,
        room,
        answer_tokens=sample_of.answer_tokens if sample_of else corpus.answer_tokens,
        work=corpus.work[corpus.is_distinct],
    )
    knows_its_devices = asks_verifier or planned_ranks
    if knows_its_devices and limit.work and not runs[0].given.data.max_length:
        corpus.leave_out_beyond(limit.work)
        for report in corpus.reports:
            if report.beyond_memory:
                report.require_enough(max_bad_share)

    # The split, and the settings that follow from its training part.
    split = _split_corpus(corpus, limit, runs, recipe, earlier, ranks)
    if not len(split.train):
        return split
    epoch = sample_of or Epoch(split.trees.tokens.sum(), split.trees.chains.sum())
    for run in runs:
        if run.earlier:
            continue
        fit_to_data(run, split.trees, epoch, config, planned_ranks or ranks.size)
        if resumed:  # a new head of a sweep shares the updates of those that resume, even on another number of ranks
            run.set({"train.tokens_per_update": recipe.tokens_per_update, "train.pack_tokens": recipe.pack_tokens})
            run.set({"train.epochs": recipe.epochs})
        if run.given.validation.temperature is None:
            published = read_generation_config(recipe.verifier, config)
            run.set({"validation.temperature": _traffic_temperature(split, published)})
    return split


def _load_template(recipe: Recipe, config: PreTrainedConfig, earlier: Identity | None, ranks: Ranks) -> Template:
    """A template that prints the date gets a fixed one, so that the tokens do not change from day to day."""
    template = data_template(recipe.data, recipe.verifier, config, recipe.engine.vllm)
    if earlier and earlier.now:
        template.now = datetime.fromisoformat(earlier.now)
    elif template.prints_the_date:
        template.now = ranks.on_main(partial(first_read, recipe.data))
    if not earlier:
        for warning in check_arguments(template):
            ranks.log(warning)
    return template


def _earlier_answers(sources: list[TrainingSource], earlier: Identity, folder: Path, ranks: Ranks) -> AnswerNames:
    """The verifier's answers that the run in `folder` began with."""
    files = earlier.answer_files(folder)[: len(sources)]
    files += [None] * (len(sources) - len(files))
    for source, file in zip(sources, files, strict=True):
        has_only_prompts = source.given and not source.given.column("length").any()
        if has_only_prompts and not file:
            raise another_run(folder, f"it had no answers to {source.source.name}")
    return restore_answers(files, ranks)


def _split_corpus(
    corpus: Corpus, limit: TreeLimit, runs: Sequence[Run], recipe: Recipe, earlier: Identity | None, ranks: Ranks
) -> Split:
    """A run that has begun keeps its held-out prompts. A new one avoids those that a warm start was trained on."""
    parents = [run.recipe.head.init_from for run in runs if run.recipe.head.init_from]
    seen = ranks.on_main(lambda: np.concatenate([NO_PROMPTS, *(trained_prompts(head, corpus) for head in parents)]))
    held_out = None
    if earlier:
        held_out = ranks.on_main(partial(earlier.held_out_in, corpus, recipe))
    if earlier and earlier.reads_differently(corpus):
        prompts = "its own held-out prompts" if held_out is not None else "new held-out prompts, which it may have seen"
        ranks.log(f"The data now reads differently than at the run's start. It goes on with these rows, and {prompts}.")
    return replace(hold_out(corpus, recipe, kept=held_out, seen=seen), tree_limit=limit)


def _traffic_temperature(split: Split, published: GenerationConfig) -> float:
    """The median temperature of the held-out requests. A row that is not from a log has the verifier's default."""
    temperatures = []
    for sampling in split.corpus.logged_sampling(split.held_out):
        temperature = sampling.get("temperature", default_temperature(published))
        if temperature is None:
            temperature = servers_temperature(published)
        temperatures.append(temperature)
    return float(median_low(temperatures))


def report_on_data(split: Split, recipe: Recipe, log: Log) -> None:
    split.require_training_samples()
    for report in split.corpus.reports:
        log("\n".join(report.lines()))
    for line in sharing_lines(split.trees):
        log(line)
    if len(split.held_out) < recipe.validation.prompts and not recipe.data.validation:
        prompts = counted(len(split.held_out), "prompt")
        log(f"Only {prompts} can be held out of so little data. For more, give prompts in data.validation.")


def sharing_lines(trees: Trees) -> Iterator[str]:
    if trees.shared.any():
        yield (
            f"The samples of an epoch have {trees.lengths.sum():,} tokens. As {counted(len(trees), 'prefix tree')}, "
            f"they have {trees.tokens.sum():,}."
        )


def choose_verifier(
    recipe: Recipe, config: PreTrainedConfig, runs: Sequence[Run], split: Split, ranks: Ranks
) -> HookSource | ServerSource:
    """The source of every aux state that any of the heads reads. No weights are loaded yet."""
    ranks.log(f"Reading {recipe.verifier.name}")
    aux_layers = tuple(sorted({layer for run in runs for layer in run.spec.aux_layers}))
    kind = ServerSource if recipe.verifier.states == "vllm" else HookSource
    return kind(recipe.verifier, config, aux_layers, split.corpus.template.vision, ranks.device)
