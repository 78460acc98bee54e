"""A sign of life during a long wait, whichever library is the one at work."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from datetime import timedelta
from typing import Any, TextIO

SILENT_SECONDS = 9.0


class _Watched:
    """A stream that knows when it was last written to. A library's own progress bar counts, too."""

    def __init__(self, stream: TextIO) -> None:
        self.stream, self.written_at = stream, time.monotonic()

    def write(self, text: str) -> int:
        self.written_at = time.monotonic()
        return self.stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextmanager
def heartbeat(stream: TextIO) -> Iterator[None]:
    out, err, done = _Watched(sys.stdout), _Watched(sys.stderr), threading.Event()

    def beat() -> None:
        beaten_at = 0.0
        while not done.wait(SILENT_SECONDS / 20):
            now, written_at = time.monotonic(), max(out.written_at, err.written_at)
            if now - max(written_at, beaten_at) >= SILENT_SECONDS:
                print(f"  still working, {timedelta(seconds=round(now - written_at))}", file=stream, flush=True)
                beaten_at = now

    if os.environ.get("RANK", "0") == "0":
        threading.Thread(target=beat, daemon=True).start()
    try:
        with redirect_stdout(out), redirect_stderr(err):
            yield
    finally:
        done.set()
