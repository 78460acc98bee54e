"""How vLLM is told to serve a verifier, with a head or without."""

import json
import shlex
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from draftsmith.formats.config import Format
from draftsmith.formats.folder import TEMPLATE
from draftsmith.formats.record import Record
from draftsmith.formats.vllm import oldest_vllm
from draftsmith.recipe.schema import VerifierSettings
from draftsmith.spec import HeadSpec
from draftsmith.verifier.decoding import read_generation_config

# By default vLLM does not start where the verifier's whole context does not fit the device.
CONTEXT_THAT_FITS = "--max-model-len=-1"


def served_with(
    record: Record, spec: HeadSpec, form: Format, verifier: VerifierSettings, config: PreTrainedConfig
) -> Record:
    """The record, with what the serve line has to know of this pair."""
    return record.replace(
        oldest_vllm=oldest_vllm(spec, form, config),
        verifier_revision=verifier.revision,
        verifier_has_code=verifier.trust_remote_code or record.verifier_has_code,
        verifier_has_min_p=bool(read_generation_config(verifier, config).min_p),
    )


def serve_arguments(
    verifier: VerifierSettings, head: str | None = None, draft_tokens: int = 0, template: str | Path | None = None
) -> list[str]:
    """What follows `vllm serve`, in the form that works for every verifier and format. `template` is a file."""
    words = [verifier.reference]
    if head:
        speculative = {"model": head, "method": "eagle3", "num_speculative_tokens": draft_tokens}
        words += ["--speculative-config", json.dumps(speculative)]
    if verifier.revision and not verifier.is_local:
        words += ["--revision", verifier.revision]
    if verifier.trust_remote_code:
        words += ["--trust-remote-code"]
    if verifier.mm_processor_kwargs:
        words += ["--mm-processor-kwargs", json.dumps(verifier.mm_processor_kwargs)]
    if template:
        words += ["--chat-template", str(template)]
    return words


def serve_command(head: str, form: Format, verifier: VerifierSettings, record: Record, draft_tokens: int) -> str:
    """The line that a user is given."""
    if record.verifier_has_code:  # this is only printed: a head's files never make us run code
        verifier = verifier.model_copy(update={"trust_remote_code": True})
    template = f"{head}/{TEMPLATE}" if record.chat_template else None
    # `vllm serve HEAD` finds the verifier by itself, but only a Hub id, and only at its main revision.
    if form == "speculators" and not (verifier.is_local or verifier.revision):
        words = [head, *serve_arguments(verifier, template=template)[1:]]
    else:
        words = serve_arguments(verifier, head, draft_tokens, template)
    if record.chat_template_kwargs:
        words += ["--default-chat-template-kwargs", json.dumps(record.chat_template_kwargs)]
    if record.verifier_has_min_p:  # with a head, vLLM would refuse every sampled request
        words += ["--override-generation-config", json.dumps({"min_p": 0})]
    return shlex.join(["vllm", "serve", *words])


def image_options_note(options: dict[str, Any]) -> str:
    """For a server that we did not start. vLLM refuses these options in a request."""
    return f"Note: your servers must have been started with --mm-processor-kwargs {shlex.quote(json.dumps(options))}"
