"""`check`: the findings on a head, and with prompts the counters that vLLM would report for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from draftsmith.data.conversation import Conversation
from draftsmith.data.prompt_batches import request_batches
from draftsmith.data.prompts import Script, play, read_scripts
from draftsmith.data.rows import BadRow
from draftsmith.data.template import Template
from draftsmith.devices import default_device, out_of_memory
from draftsmith.errors import UserError
from draftsmith.formats.check import check_stored
from draftsmith.formats.convert import import_head
from draftsmith.formats.findings import Finding
from draftsmith.formats.folder import read_folder
from draftsmith.formats.tensors import from_tensors
from draftsmith.head.model import Head
from draftsmith.recipe.arguments import Count, DraftTokens, checked
from draftsmith.scoring.counters import Counters
from draftsmith.scoring.replay import record_replay
from draftsmith.verifier.capture import Verifier
from draftsmith.verifier.decoding import Decoding, greedy_decoding, read_generation_config
from draftsmith.verifier.loading import load_model


@dataclass(frozen=True)
class Verdict:
    findings: list[Finding]
    counters: Counters | None = None

    @property
    def ok(self) -> bool:
        return all(finding.level != "error" for finding in self.findings)


@checked
def check(
    head: str | Path,
    verifier: str | Path | None = None,
    *,
    tensor_parallel_size: Count = 1,
    prompts: str | Path | None = None,
    draft_tokens: DraftTokens = 3,
    max_tokens: Count = 256,
    trust_remote_code: bool = False,
) -> Verdict:
    """Say whether vLLM will serve the pair well. With `prompts`, also predict its greedy counters."""
    stored = read_folder(head)
    settings, config = stored.read_verifier(verifier, trust_remote_code=trust_remote_code)
    scripts = read_scripts(str(prompts)) if prompts else []
    verdict = Verdict(check_stored(stored, settings, config, tensor_parallel_size))
    if not (scripts and all(map(_allows_prediction, verdict.findings))):
        return verdict

    # Whatever its trainer meant by the flag, this is what vLLM will do.
    spec, tensors = import_head(stored, config, norm_output=bool(stored.config.get("norm_output")))
    template = Template(settings, config, stored.record.chat_template_kwargs, stored.record.chat_template)
    device = default_device()
    frozen = Verifier(load_model(settings, config, device), spec.aux_layers)
    if template.vision and any(script.conversation.images for script in scripts):
        frozen.check_vision(template.vision.example)
    decoding = greedy_decoding(read_generation_config(settings, config), template.tokenizer, max_tokens, draft_tokens)
    counters = _predict(from_tensors(spec, tensors).to(device), frozen, template, scripts, decoding)
    return Verdict(verdict.findings, counters)


def _allows_prediction(finding: Finding) -> bool:
    return finding.still_drafts or not (finding.level == "error" or finding.blocks_import)


@out_of_memory("answering the prompts", "Lower --max-tokens, or use shorter prompts or a larger device.")
def _predict(
    head: Head, verifier: Verifier, template: Template, scripts: Sequence[Script], decoding: Decoding
) -> Counters:
    scores: list[Counters] = []

    def refuse(number: int, problem: BadRow) -> None:
        raise UserError(f"{scripts[number].place}: {problem}") from None

    def reply(asked: dict[int, Conversation]) -> dict[int, str]:
        requests, texts = {number: (scripts[number], request) for number, request in asked.items()}, {}
        for batch in request_batches(requests, template, decoding.max_tokens, refuse):
            replay, states = record_replay(verifier, batch.prompts, batch.pixel_inputs, decoding)
            scores.extend(replay.score(head, verifier.ends, states))
            for number, answer in zip(batch.keys, replay.answers, strict=True):
                texts[number] = template.tokenizer.decode(answer.tokens[: answer.length], skip_special_tokens=True)
        return texts

    play(scripts, reply)
    return sum(scores, Counters.zero(decoding.draft_tokens))
