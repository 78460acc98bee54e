"""Rows of a log that belong together: a batch's request and its reply, and a response that continues another."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from draftsmith.data.read.files import Reader
from draftsmith.data.read.rows import BATCH_REPLY, TOO_LONG, BadRow, Row, malformed, objects
from draftsmith.data.shapes import apis
from draftsmith.data.shapes.logs import is_batch_reply, unwrapped_reply, wrapped_request


class Place(NamedTuple):
    reader: Reader
    row: int

    def read(self) -> Any:
        return self.reader[self.row]


class Links:
    """Joins the rows of a source that belong together.

    `readers` gives all of the source's files. They are searched only when the first such row is met. A history is
    followed only while it could fit `max_length` tokens, or a long chain would take quadratic time.
    """

    def __init__(self, readers: Callable[[], Sequence[Reader]], max_length: float, *, uses_harmony: bool) -> None:
        self.uses_harmony = uses_harmony
        self.readers = readers
        self.max_length = max_length

    def completed(self, row: Any, reader: Reader) -> Any:
        """A batch's request with its reply, or a chained request with its history. Any other row stays as it is."""
        if not isinstance(row, dict):
            return row
        if is_batch_reply(row) and any(self._batch_reply(row, folder) for folder in Path(reader.name).parents):
            raise BadRow(BATCH_REPLY)
        if _is_batch_request(row):
            reply = self._batch_reply(row, self._batch_folder(reader))
            if reply:
                return row | {"response": reply.get("response"), "error": reply.get("error")}
        request = wrapped_request(row) or row
        if request.get("previous_response_id") and "input" in request:
            with malformed("log"):
                return row | {"request": self._with_history(request)}
        return row

    def _batch_reply(self, row: Row, folder: Path | None) -> Row | None:
        """The reply with the row's id, if the batch in this folder has both that and its request."""
        custom_id = str(row["custom_id"])
        requests = self._batches.get(("request", folder, custom_id), [])
        replies = self._batches.get(("reply", folder, custom_id), [])
        if not (requests and replies):
            return None
        if len(requests) > 1 or len(replies) > 1:
            advice = "give each batch as a source of its own, or put each into a folder of its own"
            raise BadRow("a custom_id that several batch rows have", f"{custom_id[:60]!r}: {advice}")
        return replies[0].read()

    def _batch_folder(self, requests: Reader) -> Path | None:
        """Batches often reuse their ids, so a request's reply is sought in the nearest folder that has any replies."""
        return next((folder for folder in Path(requests.name).parents if folder in self._folders_with_replies), None)

    @cached_property
    def _folders_with_replies(self) -> set[Path]:
        files: set[str] = set()
        for (kind, _), places in self._index.items():
            if kind == "reply":
                files.update(place.reader.name for place in places)
        return {folder for file in files for folder in Path(file).parents}

    @cached_property
    def _batches(self) -> dict[tuple[str, Path | None, str], list[Place]]:
        """A request is listed under its batch's folder, and a reply under every folder that holds it."""
        batches = defaultdict(list)
        for (kind, custom_id), places in self._index.items():
            for place in places:
                if kind == "request":
                    batches[kind, self._batch_folder(place.reader), custom_id].append(place)
                elif kind == "reply":
                    for folder in Path(place.reader.name).parents:
                        batches[kind, folder, custom_id].append(place)
        return dict(batches)

    def _with_history(self, request: Row) -> Row:
        """vLLM puts the earlier requests' input before the new one, with the texts of their replies.

        With Harmony it keeps all that came before: whole replies, and the first request's instructions and tools.
        """
        turns = [apis.input_items(request)]  # from the latest to the first
        previous_id = request["previous_response_id"]
        seen = set()
        tokens = 0
        while previous_id and previous_id not in seen:
            places = self._index.get(("response", str(previous_id)))
            if not places:
                break
            seen.add(previous_id)
            earlier_row = places[0].read()
            earlier_request = wrapped_request(earlier_row) or earlier_row
            output = unwrapped_reply(earlier_row["response"]).get("output")
            answers = objects(output, "output")
            inputs = apis.input_items(earlier_request)
            if self.uses_harmony:
                request = request | {key: earlier_request.get(key) for key in ("instructions", "tools", "reasoning")}
            else:
                answers = [item for item in answers if item.get("role") == "assistant"]
                inputs = [item for item in inputs if item.get("role") != "system"]
            turns.append(inputs + answers)
            tokens += sum(map(_fewest_tokens, turns[-1]))
            if tokens > self.max_length:
                raise BadRow(TOO_LONG)
            previous_id = earlier_request.get("previous_response_id")
        items = [item for turn in reversed(turns) for item in turn]
        return request | {"input": items, "previous_response_id": previous_id}

    @cached_property
    def _index(self) -> dict[tuple[str, str], list[Place]]:
        """Where the rows lie that other rows may refer to, by their `_index_key`."""
        index = defaultdict(list)
        for reader in self.readers():
            for number in range(len(reader)):
                with suppress(BadRow):
                    key = _index_key(reader[number])
                    if key:
                        index[key].append(Place(reader, number))
        return dict(index)


def _is_batch_request(row: Row) -> bool:
    return "custom_id" in row and "body" in row and row.get("response") is None


def _index_key(row: Any) -> tuple[str, str] | None:
    """The row's kind and id. The kinds are a batch's "request" and "reply", and a "response" of the Responses API."""
    if not isinstance(row, dict):
        return None
    if _is_batch_request(row):
        return "request", str(row["custom_id"])
    if is_batch_reply(row):
        return "reply", str(row["custom_id"])
    if "input" in (wrapped_request(row) or row):
        reply = unwrapped_reply(row.get("response"))
        if isinstance(reply, dict) and "id" in reply:
            return "response", str(reply["id"])
    return None


def _fewest_tokens(item: Row) -> int:
    """A lower bound: two tokens for a message, and one for each word of a question.

    An answer's words do not count, because a template may shorten earlier answers.
    """
    if item.get("role") == "assistant":
        return 2
    if item.get("role") != "user":
        return 0
    content = item.get("content")
    texts = [content] if isinstance(content, str) else [part.get("text") or "" for part in content or []]
    return 2 + sum(len(text.split()) for text in texts)
