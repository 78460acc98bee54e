"""Validation: the verifier answers the held-out prompts once, and every head is scored on those answers."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple, TypeVar

import torch
from transformers import PreTrainedConfig

from draftsmith.batch.packs import PromptBatch, Sample
from draftsmith.batch.states import States
from draftsmith.data.chat.markers import Markers
from draftsmith.data.corpus import Corpus
from draftsmith.data.prompts import by_length
from draftsmith.data.split import Split
from draftsmith.devices import out_of_memory
from draftsmith.engine.counters import Counters
from draftsmith.files import digest
from draftsmith.formats.record import Scores
from draftsmith.heads.base import Head
from draftsmith.pretrained import read_generation_config
from draftsmith.progress import Log
from draftsmith.recipe.schema import Recipe
from draftsmith.scoring.intervals import length_group, sums_by_key
from draftsmith.scoring.replay import Replay, answer_and_capture
from draftsmith.scoring.verdict import lead_over, summed
from draftsmith.training.ranks import Ranks
from draftsmith.training.schedule import per_rank
from draftsmith.verifier.answers import Answer, Decoding, greedy_decoding
from draftsmith.verifier.sources import StoredStates

T = TypeVar("T")

TOO_MANY_PROMPTS = "Lower validation.prompts or validation.max_tokens."


@dataclass(frozen=True)
class PromptSet:
    """The held-out prompts under one way of decoding, in batches that are the same at any world size."""

    decoding: Decoding
    window: int | None  # only the states of this many tokens before an answer are kept
    prompts: dict[int, Sample]  # by request number
    rank_batches: list[tuple[str, list[int]]]  # this rank's batches: the key in the state store, and the requests
    batches_per_rank: int

    @property
    def padded_batches(self) -> list[tuple[str, list[int]]]:
        """This rank's batches, padded with empty ones. A sharded verifier needs all ranks to call it equally often."""
        padding = self.batches_per_rank - len(self.rank_batches)
        return self.rank_batches + [("", [])] * padding

    def max_tokens(self, requests: list[int]) -> int:
        """The most tokens whose states are kept for these requests and their answers."""
        longest_answer = self.decoding.max_tokens + self.decoding.draft_tokens
        return sum(min(self.prompts[number].length, self.window or sys.maxsize) + longest_answer for number in requests)


def plan_prompt_sets(
    recipe: Recipe, *, config: PreTrainedConfig, split: Split, window: int | None, ranks: Ranks
) -> list[PromptSet]:
    """The greedy set, and a sampled one unless the temperature is 0. The last of them chooses the best head."""
    settings = recipe.validation
    corpus = split.corpus
    published = read_generation_config(recipe.verifier, config)
    greedy = greedy_decoding(published, corpus.template.tokenizer, settings.max_tokens, settings.draft_tokens)
    prompts = {number: corpus.prompt(number) for number in split.held_out.tolist()}
    batches = list(by_length(prompts, settings.max_tokens))

    decodings = [greedy]
    if settings.temperature:
        decodings.append(replace(greedy, temperature=settings.temperature))

    prompt_sets = []
    for decoding in decodings:
        seed = recipe.data_seed if decoding.temperature else None
        decoding_key = (asdict(decoding), seed)
        rank_batches = []
        for batch in batches[ranks.rank :: ranks.size]:
            leaves_out_states = window and prompts[batch[-1]].length > window
            prefix = f"answers-in-{window}" if leaves_out_states else "answers"
            contents = [_content(corpus, number) for number in batch]
            key = f"{prefix}-{digest(contents, decoding_key)}"
            rank_batches.append((key, batch))
        prompt_sets.append(PromptSet(decoding, window, prompts, rank_batches, per_rank(len(batches), ranks.size)))
    return prompt_sets


def _content(corpus: Corpus, request: int) -> object:
    """What identifies a request in a key: its sample's digest, and its place in that sample unless it is the first."""
    sample = corpus.requests.sample_of[request]
    sample_digest = int(corpus.contents[sample])
    place = int(request - corpus.requests.of_sample(sample)[0])
    return [sample_digest, place] if place else sample_digest


class Scored(NamedTuple):
    """The counters of one request."""

    likeliest: Counters  # if the head drafts its likeliest tokens
    probabilistic: Counters | None  # if it samples them, as the verifier has sampled the answer
    ngram: Counters
    calls_a_tool: bool  # in the verifier's answer


