"""Which packs make each update, and which rank gets them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from draftsmith.data.packs import plan_packs
from draftsmith.data.split import Split
from draftsmith.files import digest
from draftsmith.recipe.schema import Recipe

EMPTY = -1  # the number of the pack that fills up an update


@dataclass(frozen=True)
class Update:
    epoch: int
    packs: list[int]
    tokens: int
    chains: int


class Timetable:
    """Packs are fixed once and an epoch permutes them, so an update is the same at any world size.

    A step's number is thus all that a checkpoint needs of the data, and changing this order breaks old checkpoints.
    """

    def __init__(self, split: Split, recipe: Recipe) -> None:
        corpus = split.corpus
        planned = plan_packs(corpus.lengths[split.train], recipe.pack_tokens, recipe.data_seed)
        self.packs = [split.train[members] for members in planned]  # sample numbers
        self.tokens = np.array([corpus.lengths[samples].sum() for samples in self.packs])
        self.chains = np.array([corpus.chains[samples].sum() for samples in self.packs])
        self.keys = [f"pack-{digest(corpus.contents[samples].tolist())}" for samples in self.packs]
        self.work = self.tokens + recipe.train.ttt_steps * self.chains  # the rows that the head computes and keeps
        self.updates = list(islice(self._plan(recipe), recipe.train.max_steps))

    def members(self, number: int) -> list[int]:
        return [] if number == EMPTY else self.packs[number].tolist()

    def share(self, packs: list[int], slots: int, rank: int, world_size: int) -> list[int]:
        """This rank's `slots` packs. They are dealt from the largest down, back and forth, to even out the work."""
        ranked = sorted(packs, key=lambda number: -self.work[number])
        ranked += [EMPTY] * (slots * world_size - len(packs))
        return [ranked[slot * world_size + (world_size - 1 - rank if slot % 2 else rank)] for slot in range(slots)]

    def _plan(self, recipe: Recipe) -> Iterator[Update]:
        for epoch in range(recipe.train.epochs):
            order = np.random.default_rng([recipe.seed, epoch]).permutation(len(self.packs)).tolist()
            if epoch == 0:
                # If memory is to run out, in the head or on a pack full of images, it should do so at once.
                largest = [int(self.work.argmax()), int((self.tokens - self.chains).argmax())]
                order = list(dict.fromkeys(largest + order))
            for start in range(0, len(order), recipe.packs_per_update):
                packs = order[start : start + recipe.packs_per_update]
                yield Update(epoch, packs, int(self.tokens[packs].sum()), int(self.chains[packs].sum()))


def slots_for(packs: int, world_size: int) -> int:
    return math.ceil(packs / world_size)
