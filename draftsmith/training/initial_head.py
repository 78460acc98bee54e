"""The head that a run starts from: a new one, or with `head.init_from` anyone's."""

from dataclasses import dataclass

from torch import Tensor
from transformers import PreTrainedConfig

from draftsmith.data.split import Split
from draftsmith.engine.support import Finding
from draftsmith.errors import UserError
from draftsmith.formats.check import check_files
from draftsmith.formats.config import to_config
from draftsmith.formats.convert import import_head, without_shared_embeddings
from draftsmith.formats.folder import read_folder
from draftsmith.formats.tensors import draft_ids_of
from draftsmith.heads.eagle3.model import HeadSpec
from draftsmith.recipe.schema import HeadSettings, VerifierSettings
from draftsmith.verifier.config import derive_spec


@dataclass(frozen=True)
class InitialHead:
    """What is known of the head before the verifier's weights load."""

    spec: HeadSpec
    tensors: dict[str, Tensor] | None = None  # the weights of a warm start
    findings: tuple[Finding, ...] = ()  # what `check` says of the warm start's head

    def draft_ids(self, split: Split) -> Tensor:
        if self.tensors:  # a warm start keeps its vocabulary, or the rows of its output head would mean other tokens
            return draft_ids_of(self.spec, self.tensors)
        return split.most_frequent_tokens(self.spec.draft_vocab_size)


def plan_initial_head(settings: HeadSettings, verifier: VerifierSettings, config: PreTrainedConfig) -> InitialHead:
    if not settings.init_from:
        return InitialHead(derive_spec(config, settings))
    files = read_folder(settings.init_from)
    spec, tensors = import_head(files, config)
    to_config(spec, "speculators", "float32", files.pairing)  # refuses now what could not be saved later
    if settings.aux_layers and tuple(sorted(set(settings.aux_layers))) != spec.aux_layers:
        raise UserError(f"A warm start keeps its aux layers, {list(spec.aux_layers)}. Pass head.aux_layers=null.")
    if settings.classic and not spec.is_classic:
        raise UserError("A warm start keeps its norms, and this head is not a classic one. Pass head.classic=false.")
    findings = tuple(check_files(files, verifier, config))
    return InitialHead(spec, without_shared_embeddings(tensors, verifier, config), findings)
