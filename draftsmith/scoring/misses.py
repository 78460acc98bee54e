"""Why drafts miss: what became of each token of an answer, and the sums for prompts and categories."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple, Self

from draftsmith.engine.counters import Counters, interval_text
from draftsmith.formats.record import Verdict
from draftsmith.progress import Table
from draftsmith.scoring.intervals import sums_by_key
from draftsmith.scoring.replay import UNKNOWN_DRAFT, Drafts, replay_rounds, walk_rounds
from draftsmith.scoring.verdict import ByConversation, break_even_note, judge, summed
from draftsmith.verifier.answers import Answer

MANY_OUTSIDE = 1 / 3  # of the misses


class Mark(StrEnum):
    """What became of a token of an answer, in order from the best to the worst."""

    UNDRAFTED = "undrafted"  # the answer's first token, or the one after a round whose drafts were all accepted
    ACCEPTED = "accepted"
    MISSED = "missed"
    OUTSIDE = "outside"  # missed, and not in the draft vocabulary, so that no training could have helped


class MarkedToken(NamedTuple):
    token: int
    mark: Mark
    draft: int | None = None  # what the head proposed in its place


class Turn(NamedTuple):
    """One request of a prompt, with the verifier's answer."""

    question: str
    tokens: list[MarkedToken]
    counters: Counters
    ngram: Counters  # of n-gram drafting on the same answer

    @classmethod
    def of(cls, question: str, drafts: Drafts, answer: Answer, vocabulary: Collection[int], ngram: Counters) -> Self:
        tokens = [MarkedToken(answer.tokens[0], Mark.UNDRAFTED)]
        for proposed, accepted in replay_rounds(drafts, answer):
            tokens += [MarkedToken(token, Mark.ACCEPTED) for token in proposed[:accepted]]
            if len(tokens) >= answer.length:
                break
            token = answer.tokens[len(tokens)]
            if accepted == len(proposed):
                tokens.append(MarkedToken(token, Mark.UNDRAFTED))
            else:
                draft = None if proposed[accepted] == UNKNOWN_DRAFT else proposed[accepted]
                mark = Mark.MISSED if token in vocabulary else Mark.OUTSIDE
                tokens.append(MarkedToken(token, mark, draft))
        return cls(question, tokens[: answer.length], walk_rounds(drafts, answer), ngram)


@dataclass(frozen=True)
class Figures:
    """The counters and the misses of one prompt, or their sums over several."""

    prompts: int
    counters: Counters
    misses: int  # the rounds that a wrong draft has ended, within the answers
    misses_outside_vocabulary: int
    ngram: Counters

    @classmethod
    def of(cls, turns: Sequence[Turn], draft_tokens: int, temperature: float | None) -> Self:
        """Of one prompt."""
        zero = Counters.zero(draft_tokens, temperature)
        marks = Counter(token.mark for turn in turns for token in turn.tokens)
        return cls(
            prompts=1,
            counters=sum((turn.counters for turn in turns), zero),
            misses=marks[Mark.MISSED] + marks[Mark.OUTSIDE],
            misses_outside_vocabulary=marks[Mark.OUTSIDE],
            ngram=sum((turn.ngram for turn in turns), zero),
        )

    @classmethod
    def total(cls, prompts: Sequence["ScoredPrompt"]) -> Self:
        return cls(
            prompts=len(prompts),
            counters=summed(by_conversation(prompts)),
            misses=sum(prompt.figures.misses for prompt in prompts),
            misses_outside_vocabulary=sum(prompt.figures.misses_outside_vocabulary for prompt in prompts),
            ngram=summed(by_conversation(prompts, "ngram")),
        )

    @property
    def outside_share(self) -> float:
        return self.misses_outside_vocabulary / max(self.misses, 1)

    def as_dict(self) -> dict[str, Any]:
        return self.counters.as_dict() | {
            "prompts": self.prompts,
            "misses": self.misses,
            "misses_outside_vocabulary": self.misses_outside_vocabulary,
            "ngram_acceptance_length": self.ngram.acceptance_length,
        }


@dataclass(frozen=True)
class ScoredPrompt:
    place: str
    category: str
    conversation_id: int
    figures: Figures
    turns: list[Turn] = field(repr=False)


def by_conversation(prompts: Sequence[ScoredPrompt], field_name: str = "counters") -> ByConversation:
    """The sums of that field of the prompts' figures. A log has a row for each request of a conversation."""
    return sums_by_key((str(prompt.conversation_id), getattr(prompt.figures, field_name)) for prompt in prompts)


@dataclass(frozen=True)
class Prediction:
    """What vLLM would count at one draft length."""

    draft_tokens: int
    overall: Figures
    by_category: dict[str, Figures]
    prompts: list[ScoredPrompt] = field(repr=False)
    verdict: Verdict

    @classmethod
    def of(cls, prompts: list[ScoredPrompt], draft_tokens: int, drafting_cost: float) -> Self:
        groups = defaultdict(list)
        for prompt in prompts:
            groups[prompt.category].append(prompt)
        by_category = {name: Figures.total(groups[name]) for name in sorted(groups)}
        ngram = by_conversation(prompts, "ngram")
        verdict = judge(by_conversation(prompts), ngram, parent=None, drafting_cost=drafting_cost)
        return cls(draft_tokens, Figures.total(prompts), by_category, prompts, verdict)

    def as_dict(self) -> dict[str, Any]:
        by_category = {name: figures.as_dict() for name, figures in self.by_category.items()}
        return {"draft_tokens": self.draft_tokens, **self.overall.as_dict(), "by_category": by_category}


def summary(predictions: Sequence[Prediction]) -> Table:
    rows = []
    for prediction in predictions:
        groups = [("all", prediction.overall)]
        if len(prediction.by_category) > 1:
            groups += prediction.by_category.items()
        for name, figures in groups:
            counters = figures.counters
            row = [
                str(prediction.draft_tokens),
                name,
                f"{figures.prompts:,}",
                f"{counters.acceptance_length:.3f}",
                interval_text(counters.interval),
                f"{figures.ngram.acceptance_length:.3f}",
                f"{figures.misses:,}",
                f"{figures.misses_outside_vocabulary:,} ({figures.outside_share:.0%})",
            ]
            rows.append(row)
    header = [
        "draft tokens",
        "category",
        "prompts",
        "acceptance length",
        "95% interval",
        "by n-gram lookup",
        "misses",
        "of those, outside the draft vocabulary",
    ]
    return Table("Predicted acceptance", header, rows)


def hints(predictions: Sequence[Prediction]) -> Iterator[str]:
    first = predictions[0]
    for name, figures in first.by_category.items():
        if figures.outside_share >= MANY_OUTSIDE:
            where = f" in the category {name!r}" if len(first.by_category) > 1 else ""
            yield (
                f"{figures.outside_share:.0%} of the misses{where} are tokens that the head cannot draft. Fine-tune it "
                "on such prompts, with head.init_from and a larger head.draft_vocab_size."
            )
    yield break_even_note(first.overall.counters, first.verdict)
    if all(prediction.verdict.objection for prediction in predictions):
        yield f"Do not deploy this head for such prompts. {first.verdict.objection}"
