"""Measurements on a running server: the requests, their acceptance, and their timing."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from statistics import median
from typing import Any

import numpy as np

from draftsmith.data.prompts import PromptRow, answer_in_turns
from draftsmith.data.shapes.conversation import Conversation
from draftsmith.data.shapes.logs import logged_sampling
from draftsmith.data.shapes.writing import request_body
from draftsmith.engine.client import Client, Reply
from draftsmith.engine.counters import Counters
from draftsmith.errors import UserError
from draftsmith.evaluation.advice import Figures, ratio_interval
from draftsmith.scoring.intervals import length_group, sums_by_key, total

COUNTED_BATCHES = 32
NEED_A_TOOL_PARSER = ("tool_choice", "parallel_tool_calls")
ByGroup = dict[tuple[str, str], dict[int, Counters]]  # for each category and length group, its counters by batch


@dataclass(frozen=True)
class Request:
    body: dict[str, Any]
    category: str
    conversation_id: int
    first_reply: Reply  # from the server without a head, if there is one

    @property
    def length_group(self) -> str:
        return length_group(self.first_reply.prompt_tokens)


@dataclass(frozen=True)
class Pass:
    """One timed run of all requests. Their replies come first, in order; any others only kept up the load."""

    replies: list[Reply]
    seconds: float

    @property
    def tokens_per_second(self) -> float:
        return sum(reply.output_tokens for reply in self.replies) / self.seconds

    @property
    def decoding_speed(self) -> float | None:
        """The tokens that a request gets in a second, after its first. That leaves out its own prefill."""
        decoded = [reply for reply in self.replies if reply.seconds_per_token]
        if not decoded:
            return None
        tokens = sum(reply.output_tokens - 1 for reply in decoded)
        seconds = sum(reply.seconds - reply.first_token_seconds for reply in decoded)
        return tokens / seconds


def build_requests(
    client: Client, prompt_rows: Sequence[PromptRow], concurrency: int, *, keeps_sampling: bool = False
) -> tuple[list[Request], list[str]]:
    """Answer the rows once, so that every server gets the same later turns. Returns the requests and the refusals.

    If it `keeps_sampling`, a logged request's own temperature and the like take the place of the client's.
    """
    requests = []
    refused = []

    def send(asked: dict[int, Conversation]) -> dict[int, str]:
        bodies = [_as_logged(request, prompt_rows[number], keeps_sampling) for number, request in asked.items()]
        texts = {}
        second_tries = {}
        for number, body, reply in zip(asked, bodies, client.send_all(bodies, concurrency), strict=True):
            row = prompt_rows[number]
            if not reply.error:
                requests.append(Request(body, row.category, row.conversation_id, reply))
                texts[number] = reply.text
                continue
            # Some templates refuse a later system message. Training then joins it to the first one.
            joined = asked[number].with_one_system_message()
            if joined and reply.is_refused:
                second_tries[number] = joined
            else:
                refused.append(f"{row.place}: {reply.error}")
        if second_tries:
            texts |= send(second_tries)
        return texts

    answer_in_turns(prompt_rows, send)
    if not requests:
        raise UserError(f"The server refused every prompt, such as {refused[0]}")
    return sorted(requests, key=lambda request: request.first_reply.prompt_tokens), refused


def _as_logged(request: Conversation, row: PromptRow, keeps_sampling: bool) -> dict[str, Any]:
    constraints = {name: value for name, value in request.constraints.items() if name not in NEED_A_TOOL_PARSER}
    sampling = logged_sampling(row.fields) if keeps_sampling else {}
    return request_body(request) | constraints | sampling


def count_acceptance(client: Client, requests: Sequence[Request], concurrency: int) -> ByGroup:
    """vLLM counts for the whole server, so the requests go in small batches, whose spread gives the intervals."""
    batch_of = _batch_numbers(requests)
    parts = defaultdict(list)
    for request in requests:
        group = request.category, request.length_group
        parts[group, batch_of[request.conversation_id]].append(request.body)

    by_group: ByGroup = defaultdict(dict)
    before = head_counters(client)
    for (group, batch), bodies in parts.items():
        errors = [reply.error for reply in client.send_all(bodies, concurrency) if reply.error]
        if errors:  # going on would measure this draft length on other prompts than the rest
            raise client.server.failure(f"failed a request that had been served before: {errors[0]}")
        after = head_counters(client)
        by_group[group][batch] = after - before
        before = after
    return by_group


def _batch_numbers(requests: Sequence[Request]) -> dict[int, int]:
    """Each conversation's batch. Its requests are alike, so spreading them over batches would narrow the intervals."""
    in_random_order = sorted({request.conversation_id for request in requests})  # the ids are hashes
    return {conversation: number % COUNTED_BATCHES for number, conversation in enumerate(in_random_order)}


def head_counters(client: Client) -> Counters:
    counters = client.server.counters()
    if counters is None:
        raise client.server.failure(
            "reports no speculative decoding. Start it with the head, and without --disable-log-stats."
        )
    return counters


