"""The rows on their way from a recipe's sources, through the verifier's answers, into the output file."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from draftsmith.data.chat.conversation import (
    Conversation,
    Message,
    openai_message,
    openai_row,
    parse_answer,
    says_something,
)
from draftsmith.data.chat.media import ImageRef, data_url, locate
from draftsmith.data.prompts import read_prompt_row
from draftsmith.data.read.rows import BadRow, Numbering
from draftsmith.data.read.sources import FAILED_SUFFIX, Source
from draftsmith.errors import UserError
from draftsmith.files import exclusive, read_json, replacing, write_json
from draftsmith.recipe.schema import Column, DataSettings

# All other columns of a row, such as an id or a category, pass through unchanged.
CONTENT_COLUMNS = {*get_args(Column), "conversation", "context", "reasoning_content", "thinking"}
READERS_NOTES = {"verbatim", "absent_column"}  # what `standard_row` adds to a row
Outcome = tuple[int, dict[str, Any] | BadRow]  # a row's number, and its new form or why it has none
ROW_NUMBER = "source_row"  # counted from 1, through all the sources


class Rewrite:
    """One row, whose answers the verifier replaces turn by turn."""

    def __init__(self, source: Source, row: int, template_arguments: dict[str, Any]) -> None:
        self.prompt_row = read_prompt_row(source, row)
        given = self.prompt_row.conversation
        arguments = template_arguments | given.template_arguments
        self.conversation = replace(given, messages=list(given.messages), template_arguments=arguments)
        self.waiting = self.prompt_row.request_turns  # the turns that have no new answer yet
        self.notes: dict[int, dict[str, Any]] = {}  # turn -> extra fields for its message in the output
        self.labels = {
            key: value
            for key, value in self.prompt_row.fields.items()
            if key not in CONTENT_COLUMNS | READERS_NOTES and isinstance(value, str | int | float)
        }

    @property
    def request(self) -> Conversation:
        return self.conversation.before(self.waiting[0])

    def accept(self, reply: dict[str, Any], finish_reason: str | None) -> None:
        answer, turn, messages = parse_answer(reply), self.waiting.pop(0), self.conversation.messages
        if not says_something(answer):
            raise BadRow("the verifier's answer is empty", f"message {turn + 1}")
        ending = {"finish_reason": "length"} if finish_reason == "length" else {}
        old = messages[turn] if turn < len(messages) - 1 and says_something(messages[turn]) else answer
        if _calls(old) != _calls(answer):
            # The row's tool results belong to its old calls, so later turns must still see those calls.
            self.notes[turn] = {"weight": 0, "regenerated": openai_message(answer, iter(())) | ending}
            return
        messages[turn : turn + 1] = [answer | ({"tool_calls": old["tool_calls"]} if _calls(old) else {})]
        self.notes[turn] = ending

    def finished_row(self) -> dict[str, Any]:
        row = openai_row(self.conversation, map(self._portable, self.conversation.images))
        for turn, message in enumerate(row["messages"]):
            if message["role"] == "assistant":
                message |= self.notes.get(turn, {"weight": 0})
        return self.labels | row

    def _portable(self, image: ImageRef) -> str:
        """A reference to the image that is valid wherever the output file lies."""
        if isinstance(image, bytes):
            return data_url(image, self.prompt_row.image_root)
        return image if image.startswith("data:") else str(locate(image, self.prompt_row.image_root))


def _calls(message: Message) -> list[dict[str, Any]]:
    return [call["function"] for call in message.get("tool_calls", [])]


class SourceRows:
    """The rows of data.train, numbered from 1 through all of its sources."""

    def __init__(self, data: DataSettings, out: Path) -> None:
        self.template_arguments = data.chat_template_kwargs
        self.sources = [Source(settings, data.image_root) for settings in data.train]
        for source in self.sources:
            if source.would_hold(out):
                raise UserError(f"{out} would be part of {source.name}, which is being read. Give --out another place.")
            if not len(source):
                raise UserError(f"{source.name} has no rows.")
        self.numbering = Numbering(self.sources)

    def __len__(self) -> int:
        return self.numbering.total

    def place(self, number: int) -> str:
        source, row = self._locate(number)
        return source.place(row)

    def rewrite(self, answer: Callable[[list[Rewrite]], dict[Rewrite, BadRow]], numbers: list[int]) -> list[Outcome]:
        """`answer` answers every turn of the rows that it is given, and returns the rows that failed."""
        rewrites, unreadable = {}, []
        for number in numbers:
            try:
                rewrites[number] = Rewrite(*self._locate(number), self.template_arguments)
            except BadRow as problem:
                unreadable.append((number, problem))
        problems = answer(list(rewrites.values()))
        return [*unreadable, *((n, problems.get(done) or done.finished_row()) for n, done in rewrites.items())]

    def _locate(self, number: int) -> tuple[Source, int]:
        part, row = self.numbering.locate(number - 1)
        return self.sources[part], row


class Journal:
    """The output file. A row is appended as soon as it is done, so a kill loses only the rows in flight."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.failed_path = path.with_name(path.name.removesuffix(".jsonl") + FAILED_SUFFIX)
        self.offsets: dict[int, int] = {}  # row -> where its line starts
        self.failures: list[str] = []

    def add(self, number: int, row: dict[str, Any]) -> None:
        self.offsets[number] = _append(self.path, row | {ROW_NUMBER: number})

    def fail(self, number: int, place: str, problem: str) -> None:
        _append(self.failed_path, {ROW_NUMBER: number, "place": place, "error": problem})
        self.failures.append(f"{place}: {problem}")

    def read_earlier(self) -> None:
        self.failed_path.unlink(missing_ok=True)  # those rows get another try
        self.path.touch()
        start, line = 0, b"\n"
        with self.path.open("rb") as file:
            for count, line in enumerate(file, start=1):
                try:
                    self.offsets |= {json.loads(line)[ROW_NUMBER]: start} if line.strip() else {}
                except (ValueError, KeyError, TypeError):
                    if line.endswith(b"\n"):
                        raise UserError(f"{self.path} line {count} is not a row of `regenerate`. Remove it.") from None
                    return os.truncate(self.path, start)  # a kill has cut off the last line
                start += len(line)
        with self.path.open("ab") as file:
            file.write(b"" if line.endswith(b"\n") else b"\n")

    def sort(self) -> None:
        with replacing(self.path) as partial, self.path.open("rb") as file, partial.open("wb") as out:
            for number in sorted(self.offsets):
                file.seek(self.offsets[number])
                out.write(file.readline())


@contextmanager
def open_journal(path: Path, job: dict[str, Any]) -> Iterator[Journal]:
    """`job` holds all that decides the rows. A file can be resumed only by the job that began it."""
    job_path, journal = path.with_name(f".{path.name}.job"), Journal(path)
    with exclusive(path.with_name(f".{path.name}.lock"), path):
        if path.exists() and path.stat().st_size:
            if not job_path.exists():
                raise UserError(f"{path} already exists. Give --out a new file.")
            if changed := [name for name, value in read_json(job_path).items() if job.get(name) != value]:
                raise UserError(f"{path} was begun with other {changed[0]}. Go on as before, or give --out a new file.")
        write_json(job_path, job)
        journal.read_earlier()
        yield journal


def _append(path: Path, row: dict[str, Any]) -> int:
    with path.open("ab") as file:
        start = file.tell()
        file.write(json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
    return start
