"""What the timings allow one to say: a speed-up counts only where it stands out from the noise."""

import math
from collections.abc import Sequence
from statistics import median, variance
from typing import Any

from draftsmith.engine.counters import Interval
from draftsmith.errors import counted
from draftsmith.scoring.intervals import t_quantile

Figures = dict[str, Any]
LEAST_MARGIN = 0.02  # repeats run back to back, and so cannot show how much two starts of a server differ


def ratio_interval(with_head: Sequence[float], alone: Sequence[float]) -> Interval | None:
    """The 95% interval of the ratio of two servers' speeds, from equally many repeats of each."""
    repeats = len(alone)
    if repeats < 2:
        return None
    spread = sum(variance(map(math.log, speeds)) for speeds in (with_head, alone))
    margin = max(t_quantile(2 * repeats - 2) * math.sqrt(spread / repeats), LEAST_MARGIN)
    ratio = median(with_head) / median(alone)
    return ratio * math.exp(-margin), ratio * math.exp(margin)


def doubt(speed: Figures, acceptance_length: float, figure: str = "speed_up") -> str | None:
    """Why a measured speed-up says nothing, if that is so. `figure` names it in `speed`."""
    interval = speed[f"{figure}_interval"]
    if not interval:
        return "one repeat cannot tell a difference from noise. Use --repeats 3 or more."
    if interval[0] <= 1 <= interval[1]:
        return "the difference is within the noise of the repeats. More --repeats or more prompts would narrow that."
    if speed[figure] > acceptance_length:
        return (
            f"a head with an acceptance length of {acceptance_length:.2f} cannot gain as much as was timed, so the "
            "machine's speed has changed. Run it again on a quiet machine."
        )
    return None


def advise(concurrency: str, alone: Figures, heads: Sequence[Figures], ngram: Figures | None = None) -> Figures:
    """The draft length to serve with at one concurrency. It is 0 unless a head is known to pay."""
    speeds = {head["draft_tokens"]: head["speed"][concurrency] for head in heads}
    doubts = {
        head["draft_tokens"]: doubt(head["speed"][concurrency], head["acceptance"]["acceptance_length"])
        for head in heads
    }
    gains = [length for length in speeds if not doubts[length] and speeds[length]["speed_up"] > 1]
    unclear = [length for length in speeds if doubts[length]]
    best = max(gains or unclear or speeds, key=lambda length: speeds[length]["speed_up"])
    ratio = speeds[best]["speed_up"]
    if gains:
        low, high = speeds[best]["speed_up_interval"]
        text = f"use draft length {best}, which is {ratio:.2f} times as fast as the verifier alone"
        text += f" (95% interval {low:.2f} to {high:.2f})."
        close = [str(length) for length in gains if length != best and speeds[length]["speed_up_interval"][1] >= ratio]
        if close:
            text += f" Draft length {' or '.join(close)} may be as fast."
    elif unclear:
        text = f"the timing is inconclusive: {doubts[best]}"
    else:
        text = f"the head makes serving SLOWER: {ratio:.2f} times the speed at best (draft length {best})."
        text += " Leave it out."
    if ngram:
        ngram_speed = ngram["speed"][concurrency]
        if ngram_speed["conclusive"] and ngram_speed["speed_up"] > max(ratio, 1):
            text += f" N-gram drafting, which needs no head, was faster: {ngram_speed['speed_up']:.2f} times."
    failed = alone["failed_requests"] + speeds[best]["failed_requests"]
    if failed:
        text += f" Do not rely on this: {counted(failed, 'request')} failed."
    conclusive = bool(gains or not unclear)
    return {
        "draft_tokens": best if gains else 0,
        "conclusive": conclusive,
        "slower_lengths": [length for length in speeds if length not in gains + unclear],
        "text": f"At concurrency {concurrency}, {text}",
    }


def by_batch_size(advice: dict[str, Figures]) -> list[list[int]]:
    """vLLM's ranges of batch sizes: the first, the last, and their draft length. vLLM carries the last range on.

    A timed concurrency speaks for the sizes down to the one before it. An inconclusive one keeps the draft length
    of the smaller sizes, unless that length was clearly slower there.
    """
    ranges: list[list[int]] = []
    for concurrency in sorted(map(int, advice)):
        level_advice = advice[str(concurrency)]
        length = level_advice["draft_tokens"]
        if not ranges:
            if level_advice["conclusive"]:
                ranges.append([1, concurrency, length])
            continue
        first, last, previous_length = ranges[-1]
        if not level_advice["conclusive"] and previous_length not in level_advice["slower_lengths"]:
            continue
        if length == previous_length:
            ranges[-1] = [first, concurrency, length]
        else:
            ranges.append([last + 1, concurrency, length])
    return ranges
