"""A rank's packs with their states, loaded ahead by workers."""

import shutil
import signal
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from draftsmith.data.cache import worker_count
from draftsmith.data.packs import Pack, build_pack
from draftsmith.errors import UserError
from draftsmith.training.clocks import Stopwatch
from draftsmith.training.setup import Setup
from draftsmith.training.supply import Supply
from draftsmith.training.timetable import EMPTY
from draftsmith.verifier.store import StateStore
from draftsmith.verifier.teacher import States

MAX_DEFAULT_WORKERS = 4
PIXEL_VALUES_PER_TOKEN = 32 * 32 * 3 * 2  # Qwen3-VL: two frames of 32 x 32 RGB pixels


class Batch(NamedTuple):
    samples: list[int]
    pack: Pack
    states: States
    embeddings: torch.Tensor  # [T, H]


class _PackReader(Dataset):
    def __init__(self, setup: Setup, store: StateStore, verifier_dtype: torch.dtype) -> None:
        self.corpus, self.timetable, self.store = setup.split.corpus, setup.timetable, store
        self.verifier_dtype = verifier_dtype

    def __getitem__(self, number: int) -> tuple[str | None, list[int], Pack, States | None] | UserError:
        members, key = self.timetable.members(number), None if number == EMPTY else self.timetable.keys[number]
        samples = [self.corpus[member] for member in members]
        try:
            states = States(**self.store.get(key)) if key and key in self.store else None
            pixels = {} if states else self.corpus.pixel_inputs(members, samples)
        except UserError as error:
            return error  # raised in a worker, it would reach the user wrapped in a traceback
        # The verifier would round them anyway. Here that halves what crosses shared memory and the bus.
        pixels = {name: t.to(self.verifier_dtype) if t.is_floating_point() else t for name, t in pixels.items()}
        return key, members, build_pack(samples, pixels), states


def load_batches(setup: Setup, supply: Supply, order: list[int], watch: Stopwatch) -> Generator[Batch, None, None]:
    device = setup.ranks.device
    workers = _worker_count(setup, supply.dtype)
    # Text packs cost next to nothing to build, but a GPU would wait for them and for their stored states.
    workers = workers if setup.split.corpus.has_images else min(workers, int(device.type != "cpu"))
    loader = DataLoader(
        _PackReader(setup, supply.store, supply.dtype),
        sampler=order,
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=workers,
        prefetch_factor=1 if workers else None,
        pin_memory=device.type == "cuda",
        worker_init_fn=_outlast_signals,
    )
    with _running(loader) as loads:
        for loaded in loads:
            if isinstance(loaded, UserError):
                raise loaded
            key, members, pack, stored = loaded
            watch.lap("data")
            states = supply.states(key, pack, stored).to(device)
            watch.lap("verifier" if supply.is_sharded or (key and not stored) else "data")
            pack = pack.to(device)
            yield Batch(members, pack, states, supply.ends.embed(pack.input_ids))
            watch.lap("head")


def first_states(setup: Setup, supply: Supply, tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids and aux states of the run's first packs, on the CPU, and the same on every rank."""
    packs = [number for update in setup.timetable.updates if not update.epoch for number in update.packs]
    packs = packs[: 1 + int(setup.timetable.tokens[packs].cumsum().searchsorted(tokens))]
    batches = load_batches(setup, supply, packs, Stopwatch(setup.ranks.device))
    input_ids, aux = zip(*((batch.pack.input_ids.cpu(), batch.states.aux.cpu()) for batch in batches), strict=True)
    return torch.cat(input_ids), torch.cat(aux)


def empty_batch(setup: Setup, supply: Supply) -> Batch:
    pack = build_pack([]).to(setup.ranks.device)
    states = supply.ends.blank_states(len(setup.start.spec.aux_layers))
    return Batch([], pack, states, supply.ends.embed(pack.input_ids))


def _worker_count(setup: Setup, pixel_dtype: torch.dtype) -> int:
    """Workers hand over pixels and states in shared memory, of which a container has only 64 MB by default."""
    recipe, shared = setup.recipe, Path("/dev/shm")
    if recipe.data.workers is not None or not shared.is_dir():
        return worker_count(recipe.data)
    pack_bytes = recipe.pack_tokens * PIXEL_VALUES_PER_TOKEN * pixel_dtype.itemsize
    packs = shutil.disk_usage(shared).free // (setup.ranks.on_node * pack_bytes)
    return max(0, min(worker_count(recipe.data), MAX_DEFAULT_WORKERS, packs - 2))  # the main process holds up to two


@contextmanager
def _running(loader: DataLoader) -> Iterator[Any]:
    """The workers ignore SIGTERM, so at exit Python would wait for ever for one that had not been told to end."""
    loads: Any = iter(loader)
    try:
        yield loads
    finally:
        if loader.num_workers:
            try:
                loads._shutdown_workers()
            finally:
                for worker in loads._workers:
                    worker.kill()


def _outlast_signals(worker: int) -> None:
    """A scheduler signals every process of a job, and a dead worker would end its rank before that has saved."""
    for ending in (signal.SIGINT, signal.SIGTERM):
        signal.signal(ending, signal.SIG_IGN)


def _unchanged(loaded: object) -> object:
    return loaded
