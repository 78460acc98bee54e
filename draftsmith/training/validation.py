"""The held-out prompts, answered once and replayed for every head."""

from dataclasses import asdict, replace

import torch

from draftsmith.data.prompt_batches import by_length
from draftsmith.data.sample import Sample
from draftsmith.devices import out_of_memory
from draftsmith.files import digest
from draftsmith.formats.record import Scores
from draftsmith.head.model import Head
from draftsmith.scoring.counters import Counters
from draftsmith.scoring.replay import Replay, record_replay
from draftsmith.training.setup import Setup
from draftsmith.training.supply import Supply
from draftsmith.training.timetable import slots_for
from draftsmith.verifier.answers import Answer
from draftsmith.verifier.decoding import Decoding, greedy_decoding, read_generation_config
from draftsmith.verifier.teacher import States


class Validation:
    def __init__(self, setup: Setup, decoding: Decoding) -> None:
        self.setup, self.decoding, corpus = setup, decoding, setup.split.corpus
        self.prompts = {index: corpus.first_prompt(index) for index in setup.split.held_out.tolist()}
        # The batches are the same at any world size, and so are their answers.
        batches = list(by_length(self.prompts, decoding.max_tokens))
        manner = (asdict(decoding), setup.recipe.data_seed if decoding.temperature else None)
        keyed = [(f"answers-{digest(corpus.contents[batch].tolist(), manner)}", batch) for batch in batches]
        self.own = keyed[setup.ranks.rank :: setup.ranks.size]
        self.rounds = slots_for(len(batches), setup.ranks.size)

    @property
    def tokens(self) -> dict[str, int]:
        """The most that each of this rank's batches can hold."""
        longest = self.decoding.max_tokens + self.decoding.draft_tokens
        return {key: sum(len(self.prompts[i].input_ids) + longest for i in batch) for key, batch in self.own}

    @out_of_memory("answering the validation prompts", "Lower validation.prompts or validation.max_tokens.")
    def record(self, supply: Supply) -> None:
        """Have the verifier answer the prompts whose answers are not in the store."""
        manner = f"at temperature {self.decoding.temperature}" if self.decoding.temperature else "greedily"
        for number in range(self.rounds):
            key, members = self.own[number] if number < len(self.own) else ("", [])
            needed = bool(members) and key not in supply.store
            if not (verifier := supply.must_run(needed)):
                continue
            self.setup.display.say(f"The verifier answers the held-out prompts {manner}: {number + 1} of {self.rounds}")
            if not needed:
                record_replay(verifier, [Sample([0], [])], {}, replace(self.decoding, max_tokens=2))
                continue
            prompts = [self.prompts[index] for index in members]
            torch.manual_seed(int(key[-8:], 16))
            pixels = self.setup.split.corpus.pixel_inputs(members, prompts)
            replay, states = record_replay(verifier, prompts, pixels, self.decoding)
            tokens = torch.tensor([token for answer in replay.answers for token in answer.tokens])
            lengths = torch.tensor([answer.length for answer in replay.answers])
            supply.store.put(key, states._asdict() | {"tokens": tokens, "lengths": lengths})

    @out_of_memory("validating", "Lower validation.prompts or validation.max_tokens.")
    def score(self, head: Head, supply: Supply) -> dict[int, Counters]:
        """The counters of all ranks' prompts, by the number of their source."""
        own, look_ahead = list[tuple[int, Counters]](), self.decoding.draft_tokens
        for key, members in self.own:
            stored = supply.store.get(key)
            lengths = stored.pop("lengths").tolist()
            tokens = stored.pop("tokens").split([length + look_ahead for length in lengths])
            answers = [Answer(written.tolist(), length) for written, length in zip(tokens, lengths, strict=True)]
            replay = Replay.of([self.prompts[index] for index in members], answers, look_ahead)
            sources = self.setup.split.corpus.source_of[members].tolist()
            own += zip(sources, replay.score(head, supply.ends, States(**stored)), strict=True)
        by_source: dict[int, Counters] = {}
        for source, counters in (pair for pairs in self.setup.ranks.gather(own) for pair in pairs):
            by_source[source] = by_source.get(source, Counters.zero(look_ahead)) + counters
        return dict(sorted(by_source.items()))


def plan_validations(setup: Setup) -> list[Validation]:
    """The greedy one, which chooses the best head, and perhaps a sampled one."""
    settings, published = setup.recipe.validation, read_generation_config(setup.recipe.verifier, setup.config)
    greedy = greedy_decoding(
        published, setup.split.corpus.template.tokenizer, settings.max_tokens, settings.draft_tokens
    )
    temperature = published.temperature if settings.temperature is None else settings.temperature
    decodings = [greedy, greedy.beside_a_head(temperature)] if temperature else [greedy]
    return [Validation(setup, decoding) for decoding in decodings]


def replay_tokens(validations: list[Validation]) -> dict[str, int]:
    return {key: tokens for validation in validations for key, tokens in validation.tokens.items()}


def score_all(validations: list[Validation], head: Head, supply: Supply, step: int) -> Scores:
    """Print the head's scores, and return them."""
    sources, say = supply.setup.split.corpus.sources, supply.setup.display.say
    greedy, *others = validations
    nothing = Counters.zero(greedy.decoding.draft_tokens)
    by_source = greedy.score(head, supply)
    overall, numbered, sampled = sum(by_source.values(), nothing), None, None
    say(f"step {step}: {overall}")
    if len(by_source) > 1:
        numbered = {number + 1: own.as_score() for number, own in by_source.items()}
        say("\n".join(f"  {sources[number].name}: {own}" for number, own in by_source.items()))
    for validation in others:
        counters, temperature = sum(validation.score(head, supply).values(), nothing), validation.decoding.temperature
        sampled = counters.as_score(temperature)
        say(f"  at temperature {temperature}: {counters}")
    return Scores(step=step, validation=overall.as_score(), sampled_validation=sampled, validation_by_source=numbered)
