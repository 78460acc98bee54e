"""vLLM's counters of drafted and accepted tokens."""

from collections.abc import Sequence
from dataclasses import field
from itertools import pairwise
from typing import Any

from pydantic import FiniteFloat, computed_field
from pydantic.dataclasses import dataclass

Interval = tuple[float, float]
# Below this acceptance length, drafting and verifying always cost more time than they save.
LEAST_USEFUL_LENGTH = 1.05
TOO_RARE = "Its drafts are accepted too rarely to make a server faster. See docs/low-acceptance.md."


@dataclass(frozen=True)
class Counters:
    """In each round the head drafts a token for every position, and the verifier accepts the first few of them."""

    drafts: int  # the number of rounds, under vLLM's name for it
    accepted_per_position: tuple[int, ...]  # the rounds in which the draft at this position was accepted
    temperature: FiniteFloat | None = None  # if the answers were sampled
    interval: Interval | None = field(default=None, compare=False)  # 95%, of the acceptance length

    @computed_field  # type: ignore[prop-decorator]
    @property
    def acceptance_length(self) -> float:
        return 1 + sum(self.rates)

    @property
    def can_pay(self) -> bool:
        return self.acceptance_length >= LEAST_USEFUL_LENGTH

    @property
    def rates(self) -> list[float]:
        return [accepted / max(self.drafts, 1) for accepted in self.accepted_per_position]

    @property
    def conditional_rates(self) -> list[float]:
        """Each position's rate among the rounds in which the position before it was accepted."""
        return [after / max(before, 1) for before, after in pairwise((self.drafts, *self.accepted_per_position))]

    def __sub__(self, other: "Counters") -> "Counters":
        return self + Counters(-other.drafts, tuple(-accepted for accepted in other.accepted_per_position))

    def __add__(self, other: "Counters") -> "Counters":
        pairs = zip(self.accepted_per_position, other.accepted_per_position, strict=True)
        return Counters(self.drafts + other.drafts, tuple(ours + theirs for ours, theirs in pairs), self.temperature)

    def __str__(self) -> str:
        rates = ", ".join(f"{rate:.1%}" for rate in self.rates)
        text = f"acceptance length {self.acceptance_length:.3f} (by position {rates}, of {self.drafts:,} rounds)"
        return f"{text}, 95% interval {interval_text(self.interval)}" if self.interval else text

    def as_dict(self) -> dict[str, Any]:
        return {
            "drafts": self.drafts,
            "accepted_per_position": list(self.accepted_per_position),
            "acceptance_length": self.acceptance_length,
            "interval": self.interval and list(self.interval),
        }

    @classmethod
    def zero(cls, draft_tokens: int, temperature: float | None = None) -> "Counters":
        return cls(0, (0,) * draft_tokens, temperature)


def interval_text(interval: Sequence[float] | None, sign: str = "") -> str:
    return f"{interval[0]:{sign}.3f} to {interval[1]:{sign}.3f}" if interval else "too few conversations"
