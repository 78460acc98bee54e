"""A head's acceptance and speed-up, measured in vLLM beside the verifier alone, and the advice that follows."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from draftsmith.data.chat.conversation import Conversation, request_body
from draftsmith.data.prompts import PromptRow, answer_in_turns, read_prompt_rows
from draftsmith.engine.client import Client, Reply
from draftsmith.engine.counters import Counters
from draftsmith.engine.server import Server, started
from draftsmith.engine.support import (
    CONTEXT_THAT_FITS,
    NEEDS_V2,
    TEMPLATE_FILE,
    media_arguments,
    media_options_note,
    serve_arguments,
    takes_min_p,
)
from draftsmith.errors import UserError, counted
from draftsmith.evaluation.report import Report, write_report
from draftsmith.files import BUNDLED_DATA, user_path
from draftsmith.formats.check import check_files
from draftsmith.formats.folder import HeadFiles, read_folder
from draftsmith.recipe.arguments import Count, Counts, Domains, DraftLengths, Temperature, checked

LENGTH_BOUNDS = (128, 512, 2048, 8192, 32768)
Figures = dict[str, Any]


@checked
def evaluate(
    head: str | Path,
    out: str | Path,
    *,
    prompts: str | Path = "bundled:prompts",
    allowed_media_domains: Domains | None = None,
    verifier: str | Path | None = None,
    draft_tokens: DraftLengths | None = None,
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
    `baseline_url` name running ones. The lengths are 2, 3 and 5 by default, and for a block head 3 and its own.
    """
    if bool(url) != bool(baseline_url):
        raise UserError("Give both --url, with the head, and --baseline-url, without: acceptance alone says little.")
    files, out = read_folder(head), user_path(out)
    prompt_rows = read_prompt_rows(str(prompts), allowed_media_domains or ())
    if (out / "report.json").exists():
        raise UserError(f"{out} already holds a report. Give --out another folder.")
    out.mkdir(parents=True, exist_ok=True)
    levels, greedy = sorted(set(concurrency)), temperature == 0
    options = _request_options(files, max_tokens, temperature)
    own_length = files.pairing.draft_tokens
    draft_tokens = draft_tokens or ((2, 3, 5) if files.kind == "eagle3" else (min(3, own_length), own_length))
    if url:  # before anything is timed
        draft_tokens = [len(head_counters(Client(Server(url), options)).accepted_per_position)]
        if media_arguments(files.record):
            say(media_options_note(files.record))
    else:
        settings, config = files.read_verifier(verifier, trust_remote_code=trust_remote_code)
        for finding in check_files(files, settings, config):
            say(str(finding))
        if files.kind != "eagle3":
            say(NEEDS_V2)

    def serve(drafts: int) -> AbstractContextManager[Server]:
        if url and baseline_url:
            return nullcontext(Server(url if drafts else baseline_url))
        log = out / f"vllm-{drafts}-drafts.log"
        say(f"Starting vLLM with {f'draft length {drafts}' if drafts else 'the verifier alone'}; its log is {log}")
        template = None
        if files.record.chat_template:
            (template := out / TEMPLATE_FILE).write_text(files.record.chat_template, encoding="utf-8")
        arguments = serve_arguments(settings, files.location if drafts else None, drafts, template, files.kind)
        return started(str(vllm), [*arguments, CONTEXT_THAT_FITS, *vllm_args], log)

    with serve(0) as server:
        if server.counters() is not None:
            raise server.failure("uses speculative decoding, so it cannot be the baseline. Start it without a head.")
        version = server.version()
        if not takes_min_p(Server(url).version() if url else version):
            options |= {"min_p": 0}  # on every server, so that all sample alike
        client = Client(server, options)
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
    options = {"max_tokens": max_tokens, "temperature": temperature}
    arguments = files.record.chat_template_kwargs
    return options | ({"chat_template_kwargs": arguments} if arguments else {})


@dataclass(frozen=True)
class Request:
    body: dict[str, Any]
    category: str
    first_reply: Reply  # from the server without a head

    @property
    def length_group(self) -> str:
        bound = next((bound for bound in LENGTH_BOUNDS if self.first_reply.prompt_tokens <= bound), None)
        return f"up to {bound:,}" if bound else f"over {LENGTH_BOUNDS[-1]:,}"


@dataclass(frozen=True)
class Pass:
    """One timed run of all requests. Their replies come first, in order; any others only kept up the load."""

    replies: list[Reply]
    seconds: float

    @property
    def tokens_per_second(self) -> float:
        return sum(reply.output_tokens for reply in self.replies) / self.seconds


def build_requests(
    client: Client, prompt_rows: Sequence[PromptRow], concurrency: int
) -> tuple[list[Request], list[str]]:
    """Answer the rows once, so that every server gets the same later turns. Returns the requests and the refusals."""
    requests, refused = [], []

    def send(asked: dict[int, Conversation]) -> dict[int, str]:
        bodies, texts = [request_body(request) for request in asked.values()], {}
        for number, body, reply in zip(asked, bodies, client.send_all(bodies, concurrency), strict=True):
            if reply.error:
                refused.append(f"{prompt_rows[number].place}: {reply.error}")
            else:
                requests.append(Request(body, prompt_rows[number].category, reply))
                texts[number] = reply.text
        return texts

    answer_in_turns(prompt_rows, send)
    if not requests:
        raise UserError(f"The server refused every prompt, such as {refused[0]}")
    return sorted(requests, key=lambda request: request.first_reply.prompt_tokens), refused


