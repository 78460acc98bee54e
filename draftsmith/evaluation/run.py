"""`evaluate`: a head's acceptance and speed-up, measured in vLLM beside the verifier alone."""

import os
import shlex
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from draftsmith.data.prompts import read_prompts, skipped_note
from draftsmith.engine.client import Client
from draftsmith.engine.launch import started
from draftsmith.engine.server import Server
from draftsmith.engine.support import (
    CONTEXT_THAT_FITS,
    NEEDS_V2,
    TEMPLATE_FILE,
    drafting_arguments,
    media_arguments,
    media_options_note,
    ngram_arguments,
    serve_arguments,
    serve_command,
    takes_min_p,
)
from draftsmith.errors import UserError, counted
from draftsmith.evaluation.advice import Figures, advise, by_batch_size, doubt
from draftsmith.evaluation.conditions import read_conditions
from draftsmith.evaluation.measure import (
    acceptance_figures,
    build_requests,
    count_acceptance,
    head_counters,
    speed_figures,
    time_passes,
)
from draftsmith.evaluation.report import PLOTS, Report, write_report
from draftsmith.files import BUNDLED_DATA, FORMAT_VERSION, PRIVATE, refuse_to_overwrite, replacing, user_path
from draftsmith.formats.check import check_files
from draftsmith.formats.folder import HeadFiles, read_folder
from draftsmith.formats.record import RECORD
from draftsmith.recipe.arguments import Count, Counts, Domains, DraftLengths, Temperature, checked
from draftsmith.recipe.prompts import GivenPrompts, prompts_source
from draftsmith.recipe.schema import VerifierSettings
from draftsmith.recipe.secrets import without_secrets


@checked
def evaluate(
    head: str | Path,
    out: str | Path,
    *,
    prompts: GivenPrompts = "bundled:prompts",
    allowed_media_domains: Domains | None = None,
    verifier: str | Path | None = None,
    draft_tokens: DraftLengths | None = None,
    concurrency: Counts = (1, 8),
    repeats: Count = 3,
    max_tokens: Count = 256,
    temperature: Temperature | None = None,
    ngram: bool = False,
    vllm: str | Path = "vllm",
    vllm_args: Sequence[str] = (),
    url: str | None = None,
    baseline_url: str | None = None,
    hardware: str | None = None,
    trust_remote_code: bool = False,
    say: Callable[[str], None] = print,
) -> Report:
    """Write report.json, report.md and its plots to `out`, and return the first.

    One server is started for the verifier alone and one for each draft length, in turn, unless `url` and
    `baseline_url` name running ones. With `url` alone, only the acceptance is measured. The lengths are 2, 3 and 5 by
    default, and for a block head 3 and its own. With `ngram`, one more server drafts by n-gram lookup.
    """
    if baseline_url and not url:
        raise UserError("--baseline-url is the server without the head. Give the one with the head in --url.")
    if ngram and url:
        raise UserError("--ngram starts a server of its own, whose speed would say nothing beside that of --url.")
    log = say
    files = read_folder(head)
    out = user_path(out)
    source = prompts_source(prompts)
    architectures: list[str] | None
    if url:  # that server's verifier may not be readable from here
        architectures = files.pairing.architectures
    else:
        settings, config = files.read_verifier(verifier, trust_remote_code=trust_remote_code)
        architectures = config.architectures
    prompt_set = read_prompts(source, allowed_media_domains or (), architectures)
    _make_report_folder(out)
    if prompt_set.skipped:
        log(skipped_note(prompt_set.skipped))
    has_baseline = bool(baseline_url or not url)
    levels = sorted(set(concurrency)) if has_baseline else []
    options = _request_options(files, max_tokens, temperature or 0.0)
    stored_length = files.pairing.draft_tokens
    if not draft_tokens:
        draft_tokens = (2, 3, 5) if files.kind == "eagle3" else (min(3, stored_length), stored_length)

    # Check the head, or the server that has it, before anything is timed.
    if url:
        counters = head_counters(Client(Server(url), options))
        draft_tokens = [len(counters.accepted_per_position)]
        _require_same_head(Server(url), files)
        if media_arguments(files.record):
            log(media_options_note(files.record))
    else:
        for finding in check_files(files, settings, config):
            log(str(finding))
        if files.kind != "eagle3":
            log(NEEDS_V2)

    def serve(name: str, drafting: Sequence[str] = ()) -> AbstractContextManager[Server]:
        """The server that drafts with these vLLM arguments. Without any, it is the verifier alone."""
        if url:
            if baseline_url and not drafting:
                return nullcontext(Server(baseline_url))
            return nullcontext(Server(url))
        log_file = out / f"vllm-{name}-drafts.log"
        log(f"Starting vLLM with {name if drafting else 'no'} drafts; its log is {log_file}")
        arguments = serve_arguments(settings, drafting, _write_template(files, out))
        return started(str(vllm), [*arguments, CONTEXT_THAT_FITS, *vllm_args], log_file)

    with serve("0") as server:
        if has_baseline and server.counters() is not None:
            raise server.failure("uses speculative decoding, so it cannot be the baseline. Start it without a head.")
        version = Server(url).version() if url else server.version()
        if not takes_min_p(version):
            options |= {"min_p": 0}  # on every server, so that all sample alike
        client = Client(server, options)
        requests, refused = build_requests(
            client, prompt_set.rows, max(concurrency), keeps_sampling=temperature is None
        )
        if refused:
            log(f"Left out {counted(len(refused), 'prompt')} that the server refused, such as {refused[0]}")
        baseline = {}
        for level in levels:
            log(f"Timing {counted(len(requests), 'request')} without the head at concurrency {level}")
            baseline[level] = time_passes(client, requests, level, repeats)

    has_logged_temperatures = any(request.body.get("temperature", 0) != 0 for request in requests)
    greedy = not (temperature or has_logged_temperatures)

    def measure(name: str, drafts: int, drafting: Sequence[str]) -> Figures:
        with serve(name, drafting) as server:
            client = Client(server, options)
            by_group = count_acceptance(client, requests, max(concurrency))
            acceptance = acceptance_figures(by_group, requests, drafts)
            log(f"Acceptance length {acceptance['acceptance_length']:.3f} with {name} drafts")
            speeds = {}
            for level in levels:
                log(f"Timing {counted(len(requests), 'request')} with {name} drafts at concurrency {level}")
                passes = time_passes(client, requests, level, repeats)
                speed = speed_figures(passes, requests, baseline[level], greedy)
                speed["conclusive"] = not doubt(speed, acceptance["acceptance_length"])
                speed["decoding_conclusive"] = not doubt(speed, acceptance["acceptance_length"], "decoding_speed_up")
                speeds[str(level)] = speed
        return {"draft_tokens": drafts, "acceptance": acceptance, "speed": speeds}

    alone = {str(level): speed_figures(passes, requests, None, greedy) for level, passes in baseline.items()}
    report: Report = {
        "format_version": FORMAT_VERSION,
        "head_digest": files.digest,
        "servers_by_url": bool(url),
        "other_verifier": bool(files.pairing.verifier) and not files.is_for(verifier),
        "vllm_version": version,
        **read_conditions(server.log_file, [*media_arguments(files.record), CONTEXT_THAT_FITS, *vllm_args], hardware),
        # The report can be published, and a file's name can be private.
        "prompts": "the bundled prompts" if source.path in BUNDLED_DATA else "a prompt file",
        "requests": len(requests),
        "skipped_rows": len(prompt_set.skipped),
        "refused_prompts": len(refused),
        "temperature": None if has_logged_temperatures else options["temperature"],
        "max_tokens": max_tokens,
        "repeats": repeats,
        "baseline": alone,
        "heads": [],
    }
    if ngram:
        length = stored_length if stored_length in draft_tokens else min(draft_tokens)
        report["ngram"] = measure("n-gram", length, ngram_arguments(length))
    for drafts in sorted(set(draft_tokens)):
        drafting = drafting_arguments(files.location, files.kind, drafts, files.record)
        report["heads"].append(measure(str(drafts), drafts, drafting))
        report["advice"] = {level: advise(level, alone[level], report["heads"], report.get("ngram")) for level in alone}
        report["draft_tokens_by_batch_size"] = by_batch_size(report["advice"])
        if not url:
            _add_serve_lines(report, files, settings, vllm_args)
        write_report(report, out)  # every time, so that a later server's failure loses nothing
    return report


