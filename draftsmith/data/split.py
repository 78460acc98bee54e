"""Which samples are trained on and which are held out, and the draft vocabulary that follows from the first."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, zip_longest

import numpy as np
import torch

from draftsmith.data.corpus import Corpus
from draftsmith.errors import UserError, counted
from draftsmith.recipe.schema import Recipe

MAX_HELD_OUT_SHARE = 0.1
LOW_COVERAGE, GOOD_COVERAGE = 0.75, 0.99
NOTHING_LEFT = (
    "Nothing is left to train on: every conversation has the same first message as a validation prompt.\n"
    "Add conversations with other first messages, or give other ones in data.validation."
)


@dataclass(frozen=True)
class Split:
    corpus: Corpus
    train: np.ndarray  # the samples of one epoch; a weight above 1 repeats some
    held_out: np.ndarray  # one sample for each validation prompt
    withheld: int  # the training sources' samples that have the same first user message as a held-out one

    def require_training_samples(self) -> None:
        if not len(self.train):
            raise UserError(NOTHING_LEFT)

    def most_frequent_tokens(self, count: int, kept: torch.Tensor | None = None) -> torch.Tensor:
        """A draft vocabulary: the tokens that a warm start has `kept`, and those that the training answers use most."""
        return most_frequent(self._priorities(kept), count)

    def coverage(self, draft_ids: torch.Tensor) -> tuple[float | None, list[float | None]]:
        """The share of answer tokens that the head can propose: of the held-out samples, and of each whole source.

        It is None where there are only prompts.
        """
        corpus = self.corpus
        of_sources = map(corpus.samples_of, range(len(corpus.sources)))
        held_out, *sources = (coverage(corpus.answer_token_counts(s), draft_ids) for s in (self.held_out, *of_sources))
        return held_out, sources

    def lines(self, draft_ids: torch.Tensor, kept: torch.Tensor | None = None) -> Iterator[str]:
        held_out, sources = self.coverage(draft_ids)
        prompts, withheld = counted(len(self.held_out), "prompt"), counted(self.withheld, "sample")
        yield f"Validation uses {prompts}. Training leaves out the {withheld} with the same first message."
        names = ["held-out answer tokens", *(f"answer tokens in {source.name}" for source in self.corpus.sources)]
        first, *others = (
            f"{share:.1%} of the {n}" for n, share in zip(names, [held_out, *sources], strict=True) if share is not None
        )
        yield f"The draft vocabulary of {len(draft_ids):,} tokens covers {first}"
        yield from (f"  and {other}" for other in others)
        yield from self._coverage_warnings(held_out, sources, kept)

    def _coverage_warnings(
        self, held_out: float | None, by_source: list[float | None], kept: torch.Tensor | None
    ) -> Iterator[str]:
        corpus = self.corpus
        problem = "Warning: the head can never draft {:.0%} of the {}, so it will accept little there."
        of_training = enumerate(by_source[: len(corpus.training_sources)])
        low = {number: share for number, share in of_training if share is not None and share < LOW_COVERAGE}
        if low:
            by_priority, samples = np.argsort(-self._priorities(kept), kind="stable"), corpus.by_source(self.train)
        for number, share in low.items():
            counts = corpus.answer_token_counts(samples[number])
            covered = counts[by_priority].cumsum()
            size = int(covered.searchsorted(GOOD_COVERAGE * counts.sum())) + 1
            yield problem.format(1 - share, f"answer tokens in {corpus.sources[number].name}")
            yield (
                f"  Start a new run with head.draft_vocab_size={size} or more, "
                f"to cover {GOOD_COVERAGE:.0%} of those that it trains on."
            )
        if not low and held_out is not None and held_out < LOW_COVERAGE:
            yield problem.format(1 - held_out, "held-out answer tokens")
            yield "  The training answers hardly use those tokens. Add training data that is like the held-out prompts."

    def _priorities(self, kept: torch.Tensor | None) -> np.ndarray:
        counts = self.corpus.answer_token_counts(self.train)
        if kept is not None:
            counts[kept.numpy()] = counts.max() + 1
        return counts


def hold_out(corpus: Corpus, recipe: Recipe, kept: np.ndarray | None = None) -> Split:
    """Choose the validation prompts, and keep every sample with the same first user message out of training.

    A run that has begun has `kept` its prompts.
    """
    sources = recipe.data.train
    for_training = corpus.source_of[corpus.usable] < len(sources)
    train = corpus.usable[for_training]
    openings = _telling_openings(corpus, train)
    candidates = first_of_each_row(corpus, corpus.usable[~for_training] if recipe.data.validation else train)

    random = np.random.default_rng(recipe.data_seed)
    held_out = draw_held_out(corpus.by_source(candidates), openings, recipe, random)
    # The draw is made in any case, because the weights below take the generator's next numbers.
    if kept is not None and sorted(corpus.prompts[kept]) != sorted(corpus.prompts[held_out]):
        held_out = kept
    withheld = np.isin(openings[train], openings[held_out])

    weighted = []
    for source, samples in zip(sources, corpus.by_source(train[~withheld]), strict=False):
        weighted.append(np.resize(random.permutation(samples), int(np.ceil(len(samples) * source.weight))))
    return Split(corpus, np.sort(np.concatenate(weighted)), held_out, int(withheld.sum()))


def draw_held_out(
    by_source: list[np.ndarray], openings: np.ndarray, recipe: Recipe, random: np.random.Generator
) -> np.ndarray:
    """Prompts are drawn evenly from the sources' candidates, so that a small source gets an acceptance figure too."""
    if recipe.data.validation:
        queues = [iter(random.permutation(samples)) for samples in by_source]
    else:
        candidates = np.concatenate(by_source)
        _, groups, sizes = np.unique(openings[candidates], return_inverse=True, return_counts=True)
        costs = np.zeros(len(openings), int)
        costs[candidates] = sizes[groups]
        max_cost = max(len(candidates) * MAX_HELD_OUT_SHARE, sizes.min())
        queues = [_affordable(openings, own[costs[own] <= max_cost], costs, len(own), random) for own in by_source]
    in_turns = (sample for turn in zip_longest(*queues) for sample in turn if sample is not None)
    return np.sort(list(islice(in_turns, recipe.validation.prompts)))


