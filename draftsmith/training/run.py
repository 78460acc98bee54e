"""One run: its settings, its head's shape, its folder, and what it tells the user at its start."""

import json
import uuid
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter
from transformers import PreTrainedConfig

from draftsmith.data.cache import READER_VERSION
from draftsmith.data.split import Split
from draftsmith.engine.counters import Counters
from draftsmith.engine.support import has_transformers_backend, serve_command
from draftsmith.errors import Diverged, counted
from draftsmith.files import digest, exclusive, user_path
from draftsmith.formats.folder import Pairing
from draftsmith.formats.record import Record, SourceUse, Training, Verdict
from draftsmith.heads.block.model import BlockSpec
from draftsmith.heads.eagle3.model import HeadSpec
from draftsmith.heads.kinds import Spec
from draftsmith.progress import Log
from draftsmith.recipe.loading import chosen_settings, setting_values, with_settings
from draftsmith.recipe.schema import USUAL_PACK_TOKENS, Recipe
from draftsmith.regeneration.answering import answer_decoding
from draftsmith.runs.checkpoints import Progress
from draftsmith.runs.folder import LOCK, RunFolder, read_metrics
from draftsmith.runs.identity import (
    CONTENT,
    REPLACED_ANSWERS,
    WEIGHTS_DIGEST,
    Constants,
    Identity,
    recorded_settings,
    source_digests,
)
from draftsmith.scoring.speed import Weights, drafting_cost, head_speed_up
from draftsmith.training.ranks import Ranks
from draftsmith.training.schedule import per_rank
from draftsmith.training.step import TrainStep
from draftsmith.training.warm_start import WarmStart
from draftsmith.verifier.commit import as_served
from draftsmith.verifier.config import checkpoint_dtype
from draftsmith.verifier.files import fingerprint
from draftsmith.verifier.identity import processor_digest
from draftsmith.verifier.served import ServerSource
from draftsmith.verifier.sources import HookSource

FEW_UPDATES = 100
UNPUBLISHED = {"compile", "state_budget_gb", "states_dir", "save_every", "save_minutes", "keep_checkpoints"}


@dataclass(frozen=True)
class Result:
    head: Path
    counters: Counters  # of that head, on the verifier's greedy answers to the held-out prompts
    sampled_counters: Counters | None  # the same on sampled answers, with the drafts that `serve_command` asks for
    serve_command: str
    verdict: Verdict
    objection: str | None  # why the head is not worth serving
    history: list[dict[str, Any]] = field(default_factory=list, compare=False, repr=False)  # metrics.jsonl's lines


def spec_from(fields: dict[str, Any]) -> Spec:
    kind: Any = HeadSpec if fields["kind"] == "eagle3" else BlockSpec
    return TypeAdapter(kind).validate_python(fields)


def describe_learning(recipe: Recipe) -> str:
    settings = recipe.train
    text = f"learning rate {settings.learning_rate:g}, weight decay {settings.weight_decay:g}"
    if recipe.head.kind == "eagle3":
        text += f", {counted(recipe.draft_steps, 'draft step')}"
    return text


