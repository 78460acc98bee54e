"""The head that a run starts from: a new one, or a warm start, whose draft vocabulary may grow."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from draftsmith.batch.states import VerifierIO
from draftsmith.data.split import Split
from draftsmith.engine.architectures import UNTRAINABLE, served_architecture
from draftsmith.engine.support import Finding
from draftsmith.errors import UserError, counted
from draftsmith.formats.check import check_files
from draftsmith.formats.config import to_config
from draftsmith.formats.convert import import_head, with_output_head, without_shared_embeddings
from draftsmith.formats.folder import HeadFiles, Parent, read_folder
from draftsmith.formats.tensors import OUTPUT_HEAD, draft_ids_of, vocabulary_maps
from draftsmith.heads.block.model import BlockSpec
from draftsmith.heads.kinds import MARKOV_OUTPUT, TITLES, Spec, first_markov_weights
from draftsmith.recipe.arguments import MAX_DRAFT_TOKENS, Kind
from draftsmith.recipe.loading import validate_recipe
from draftsmith.recipe.schema import HeadSettings, Recipe, VerifierSettings
from draftsmith.verifier.config import MARKOV_RANK, derive_spec
from draftsmith.verifier.files import embedding_table

FINE_TUNING_RATE = 3e-4


@dataclass(frozen=True)
class InitialHead:
    """What is known of the head before the verifier's weights load."""

    spec: Spec
    tensors: dict[str, Tensor] | None = None  # the weights of a warm start, before its vocabulary grows
    findings: tuple[Finding, ...] = ()  # what `check` says of the warm start's head
    parent: Parent | None = None
    as_in_format_1: bool = False  # the run began when a warm start had a new head's rate, and never grew

    @property
    def kept_ids(self) -> Tensor | None:
        """The draft vocabulary that a warm start brings along."""
        return draft_ids_of(self.tensors) if self.tensors else None

    def trained_drafts(self, recipe: Recipe) -> int:
        """How many drafts of a round the head learns."""
        return self.spec.draft_tokens if isinstance(self.spec, BlockSpec) else recipe.train.ttt_steps

    def draft_ids(self, split: Split) -> Tensor:
        kept, size = self.kept_ids, self.spec.draft_vocab_size
        return kept if kept is not None and len(kept) == size else split.most_frequent_tokens(size, kept)

    def warm_tensors(self, split: Split, verifier_io: VerifierIO) -> dict[str, Tensor]:
        """Each old token keeps its rows. A new token gets the verifier's output row, and no Markov bias."""
        assert self.tensors
        tensors, kept, ids = dict(self.tensors), draft_ids_of(self.tensors), self.draft_ids(split)
        if len(ids) == len(kept):
            return tensors
        grown = {OUTPUT_HEAD: verifier_io.output_head.weight[ids].float().cpu()}
        if MARKOV_OUTPUT in tensors:
            grown[MARKOV_OUTPUT] = torch.zeros(len(ids), tensors[MARKOV_OUTPUT].shape[1])
        for name, rows in grown.items():
            rows[torch.searchsorted(ids, kept)] = tensors[name].float()
        del tensors["d2t"], tensors["t2d"]
        return tensors | grown | vocabulary_maps(self.spec, ids)

    def settle(self, recipe: Recipe) -> Recipe:
        """The recipe with the defaults that depend on the head. A block head is validated at its own draft length."""
        values = recipe.model_dump()
        values["head"]["kind"] = self.spec.kind
        if isinstance(self.spec, BlockSpec) and "draft_tokens" not in recipe.validation.model_fields_set:
            values["validation"]["draft_tokens"] = min(self.spec.draft_tokens, MAX_DRAFT_TOKENS)
        if self.tensors:
            values["head"]["draft_vocab_size"] = self.spec.draft_vocab_size
        if self._takes_fine_tuning_rate(recipe):
            values["train"]["learning_rate"] = FINE_TUNING_RATE
        return validate_recipe(values).model_copy(update={"verifier": recipe.verifier})  # with its pinned commit

    def lines(self, recipe: Recipe) -> Iterator[str]:
        """What the user should know of a warm start. `recipe` is as it was given."""
        if (kept := self.kept_ids) is None:
            return
        shape = "norms" if self.spec.kind == "eagle3" else "number of layers"
        yield f"Starting from {recipe.head.init_from}, and keeping its draft tokens, aux layers and {shape}"
        if added := self.spec.draft_vocab_size - len(kept):
            yield f"  Its {len(kept):,} draft tokens are joined by the {added:,} commonest others of this data."
        elif (asked := _asked_size(recipe.head, self.spec)) and asked < len(kept):
            yield f"  head.draft_vocab_size is {asked:,}, but a warm start never drops any of its {len(kept):,} tokens."
        if self._takes_fine_tuning_rate(recipe):
            yield f"  The learning rate is {FINE_TUNING_RATE}, for fine-tuning. train.learning_rate sets another."
        elif (rate := recipe.train.learning_rate) > FINE_TUNING_RATE and not self.as_in_format_1:
            yield f"  The recipe sets train.learning_rate to {rate}. The default for fine-tuning is {FINE_TUNING_RATE}."
        yield from (f"  `check` says of that head: {finding}" for finding in self.findings)

    def _takes_fine_tuning_rate(self, recipe: Recipe) -> bool:
        return bool(self.tensors) and not self.as_in_format_1 and "learning_rate" not in recipe.train.model_fields_set


