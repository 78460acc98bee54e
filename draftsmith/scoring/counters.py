"""vLLM's counters, and the walk through an answer that gives them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from draftsmith.formats.record import Score
from draftsmith.verifier.answers import Answer


@dataclass(frozen=True)
class Counters:
    drafts: int  # rounds, each of which proposes one token for every position
    accepted_per_position: tuple[int, ...]  # rounds whose accepted prefix reached that position

    @property
    def acceptance_length(self) -> float:
        return 1 + sum(self.rates)

    @property
    def rates(self) -> list[float]:
        return [accepted / max(self.drafts, 1) for accepted in self.accepted_per_position]

    @property
    def conditional_rates(self) -> list[float]:
        """At each position, of the rounds that got that far."""
        return [after / max(before, 1) for before, after in pairwise((self.drafts, *self.accepted_per_position))]

    def __sub__(self, other: "Counters") -> "Counters":
        return self + Counters(-other.drafts, tuple(-accepted for accepted in other.accepted_per_position))

    def __add__(self, other: "Counters") -> "Counters":
        accepted = zip(self.accepted_per_position, other.accepted_per_position, strict=True)
        return Counters(self.drafts + other.drafts, tuple(ours + theirs for ours, theirs in accepted))

    def __str__(self) -> str:
        rates = ", ".join(f"{rate:.1%}" for rate in self.rates)
        return f"acceptance length {self.acceptance_length:.3f} (by position {rates}, of {self.drafts:,} rounds)"

    def as_dict(self) -> dict[str, Any]:
        return {
            "drafts": self.drafts,
            "accepted_per_position": list(self.accepted_per_position),
            "acceptance_length": self.acceptance_length,
        }

    def as_score(self, temperature: float | None = None) -> Score:
        return Score(**self.as_dict(), temperature=temperature)

    @classmethod
    def of(cls, score: Score) -> "Counters":
        return cls(score.drafts, score.accepted_per_position)

    @classmethod
    def zero(cls, draft_tokens: int) -> "Counters":
        return cls(0, (0,) * draft_tokens)


def walk_rounds(drafts: Sequence[Sequence[int]], answer: Answer) -> Counters:
    """`drafts[i]` is what the head proposes after the answer's token i. The engine visits only some of them.

    This holds for a sampled answer too. vLLM accepts a draft with the verifier's probability for it, and otherwise
    samples among the other tokens. That is the same as sampling first and accepting the draft if it matches.
    """
    rounds, accepted = 0, [0] * len(drafts[0])
    written = 1  # the prompt's own forward pass gives the first token
    while written < answer.length:
        rounds += 1
        for position, token in enumerate(drafts[written - 1]):
            if token != answer.tokens[written]:
                break
            accepted[position] += 1
            written += 1
        written += 1  # the verifier's own token ends every round
    return Counters(rounds, tuple(accepted))
