"""A server at a URL must show that it runs the verifier, before its answers or states are stored.

The real name of its model is enough if that is unambiguous. Otherwise the verifier runs here, on the CPU, for a few
tokens, and the results are compared.
"""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import torch
from huggingface_hub import model_info
from transformers import PreTrainedConfig, PreTrainedModel

from draftsmith.batch.fast_paths import relative_error
from draftsmith.batch.packs import Sample, build_pack
from draftsmith.data.chat.template import Template
from draftsmith.data.media.reading import shape_of
from draftsmith.data.read.rows import BadRow
from draftsmith.data.shapes.conversation import Conversation
from draftsmith.devices import host_bytes
from draftsmith.downloads import UNLOADABLE
from draftsmith.engine.capture import LAYERS_ALIAS, WRONG_SERVER, capture, continuation, layers_alias
from draftsmith.engine.chat import Written
from draftsmith.engine.pool import ServerPool
from draftsmith.engine.server import Server
from draftsmith.engine.support import media_arguments
from draftsmith.errors import UserError
from draftsmith.progress import Log
from draftsmith.recipe.schema import VerifierSettings
from draftsmith.verifier.config import checkpoint_dtype
from draftsmith.verifier.hooks import hook_verifier
from draftsmith.verifier.identity import weights_digest
from draftsmith.verifier.loading import load_model, parameter_count

# Random tokens, because any two models agree on what follows a sensible text.
PROBES = torch.randint(40, 240, (8, 16), generator=torch.Generator().manual_seed(0)).tolist()
PROBE_ANSWER_TOKENS = 4
LOGPROB_TOLERANCE = 0.05  # of the mean difference, in standard deviations of the logits
STATE_TOLERANCE = 0.1
USABLE_MEMORY = 0.75


