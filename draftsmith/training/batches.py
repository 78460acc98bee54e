"""A rank's packs with their states. Worker processes decode images and read stored states ahead of the trainer."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.data import Dataset

from draftsmith.batch.packs import Pack, Sample, build_pack
from draftsmith.batch.states import States
from draftsmith.batch.trees import as_read, for_window
from draftsmith.data.corpus import Corpus
from draftsmith.errors import ServerLost, UserError
from draftsmith.heads.base import Shape
from draftsmith.recipe.schema import Recipe
from draftsmith.training.ranks import Ranks
from draftsmith.training.schedule import EMPTY_PACK, UpdatePlan
from draftsmith.training.stopwatch import Stopwatch
from draftsmith.training.workers import read_ahead
from draftsmith.verifier.sources import DamagedStates, StateRequest, StateSource, StateStore, StoredStates

MAX_DEFAULT_WORKERS = 4


class Batch(NamedTuple):
    """All that the objective needs of one pack, on the device."""

    samples: list[int]
    pack: Pack
    states: States
    embeddings: Tensor  # of the tokens that the head reads


@dataclass(frozen=True)
class SharedBatch:
    """One pack's states, from which each head takes its batch in turn."""

    samples: list[int]
    packs: Sequence[Pack]  # the pack as each head trains on it, on the CPU
    states: States
    specs: Sequence[Shape]
    source: StateSource

    def for_head(self, number: int) -> Batch:
        spec = self.specs[number]
        pack = self.packs[number].to(self.states.aux.device)
        states = self.states.of_layers(spec.aux_layers, self.source.origin["aux_layers"])
        return Batch(self.samples, pack, states, self.source.io.embed(spec.embedded_ids(pack)))


class ReadPack(NamedTuple):
    """What a worker has prepared of one pack."""

    samples: list[int]
    request: StateRequest
    for_heads: list[Pack]


@dataclass(frozen=True)
class PackReader(Dataset):
    """Builds a pack and the request for its states, from the pack's number and the epoch. It runs in the workers."""

    corpus: Corpus
    plan: UpdatePlan
    store: StateStore
    specs: Sequence[Shape]
    seed: int
    pixel_dtype: torch.dtype
    for_a_server: bool

    def __getitem__(self, visit: tuple[int, int]) -> ReadPack | UserError:
        number, epoch = visit
        if number == EMPTY_PACK:
            sample_numbers: list[int] = []
            samples: list[Sample] = []
            key = None
        else:
            sample_numbers, samples = self.plan.trees.branches(self.plan.packs[number])
            key = self.plan.keys[number]

        stored = None
        with suppress(DamagedStates):  # the verifier then computes them again
            if key and key in self.store:
                stored = States(**self.store.get(key))

        media = []
        pixels = {}
        try:
            if not stored and self.for_a_server:
                media = self.corpus.placed_media(sample_numbers, samples)
            elif not stored:
                pixels = self.corpus.pixel_inputs(sample_numbers, samples)
        except UserError as error:
            return error  # if a worker raised it, it would reach the user wrapped in a traceback
        # The verifier would round the pixels anyway. Rounding them here halves what the worker hands over.
        pixels = {
            name: tensor.to(self.pixel_dtype) if tensor.is_floating_point() else tensor
            for name, tensor in pixels.items()
        }

        pack = for_window(build_pack(samples), self.plan.window)
        read = as_read(pack)
        for_heads = [spec.for_training(read, seed=[self.seed, epoch, number]) for spec in self.specs]
        request = StateRequest(replace(pack, pixel_inputs=pixels), key, stored, media)
        return ReadPack(sample_numbers, request, for_heads)


class BatchLoader:
    def __init__(
        self,
        recipe: Recipe,
        corpus: Corpus,
        plan: UpdatePlan,
        specs: Sequence[Shape],
        source: StoredStates,
        ranks: Ranks,
    ) -> None:
        self._specs = specs
        self._source = source
        self._ranks = ranks
        pixel_dtype = source.io.embeddings.dtype
        self._reader = PackReader(corpus, plan, source.store, specs, recipe.seed, pixel_dtype, source.is_remote)
        self.workers = min(ranks.cores, MAX_DEFAULT_WORKERS) if recipe.data.workers is None else recipe.data.workers
        if not corpus.media_kinds:
            # Text packs cost little to build. A CPU builds them itself, and one worker keeps a GPU from waiting.
            max_workers = 0 if ranks.device.type == "cpu" else 1
            self.workers = min(self.workers, max_workers)

    @contextmanager
    def load(
        self, packs: list[int], epochs: list[int] | None = None, stopwatch: Stopwatch | None = None
    ) -> Iterator[Iterator[SharedBatch]]:
        """Yield the batches of these packs in order. `epochs` has each pack's epoch. The workers end with the block."""
        visits = list(zip(packs, epochs or [0] * len(packs), strict=True))
        pin_memory = self._ranks.device.type == "cuda"
        with read_ahead(self._reader, visits, self.workers, pin_memory) as loads:
            yield self._batches(loads, stopwatch or Stopwatch(self._ranks.device))

    def empty_batch(self) -> SharedBatch:
        states = self._source.io.empty_states(len(self._source.origin["aux_layers"]))
        packs = [spec.for_training(build_pack([]), [0]) for spec in self._specs]
        return SharedBatch([], packs, states, self._specs, self._source)

    def _batches(self, loads: Iterator[ReadPack], stopwatch: Stopwatch) -> Iterator[SharedBatch]:
        waiting = deque[ReadPack]()  # the packs whose states have been requested and have not arrived yet

        def requests() -> Iterator[StateRequest]:
            for loaded in loads:
                waiting.append(loaded)
                stopwatch.lap("data")
                yield loaded.request

        results = self._source.states(requests())
        if self._source.is_remote:
            results = self._until_any_rank_fails(results)
        for states in results:
            samples, request, for_heads = waiting.popleft()
            states = states.to(self._ranks.device)
            verifier_has_run = request.needs_verifier or self._source.shards > 1
            stopwatch.lap("verifier" if verifier_has_run else "data")
            yield SharedBatch(samples, for_heads, states, self._specs, self._source)
            stopwatch.lap("head")

    def _until_any_rank_fails(self, results: Iterator[States]) -> Iterator[States]:
        """If one rank loses its server, all raise that at the same pack, so that they can save together."""
        while True:
            states = None
            lost = None
            try:
                states = next(results, None)
            except ServerLost as error:
                lost = error
            if self._ranks.any(lost is not None):
                raise next(error for error in self._ranks.gather(lost) if error)
            if states is None:
                return
            yield states
