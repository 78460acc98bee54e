"""Which packs make each update, which rank gets them, and the learning rate of each update."""

import itertools
import math
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from draftsmith.data.split import Split
from draftsmith.data.trees import work_of
from draftsmith.files import digest
from draftsmith.recipe.schema import Recipe, TrainSettings
from draftsmith.runs.checkpoints import Progress

OPEN_PACKS = 32  # how many packs are being filled at a time
TIMED_UPDATES = 3  # the pace of a run is that of the quickest of this many recent updates
EMPTY_PACK = -1  # the number of the pack that pads an update, so that every rank gets equally many


@dataclass(frozen=True)
class Update:
    epoch: int
    packs: list[int]
    tokens: int
    chains: int


class UpdatePlan:
    """Packs are fixed once and each epoch permutes them, so an update is the same at any world size.

    A checkpoint therefore stores only the step's number. `runs` has the progress of each head that uses this plan.
    """

    def __init__(self, split: Split, recipe: Recipe, window: int | None, runs: Sequence[Progress] = ()) -> None:
        trees = split.trees
        self.trees = trees
        self.window = window  # the longest among the heads
        planned = plan_packs(trees.tokens, recipe.pack_tokens, recipe.data_seed)
        self.packs = [np.array(pack) for pack in planned]  # each pack's tree numbers
        self.tokens = self._sum_by_pack(trees.tokens)
        self.read_tokens = self._sum_by_pack(trees.read_tokens(window))
        self.chains = self._sum_by_pack(trees.chains)
        self.keys = [f"pack-{digest(trees.content(pack, window))}" for pack in self.packs]  # in the state store
        # The order of the packs depends on no setting of the head, so that the heads of a sweep can share it.
        self.work = work_of(self.tokens, self.chains)
        self.is_long = self.tokens > recipe.pack_tokens  # such a pack is one request or tree
        self.media_kinds = split.corpus.media_kinds
        self.packs_per_update = recipe.packs_per_update

        planned_updates = recipe.epochs * math.ceil(len(self.packs) / self.packs_per_update)
        planned_updates = min(planned_updates, recipe.train.max_steps or planned_updates)
        next_steps = [run.step for run in runs if not run.ended]
        # A run whose data has shrunk may be past the plan's end. It still makes a last update, which is validated.
        last_update = max([planned_updates, *(step + 1 for step in next_steps)])
        updates = (update for epoch in itertools.count() for update in self._epoch(epoch, recipe.seed))
        self.updates = list(itertools.islice(updates, last_update))
        self.first_step = 0
        if runs:
            self.first_step = min(next_steps, default=len(self.updates))

    def samples_of(self, pack: int) -> list[int]:
        return [] if pack == EMPTY_PACK else self.trees.samples_of(self.packs[pack])

    def _sum_by_pack(self, of_trees: np.ndarray) -> np.ndarray:
        return np.array([of_trees[pack].sum() for pack in self.packs])

    def packs_left(self) -> list[int]:
        return [number for update in self.updates[self.first_step :] for number in update.packs]

    def visits(self, updates: Sequence[Update], rank: int, world_size: int) -> tuple[list[int], list[int]]:
        """This rank's packs for these updates, and the epoch of each."""
        count = per_rank(self.packs_per_update, world_size)
        packs = [number for update in updates for number in self.share(update.packs, count, rank, world_size)]
        return packs, [update.epoch for update in updates for _ in range(count)]

    def share(self, packs: list[int], count: int, rank: int, world_size: int) -> list[int]:
        """This rank's `count` packs. They are dealt from the largest down, back and forth, to even out the work."""
        ranked = sorted(packs, key=lambda number: -self.work[number])
        ranked += [EMPTY_PACK] * (count * world_size - len(packs))
        rank_packs = []
        for turn in range(count):
            seat = world_size - 1 - rank if turn % 2 else rank
            rank_packs.append(ranked[turn * world_size + seat])
        return rank_packs

    def _epoch(self, epoch: int, seed: int) -> Iterator[Update]:
        random = np.random.default_rng([seed, epoch])
        # The pack with the most work and the one with the most prompt tokens, such as images, come first, so that a
        # run which lacks memory fails at once.
        first = [int(self.work.argmax()), int((self.tokens - self.chains).argmax())] if epoch == 0 else []
        order = list(dict.fromkeys(first + random.permutation(len(self.packs)).tolist()))
        if self.packs_per_update == 1 or not self.is_long.any():
            updates = self._cut_into_updates(order)
        else:
            # All ranks wait for the slowest, so a long pack shares its update with others of about its size.
            order.sort(key=lambda number: -self.work[number] if self.is_long[number] else 0)
            updates = self._cut_into_updates(order)
            random.shuffle(updates)
            updates.sort(key=set(first).isdisjoint)
        for packs in updates:
            yield Update(epoch, packs, int(self.tokens[packs].sum()), int(self.chains[packs].sum()))

    def _cut_into_updates(self, packs: list[int]) -> list[list[int]]:
        return [packs[start : start + self.packs_per_update] for start in range(0, len(packs), self.packs_per_update)]