@dataclass
class ServerProof:
    verifier: VerifierSettings
    config: PreTrainedConfig
    pool: ServerPool
    log: Log

    def models(self, layers: Sequence[int] = ()) -> dict[str, str]:
        """For each server's URL, its name for the verifier. A server of states must also give those of `layers`."""
        proven = {}
        for server in self.pool.models:
            roots = server.models()
            proven[server.url] = self._model_by_name(server, roots) or self._model_by_computing(server, roots)
            if layers and layers_alias(layers) not in roots:
                self._require_layers(server, proven[server.url], layers, roots)
        return proven

    def _model_by_name(self, server: Server, roots: dict[str, str]) -> str | None:
        for model, root in roots.items():
            if not self._is_the_verifier(root):
                continue
            names_its_commit = self.verifier.commit in roots
            if names_its_commit or not self._is_in_doubt(server, root):
                return model
        return None

    def _is_the_verifier(self, root: str) -> bool:
        verifier = self.verifier
        snapshot = f"models--{verifier.name.replace('/', '--')}/snapshots/{verifier.commit}"
        if root.rstrip("/") == verifier.reference or root.rstrip("/").endswith(snapshot):
            return True
        with suppress(UserError, OSError):
            if Path(root).is_absolute() and Path(root).is_dir():
                return weights_digest(VerifierSettings(name=root)) == weights_digest(verifier)
        return False

    def _is_in_doubt(self, server: Server, root: str) -> bool:
        """The weights under a name may have changed since the server started, and a Hub id tells no revision."""
        verifier = self.verifier
        started = server.start_time()
        if root != verifier.name or verifier.is_local:
            if not started:
                return False
            return any(file.stat().st_ctime > started for file in Path(root).glob("*.*"))
        if started:
            with suppress(*UNLOADABLE):
                pushed = model_info(verifier.name, revision=verifier.commit).last_modified
                if pushed and pushed.timestamp() > started:
                    return True
        return bool(verifier.revision)

    @torch.no_grad()
    def _model_by_computing(self, server: Server, roots: dict[str, str]) -> str:
        model, root = next(iter(roots.items()))
        problem = f"The server at {server.url} runs '{root[:200]}', and has not shown that it is {self.verifier.name}"
        fix = f"Start a server anew under the name {self.verifier.reference}, or set verifier.name to this one's model."
        if not self._fits_memory:
            commit = self.verifier.commit
            if commit:
                flags = f"--revision {commit} --served-model-name {self.verifier.name} {commit}"
                fix = f"Start a server of {self.verifier.name} with {flags}"
            raise UserError(f"{problem}, which is too large to compare with it here.\n{fix}")
        errors = []
        for probe in PROBES:
            try:
                ask = partial(continuation, model=model, input_ids=probe, tokens=PROBE_ANSWER_TOKENS)
                written, server_logprobs = self.pool.only(server).retried(ask)
            except BadRow:
                written = []
            if not written or max(written) >= self.config.get_text_config().vocab_size:
                raise UserError(f"{problem}: it gives no log-probabilities of that model's tokens.\n{fix}")
            logits = self._model(input_ids=torch.tensor([probe + written[:-1]])).logits[0, len(probe) - 1 :].float()
            logprobs = logits.log_softmax(-1)[range(len(written)), written]
            errors.append((logprobs - torch.tensor(server_logprobs)).abs() / logits.std(-1))
        if not torch.cat(errors).mean() <= LOGPROB_TOLERANCE:
            raise UserError(f"{problem}: it computes other probabilities.\n{fix}")
        return model

    def _require_layers(self, server: Server, model: str, layers: Sequence[int], roots: dict[str, str]) -> None:
        """Each state must be nearer to its own layer's than to any other's."""
        problem = f"The server at {server.url} has not shown that it gives the states of the layers {list(layers)}."
        names_other_layers = any(name.startswith(LAYERS_ALIAS) for name in roots)
        if names_other_layers or not self._fits_memory:
            raise UserError(f"{problem}\n{WRONG_SERVER}")
        probe = PROBES[0]
        try:
            ask = partial(capture, model=model, input_ids=probe, media=(), sampling={"max_tokens": 1})
            served = self.pool.only(server).retried(ask).states  # [T, layers, H]
        except BadRow as failure:
            raise UserError(f"{problem} Its reply: {failure}\n{WRONG_SERVER}") from None
        every_layer = range(self.config.get_text_config().num_hidden_layers + 1)
        states = hook_verifier(self._model, every_layer).capture(build_pack([Sample(probe, [(1, len(probe))])]))
        local = states.aux.unflatten(1, (len(every_layer), -1))  # [T, every layer, H]
        if served.shape != local[:, list(layers)].shape:
            raise UserError(f"{problem} It gives {served.shape[1]} states of width {served.shape[2]}.\n{WRONG_SERVER}")
        for slot, layer in enumerate(layers):
            errors = [relative_error(served[:, slot], local[:, other]) for other in every_layer]
            if not errors[layer] <= min(STATE_TOLERANCE, *errors):
                raise UserError(f"{problem} It has another model or other layers.\n{WRONG_SERVER}")

    @property
    def _dtype(self) -> str:
        return "float32" if checkpoint_dtype(self.config) == torch.float32 else "bfloat16"

    @cached_property
    def _fits_memory(self) -> bool:
        size = parameter_count(self.verifier, self.config) * getattr(torch, self._dtype).itemsize
        return size <= USABLE_MEMORY * host_bytes()

    @cached_property
    def _model(self) -> PreTrainedModel:
        self.log(f"Loading {self.verifier.name} on the CPU, to compare it with what the server computes")
        settings = self.verifier.model_copy(update={"dtype": self._dtype, "dequantize": True})
        return load_model(settings, self.config, torch.device("cpu"))


class MediaProof:
    """A server's options for images and videos are no part of a request, but show in the tokens that it gives them.

    Decoding takes time, so a request is compared only if its media have more or fewer tokens than any before.
    """

    def __init__(self, verifier: VerifierSettings, template: Template) -> None:
        self.verifier = verifier
        self.template = template
        self.proven = range(0)  # from the fewest to the most media tokens of a request that has matched

    def require_same_size(self, request: Conversation, written: Written) -> None:
        vision = self.template.vision
        if not (vision and request.media and written.prompt_ids):
            return
        on_server = self._media_tokens(written.prompt_ids)
        if on_server in self.proven:
            return
        in_training = 0
        for media in request.media:
            in_training += self._media_tokens(vision.token_ids(shape_of(vision.decode(media))))
        if in_training != on_server:
            problem = f"The server at {written.server_url} gives a request's media {on_server:,} tokens"
            problem += f", and training {in_training:,}."
            options = shlex.join(media_arguments(self.verifier)) or "no --mm-processor-kwargs or --media-io-kwargs"
            raise UserError(f"{problem}\nStart it with {options}, or give its options in the recipe's `verifier`.")
        counts = [on_server]
        if self.proven:
            counts += [self.proven[0], self.proven[-1]]
        self.proven = range(min(counts), max(counts) + 1)

    def _media_tokens(self, input_ids: list[int]) -> int:
        return sum(input_ids.count(placeholder) for placeholder in self.template.media_ids)
