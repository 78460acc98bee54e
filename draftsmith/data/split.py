"""Which samples are trained on, how often, and which are held out."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, zip_longest

import numpy as np
import torch

from draftsmith.data.corpus import Corpus
from draftsmith.data.template import Template
from draftsmith.data.vocabulary import coverage
from draftsmith.errors import UserError, counted
from draftsmith.recipe.schema import Recipe

MAX_HELD_OUT_SHARE = 0.1
NOTHING_LEFT = (
    "Nothing is left to train on: every conversation opens as a validation prompt does.\n"
    "Add conversations with other first messages, or give other ones in data.validation."
)


@dataclass(frozen=True)
class Split:
    corpus: Corpus
    train: np.ndarray  # the samples of one epoch; a weight above 1 repeats some
    held_out: np.ndarray  # one sample for each validation prompt
    withheld: int  # samples of the training sources that open as one of those does

    def coverage(self, draft_ids: torch.Tensor) -> tuple[float, list[float]]:
        """The share of answer tokens that the head can propose: of the held-out samples, and of each whole source."""
        corpus = self.corpus
        of_sources = (np.flatnonzero(corpus.source_of == number) for number in range(len(corpus.sources)))
        held_out, *sources = (coverage(corpus.answer_token_counts(s), draft_ids) for s in (self.held_out, *of_sources))
        return held_out, sources

    def lines(self, draft_ids: torch.Tensor) -> Iterator[str]:
        held_out, sources = self.coverage(draft_ids)
        prompts = counted(len(self.held_out), "prompt")
        yield f"Holding out {prompts} for validation keeps {counted(self.withheld, 'sample')} out of training"
        yield f"The draft vocabulary of {len(draft_ids):,} covers {held_out:.1%} of held-out answer tokens"
        for source, share in zip(self.corpus.sources, sources, strict=True):
            yield f"  and {share:.1%} of all those in {source.name}"


def prepare(recipe: Recipe, template: Template) -> Split:
    """Tokenize the recipe's sources, or find them in the cache, and split them."""
    split = split_corpus(Corpus(recipe, template), recipe)
    if not len(split.train):
        raise UserError(NOTHING_LEFT)
    return split


def split_corpus(corpus: Corpus, recipe: Recipe) -> Split:
    random = np.random.default_rng(recipe.data_seed)
    for_training = corpus.source_of[corpus.usable] < len(recipe.data.train)
    train = corpus.usable[for_training]

    candidates = _first_of_each_row(corpus, corpus.usable[~for_training] if recipe.data.validation else train)
    by_source = [candidates[corpus.source_of[candidates] == number] for number in range(len(corpus.sources))]
    if recipe.data.validation:
        queues = [iter(random.permutation(samples)) for samples in by_source]
    else:
        _, groups, sizes = np.unique(corpus.openings[candidates], return_inverse=True, return_counts=True)
        costs = np.zeros(len(corpus.rows), int)
        costs[candidates] = sizes[groups]
        dearest = max(len(candidates) * MAX_HELD_OUT_SHARE, sizes.min())
        queues = [_affordable(corpus, own[costs[own] <= dearest], costs, len(own), random) for own in by_source]
    # The sources take turns, so that a small one has a figure of its own.
    in_turns = (sample for turn in zip_longest(*queues) for sample in turn if sample is not None)
    held_out = np.sort(list(islice(in_turns, recipe.validation.prompts)))
    withheld = np.isin(corpus.openings[train], corpus.openings[held_out])
    train = train[~withheld]

    weighted = []
    for number, source in enumerate(recipe.data.train):
        own = random.permutation(train[corpus.source_of[train] == number])
        weighted.append(np.resize(own, int(np.ceil(len(own) * source.weight))))
    return Split(corpus, np.sort(np.concatenate(weighted)), held_out, int(withheld.sum()))


def _first_of_each_row(corpus: Corpus, samples: np.ndarray) -> np.ndarray:
    rows, sources = corpus.rows[samples], corpus.source_of[samples]
    return samples[(np.diff(rows, prepend=-1) != 0) | (np.diff(sources, prepend=-1) != 0)]


def _affordable(
    corpus: Corpus, samples: np.ndarray, costs: np.ndarray, rows: int, random: np.random.Generator
) -> Iterator[int]:
    """All rows with an opening, of any source, leave training together. A common one ("Hi") costs too many."""
    firsts = samples[np.unique(corpus.openings[samples], return_index=True)[1]]
    budget = max(int(rows * MAX_HELD_OUT_SHARE), costs[firsts].min(initial=len(costs)))
    for sample in random.permutation(firsts):
        if costs[sample] <= budget:
            budget -= costs[sample]
            yield sample
