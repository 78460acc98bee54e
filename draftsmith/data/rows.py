"""What every step that reads rows shares: their numbers, the way to refuse one, and fields that may be JSON strings."""

import json
from bisect import bisect_right
from collections.abc import Iterable, Sized
from itertools import accumulate
from typing import Any

CANNOT_EXPRESS = "the chat template cannot express it"
TOO_LONG = "no answer within data.max_length"
EMPTY = "no assistant answer"


class BadRow(Exception):
    """A row that cannot be used. Rows are counted by `reason`; `detail` says what is particular to this one."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(f"{reason}: {detail}" if detail else reason)
        self.reason = reason


class Numbering:
    """Counts on through several parts, such as the files of a source."""

    def __init__(self, parts: Iterable[Sized]) -> None:
        *self.starts, self.total = 0, *accumulate(map(len, parts))

    def locate(self, row: int) -> tuple[int, int]:
        """The part, and the row within it."""
        part = bisect_right(self.starts, row) - 1
        return part, row - self.starts[part]


def decoded(value: Any, key: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise BadRow(f"malformed `{key}`", str(error)) from None


def maybe_decoded(value: Any) -> Any:
    """The list or object that a string spells, or else the value as it is: "42" and "null" stay text."""
    try:
        return decoded(value, "") if isinstance(value, str) and value.lstrip().startswith(("[", "{")) else value
    except BadRow:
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


def first(fields: dict[str, Any], *keys: str) -> Any:
    """The first of these fields that is there and not null."""
    return next((fields[key] for key in keys if fields.get(key) is not None), None)
