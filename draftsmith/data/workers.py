"""Forked processes that share the tokenizing of a source.

Each has a pipe of its own, which ends when it dies. The standard library's pools share one pipe, and wait for ever
for the rest of a result whose sender was killed.
"""

import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import torch

from draftsmith.errors import UserError, WorkerDied

T = TypeVar("T")


def map_in_workers(work: Callable[[range], T], pieces: Sequence[range], workers: int) -> Iterator[T]:
    """The result of each piece, in order. Whichever worker is free takes the next piece."""
    forks = multiprocessing.get_context("fork")
    with ExitStack() as stack:
        free: list[Any] = []
        for _ in range(workers):
            connection, far_end = forks.Pipe()
            free.append(stack.enter_context(connection))
            process = forks.Process(target=_run_worker, args=(work, far_end, os.getpid()), daemon=True)
            process.start()
            far_end.close()
            stack.callback(process.join)
            stack.callback(process.kill)

        next_piece = 0
        piece_of: dict[Any, int] = {}  # the number of the piece that each busy worker has
        results: dict[int, T | Exception] = {}
        for number in range(len(pieces)):
            while number not in results:
                try:
                    while free and next_piece < len(pieces):
                        connection = free.pop()
                        connection.send(pieces[next_piece])
                        piece_of[connection] = next_piece
                        next_piece += 1
                    free += wait(list(piece_of))
                    for connection in piece_of.keys() & free:
                        results[piece_of.pop(connection)] = connection.recv()
                except (EOFError, OSError):
                    raise WorkerDied from None
            result = results.pop(number)
            if isinstance(result, Exception):
                raise result
            yield result


def _run_worker(work: Callable[[range], object], connection: Connection, parent: int) -> None:
    def end_with_parent() -> None:
        """A piece of videos can take minutes, so a worker must not finish it for a parent that was killed."""
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    torch.set_num_threads(1)  # a forked process hangs in the thread pool that it inherits
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle
    threading.Thread(target=end_with_parent, daemon=True).start()
    while True:
        piece = connection.recv()
        try:
            result = work(piece)
        except (UserError, OSError) as error:
            result = error
        except Exception:
            result = RuntimeError(f"A worker process has failed:\n{traceback.format_exc()}")
        connection.send(result)
