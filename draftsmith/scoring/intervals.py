"""95% intervals: how far a figure could move on other conversations of the same kind.

An acceptance length is 1 + accepted drafts / rounds, a ratio of two sums. The rounds of one conversation are far from
independent, so the unit is the conversation, and the ratio's error comes from the delta method.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import NormalDist
from typing import NamedTuple, TypeVar

from draftsmith.engine.counters import Counters, Interval

Key = TypeVar("Key")

FEWEST_CONVERSATIONS = 3
LENGTH_BOUNDS = (128, 512, 2048, 8192, 32768)


class Tally(NamedTuple):
    """What one conversation adds to an acceptance length."""

    rounds: int
    accepted: int

    @classmethod
    def of(cls, counters: Counters) -> "Tally":
        return cls(counters.drafts, sum(counters.accepted_per_position))


def length_group(prompt_tokens: int) -> str:
    """The name under which prompts of about this length are counted together."""
    for bound in LENGTH_BOUNDS:
        if prompt_tokens <= bound:
            return f"up to {bound:,}"
    return f"over {LENGTH_BOUNDS[-1]:,}"


def sums_by_key(parts: Iterable[tuple[Key, Counters]]) -> dict[Key, Counters]:
    sums: dict[Key, Counters] = {}
    for key, counters in parts:
        sums[key] = sums[key] + counters if key in sums else counters
    return sums


def total(by_conversation: Iterable[Counters], draft_tokens: int, temperature: float | None = None) -> Counters:
    """The sum of the conversations' counters, with the interval of its acceptance length."""
    by_conversation = list(by_conversation)
    summed = sum(by_conversation, Counters.zero(draft_tokens, temperature))
    tallies = [Tally.of(counters) for counters in by_conversation]
    interval = _around(summed.acceptance_length, _errors(tallies))
    if interval:  # an acceptance length lies between 1 and 1 + draft_tokens
        low, high = interval
        interval = (max(low, 1.0), min(high, 1.0 + draft_tokens))
    return replace(summed, interval=interval)


def paired_difference(first: Sequence[Tally], second: Sequence[Tally]) -> Interval | None:
    """The interval of the first acceptance length minus the second, on the same conversations in the same order.

    One that is hard for one head is usually hard for the other, and pairing cancels that.
    """
    errors = [ours - theirs for ours, theirs in zip(_errors(first), _errors(second), strict=True)]
    return _around(_ratio(first) - _ratio(second), errors)


def t_quantile(degrees: int) -> float:
    """The 97.5% point of Student's t, by its series in 1 / degrees. From 2 degrees on, it is within 1%."""
    terms = NormalDist().inv_cdf(0.975), 2.3723, 2.8225, 2.5558, 1.5895
    return sum(term / degrees**power for power, term in enumerate(terms))


def _ratio(tallies: Sequence[Tally]) -> float:
    """The accepted drafts per round."""
    return sum(tally.accepted for tally in tallies) / _rounds(tallies)


def _rounds(tallies: Sequence[Tally]) -> int:
    """At least 1, because it is a divisor."""
    return max(sum(tally.rounds for tally in tallies), 1)


def _errors(tallies: Sequence[Tally]) -> list[float]:
    """Each conversation's contribution to the error of the ratio, by the delta method."""
    ratio = _ratio(tallies)
    rounds = _rounds(tallies)
    return [(tally.accepted - ratio * tally.rounds) / rounds for tally in tallies]


def _around(value: float, errors: Sequence[float]) -> Interval | None:
    count = len(errors)
    if count < FEWEST_CONVERSATIONS:
        return None
    margin = t_quantile(count - 1) * math.sqrt(count / (count - 1) * math.fsum(error**2 for error in errors))
    return value - margin, value + margin
