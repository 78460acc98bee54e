"""What a run will cost, from counts of arithmetic and bytes. All of it is an estimate."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch

from draftsmith.data.size import USUAL_ANSWER_TOKENS, Size, mean_row_tokens
from draftsmith.data.split import HELD_OUT_SHARE
from draftsmith.heads.block.model import BlockSpec
from draftsmith.heads.kinds import Spec, meta_head
from draftsmith.recipe.schema import Recipe
from draftsmith.scoring.speed import Weights
from draftsmith.training.defaults import Epoch
from draftsmith.training.schedule import UpdatePlan
from draftsmith.verifier.sources import stored_bytes

PACK_FILL = 0.97
BYTES_PER_CACHED_TOKEN = 5
BYTES_PER_ANSWER_TOKEN = 12


class Pace(NamedTuple):
    """The slowest and the fastest that one H100 is assumed to work. A small model meets the limit on tokens first."""

    teraflops: tuple[int, int]
    most_tokens_per_second: tuple[int, int]

    def hours(self, flops: float, tokens: float) -> tuple[float, float]:
        """The least and the most hours that this work takes."""
        seconds = []
        for teraflops, tokens_per_second in zip(self.teraflops, self.most_tokens_per_second, strict=True):
            seconds.append(max(flops / (1e12 * teraflops), tokens / tokens_per_second))
        most, least = seconds
        return least / 3600, most / 3600


TRAINING = Pace(teraflops=(250, 500), most_tokens_per_second=(200_000, 800_000))
ANSWERING = Pace(teraflops=(50, 200), most_tokens_per_second=(10_000, 40_000))


@dataclass(frozen=True)
class Work:
    """How much a run has to do."""

    tokens: float  # in one epoch
    answer_tokens: float
    updates: int
    epochs: float  # train.max_steps can make it a fraction
    rows_to_answer: float
    tokens_to_write: float
    context: float  # the mean number of tokens before a token of an answer
    plan: UpdatePlan | None  # if all the data has been tokenized

    @classmethod
    def of(cls, recipe: Recipe, sizes: Sequence[Size], plan: UpdatePlan | None = None) -> Self:
        sources = list(zip(recipe.data.train, sizes, strict=True))
        if plan:
            tokens = float(plan.tokens.sum())
            answer_tokens = float(plan.chains.sum())
            packs = float(len(plan.packs))
            positions, weights = plan.trees.answer_positions()
            context = float(positions @ weights / weights.sum())
        else:
            all_rows = max(sum(size.rows for size in sizes), 1)
            train_share = 1.0
            if not recipe.data.validation:
                train_share -= min(recipe.validation.prompts / all_rows, HELD_OUT_SHARE)
            tokens = train_share * sum(source.weight * size.tokens for source, size in sources)
            answer_tokens = train_share * sum(source.weight * size.answer_tokens for source, size in sources)
            context = mean_row_tokens(sizes)
            tokens_per_pack = max(PACK_FILL * recipe.pack_tokens, context)  # a longer row is a pack of its own
            packs = tokens / tokens_per_pack
        per_epoch = max(1, math.ceil(packs / recipe.packs_per_update))
        updates = min(per_epoch * recipe.epochs, recipe.train.max_steps or math.inf)

        rows_to_answer = 0.0
        tokens_to_write = 0.0
        for source, size in sources:
            if source.regenerate is True:
                rows_to_answer += size.rows
                tokens_to_write += size.answer_tokens
            else:
                rows_to_answer += size.unanswered
                tokens_to_write += size.unanswered * USUAL_ANSWER_TOKENS
        return cls(
            tokens=tokens,
            answer_tokens=answer_tokens,
            updates=int(updates),
            epochs=updates / per_epoch,
            rows_to_answer=rows_to_answer,
            tokens_to_write=tokens_to_write,
            context=context,
            plan=plan,
        )

    @property
    def epoch(self) -> Epoch:
        return Epoch(self.tokens, self.answer_tokens)

    @property
    def read_tokens(self) -> float:
        """The tokens of an epoch whose states the head reads."""
        return float(self.plan.read_tokens.sum()) if self.plan else self.tokens

    def attended(self, window: int | None) -> float:
        """The pairs of a query and a key in one layer of the verifier."""
        if self.plan:
            return self.plan.trees.attended(window)
        return self.tokens * min(self.context / 2, window or math.inf)

    @property
    def tokens_on_paths(self) -> float:
        return self.plan.trees.tokens_on_paths if self.plan else self.tokens

    def state_bytes(self, recipe: Recipe, spec: Spec, dtype: torch.dtype) -> float:
        """The size of the states that the run will store, which is 0 if the verifier runs in every epoch."""
        size = min(self.epochs, 1) * stored_bytes(spec, dtype, int(self.read_tokens), int(self.answer_tokens))
        fits = self.epochs > 1 and size <= 1e9 * recipe.train.state_budget_gb
        return size if recipe.train.states_dir or fits else 0

    def verifier_epochs(self, recipe: Recipe, spec: Spec, dtype: torch.dtype) -> float:
        return min(self.epochs, 1) if self.state_bytes(recipe, spec, dtype) else self.epochs


def training_hours(recipe: Recipe, spec: Spec, work: Work, weights: Weights) -> tuple[float, float]:
    """A weight costs 2 operations for a token, 2 more for its input's gradient, and 2 more for its own."""
    verifier_attention, head_attention = attention_flops(recipe, spec, work, weights)
    verifier = 2 * (work.tokens * weights.verifier_layers + work.answer_tokens * weights.verifier_output)
    verifier += 2 * (work.tokens_on_paths - work.tokens) * weights.unbranched
    verifier += verifier_attention

    per_output_weight = 4 if recipe.train.freeze_output_head else 6
    output = per_output_weight * weights.head_output + 6 * weights.markov_output
    drafts = 1 if isinstance(spec, BlockSpec) else recipe.draft_steps  # for each token of an answer
    per_answer_token = drafts * (6 * weights.head_layers + output) + 2 * weights.head_output
    head = 4 * work.read_tokens * weights.fc + work.answer_tokens * per_answer_token + head_attention
    flops = verifier * work.verifier_epochs(recipe, spec, torch.bfloat16) + head * work.epochs
    return TRAINING.hours(flops, work.tokens * work.epochs)


