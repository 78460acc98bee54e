"""What all readers of rows share: the error for an unusable row, and access to fields that may be JSON strings."""

import json
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

from draftsmith.errors import printable

Row = dict[str, Any]
ROW_NUMBER = "source_row"  # the field in which the verifier's answers name their row, counted from 1
MARKERS = {"image": "<image>", "video": "<video>"}  # in a text, each stands for the row's next image or video
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".jp2", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
UNDECODED_PICTURE_SUFFIXES = (".pdf", ".djvu", ".heic", ".heif", ".jxl", ".svg")
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi")
CUT_SHORT = ("length", "abort", "content_filter")  # the finish reasons of an answer without a stop token

CANNOT_EXPRESS = "the chat template cannot express it"
TOO_LONG = "no answer within data.max_length"
BEYOND_THE_VERIFIER = "no answer within the verifier's context"
NO_ANSWER = "no assistant answer"
UNKNOWN_SHAPE = "unknown shape"
NOT_CHAT = "not a chat request"
BATCH_REPLY = "a batch reply, which is used with its request"
COPY = "a row of a file that is a copy of another"
MARKED = "marked as not for training"
# Nothing is wrong with such a row. It is trained on through another row, or the user does not want it.
LEFT_OUT_ON_PURPOSE = (BATCH_REPLY, COPY, MARKED)


class BadRow(Exception):
    """A row that cannot be used. Rows are counted by `reason`; `detail` says what is particular to this one.

    `is_sound` marks a row that is not broken but has no answer to learn, such as a logged error. Nothing is lost
    when it is dropped.
    """

    def __init__(self, reason: str, detail: str = "", *, is_sound: bool = False) -> None:
        super().__init__(printable(f"{reason}: {detail}" if detail else reason))
        self.reason = reason
        self.detail = detail
        self.is_sound = is_sound or reason in (NOT_CHAT, BEYOND_THE_VERIFIER, *LEFT_OUT_ON_PURPOSE)

    def alone(self) -> "BadRow":
        """A copy that is safe to store. The traceback would keep the whole row in memory."""
        return BadRow(self.reason, self.detail, is_sound=self.is_sound)


class Numbering:
    """Numbers the rows of several parts, such as the files of a source, as one sequence."""

    def __init__(self, parts: Iterable[Sized]) -> None:
        boundaries = [0, *accumulate(map(len, parts))]
        self.starts = boundaries[:-1]
        self.total = boundaries[-1]

    def locate(self, row: int) -> tuple[int, int]:
        """The part, and the row within it."""
        part = bisect_right(self.starts, row) - 1
        return part, row - self.starts[part]


@contextmanager
def malformed(what: str) -> Iterator[None]:
    """For code that walks a structure of many levels, any of which may be missing or of another type."""
    try:
        yield
    except (TypeError, AttributeError, KeyError, ValueError, RecursionError) as error:
        raise BadRow(f"malformed {what}", f"a field is missing, or has the wrong type: {str(error)[:100]}") from None


def decoded(value: Any, key: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise BadRow(f"malformed `{key}`", str(error)) from None


def maybe_decoded(value: Any) -> Any:
    """Parse a string that holds a JSON list or object. Any other value is returned as it is, so "42" stays text."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def mapping(value: Any, key: str) -> dict[str, Any]:
    value = decoded(value or None, key)
    if not isinstance(value, dict | None):
        raise BadRow(f"malformed `{key}`", "it must be an object")
    return value or {}


def objects(value: Any, key: str) -> list[dict[str, Any]]:
    """A list of objects. One object stands for a list of one, and null for an empty list."""
    value = decoded(value or None, key) or []
    entries = [maybe_decoded(entry) for entry in value] if isinstance(value, list) else [value]
    if not all(isinstance(entry, dict) for entry in entries):
        raise BadRow(f"malformed `{key}`", "it must be a list of objects")
    return entries


def nested_values(value: Any) -> Iterable[Any]:
    """The values of an object or the entries of a list. Anything else has none."""
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list):
        return value
    return ()


def first(fields: dict[str, Any], *keys: str) -> Any:
    """The first of these fields that is there and not null."""
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def listed_media(row: Row, kind: str) -> list[Any]:
    """The row's images or videos. A video may be a list of frames."""
    listed = maybe_decoded(row.get(f"{kind}s") or row.get(kind) or [])
    if not isinstance(listed, list):
        return [listed]
    are_frames = kind == "video" and all(str(entry).lower().endswith(IMAGE_SUFFIXES) for entry in listed)
    return [listed] if listed and are_frames else listed
