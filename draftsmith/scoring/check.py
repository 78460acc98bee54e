"""`check`: the findings on a head, and with prompts the counters that vLLM would report for it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from draftsmith.data.prompts import Prompts, read_prompts
from draftsmith.engine.counters import Counters
from draftsmith.engine.support import Finding
from draftsmith.errors import UserError, counted
from draftsmith.files import user_path
from draftsmith.formats.check import check_files
from draftsmith.formats.convert import findings_in_sglang
from draftsmith.formats.folder import read_folder
from draftsmith.recipe.arguments import Count, Domains, OneOrMoreLengths, Temperature, checked
from draftsmith.recipe.prompts import GivenPrompts, prompts_source
from draftsmith.scoring.diagnosis import claim_folder, write_diagnosis
from draftsmith.scoring.misses import Prediction
from draftsmith.scoring.predict import Predictor, allows_prediction
from draftsmith.verifier.answers import Decoding

VLLM_ONLY = ("engine", "architecture", "aux layers", "KV shape", "embeddings")


@dataclass(frozen=True)
class CheckResult:
    findings: list[Finding]
    counters: Counters | None = None  # at the first of the draft lengths
    predictions: list[Prediction] = field(default_factory=list, compare=False)  # one for each draft length
    skipped: list[str] = field(default_factory=list)  # each unusable row of the prompts, with the reason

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
    prompts: GivenPrompts | None = None,
    allowed_media_domains: Domains | None = None,
    draft_tokens: OneOrMoreLengths | None = None,
    max_tokens: Count = 256,
    temperature: Temperature = 0.0,
    out: str | Path | None = None,
    trust_remote_code: bool = False,
) -> CheckResult:
    """Say whether the engine will serve the pair well. With `prompts`, also predict vLLM's counters.

    `draft_tokens` is one length or several. By default it is the length that the head is served with.
    `out` is a folder for each prompt's figures, and for a page that shows where the drafts miss.
    """
    if out and prompts is None:
        raise UserError("--out is for the answers to some prompts. Give them with --prompts FILE.")
    files = read_folder(head)
    if files.other_kind:
        return CheckResult([files.other_kind.finding])
    settings, config = files.read_verifier(verifier, trust_remote_code=trust_remote_code)
    prompt_rows = None
    if prompts is not None:
        prompt_rows = read_prompts(prompts_source(prompts), allowed_media_domains or (), config.architectures)
    findings = check_files(files, settings, config, tensor_parallel_size)
    if engine == "sglang":
        # What vLLM makes of the verifier's class and of the config's keys does not matter there.
        shared = [finding for finding in findings if finding.blocks_import or finding.topic not in VLLM_ONLY]
        findings = findings_in_sglang(files, settings, config) + shared
    if not prompt_rows or not all(allows_prediction(finding) for finding in findings):
        return CheckResult(findings)
    if out:
        claim_folder(user_path(out))

    draft_tokens = draft_tokens or files.pairing.draft_tokens
    lengths = [draft_tokens] if isinstance(draft_tokens, int) else list(dict.fromkeys(draft_tokens))
    predictor = Predictor.load(
        [files], settings, config, lengths=lengths, max_tokens=max_tokens, temperature=temperature
    )
    (predictions,) = predictor.predict(prompt_rows)
    if out:
        method = _method(str(head), predictor.decoding, prompt_rows)
        write_diagnosis(user_path(out), predictions, predictor.template.tokenizer, method)
    return CheckResult(findings, predictions[0].overall.counters, predictions, prompt_rows.skipped)


def _method(head: str, decoding: Decoding, prompts: Prompts) -> str:
    """The sentence on the page that says what was scored, and on which answers."""
    how = f"sampled at temperature {decoding.temperature}" if decoding.temperature else "greedy"
    skipped = ""
    if prompts.skipped:
        skipped = f" {counted(len(prompts.skipped), 'row')} of the prompts could not be used."
    answers = f"the verifier's own answers, {how}, of at most {decoding.max_tokens:,} tokens"
    return f"The drafts of {head}, counted as vLLM would count them on {answers}.{skipped}"
