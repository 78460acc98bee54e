"""Which packs make each update, and this rank's share of them, loaded ahead by workers."""

import math
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, Dataset

from draftsmith.data.cache import worker_count
from draftsmith.data.packs import Pack, build_pack, plan_packs
from draftsmith.data.split import Split
from draftsmith.errors import UserError
from draftsmith.recipe.schema import Recipe
from draftsmith.verifier.capture import Verifier
from draftsmith.verifier.store import StateStore
from draftsmith.verifier.teacher import States

EMPTY = -1  # the number of the pack that fills up an update
MAX_DEFAULT_WORKERS = 4
PIXEL_BYTES_PER_TOKEN = 32 * 32 * 3 * 2 * 4  # Qwen3-VL: two frames of 32 x 32 pixels in float32


@dataclass(frozen=True)
class Update:
    epoch: int
    packs: list[int]
    tokens: int
    chains: int


class Timetable:
    """Packs are fixed once and an epoch permutes them, so an update is the same at any world size."""

    def __init__(self, split: Split, recipe: Recipe) -> None:
        corpus = split.corpus
        planned = plan_packs(corpus.lengths[split.train], recipe.pack_tokens, recipe.data_seed)
        self.packs = [split.train[members] for members in planned]  # sample numbers
        self.tokens = np.array([corpus.lengths[samples].sum() for samples in self.packs])
        self.chains = np.array([corpus.chains[samples].sum() for samples in self.packs])
        self.updates = list(islice(self._plan(recipe), recipe.train.max_steps))

    def _plan(self, recipe: Recipe) -> Iterator[Update]:
        for epoch in range(recipe.train.epochs):
            order = np.random.default_rng([recipe.seed, epoch]).permutation(len(self.packs))
            for start in range(0, len(order), recipe.packs_per_update):
                packs = order[start : start + recipe.packs_per_update]
                yield Update(epoch, packs.tolist(), int(self.tokens[packs].sum()), int(self.chains[packs].sum()))


class _PackReader(Dataset):
    def __init__(self, split: Split, timetable: Timetable, store: StateStore | None) -> None:
        self.corpus, self.packs, self.store = split.corpus, timetable.packs, store

    def __getitem__(self, number: int) -> tuple[int, Pack, States | None] | UserError:
        members = [] if number == EMPTY else self.packs[number].tolist()
        samples = [self.corpus[member] for member in members]
        states = self.store.get(f"train-{number}") if self.store else None
        try:
            return number, build_pack(samples, None if states else self.corpus.pixel_inputs(members, samples)), states
        except UserError as error:
            return error  # raised in a worker, it would reach the user wrapped in a traceback


def packs_per_rank(recipe: Recipe, world_size: int) -> int:
    return math.ceil(recipe.packs_per_update / world_size)


def rank_batches(
    split: Split,
    timetable: Timetable,
    recipe: Recipe,
    verifier: Verifier,
    store: StateStore | None,
    accelerator: Accelerator,
) -> Iterator[tuple[Pack, States, torch.Tensor]]:
    """The objective's inputs for the whole run: `packs_per_rank` of them for each update."""
    rank, world_size = accelerator.process_index, accelerator.num_processes
    share = packs_per_rank(recipe, world_size)
    order = [number for u in timetable.updates for number in (u.packs[rank::world_size] + [EMPTY] * share)[:share]]
    # Text packs cost next to nothing to build.
    workers = _image_workers(recipe) if split.corpus.has_images else 0
    loader = DataLoader(
        _PackReader(split, timetable, store),
        sampler=order,
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=workers,
        prefetch_factor=1 if workers else None,
    )
    device = verifier.model.device
    for loaded in loader:
        if isinstance(loaded, UserError):
            raise loaded
        number, pack, states = loaded
        if states is None:
            states = verifier.capture(pack)
            if store:
                store.put(f"train-{number}", states)
        yield pack.to(device), states.to(device), verifier.embed(pack.input_ids)


def _image_workers(recipe: Recipe) -> int:
    """Workers hand over pixels in shared memory, of which a container has only 64 MB unless told otherwise."""
    workers, shared = worker_count(recipe.data), Path("/dev/shm")
    if recipe.data.workers is not None or not shared.is_dir():
        return workers
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    packs = shutil.disk_usage(shared).free // (ranks * recipe.pack_tokens * PIXEL_BYTES_PER_TOKEN)
    return max(0, min(workers, MAX_DEFAULT_WORKERS, packs - 2))  # the main process holds up to two


def _unchanged(loaded: object) -> object:
    return loaded