@dataclass(kw_only=True)
class Run:
    given: Recipe  # before any setting is derived
    recipe: Recipe  # the same, with every derived setting spelled out
    spec: Spec
    warm_start: WarmStart | None
    earlier: Identity | None  # of the run in its folder, if that has begun
    log: Log
    failure: Diverged | None = None
    # `open` sets these.
    folder: RunFolder = field(init=False)
    drafting_cost: float = field(init=False)  # of a round, as a share of one pass of the verifier
    held_out_conversations: int = field(init=False)
    longest_context: int = field(init=False)  # in tokens
    _largest_tree: int = field(init=False)  # in tokens
    source_names: list[str] = field(init=False)
    progress: Progress = field(default_factory=Progress)
    is_finished: bool = False

    def set(self, derived: dict[str, Any]) -> None:
        self.recipe = with_settings(self.recipe, derived)

    @property
    def constants(self) -> Constants:
        return self.earlier.constants if self.earlier else Constants()

    @property
    def best(self) -> Record:
        """The record of the best head that has been validated. One without a verdict is judged by its speed alone."""
        best = self.progress.best
        assert best and best.served
        speed_up = head_speed_up(best.served.acceptance_length, self.drafting_cost)
        return best.replace(verdict=best.verdict or Verdict(speed_up=speed_up))

    @property
    def trained_drafts(self) -> int:
        """How many drafts of a round the head learns."""
        return self.spec.draft_tokens if isinstance(self.spec, BlockSpec) else self.recipe.draft_steps

    @property
    def kept_ids(self) -> torch.Tensor | None:
        """The draft vocabulary that a warm start brings along."""
        return self.warm_start.draft_ids if self.warm_start else None

    def draft_ids(self, split: Split) -> torch.Tensor:
        if self.kept_ids is not None and len(self.kept_ids) == self.spec.draft_vocab_size:
            return self.kept_ids
        return split.most_frequent_tokens(self.spec.draft_vocab_size, self.kept_ids)

    def open(self, verifier: HookSource | ServerSource, split: Split, ranks: Ranks, locks: ExitStack) -> None:
        """Lock the run's folder, and find how far the run has got. A folder that holds another run is refused."""
        recipe = self.recipe
        config = verifier.config
        if self.earlier:
            ranks.on_main(partial(self.earlier.claim_states, recipe, config, verifier.origin))
        identity = self._identity(verifier.origin["verifier_weights"], config, split)
        ranks.require_same_run(identity, Identity.difference)
        weights = Weights.of(recipe.verifier, config, self.spec)
        self.drafting_cost = drafting_cost(recipe.validation.draft_tokens, self.spec, weights)
        self.held_out_conversations = len(set(split.corpus.requests.conversations[split.held_out]))
        self.longest_context = int(split.trees.lengths.max())
        self._largest_tree = int(split.trees.tokens.max())
        self.source_names = [source.settings.title for source in split.corpus.sources]
        self.folder = RunFolder(
            path=user_path(recipe.output_dir),
            identity=identity,
            spec=self.spec,
            pairing=Pairing(recipe.verifier.reference, config.architectures or [], recipe.validation.draft_tokens),
            record=ranks.on_main(partial(self._record, config, split)),
            export_dtype=checkpoint_dtype(config) if recipe.export.dtype == "auto" else torch.float32,
            keep_checkpoints=recipe.train.keep_checkpoints,
            trained_prompts=split.trained_prompts,
        )
        ranks.on_main(lambda: locks.enter_context(exclusive(self.folder.path / LOCK, self.folder.path)))
        self.progress, self.is_finished = ranks.on_main(partial(self.folder.earlier_run, self.log))
        if self.is_finished:
            ranks.log(f"The run in {self.folder.path} has already finished.")

    def begin(self, step: TrainStep, *, verifier_shards: int, updates: int, ranks: Ranks) -> None:
        """Make the run's folder ready, and tell the user how the head will train."""
        recipe = self.recipe
        wrapper = type(step.module).__name__ if hasattr(step.module, "module") else None
        launch = {
            "world_size": ranks.size,
            "device": ranks.device.type,
            "wrapper": wrapper,
            "zero_stage": ranks.zero_stage,
            "verifier_shards": verifier_shards,
            "optimizer": recipe.train.optimizer,
            "fast_paths": [path.name for path in step.fast_paths if path.on],
            "fast_paths_off": {path.name: path.why_off for path in step.fast_paths if path.why_off},
        }
        # In recipe.yaml a null or an `auto` stays, so that a new run which starts from that file derives its own.
        left_open = {name: value for name, value in setting_values(self.given).items() if value in (None, "auto")}
        ranks.on_main(partial(self.folder.begin, self.progress, recipe=with_settings(recipe, left_open), launch=launch))
        self.progress.tracker_run = self.progress.tracker_run or uuid.uuid4().hex[:12]
        self._log_start(wrapper, updates, ranks)

    def _log_start(self, wrapper: str | None, updates: int, ranks: Ranks) -> None:
        recipe = self.recipe
        learned = self.trained_drafts
        served = recipe.validation.draft_tokens
        if served > learned or (isinstance(self.spec, BlockSpec) and served < learned):
            drafts = counted(learned, "draft")
            self.log(f"Note: the head learns {drafts}, and validation.draft_tokens has it serve {served}.")
        under = f" under {wrapper}" if wrapper else ""
        self.log(
            f"Training with {recipe.train.optimizer} on {ranks.size} x {ranks.device.type}{under}. "
            f"Each update has {counted(recipe.packs_per_update, 'pack')} of up to {recipe.pack_tokens:,} tokens."
        )
        self.log(f"The run makes {counted(updates, 'update')}: {describe_learning(recipe)}.")
        if self._largest_tree > recipe.pack_tokens:
            self.log(f"A longer request or prefix tree has a pack to itself, with up to {self._largest_tree:,} tokens.")
        if self.spec.window:
            self.log(f"The head has a sliding window of {self.spec.window:,} tokens.")
        for note in self.notes_on_updates(updates, ranks.size):
            self.log(note)

    def notes_on_updates(self, updates: int, world_size: int) -> Iterator[str]:
        recipe = self.recipe
        given = self.given.train
        if recipe.packs_per_update % world_size:
            advice = "With a pack for each of them, this data would give too few updates."
            if given.tokens_per_update:
                packs = world_size * per_rank(recipe.packs_per_update, world_size)
                advice = f"To keep all of them busy, set train.pack_tokens={max(given.tokens_per_update // packs, 1)}."
            yield f"Some ranks will idle. {advice}"
        if updates < FEW_UPDATES and not (recipe.train.max_steps or recipe.train.max_hours or self.warm_start):
            advice = "Give it more data or more train.epochs"
            if given.tokens_per_update:
                advice += ", or leave out train.tokens_per_update"
            elif recipe.pack_tokens > USUAL_PACK_TOKENS:
                advice += ", or a smaller train.pack_tokens, which computes shared histories more often"
            yield f"This run has only {counted(updates, 'update')}, and a new head needs hundreds. {advice}."

    def serve_line(self) -> str:
        """The `vllm serve` command for the best head. This asks the Hub whether the verifier has a newer commit."""
        head = str(self.folder.head.resolve())
        verifier = as_served(self.recipe.verifier)
        line = serve_command(head, verifier, self.best, self.folder.pairing.draft_tokens, self.spec.kind)
        if has_transformers_backend(self.recipe.engine.args):
            line += " --model-impl transformers"
        return line

    def result(self) -> Result:
        best = self.best
        assert best.validation and best.verdict
        return Result(
            head=self.folder.head,
            counters=best.validation,
            sampled_counters=best.served if best.sampled_validation else None,
            serve_command=self.serve_line(),
            verdict=best.verdict,
            objection=best.objection,
            history=read_metrics(self.folder.path),
        )

    def _identity(self, weights_digest: str, config: PreTrainedConfig, split: Split) -> Identity:
        """All that decides what this run learns, for a later start to compare itself with."""
        corpus = split.corpus
        requests = corpus.requests
        data = self.recipe.data
        settings = recorded_settings(self.given)
        in_effect = recorded_settings(self.recipe)
        # Do not rename these keys. Checkpoints store them, and a key that only one side has is not compared.
        contents: dict[str, Any] = {
            WEIGHTS_DIGEST: weights_digest,
            f"{CONTENT}the verifier's processor": processor_digest(self.recipe.verifier),
            REPLACED_ANSWERS: [source.regenerate is True for source in data.train],
            f"{CONTENT}head.init_from": self.warm_start and self.warm_start.digest,
            f"{CONTENT}data.chat_template": digest(corpus.template.custom),
            "the weights of data.train's sources": [source.weight for source in data.train],
            "the number of data.validation's sources": len(data.validation or []),
        }
        answers = [source.answers.name if source.answers else None for source in corpus.sources]
        if any(answers):
            decoding = answer_decoding(self.recipe, config, corpus.template)
            in_effect |= {"engine.max_tokens": decoding.max_tokens, "engine.temperature": decoding.temperature}
        if self.earlier:
            in_effect |= self.earlier.values_in_effect()
            chosen = self.earlier.chosen
            bundled_name = self.earlier.bundled_name
        else:
            chosen = sorted(chosen_settings(self.given) & settings.keys())
            bundled_name = self.given.bundled_name
        return Identity(
            settings=settings,
            chosen=chosen,
            bundled_name=bundled_name,
            constants=self.constants,
            derived={name: value for name, value in in_effect.items() if value != settings[name]},
            head=json.loads(json.dumps(asdict(self.spec))) | {"kind": self.spec.kind},
            contents=contents,
            files=[source.version for source in corpus.sources],
            sources=source_digests(corpus),
            reader=READER_VERSION,
            answers=answers,
            now=corpus.template.now.isoformat() if corpus.template.now else None,
            held_out=[(int(requests.source_of[number]), int(requests.prompts[number])) for number in split.held_out],
            held_out_contents=requests.contents[split.held_out].tolist(),
            tree_limit=split.tree_limit,
            ignores_unread_keys=bool(self.earlier and self.earlier.ignores_unread_keys),
        )

    def _record(self, config: PreTrainedConfig, split: Split) -> Record:
        """The record of this run's heads, without their scores. It is published, so it holds no path."""
        recipe = self.recipe
        corpus = split.corpus
        data = [
            SourceUse(hub_id=source.hub_id, rows=report.kept, tokens=report.tokens, weight=source.settings.weight)
            for source, report in zip(corpus.training_sources, corpus.reports, strict=False)
        ]
        settings = {f"train.{key}": value for key, value in recipe.train.model_dump(exclude=UNPUBLISHED).items()}
        if self.spec.kind != "eagle3":
            del settings["train.ttt_steps"]
        settings["head.start_copying"] = recipe.head.start_copying and not self.warm_start
        settings |= {
            "data.max_length": recipe.data.max_length,
            "longest context in training": self.longest_context,
            "seed": recipe.seed,
            "warm start": bool(self.warm_start),
        }
        record = Record(
            verifier_fingerprint=fingerprint(recipe.verifier, config),
            mm_processor_kwargs=recipe.verifier.mm_processor_kwargs,
            media_io_kwargs={str(kind): options for kind, options in recipe.verifier.media_io_kwargs.items()},
            outer_video_markers=recipe.verifier.outer_video_markers,
            chat_template=corpus.template.custom,
            chat_template_kwargs=recipe.data.chat_template_kwargs,
            training=Training(data=data, settings=settings, parent=self.warm_start.parent if self.warm_start else None),
        )
        return record.served_with(self.spec, "speculators", as_served(recipe.verifier), config)