def plan_packs(lengths: np.ndarray, capacity: int, seed: int) -> list[list[int]]:
    """Group indices of `lengths` into packs: in random order, each into the fullest open pack that has room.

    One that is longer than the capacity gets a pack to itself.
    """
    packs: list[list[int]] = []
    room: dict[int, int] = {}  # open pack -> free tokens
    for index in np.random.default_rng(seed).permutation(len(lengths)).tolist():
        length = int(lengths[index])
        with_room = [pack for pack in room if room[pack] >= length]
        if with_room:
            pack = min(with_room, key=room.__getitem__)
        else:
            pack = len(packs)
            if len(room) == OPEN_PACKS:
                del room[min(room, key=room.__getitem__)]
            packs.append([])
            room[pack] = capacity
        packs[pack].append(index)
        room[pack] -= length
    return packs


def per_rank(count: int, world_size: int) -> int:
    return math.ceil(count / world_size)


class LearningRateClock:
    """Moves a run along its learning-rate schedule: an update at a time, or faster if `train.max_hours` would run out.

    It also knows when a checkpoint is due. It runs only while the head trains, so a slow start costs no updates.
    """

    def __init__(self, settings: TrainSettings, updates: int, progress: Progress) -> None:
        self.settings = settings
        self.updates = updates
        self.progress = progress
        self.recent = deque[float](maxlen=TIMED_UPDATES)  # the seconds that the last updates took

    def start(self) -> None:
        self.origin = time.monotonic() - self.progress.seconds  # the time before a resume counts too
        self.saved_at = self.progress.seconds
        self.advanced_at = self.progress.seconds

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.origin

    @property
    def seconds_left(self) -> float:
        return 3600 * (self.settings.max_hours or math.inf) - self.advanced_at

    @property
    def learning_rate(self) -> float:
        assert self.settings.learning_rate  # a run has derived it
        position = min(self.progress.position, self.updates - 1)
        return self.settings.learning_rate * schedule(position, self.updates, self.settings.warmup_share)

    def save_is_due(self, unsaved_seconds: float) -> bool:
        by_count = self.progress.step % self.settings.save_every == 0
        by_time = unsaved_seconds >= 60 * self.settings.save_minutes
        return by_count or by_time or self.progress.ended

    def advance(self, now: float) -> None:
        """Count one update. `now` is the value of `seconds` on which the ranks have agreed."""
        progress = self.progress
        took = now - self.advanced_at
        left = self.seconds_left
        progress.step += 1
        progress.seconds = now
        self.advanced_at = now

        no_time_for_another = 2 * took > left
        progress.ended = no_time_for_another or progress.step == self.updates
        if progress.ended:
            return

        # An update that compiles, or that follows a validation, is unusually slow, so the pace needs several updates.
        self.recent.append(took)
        pace_is_known = len(self.recent) == TIMED_UPDATES or 4 * sum(self.recent) > left
        stride = 0.0
        if pace_is_known:  # spread the rest of the schedule over the updates for which there is time
            stride = (self.updates - progress.position) * min(self.recent) / left
        progress.position = max(progress.step, progress.position + stride)


def schedule(update: float, updates: int, warmup_share: float) -> float:
    """The share of the peak learning rate for an update, counted from 0: a linear rise, then a linear fall."""
    warmup = int(updates * warmup_share)
    if update < warmup:
        return (update + 1) / (warmup + 1)
    return (updates - update) / (updates - warmup)
