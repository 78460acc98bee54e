"""`check`: the findings on a head, and with prompts the counters that vLLM would report for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from draftsmith.data.chat.conversation import Conversation
from draftsmith.data.chat.template import Template, load_template
from draftsmith.data.prompts import PromptRow, answer_in_turns, read_prompt_rows, request_batches
from draftsmith.data.read.rows import BadRow
from draftsmith.devices import default_device, out_of_memory
from draftsmith.engine.counters import Counters
from draftsmith.engine.support import Finding
from draftsmith.errors import UserError
from draftsmith.formats.check import check_files
from draftsmith.formats.convert import findings_in_sglang, import_head, with_output_head
from draftsmith.formats.folder import read_folder
from draftsmith.formats.tensors import from_tensors
from draftsmith.heads.base import Head
from draftsmith.pretrained import read_generation_config
from draftsmith.recipe.arguments import DEFAULT_DRAFT_TOKENS, Count, Domains, DraftTokens, checked
from draftsmith.scoring.replay import answer_and_capture
from draftsmith.verifier.answers import Decoding, greedy_decoding
from draftsmith.verifier.sources import HookSource, StateSource

VLLM_ONLY = ("engine", "architecture", "aux layers", "KV shape", "embeddings")


@dataclass(frozen=True)
class Verdict:
    """The result of `check`."""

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
    engine: Literal["vllm", "sglang"] = "vllm",
    tensor_parallel_size: Count = 1,
    prompts: str | Path | None = None,
    allowed_media_domains: Domains | None = None,
    draft_tokens: DraftTokens | None = None,
    max_tokens: Count = 256,
    trust_remote_code: bool = False,
) -> Verdict:
    """Say whether the engine will serve the pair well. With `prompts`, also predict vLLM's greedy counters.

    `draft_tokens` is 3 by default, and for a block head the length that it is served with.
    """
    files = read_folder(head)
    settings, config = files.read_verifier(verifier, trust_remote_code=trust_remote_code)
    prompt_rows = read_prompt_rows(str(prompts), allowed_media_domains or ()) if prompts else []
    verdict = Verdict(check_files(files, settings, config, tensor_parallel_size))
    if engine == "sglang":
        # What vLLM makes of the verifier's class and of the config's keys does not matter there.
        shared = [finding for finding in verdict.findings if finding.blocks_import or finding.topic not in VLLM_ONLY]
        verdict = Verdict(findings_in_sglang(files, settings, config) + shared)
    if not (prompt_rows and all(map(_allows_prediction, verdict.findings))):
        return verdict

    # vLLM obeys the config's `norm_output`, whatever the head's trainer meant by it.
    is_eagle3 = files.kind == "eagle3"
    spec, tensors = import_head(files, config, norm_output=bool(files.config.get("norm_output")) if is_eagle3 else None)
    tensors = with_output_head(tensors, settings, config)
    draft_tokens = draft_tokens or (DEFAULT_DRAFT_TOKENS if is_eagle3 else files.pairing.draft_tokens)
    template = load_template(settings, config, files.record.chat_template_kwargs, files.record.chat_template)
    source = HookSource(settings, config, aux_layers=spec.aux_layers, vision=template.vision, device=default_device())
    source.load(media_kinds={media.kind for row in prompt_rows for media in row.conversation.media})
    decoding = greedy_decoding(read_generation_config(settings, config), template.tokenizer, max_tokens, draft_tokens)
    counters = _predict(from_tensors(spec, tensors).to(source.device), source, template, prompt_rows, decoding)
    return Verdict(verdict.findings, counters)


def _allows_prediction(finding: Finding) -> bool:
    return finding.still_drafts or not (finding.level == "error" or finding.blocks_import)


@out_of_memory("answering the prompts", "Lower --max-tokens, or use shorter prompts or a larger device.")
def _predict(
    head: Head, source: StateSource, template: Template, prompt_rows: Sequence[PromptRow], decoding: Decoding
) -> Counters:
    scores: list[Counters] = []

    def refuse(number: int, problem: BadRow) -> None:
        raise UserError(f"{prompt_rows[number].place}: {problem}") from None

    def reply(asked: dict[int, Conversation]) -> dict[int, str]:
        texts = {}
        for batch in request_batches(asked, template, decoding.max_tokens, refuse):
            replay, states = answer_and_capture(source, batch, decoding)
            scores.extend(replay.score(head, source.io, states))
            for number, answer in zip(batch.keys, replay.answers, strict=True):
                texts[number] = template.tokenizer.decode(answer.tokens[: answer.length], skip_special_tokens=True)
        return texts

    answer_in_turns(prompt_rows, reply)
    return sum(scores, Counters.zero(decoding.draft_tokens))