def count_acceptance(client: Client, requests: Sequence[Request], concurrency: int) -> dict[tuple[str, str], Counters]:
    """The counters of each (category, length group). vLLM counts for the whole server, so groups go one by one."""
    groups = defaultdict(list)
    for request in requests:
        groups[request.category, request.length_group].append(request.body)
    counted, before = {}, head_counters(client)
    for group, bodies in groups.items():
        # A failed request would leave this draft length with other prompts than the rest.
        if errors := [reply.error for reply in client.send_all(bodies, concurrency) if reply.error]:
            raise client.server.failure(f"failed a request that the verifier alone had served: {errors[0]}")
        after = head_counters(client)
        counted[group], before = after - before, after
    return counted


def head_counters(client: Client) -> Counters:
    if (counters := client.server.counters()) is None:
        raise client.server.failure(
            "reports no speculative decoding. Start it with the head, and without --disable-log-stats."
        )
    return counters


def time_passes(client: Client, requests: Sequence[Request], concurrency: int, repeats: int) -> list[Pass]:
    bodies = list(islice(cycle(request.body for request in requests), max(len(requests), concurrency)))
    client.send_all(bodies[:concurrency], concurrency)  # warms up this batch size
    passes = []
    for _ in range(repeats):
        start = time.perf_counter()
        replies = client.send_all(bodies, concurrency)
        passes.append(Pass(replies, time.perf_counter() - start))
        if all(reply.error for reply in replies):
            raise client.server.failure(f"failed every request: {replies[0].error}")
    return passes


def acceptance_figures(
    by_group: dict[tuple[str, str], Counters], requests: Sequence[Request], draft_tokens: int
) -> Figures:
    def figures(chosen: Sequence[Request]) -> Figures:
        groups = {(request.category, request.length_group) for request in chosen}
        total = sum((by_group[group] for group in groups), Counters.zero(draft_tokens))
        return total.as_dict() | {"requests": len(chosen), "rates": total.rates, "conditional": total.conditional_rates}

    categories = sorted({request.category for request in requests})
    return figures(requests) | {
        "by_category": {name: figures([r for r in requests if r.category == name]) for name in categories},
        "by_prompt_length": {
            name: figures([r for r in requests if r.length_group == name]) for name in _groups(requests)
        },
    }


def speed_figures(
    passes: Sequence[Pass], requests: Sequence[Request], baseline: Sequence[Pass] | None, greedy: bool
) -> Figures:
    """`baseline` is the verifier alone at the same concurrency, or None if `passes` are its own."""
    replies = [reply for one in passes for reply in one.replies]
    served = [reply for reply in replies if not reply.error]
    speeds = [one.tokens_per_second for one in passes]
    figures: Figures = {
        "tokens_per_second": {"median": median(speeds), "min": min(speeds), "max": max(speeds)},
        "first_token_ms": _milliseconds([reply.first_token_seconds for reply in served]),
        "per_token_ms": _milliseconds([reply.seconds_per_token for reply in served]),
        "failed_requests": len(replies) - len(served),
        "per_token_ms_by_prompt_length": {},
    }
    for name in _groups(requests):
        pairs = (pair for one in passes for pair in zip(requests, one.replies, strict=False))
        times = [reply.seconds_per_token for request, reply in pairs if request.length_group == name]
        figures["per_token_ms_by_prompt_length"][name] = _milliseconds(times)["median"]
    if baseline:
        figures["speed_up"] = median(speeds) / median(one.tokens_per_second for one in baseline)
    if greedy:
        # The verifier alone is compared with another of its own runs: batched bfloat16 is not deterministic.
        own = passes[1].replies if len(passes) > 1 else [request.first_reply for request in requests]
        other = baseline[0].replies if baseline else own
        figures["identical_outputs"] = sum(map(_same, passes[0].replies[: len(requests)], other))
    return figures


def advise(concurrency: str, alone: Figures, with_head: dict[int, Figures]) -> Figures:
    """The draft length to serve with at one concurrency: 0 if the head does not pay."""
    best = max(with_head, key=lambda draft_tokens: with_head[draft_tokens]["speed_up"])
    theirs, ours, ratio = alone["tokens_per_second"], with_head[best]["tokens_per_second"], with_head[best]["speed_up"]
    if ratio > 1:
        text = f"use draft length {best}, which is {ratio:.2f} times as fast as the verifier alone."
    else:
        text = f"the head makes serving SLOWER: {ratio:.2f} times the speed at best (draft length {best})."
        text += " Leave it out."
    if ours["min"] <= theirs["max"] and theirs["min"] <= ours["max"]:
        text += " The difference is within the spread of the repeats."
    if failed := alone["failed_requests"] + with_head[best]["failed_requests"]:
        text += f" Do not rely on this: {counted(failed, 'request')} failed."
    return {"draft_tokens": best if ratio > 1 else 0, "text": f"At concurrency {concurrency}, {text}"}


def _groups(requests: Sequence[Request]) -> list[str]:
    return list(dict.fromkeys(request.length_group for request in requests))


def _same(one: Reply, other: Reply) -> bool:
    return not (one.error or other.error) and one.text == other.text


def _milliseconds(seconds: Sequence[float | None]) -> dict[str, float | None]:
    known = [1000 * value for value in seconds if value is not None]
    return {name: float(np.percentile(known, q)) if known else None for name, q in (("median", 50), ("p99", 99))}
