"""A head's acceptance and speed-up, measured in vLLM beside the verifier alone."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from draftsmith.data.prompts import read_prompt_rows
from draftsmith.engine.client import Client
from draftsmith.engine.server import Server, started
from draftsmith.engine.support import CONTEXT_THAT_FITS, TEMPLATE_FILE, image_options_note, serve_arguments
from draftsmith.errors import UserError, counted
from draftsmith.evaluation.measure import (
    acceptance_figures,
    advise,
    build_requests,
    count_acceptance,
    head_counters,
    speed_figures,
    time_passes,
)
from draftsmith.evaluation.report import Report, write_report
from draftsmith.files import BUNDLED_DATA, user_path
from draftsmith.formats.check import check_files
from draftsmith.formats.folder import HeadFiles, read_folder
from draftsmith.recipe.arguments import Count, Counts, DraftLengths, Temperature, checked


@checked
def evaluate(
    head: str | Path,
    out: str | Path,
    *,
    prompts: str | Path = "bundled:prompts",
    verifier: str | Path | None = None,
    draft_tokens: DraftLengths = (2, 3, 5),
    concurrency: Counts = (1, 8),
    repeats: Count = 3,
    max_tokens: Count = 256,
    temperature: Temperature = 0.0,
    vllm: str | Path = "vllm",
    vllm_args: Sequence[str] = (),
    url: str | None = None,
    baseline_url: str | None = None,
    trust_remote_code: bool = False,
    say: Callable[[str], None] = print,
) -> Report:
    """Write report.json, report.md and its plots to `out`, and return the first.

    One server is started for the verifier alone and one for each draft length, in turn, unless `url` and
    `baseline_url` name running ones.
    """
    if bool(url) != bool(baseline_url):
        raise UserError("Give both --url, with the head, and --baseline-url, without: acceptance alone says little.")
    files, prompt_rows, out = read_folder(head), read_prompt_rows(str(prompts)), user_path(out)
    if (out / "report.json").exists():
        raise UserError(f"{out} already holds a report. Give --out another folder.")
    out.mkdir(parents=True, exist_ok=True)
    levels, greedy = sorted(set(concurrency)), temperature == 0
    options = _request_options(files, max_tokens, temperature)
    if url:  # before anything is timed
        draft_tokens = [len(head_counters(Client(Server(url), options)).accepted_per_position)]
        if image_options := files.record.mm_processor_kwargs:
            say(image_options_note(image_options))
    else:
        settings, config = files.read_verifier(verifier, trust_remote_code=trust_remote_code)
        for finding in check_files(files, settings, config):
            say(str(finding))

    def serve(drafts: int) -> AbstractContextManager[Server]:
        if url and baseline_url:
            return nullcontext(Server(url if drafts else baseline_url))
        log = out / f"vllm-{drafts}-drafts.log"
        say(f"Starting vLLM with {f'draft length {drafts}' if drafts else 'the verifier alone'}; its log is {log}")
        template = None
        if files.record.chat_template:
            (template := out / TEMPLATE_FILE).write_text(files.record.chat_template, encoding="utf-8")
        arguments = serve_arguments(settings, files.location if drafts else None, drafts, template)
        return started(str(vllm), [*arguments, CONTEXT_THAT_FITS, *vllm_args], log)

    with serve(0) as server:
        if server.counters() is not None:
            raise server.failure("uses speculative decoding, so it cannot be the baseline. Start it without a head.")
        client, version = Client(server, options), server.version()
        requests, refused = build_requests(client, prompt_rows, levels[-1])
        if refused:
            say(f"Left out {counted(len(refused), 'prompt')} that the server refused, such as {refused[0]}")
        baseline = {}
        for level in levels:
            say(f"Timing {counted(len(requests), 'request')} without the head at concurrency {level}")
            baseline[level] = time_passes(client, requests, level, repeats)

    alone = {str(level): speed_figures(passes, requests, None, greedy) for level, passes in baseline.items()}
    report: Report = {
        "head_digest": files.digest,
        "servers_by_url": bool(url),
        "other_verifier": bool(files.pairing.verifier) and not files.is_for(verifier),
        "vllm_version": version,
        # The report can be published, and a file's name can be private.
        "prompts": "the bundled prompts" if prompts in BUNDLED_DATA else "a prompt file",
        "requests": len(requests),
        "refused_prompts": len(refused),
        "temperature": temperature,
        "max_tokens": max_tokens,
        "repeats": repeats,
        "baseline": alone,
        "heads": [],
    }
    for drafts in sorted(set(draft_tokens)):
        with serve(drafts) as server:
            client, speeds = Client(server, options), {}
            acceptance = acceptance_figures(count_acceptance(client, requests, levels[-1]), requests, drafts)
            say(f"Acceptance length {acceptance['acceptance_length']:.3f} with draft length {drafts}")
            for level in levels:
                say(f"Timing {counted(len(requests), 'request')} with draft length {drafts} at concurrency {level}")
                passes = time_passes(client, requests, level, repeats)
                speeds[str(level)] = speed_figures(passes, requests, baseline[level], greedy)
        report["heads"].append({"draft_tokens": drafts, "acceptance": acceptance, "speed": speeds})
        report["advice"] = {
            level: advise(level, alone[level], {h["draft_tokens"]: h["speed"][level] for h in report["heads"]})
            for level in alone
        }
        write_report(report, out)  # every time, so that a later server's failure loses nothing
    return report


def _request_options(files: HeadFiles, max_tokens: int, temperature: float) -> dict[str, Any]:
    """The head's template arguments go in each request, so that they hold on anyone's server."""
    # With a head, vLLM refuses a min-p, even the verifier's own.
    options = {"max_tokens": max_tokens, "temperature": temperature, "min_p": 0}
    arguments = files.record.chat_template_kwargs
    return options | ({"chat_template_kwargs": arguments} if arguments else {})