def _make_report_folder(out: Path) -> None:
    if (out / "report.json").exists():
        raise UserError(f"{out} already holds a report. Give --out another folder.")
    refuse_to_overwrite(out, ["report.md", *PLOTS], "Give --out another folder.")
    out.mkdir(parents=True, exist_ok=True)


def _write_template(files: HeadFiles, out: Path) -> Path | None:
    """A file with the head's chat template, for vLLM. None if the head uses the verifier's."""
    if not files.record.chat_template:
        return None
    template = out / f"vllm-{TEMPLATE_FILE}"
    with replacing(template, PRIVATE) as partial:
        partial.write_text(files.record.chat_template, encoding="utf-8")
    return template


def _add_serve_lines(report: Report, files: HeadFiles, verifier: VerifierSettings, vllm_args: Sequence[str]) -> None:
    """Add a serve line for each concurrency at which the head gains, and one for all batch sizes."""
    for advice in report["advice"].values():
        if advice["draft_tokens"]:
            advice["serve_command"] = _serve_line(files, verifier, [[1, 1, advice["draft_tokens"]]], vllm_args)

    ranges = report["draft_tokens_by_batch_size"]
    # vLLM has a block head draft its longest block at every batch size, and no server has been timed like that.
    is_as_timed = files.kind == "eagle3" or len(ranges) == 1
    report.pop("serve_command", None)
    if is_as_timed and any(length for _, _, length in ranges):
        report["serve_command"] = _serve_line(files, verifier, ranges, vllm_args)


def _require_same_head(server: Server, files: HeadFiles) -> None:
    """Refuse a server that shows another head. After `vllm serve HEAD`, its model's name is the head's folder."""
    models = server.models()
    for name in {*models.keys(), *models.values()}:
        is_a_head = name and os.access(Path(name) / RECORD, os.R_OK)
        if is_a_head and read_folder(name).digest not in files.equivalent_digests:
            raise UserError(f"The server serves {name}, which is not this head. Evaluate that one, or serve this one.")


def _serve_line(
    files: HeadFiles, verifier: VerifierSettings, ranges: Sequence[Sequence[int]], vllm_args: Sequence[str]
) -> str:
    longest = max(length for _, _, length in ranges)
    varying_ranges = ranges if len(ranges) > 1 else ()
    line = serve_command(files.location, verifier, files.record, longest, files.kind, varying_ranges)
    return f"{line} {shlex.join([CONTEXT_THAT_FITS, *without_secrets(vllm_args)])}"


def _request_options(files: HeadFiles, max_tokens: int, temperature: float) -> dict[str, Any]:
    """The head's template arguments go in each request, so that they hold on anyone's server."""
    options: dict[str, Any] = {"max_tokens": max_tokens, "temperature": temperature}
    if files.record.chat_template_kwargs:
        options["chat_template_kwargs"] = files.record.chat_template_kwargs
    return options
