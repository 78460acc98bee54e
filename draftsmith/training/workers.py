"""The worker processes that read packs ahead of the trainer: how their results travel, and how they end."""

import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from multiprocessing.reduction import DupFd
from tempfile import TemporaryFile
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset
from torch.utils.data._utils.signal_handling import _remove_worker_pids

from draftsmith.errors import UserError, WorkerDied


@contextmanager
def read_ahead(dataset: Dataset, keys: Sequence[Any], workers: int, pin_memory: bool) -> Iterator[Iterator[Any]]:
    """Yield the dataset's items for these keys in order. An item that is a `UserError` is raised in its turn."""
    loader = DataLoader(
        dataset,
        sampler=keys,
        batch_size=None,
        collate_fn=Parcel if workers else _unchanged,
        num_workers=workers,
        prefetch_factor=1 if workers else None,
        pin_memory=pin_memory,
        worker_init_fn=_ignore_signals,
    )
    with _dead_workers_explained(), ExitStack() as stack:
        items: Any = iter(loader)
        if workers:
            for worker in items._workers:  # they ignore SIGTERM, so at exit Python would wait for them for ever
                stack.callback(worker.kill)
            stack.callback(items._shutdown_workers)
            # torch would raise a worker's death from a signal handler, in whatever code is running. There it can
            # leave a lock held, or pass for that code's own failure. Without the handler, the next read reports it.
            _remove_worker_pids(id(items))
            items._worker_pids_set = False
        yield _with_errors_raised(items)


def _with_errors_raised(items: Iterator[Any]) -> Iterator[Any]:
    for item in items:
        if isinstance(item, UserError):
            raise item
        yield item


@contextmanager
def _dead_workers_explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if str(error).startswith("DataLoader worker (pid"):
            raise WorkerDied from None
        raise


class Parcel:
    """Carries a worker's result to the training process in an anonymous file. Unpickling it gives the result itself.

    torch would hand over the tensors in /dev/shm, of which a container has only 64 MB by default.
    """

    def __init__(self, content: object) -> None:
        with os.fdopen(os.memfd_create("pack"), "wb") if hasattr(os, "memfd_create") else TemporaryFile() as file:
            torch.save(content, file)
            self.descriptor = DupFd(file.fileno())

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpacked, (self.descriptor,)


def _unpacked(descriptor: Any) -> object:
    try:
        file_number = descriptor.detach()  # asks the worker, over a socket
    except (ConnectionError, EOFError, FileNotFoundError):
        return WorkerDied()  # not raised, because on a GPU machine this runs in torch's thread that pins memory
    with os.fdopen(file_number, "rb") as file:
        file.seek(0)
        return torch.load(file, weights_only=False)


def _ignore_signals(worker: int) -> None:
    """A scheduler signals every process of a job, and a dead worker would end its rank before the rank has saved."""
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, signal.SIG_IGN)


def _unchanged(item: object) -> object:
    return item
