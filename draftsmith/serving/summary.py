"""Measurements -> the figures and the advice of report.json."""

from collections.abc import Sequence
from statistics import median
from typing import Any

import numpy as np

from draftsmith.errors import counted
from draftsmith.scoring.counters import Counters
from draftsmith.serving.client import Reply
from draftsmith.serving.measure import Pass, Request

Figures = dict[str, Any]


def acceptance(by_group: dict[tuple[str, str], Counters], requests: Sequence[Request], draft_tokens: int) -> Figures:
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


def speed(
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
        text = (
            f"the head makes serving SLOWER: {ratio:.2f} times the speed at best (draft length {best}). Leave it out."
        )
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