def _telling_openings(corpus: Corpus, train: np.ndarray) -> np.ndarray:
    """For each sample, a number that it shares with the conversations that would give its answer away.

    That is usually the first user message. But one that opens much of a source, such as "Summarise the document" or
    a worked example, tells nothing if the rest of the prompt differs. There the whole prompt counts.
    """
    common = []
    for rows in corpus.by_source(first_of_each_row(corpus, train)):
        values, counts = np.unique(corpus.openings[rows], return_counts=True)
        for value in values[counts > max(1, len(rows) * MAX_HELD_OUT_SHARE)]:
            if len(np.unique(corpus.prompts[rows[corpus.openings[rows] == value]])) > 1:
                common.append(value)
    return np.where(np.isin(corpus.openings, common), corpus.prompts, corpus.openings)


def first_of_each_row(corpus: Corpus, samples: np.ndarray) -> np.ndarray:
    rows, sources = corpus.rows[samples], corpus.source_of[samples]
    return samples[(np.diff(rows, prepend=-1) != 0) | (np.diff(sources, prepend=-1) != 0)]


def _affordable(
    openings: np.ndarray, samples: np.ndarray, costs: np.ndarray, rows: int, random: np.random.Generator
) -> Iterator[int]:
    """A source's candidates for validation, in random order, until they cost about a tenth of its rows.

    A candidate costs every row that has the same first user message, so a common message such as "Hi" is passed over.
    """
    firsts = samples[np.unique(openings[samples], return_index=True)[1]]
    budget = max(int(rows * MAX_HELD_OUT_SHARE), costs[firsts].min(initial=len(costs)))
    for sample in random.permutation(firsts):
        if costs[sample] <= budget:
            budget -= costs[sample]
            yield sample


def most_frequent(counts: np.ndarray, size: int) -> torch.Tensor:
    """Ascending ids of the `size` most frequent tokens. Ties go to low ids, which BPE gives to common tokens."""
    return torch.from_numpy(np.sort(np.argsort(-counts, kind="stable")[:size]))


def coverage(counts: np.ndarray, draft_ids: torch.Tensor) -> float | None:
    """The share of the counted tokens that the head can propose."""
    return float(counts[draft_ids.numpy()].sum() / counts.sum()) if counts.any() else None