def attention_flops(recipe: Recipe, spec: Spec, work: Work, weights: Weights) -> tuple[float, float]:
    """The operations of one epoch's attention: in the verifier, and in the head."""
    per_pair = 4 * spec.num_heads * spec.head_dim  # of a query and a key
    pairs = sum(layers * work.attended(window) for window, layers in Counter(weights.windows).items())
    calls = spec.layers if isinstance(spec, BlockSpec) else recipe.draft_steps
    keys_per_query = min(work.context, spec.window or math.inf)
    passes = 3  # the head's backward pass costs as much as two forward ones
    return per_pair * pairs, passes * per_pair * calls * work.answer_tokens * keys_per_query


def answering_hours(work: Work, weights: Weights) -> tuple[float, float]:
    flops = 2 * work.tokens_to_write * (weights.verifier_layers + weights.verifier_output)
    return ANSWERING.hours(flops, work.tokens_to_write)


def disk_bytes(recipe: Recipe, spec: Spec, work: Work, sizes: Sequence[Size]) -> dict[str, float]:
    """The most that the run holds at one time, beside its downloads."""
    counts = {name: weight.numel() for name, weight in meta_head(spec).named_parameters()}
    parameters = sum(counts.values())
    trained = parameters
    if recipe.train.freeze_output_head:
        trained -= counts["lm_head.weight"]
    moments = 2 if recipe.train.optimizer == "adamw" else 1
    checkpoint = 4 * (parameters + moments * trained)
    cached_tokens = len(work.plan.trees.samples.flattened("input_ids")[0]) if work.plan else work.tokens
    return {
        # The best checkpoint is kept too, and a new one is written before an old one goes.
        "checkpoints": (recipe.train.keep_checkpoints + 2) * checkpoint + 2 * parameters,
        "states": work.state_bytes(recipe, spec, torch.bfloat16),
        "cache": BYTES_PER_CACHED_TOKEN * cached_tokens + BYTES_PER_ANSWER_TOKEN * work.tokens_to_write,
        "unpacked data": sum(size.unpacked_bytes for size in sizes),
    }
