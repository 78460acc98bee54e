"""The processes that tokenize rows and read packs can be killed at any moment, as when memory runs out."""

import multiprocessing
import os
import pickle
import signal
import time
from multiprocessing.connection import Connection

import psutil
import pytest

from draftsmith.data.workers import map_in_workers
from draftsmith.errors import UserError, WorkerDied
from draftsmith.training.workers import Parcel, read_ahead

FORKS = multiprocessing.get_context("fork")
PIECES = [range(start, start + 1) for start in range(20)]


class Items:
    def __init__(self, read):
        self.read = read

    def __getitem__(self, key):
        return self.read(key)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def kill_and_wait(pid):
    process = psutil.Process(pid)
    process.kill()
    while process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
        time.sleep(0.01)


def test_results_keep_their_order_while_a_free_worker_takes_the_pieces_after_a_slow_one():
    last_has_begun = FORKS.Event()

    def work(piece):
        if piece == PIECES[-1]:
            last_has_begun.set()
        if piece == PIECES[0]:
            assert last_has_begun.wait(60)
        return piece.start, os.getpid()

    numbers, pids = zip(*map_in_workers(work, PIECES, 2), strict=True)
    assert numbers == tuple(range(20))
    assert len(set(pids)) == 2
    assert not any(map(psutil.pid_exists, pids))


@pytest.mark.parametrize("bytes_sent", [0, 2, 100])
def test_a_tokenizing_worker_that_dies_in_the_middle_of_a_result_is_reported(bytes_sent):
    def send_part(connection, message):
        os.write(connection.fileno(), message[:bytes_sent])
        die()

    def work(piece):
        if piece.start == 5:
            Connection._send = send_part
        return "x" * 1000

    with pytest.raises(WorkerDied, match=r"lower data\.workers"):
        list(map_in_workers(work, PIECES, 2))


def test_a_tokenizing_worker_that_dies_between_pieces_is_reported():
    pids = map_in_workers(lambda piece: os.getpid(), PIECES, 1)
    kill_and_wait(next(pids))
    with pytest.raises(WorkerDied):
        list(pids)


@pytest.mark.parametrize(
    ("raised", "arrives", "words"),
    [
        (UserError("a bad row"), UserError, "^a bad row$"),
        (PermissionError(13, "denied", "rows.jsonl"), PermissionError, "denied: 'rows.jsonl'"),
        (KeyError("a bug"), RuntimeError, r"(?s)in work.*KeyError: 'a bug'"),
    ],
)
def test_a_tokenizing_workers_own_error_reaches_the_parent(raised, arrives, words):
    def work(piece):
        raise raised

    with pytest.raises(arrives, match=words):
        list(map_in_workers(work, PIECES, 2))


def test_a_tokenizing_worker_ends_in_the_middle_of_a_piece_when_its_parent_is_killed():
    ours, theirs = FORKS.Pipe()

    def work(piece):
        theirs.send(os.getpid())
        time.sleep(120)

    parent = FORKS.Process(target=lambda: list(map_in_workers(work, PIECES, 1)))
    parent.start()
    worker = ours.recv()
    theirs.close()
    parent.kill()
    assert ours.poll(60), f"worker {worker} still holds its end of the pipe"
    parent.join()


def test_a_loader_workers_death_is_raised_by_the_next_read_and_interrupts_no_other_code():
    ours, theirs = FORKS.Pipe()

    def read(key):
        theirs.send(os.getpid())
        time.sleep(60)

    reached_the_read = False
    with pytest.raises(WorkerDied), read_ahead(Items(read), range(5), workers=1, pin_memory=False) as items:
        kill_and_wait(ours.recv())
        reached_the_read = True
        next(items)
    assert reached_the_read


def test_a_result_whose_loader_worker_has_died_arrives_as_that_error():
    ours, theirs = FORKS.Pipe()

    def send_and_die():
        theirs.send_bytes(pickle.dumps(Parcel("a pack")))
        die()

    worker = FORKS.Process(target=send_and_die)
    worker.start()
    worker.join()
    assert isinstance(ours.recv(), WorkerDied)


def test_a_loader_workers_own_error_is_not_taken_for_its_death():
    def read(key):
        raise RuntimeError("a bug")

    with (
        read_ahead(Items(read), range(5), workers=1, pin_memory=False) as items,
        pytest.raises(RuntimeError, match="a bug"),
    ):
        next(items)