def head_kind(settings: HeadSettings) -> Kind:
    """A warm start keeps its kind, unless the recipe names one."""
    return read_folder(str(settings.init_from)).kind if settings.inherits_kind else settings.kind


def plan_initial_head(
    settings: HeadSettings, verifier: VerifierSettings, config: PreTrainedConfig, *, as_in_format_1: bool = False
) -> InitialHead:
    if (architecture := served_architecture(config)) in UNTRAINABLE:
        raise UserError(f"A head cannot be trained for {architecture}: {UNTRAINABLE[architecture]}.")
    if not settings.init_from:
        return InitialHead(derive_spec(config, settings), as_in_format_1=as_in_format_1)
    files = read_folder(settings.init_from)
    kind = files.kind if settings.inherits_kind else settings.kind
    if kind != files.kind and (files.kind, kind) != ("dflash", "dspark"):
        raise UserError(f"A warm start keeps its kind, which is {TITLES[files.kind]}. Pass head.kind={files.kind}.")
    spec, tensors = import_head(files, config)
    if isinstance(spec, BlockSpec):
        # A run saves in the speculators format, where a DFlash head's layers are all causal or none.
        causal = spec.causal if kind == "dspark" else (all(spec.causal),) * spec.layers
        spec = replace(spec, block_size=settings.block_size or spec.block_size, causal=causal)
        tensors = with_output_head(tensors, verifier, config)
        if kind != files.kind:  # with a bias of 0 it drafts as it did
            spec = replace(spec, kind="dspark", markov_rank=MARKOV_RANK)
            tensors |= first_markov_weights(spec, embedding_table(verifier, config).float())
    to_config(spec, "speculators", "float32", files.pairing)  # refuses now what could not be saved later
    _require_same_shape(settings, spec)
    if not as_in_format_1:
        spec = replace(spec, draft_vocab_size=max(spec.draft_vocab_size, _asked_size(settings, spec) or 0))
    findings, tensors = (
        tuple(check_files(files, verifier, config)),
        without_shared_embeddings(tensors, verifier, config),
    )
    return InitialHead(spec, tensors, findings, _parent(files), as_in_format_1)


def _asked_size(settings: HeadSettings, spec: Spec) -> int | None:
    """The size of the draft vocabulary, if the recipe gives one. The default is only for a new head."""
    if "draft_vocab_size" not in settings.model_fields_set:
        return None
    return min(settings.draft_vocab_size or spec.vocab_size, spec.vocab_size)


def _require_same_shape(settings: HeadSettings, spec: Spec) -> None:
    if settings.aux_layers and tuple(sorted(set(settings.aux_layers))) != spec.aux_layers:
        raise UserError(f"A warm start keeps its aux layers, {list(spec.aux_layers)}. Pass head.aux_layers=null.")
    if isinstance(spec, BlockSpec) and settings.layers not in (None, spec.layers):
        raise UserError(f"A warm start keeps its {counted(spec.layers, 'layer')}. Pass head.layers=null.")
    if settings.classic and (isinstance(spec, BlockSpec) or not spec.is_classic):
        raise UserError("A warm start keeps its norms, and this head is not a classic one. Pass head.classic=false.")


def _parent(files: HeadFiles) -> Parent:
    return Parent(digest=files.digest, hub_id=None if files.location.startswith("/") else files.location)