def time_passes(client: Client, requests: Sequence[Request], concurrency: int, repeats: int) -> list[Pass]:
    count = max(len(requests), concurrency)  # requests are repeated if there are too few to fill the batch
    bodies = list(islice(cycle(request.body for request in requests), count))
    client.send_all(bodies[:concurrency], concurrency)  # warms up this batch size
    passes = []
    for _ in range(repeats):
        start = time.perf_counter()
        replies = client.send_all(bodies, concurrency)
        passes.append(Pass(replies, time.perf_counter() - start))
        if all(reply.error for reply in replies):
            raise client.server.failure(f"failed every request: {replies[0].error}")
    return passes


def acceptance_figures(by_group: ByGroup, requests: Sequence[Request], draft_tokens: int) -> Figures:
    def figures(chosen: Sequence[Request]) -> Figures:
        groups = {(request.category, request.length_group) for request in chosen}
        by_batch = sums_by_key(part for group in sorted(groups) for part in by_group[group].items())
        counters = total(by_batch.values(), draft_tokens)
        return counters.as_dict() | {
            "requests": len(chosen),
            "rates": counters.rates,
            "conditional": counters.conditional_rates,
        }

    by_category = {}
    for name in sorted({request.category for request in requests}):
        by_category[name] = figures([request for request in requests if request.category == name])
    by_prompt_length = {}
    for name in _length_groups(requests):
        by_prompt_length[name] = figures([request for request in requests if request.length_group == name])
    return figures(requests) | {"by_category": by_category, "by_prompt_length": by_prompt_length}


def speed_figures(
    passes: Sequence[Pass], requests: Sequence[Request], baseline: Sequence[Pass] | None, greedy: bool
) -> Figures:
    """`baseline` is the verifier alone at the same concurrency, or None if `passes` are its own."""
    replies = [reply for timed in passes for reply in timed.replies]
    served = [reply for reply in replies if not reply.error]
    speeds = [timed.tokens_per_second for timed in passes]
    figures: Figures = {
        "tokens_per_second": {"median": median(speeds), "min": min(speeds), "max": max(speeds)},
        "first_token_ms": _milliseconds([reply.first_token_seconds for reply in served]),
        "per_token_ms": _milliseconds([reply.seconds_per_token for reply in served]),
        "failed_requests": len(replies) - len(served),
        "per_token_ms_by_prompt_length": _per_token_ms_by_length(passes, requests),
    }
    if baseline:
        figures |= _ratio("speed_up", speeds, [timed.tokens_per_second for timed in baseline])
        figures |= _ratio("decoding_speed_up", _decoding_speeds(passes), _decoding_speeds(baseline))
    if greedy:
        figures["identical_outputs"] = _count_identical(passes, requests, baseline)
    return figures


def _per_token_ms_by_length(passes: Sequence[Pass], requests: Sequence[Request]) -> dict[str, float | None]:
    seconds: dict[str, list[float | None]] = {name: [] for name in _length_groups(requests)}
    for timed in passes:
        for request, reply in zip(requests, timed.replies, strict=False):
            seconds[request.length_group].append(reply.seconds_per_token)
    return {name: _milliseconds(times)["median"] for name, times in seconds.items()}


def _ratio(name: str, with_drafts: Sequence[float], alone: Sequence[float]) -> Figures:
    """The ratio of two servers' speeds and its interval. Both are None if either server has no speeds."""
    if not (with_drafts and alone):
        return {name: None, f"{name}_interval": None}
    interval = ratio_interval(with_drafts, alone)
    return {name: median(with_drafts) / median(alone), f"{name}_interval": list(interval) if interval else None}


def _decoding_speeds(passes: Sequence[Pass]) -> list[float]:
    """One for each pass, or none at all if a pass has no answer of more than one token."""
    speeds = [timed.decoding_speed for timed in passes if timed.decoding_speed]
    return speeds if len(speeds) == len(passes) else []


def _count_identical(passes: Sequence[Pass], requests: Sequence[Request], baseline: Sequence[Pass] | None) -> int:
    """How many replies of the first pass are the same as the verifier's without a head.

    The verifier alone is compared with another of its own runs, because batched bfloat16 is not deterministic.
    """
    if baseline:
        references = baseline[0].replies
    elif len(passes) > 1:
        references = passes[1].replies
    else:
        references = [request.first_reply for request in requests]
    identical = 0
    for reply, reference in zip(passes[0].replies[: len(requests)], references, strict=False):
        if not (reply.error or reference.error) and reply.text == reference.text:
            identical += 1
    return identical


def _length_groups(requests: Sequence[Request]) -> list[str]:
    return list(dict.fromkeys(request.length_group for request in requests))


def _milliseconds(seconds: Sequence[float | None]) -> dict[str, float | None]:
    known = [1000 * value for value in seconds if value is not None]
    if not known:
        return {"median": None, "p99": None}
    return {"median": float(np.percentile(known, 50)), "p99": float(np.percentile(known, 99))}
