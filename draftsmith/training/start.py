"""The head that a run starts from: a new one, or with `head.init_from` anyone's."""

from dataclasses import dataclass

import torch
from transformers import PreTrainedConfig

from draftsmith.data.split import Split
from draftsmith.data.vocabulary import most_frequent
from draftsmith.errors import UserError
from draftsmith.formats.check import check_stored
from draftsmith.formats.config import to_config
from draftsmith.formats.convert import import_head, without_shared_embeddings
from draftsmith.formats.findings import Finding
from draftsmith.formats.folder import read_folder
from draftsmith.formats.tensors import draft_ids_of, from_tensors
from draftsmith.head.model import Head
from draftsmith.head.start import new_head
from draftsmith.recipe.schema import Recipe
from draftsmith.spec import HeadSpec, derive_spec
from draftsmith.verifier.teacher import Ends


@dataclass(frozen=True)
class Start:
    spec: HeadSpec
    tensors: dict[str, torch.Tensor] | None = None  # a warm start's
    findings: tuple[Finding, ...] = ()  # what `check` says of its source

    def draft_ids(self, split: Split) -> torch.Tensor:
        if self.tensors:
            # Its vocabulary map stays: with another, the rows of its output head would mean other tokens.
            return draft_ids_of(self.spec, self.tensors)
        return most_frequent(split.corpus.answer_token_counts(split.train), self.spec.draft_vocab_size)

    def build(self, split: Split, ends: Ends) -> Head:
        if self.tensors:
            return from_tensors(self.spec, self.tensors)
        return new_head(self.spec, self.draft_ids(split), ends)


def plan_start(recipe: Recipe, config: PreTrainedConfig) -> Start:
    if not recipe.head.init_from:
        return Start(derive_spec(config, recipe.head))
    stored = read_folder(recipe.head.init_from)
    spec, tensors = import_head(stored, config)
    to_config(spec, "speculators", "float32", stored.pairing)  # refuses now what could not be saved later
    if recipe.head.aux_layers and tuple(sorted(set(recipe.head.aux_layers))) != spec.aux_layers:
        raise UserError(f"A warm start keeps its aux layers, {list(spec.aux_layers)}. Pass head.aux_layers=null.")
    if recipe.head.classic and not spec.is_classic:
        raise UserError("A warm start keeps its norms, and this head is not a classic one. Pass head.classic=false.")
    findings = tuple(check_stored(stored, recipe.verifier, config))
    return Start(spec, without_shared_embeddings(tensors, recipe.verifier, config), findings)
