"""The rows on their way from a recipe's sources, through the verifier's answers, into the output file."""

from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from draftsmith.data.chat.conversation import (
    Conversation,
    Message,
    openai_message,
    openai_row,
    parse_answer,
    parse_conversation,
    says_something,
)
from draftsmith.data.chat.media import portable
from draftsmith.data.prompts import fetch_media, read_prompt_row
from draftsmith.data.read.locations import MediaAccess, is_remote
from draftsmith.data.read.rows import BadRow, Numbering
from draftsmith.data.read.shapes import NOTES
from draftsmith.data.read.sources import Source
from draftsmith.errors import UserError
from draftsmith.files import digest
from draftsmith.recipe.schema import Column, DataSettings

# All other columns of a row, such as an id or a category, pass through unchanged.
CONTENT_COLUMNS = {*get_args(Column), "conversation", "reasoning_content", "thinking"}
Outcome = tuple[int, dict[str, Any] | BadRow]  # a row's number, and its new form or why it has none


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
            if key not in CONTENT_COLUMNS and key not in NOTES and isinstance(value, str | int | float)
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
        row = openai_row(self.conversation, map(portable, self.conversation.media))
        for turn, message in enumerate(row["messages"]):
            if message["role"] == "assistant":
                message |= self.notes.get(turn, {"weight": 0})
        return self.labels | row | self.conversation.constraints


def questions_of(row: dict[str, Any]) -> str:
    """A digest of all but the answers, which is the same for a row in the standard shape and for its rewritten form."""
    conversation = parse_conversation(row)
    media = [_name(location) for one in conversation.media for location in one.locations]
    asked = [message for message in conversation.messages if message["role"] != "assistant" and message["content"]]
    return digest(asked, conversation.tools, media)


def _name(location: str | bytes) -> str:
    """What stays of a location when its row is rewritten. A file counts by its name, as its folder may have moved."""
    if isinstance(location, bytes):
        return b64encode(location).decode()
    if location.startswith("data:"):
        return location.partition(",")[2]
    return location if is_remote(location) else MediaAccess().file(location).name


def _calls(message: Message) -> list[dict[str, Any]]:
    return [call["function"] for call in message.get("tool_calls", [])]


class SourceRows:
    """The rows of data.train, numbered from 1 through all of its sources."""

    def __init__(self, data: DataSettings, out: Path) -> None:
        self.template_arguments = data.chat_template_kwargs
        self.sources = [Source.of(settings, data) for settings in data.train]
        for source in self.sources:
            if source.would_hold(out):
                raise UserError(f"{out} would be part of {source.name}, which is being read. Give --out another place.")
            if not len(source):
                raise UserError(f"{source.name} has no rows.")
        self.numbering = Numbering(self.sources)
        self.versions = [source.version for source in self.sources]

    def fetch_media(self) -> None:
        for source in self.sources:
            fetch_media(source)

    def all_questions(self) -> Iterator[tuple[int, str]]:
        """The number of each readable row, with `questions_of` it."""
        for number in range(1, len(self) + 1):
            source, row = self._locate(number)
            with suppress(BadRow):
                yield number, questions_of(source[row])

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