class Validation(NamedTuple):
    """One validation of a head. The dicts have each held-out conversation's counters, by a hash of one prompt of it."""

    scores: Scores  # without a verdict
    greedy: dict[str, Counters]
    served: dict[str, Counters]  # at the traffic's temperature, with the drafts that the serve line asks for
    ngram: dict[str, Counters]  # of n-gram drafting, on the same answers as `served`


@dataclass(frozen=True)
class Validator:
    prompt_sets: list[PromptSet]
    corpus: Corpus
    source: StoredStates
    ranks: Ranks

    @out_of_memory("answering the validation prompts", TOO_MANY_PROMPTS)
    def store_answers(self) -> None:
        """Have the verifier answer every batch whose answers are not in the store yet."""
        for prompt_set in self.prompt_sets:
            decoding = prompt_set.decoding
            how = f"at temperature {decoding.temperature}" if decoding.temperature else "greedily"
            for number, (key, requests) in enumerate(prompt_set.padded_batches, start=1):
                if self._stored_key(key) in self.source.store:
                    requests = []
                if requests:
                    progress = f"batch {number} of {prompt_set.batches_per_rank}"
                    self.ranks.log(f"The verifier answers the held-out prompts {how}: {progress}")
                    torch.manual_seed(int(key[-8:], 16))
                replay, states = answer_and_capture(
                    self.source, self._batch(prompt_set, requests), decoding, prompt_set.window
                )
                if requests:
                    tokens = torch.tensor([token for answer in replay.answers for token in answer.tokens])
                    lengths = torch.tensor([answer.length for answer in replay.answers])
                    kept = states._asdict() if self.source.keeps_validation else {}
                    self.source.store.put(self._stored_key(key), kept | {"tokens": tokens, "lengths": lengths})

    def _stored_key(self, key: str) -> str:
        return key if self.source.keeps_validation else f"{key}-without-states"

    def _batch(self, prompt_set: PromptSet, requests: list[int]) -> PromptBatch:
        prompts = [prompt_set.prompts[number] for number in requests]
        samples = self.corpus.requests.sample_of[requests].tolist()
        if self.source.is_remote:
            return PromptBatch(requests, prompts, {}, self.corpus.placed_media(samples, prompts))
        return PromptBatch(requests, prompts, self.corpus.pixel_inputs(samples, prompts))

    def score(self, head: Head, step: int, log: Log) -> Validation:
        """Log the head's scores, and return them."""
        requests = self.corpus.requests
        scored = self.count(head, self.prompt_sets[0])
        greedy = self._by_conversation(scored)
        log(f"step {step}: {summed(greedy)}")

        by_source = self._totals(scored, lambda number: int(requests.source_of[number]) + 1)
        if by_source:
            by_source = dict(sorted(by_source.items()))
            for number, counters in by_source.items():
                log(f"  {self.corpus.sources[number - 1].settings.title}: {counters}")
        shortest_first = {number: scored[number] for number in sorted(scored, key=requests.starts.item)}
        by_prompt_length = self._totals(shortest_first, lambda number: length_group(requests.starts[number]))
        by_kind = self._totals(scored, lambda number: "tool calls" if scored[number].calls_a_tool else "prose")
        scores = Scores(
            step=step,
            validation=summed(greedy),
            validation_by_source=by_source,
            validation_by_length=by_prompt_length,
            validation_by_kind=by_kind,
        )
        temperature = self.prompt_sets[-1].decoding.temperature
        if not temperature:
            return Validation(scores, greedy, greedy, self._by_conversation(scored, "ngram"))

        sampled = self.count(head, self.prompt_sets[-1])
        likeliest = self._by_conversation(sampled, "likeliest", temperature)
        probabilistic = self._by_conversation(sampled, "probabilistic", temperature)
        log(f"  at temperature {temperature}: {summed(likeliest)}")
        lead = lead_over(probabilistic, likeliest)
        probabilistic_wins = bool(lead and lead[0] > 0)
        sampled_scores = {
            "sampled_validation": summed(likeliest),
            "probabilistic_validation": summed(probabilistic),
            "probabilistic_drafts": probabilistic_wins,
        }
        served = probabilistic if probabilistic_wins else likeliest
        ngram = self._by_conversation(sampled, "ngram", temperature)
        return Validation(scores.model_copy(update=sampled_scores), greedy, served, ngram)

    def _by_conversation(
        self, scored: dict[int, Scored], drafts: str = "likeliest", temperature: float | None = None
    ) -> dict[str, Counters]:
        """Sum the counters of each conversation's requests. `drafts` names the field of `Scored` to sum.

        The requests of a conversation are alike, so intervals must be over conversations.
        """
        requests = self.corpus.requests
        zero = Counters.zero(self.prompt_sets[0].decoding.draft_tokens, temperature)
        named_sums = []
        for conversation in _grouped(scored, requests.conversations.item).values():
            lowest_prompt_hash = int(requests.prompts[list(conversation)].min())
            name = digest(lowest_prompt_hash)[:12]
            counters = (getattr(request, drafts) for request in conversation.values())
            named_sums.append((name, sum(counters, zero)))
        return sums_by_key(named_sums)

    def _totals(self, scored: dict[int, Scored], group_of: Callable[[int], T]) -> dict[T, Counters] | None:
        """The summed counters of each group of requests, or None if there is only one group."""
        groups = _grouped(scored, group_of)
        if len(groups) == 1:
            return None
        return {name: summed(self._by_conversation(group)) for name, group in groups.items()}

    @out_of_memory("validating", TOO_MANY_PROMPTS)
    def count(self, head: Head, prompt_set: PromptSet) -> dict[int, Scored]:
        """The head's counters on the prompts of all ranks, by request number."""
        rank_scores: list[tuple[int, Scored]] = []
        draft_tokens = prompt_set.decoding.draft_tokens
        keeps_states = self.source.keeps_validation
        batches = prompt_set.rank_batches if keeps_states else prompt_set.padded_batches
        for key, requests in batches:
            if requests:
                stored = self.source.store.get(self._stored_key(key))
                answers = _take_answers(stored, draft_tokens)
            else:
                stored = {}
                answers = []
            prompts = [prompt_set.prompts[number] for number in requests]
            replay = Replay.of(prompts, answers, draft_tokens, prompt_set.window)
            if keeps_states:
                states = States(**stored)
            else:
                states = replay.capture(self.source, self._batch(prompt_set, requests))
            if not requests:
                continue
            states = states.of_layers(head.spec.aux_layers, self.source.store.origin["aux_layers"])
            rank_scores += zip(requests, self._scored(head, replay, states, prompt_set.decoding), strict=True)
        all_scores = chain.from_iterable(self.ranks.gather(rank_scores))
        return dict(sorted(all_scores))

    def _scored(self, head: Head, replay: Replay, states: States, decoding: Decoding) -> Iterator[Scored]:
        length = decoding.draft_tokens
        likeliest = replay.counters(replay.drafts(head, self.source.io, states, length))
        probabilistic: Sequence[Counters | None] = [None] * len(likeliest)
        if decoding.temperature:
            probabilistic = replay.counters(replay.sampled_drafts(head, self.source.io, states, length, decoding))
        ngram = replay.counters(replay.ngram_drafts(length))
        return map(Scored, likeliest, probabilistic, ngram, map(self._calls_a_tool, replay.answers))

    def _calls_a_tool(self, answer: Answer) -> bool:
        text = self.corpus.template.tokenizer.decode(answer.tokens[: answer.length])
        return bool(self._call_opening) and self._call_opening in text

    @cached_property
    def _call_opening(self) -> str:
        return Markers(self.corpus.template).call_opening


def _take_answers(stored: dict[str, torch.Tensor], draft_tokens: int) -> list[Answer]:
    """Remove the answers from a stored batch, which leaves only its states."""
    lengths = stored.pop("lengths").tolist()
    tokens = stored.pop("tokens").split([length + draft_tokens for length in lengths])
    return [Answer(written.tolist(), length) for written, length in zip(tokens, lengths, strict=True)]


def _grouped(scored: dict[int, Scored], group_of: Callable[[int], T]) -> dict[T, dict[int, Scored]]:
    groups: dict[T, dict[int, Scored]] = defaultdict(dict)
    for number, request in scored.items():
        groups[group_of(number)][number] = request
    return groups
