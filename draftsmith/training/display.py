"""What a run shows: a bar in a terminal and plain lines in a log, on stdout, which launchers leave alone."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

SECONDS_BETWEEN_LINES = 5


class Display:
    def __init__(self, *, visible: bool) -> None:
        # Paths and data reach these lines, so nothing in them is read as markup.
        self.console = Console(quiet=not visible, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def say(self, text: str) -> None:
        self.console.print(text)

    @contextmanager
    def progress(self, updates: int, tokens: int) -> Iterator["Meter"]:
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
        with Progress(*columns, console=self.console, disable=not self.console.is_terminal) as bar:
            yield Meter(self, bar, updates, tokens)


class Meter:
    def __init__(self, display: Display, bar: Progress, updates: int, tokens: int) -> None:
        self.display, self.bar, self.updates, self.tokens_left = display, bar, updates, tokens
        self.task = bar.add_task("", total=updates)
        self.last_update, self.last_line = time.monotonic(), -float("inf")
        self.recent_tokens = self.recent_seconds = 0.0

    def advance(self, step: int, tokens: int, loss: float | None = None, seconds_allowed: float = math.inf) -> float:
        """Show one more update, and return the recent tokens per second."""
        now = time.monotonic()
        # Old updates fade, because the speed jumps once the states come from the store.
        self.recent_tokens = 0.9 * self.recent_tokens + tokens
        self.recent_seconds = 0.9 * self.recent_seconds + now - self.last_update
        self.last_update, self.tokens_left = now, self.tokens_left - tokens
        speed = self.recent_tokens / self.recent_seconds
        left = timedelta(seconds=round(max(0, min(self.tokens_left / speed, seconds_allowed))))
        status = ("" if loss is None else f"loss {loss:.3f}  ") + f"{speed:,.0f} tokens/s  {left} left"
        self.bar.update(self.task, completed=step, description=status)
        if self.bar.disable and (now - self.last_line >= SECONDS_BETWEEN_LINES or step == self.updates):
            self.last_line = now
            self.display.say(f"step {step}/{self.updates}  {status}")
        return speed
