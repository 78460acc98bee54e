"""What can go wrong outside the model: a signal, a full device, the death of another rank, a failed fast path."""

import re
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType

from draftsmith.errors import UserError
from draftsmith.fast_paths import FastPath
from draftsmith.training.ranks import Ranks

ENDINGS = (signal.SIGINT, signal.SIGTERM)
PACK_TOO_LARGE = (
    "Lower train.pack_tokens, which is data.max_length unless it is set, or train.ttt_steps; for images, "
    "verifier.mm_processor_kwargs.max_pixels. On several GPUs, verifier.shard=true frees memory too."
)
ECHO_SECONDS = 1.0  # a launcher passes on the Ctrl-C that the terminal has already sent


class StopRequest:
    """Notes SIGTERM and Ctrl-C, for the loop to act on when it can save. A second Ctrl-C does not wait."""

    def __init__(self) -> None:
        self.signal, self._first_at = 0, 0.0

    def __enter__(self) -> "StopRequest":
        can_handle = threading.current_thread() is threading.main_thread()
        self._usual = {ending: signal.signal(ending, self._note) for ending in ENDINGS if can_handle}
        return self

    def __exit__(self, *error: object) -> None:
        for ending, handler in self._usual.items():
            signal.signal(ending, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if not self.signal:
            self.signal, self._first_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._first_at > ECHO_SECONDS:
            raise KeyboardInterrupt


@contextmanager
def lost_ranks() -> Iterator[None]:
    """The cause is that rank's error, which the others' tracebacks would bury."""
    try:
        yield
    except RuntimeError as error:
        if re.search("Connection (closed|reset) by peer|Broken pipe", str(error)):
            raise UserError("Another rank has ended, so this one does too. Its error says why.") from None
        raise


def report_fallbacks(paths: Sequence[FastPath], ranks: Ranks, say: Callable[[str], None]) -> None:
    """Say one line for each fast path that a rank has given up since the last call. Every rank must call this."""
    failed = [path for path in paths if path.fault and not path.reported]
    for path in failed:
        path.reported = True
    by_rank = ranks.gather({path.name: path.fault for path in failed})
    for name in dict.fromkeys(name for faults in by_rank for name in faults):
        numbers = [rank for rank, faults in enumerate(by_rank) if name in faults]
        where = "" if len(numbers) == ranks.size else f" on rank {', '.join(map(str, numbers))}"
        say(f"Warning: {name} has failed{where}, so the run takes the slower plain path: {by_rank[numbers[0]][name]}")
