"""The errors that the command line shows without a traceback, and help with the wording of messages."""

import re
from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """A mistake that the user can fix. The message names the cause and the fix in a line or two."""


class ServerLost(UserError):
    """A server gives no more answers or states. A run saves a checkpoint before it ends with this."""


class Diverged(UserError):
    """A head's loss is no longer finite. A sweep goes on with its other heads."""


class WorkerDied(UserError):
    """A process that tokenizes rows or reads packs has ended without a result, as when the kernel kills it."""

    def __str__(self) -> str:
        return "A process that loads data has died.\nIt may have run out of memory: lower data.workers."


class Stopped(KeyboardInterrupt):
    """A signal has ended a run, after it saved a checkpoint."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal


def first_line(error: BaseException) -> str:
    """A library's own words for what went wrong, short enough to quote."""
    if type(error).__module__.startswith("pydantic_core"):  # its own first line only counts the problems
        problem = error.errors()[0]  # type: ignore[attr-defined]
        field = ".".join(map(str, problem["loc"])) or "its content"
        return f"{field}: {problem['msg']}"
    # The Hub's errors can open with a line that holds only their request's id, and give the reason further down.
    text = re.sub(r" ?\(Request ID: [^)]*\)", "", str(error))
    line, *rest = text.strip().splitlines() or [type(error).__name__]
    reason = getattr(error, "server_message", None)
    if rest and rest[0].startswith("- "):  # as when the Hub refuses a card, with a list of its faults under a heading
        reason = rest[0].removeprefix("- ")
    if not reason or reason in line:
        return line
    return f"{line} {' '.join(reason.split())}"


def printable(text: str) -> str:
    """The text with its control characters spelled out, so that a terminal does not obey escape sequences in it."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def nearest(name: str, candidates: Iterable[str]) -> str:
    return get_close_matches(name, list(candidates), n=1, cutoff=0)[0]
