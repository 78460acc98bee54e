"""The rows on their way from a recipe's sources, through the verifier's answers, into the output file."""

from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, get_args

from draftsmith.data.chat.template import Template
from draftsmith.data.chat.tokens import token_record
from draftsmith.data.media.locations import MediaAccess, is_remote
from draftsmith.data.media.reading import data_url, portable
from draftsmith.data.prompts import PromptRow, fetch_media, read_prompt_row
from draftsmith.data.read.rows import BadRow, Numbering
from draftsmith.data.shapes.conversation import (
    Conversation,
    Message,
    openai_message,
    openai_row,
    parse_answer,
    parse_conversation,
    says_something,
)
from draftsmith.data.shapes.standard import NOTES
from draftsmith.data.sources import Source
from draftsmith.engine.chat import Written
from draftsmith.files import digest
from draftsmith.recipe.schema import Column

# All other columns of a row, such as an id or a category, pass through unchanged.
CONTENT_COLUMNS = {*get_args(Column), "conversation", "reasoning_content", "thinking"}
EMPTY_ANSWER = "the verifier's answer is empty"


class Outcome(NamedTuple):
    number: int
    result: dict[str, Any] | BadRow
    tokens: int = 0  # that the verifier has written
    was_read: bool = True  # if not, the fault is the row's own, and not the verifier's


class Rewrite:
    """One row, whose answers the verifier replaces turn by turn."""

    def __init__(self, source: Source, row: int, template_arguments: dict[str, Any]) -> None:
        self.prompt_row = read_prompt_row(source, row, check_image=data_url)  # a server decodes it
        given = self.prompt_row.conversation
        arguments = template_arguments | given.template_arguments
        self.conversation = replace(given, messages=list(given.messages), template_arguments=arguments)
        self.waiting = self.prompt_row.request_turns  # the turns that have no new answer yet
        self.notes: dict[int, dict[str, Any]] = {}  # turn -> extra fields for its message in the output
        self.tokens = 0
        self.labels = {
            key: value
            for key, value in self.prompt_row.fields.items()
            if key not in CONTENT_COLUMNS and key not in NOTES and isinstance(value, str | int | float)
        }

    @property
    def request(self) -> Conversation:
        return self.conversation.before(self.waiting[0])

    def accept(self, written: Written, template: Template) -> None:
        answer, turn, messages = parse_answer(written.message), self.waiting.pop(0), self.conversation.messages
        self.tokens += written.token_count
        if not says_something(answer):
            raise BadRow(EMPTY_ANSWER, f"message {turn + 1}")
        ending: dict[str, Any] = {"finish_reason": "length"} if written.finish_reason == "length" else {}
        if written.prompt_ids and written.token_ids:
            ending["tokens"] = token_record(answer, written.prompt_ids, written.token_ids, template)
        old = messages[turn] if turn < len(messages) - 1 and says_something(messages[turn]) else answer
        if _calls(old) != _calls(answer):
            # The row's tool results belong to its old calls, so later turns must still see those calls.
            self.notes[turn] = {"weight": 0, "regenerated": openai_message(answer, iter(())) | ending}
            return
        messages[turn : turn + 1] = [answer | ({"tool_calls": old["tool_calls"]} if _calls(old) else {})]
        self.notes[turn] = ending

    def new_answers(self) -> dict[str, Any]:
        """By turn, the messages that differ from the given row's."""
        messages = self.conversation.messages
        answers = {turn: openai_message(messages[turn], iter(())) | notes for turn, notes in self.notes.items()}
        return {"answers": answers}

    def finished_row(self) -> dict[str, Any]:
        row = openai_row(self.conversation, map(portable, self.conversation.media))
        for turn, message in enumerate(row["messages"]):
            if message["role"] == "assistant":
                message |= self.notes.get(turn, {"weight": 0})
        return self.labels | row | self.conversation.constraints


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
    """The rows of data.train, numbered from 1 through all of its sources. `result_of` gives what is kept of a row."""

    def __init__(
        self, sources: list[Source], template_arguments: dict[str, Any], result_of: Callable[[Rewrite], dict[str, Any]]
    ) -> None:
        self.sources = sources
        self.template_arguments = template_arguments
        self.result_of = result_of
        self.numbering = Numbering(sources)

    def interleaved(self, numbers: Iterable[int]) -> list[int]:
        """With the sources mixed evenly, so that the speed so far predicts the time that is left."""

        def share_of_its_source(number: int) -> float:
            source, row = self._locate(number)
            return row / len(source)

        return sorted(numbers, key=share_of_its_source)

    def fetch_media(self) -> None:
        for source in self.sources:
            fetch_media(source)

    def questions_of(self, row: dict[str, Any]) -> str:
        """A digest of all but the answers, the same for a row in the standard shape and for its rewritten form."""
        conversation = parse_conversation(row)
        answered = PromptRow(conversation, row, "").request_turns
        given = [message for turn, message in enumerate(conversation.messages) if turn not in answered]
        media = [_name(location) for one in conversation.media for location in one.locations]
        arguments = self.template_arguments | conversation.template_arguments
        said = [(message["role"], message["content"], _calls(message)) for message in given if message["content"]]
        return digest(said, conversation.tools, media, sorted(arguments.items()), conversation.constraints)

    def all_questions(self) -> Iterator[tuple[int, str]]:
        """The number of each readable row, with `questions_of` it."""
        for number in range(1, len(self) + 1):
            source, row = self._locate(number)
            with suppress(BadRow):
                yield number, self.questions_of(source[row])

    def __len__(self) -> int:
        return self.numbering.total

    def place(self, number: int) -> str:
        source, row = self._locate(number)
        return source.place(row)

    def begin(self, number: int) -> Rewrite | Outcome:
        """The row, ready for its first request. A row that cannot be read has its outcome at once."""
        try:
            return Rewrite(*self._locate(number), self.template_arguments)
        except BadRow as problem:
            return Outcome(number, problem, was_read=False)

    def finish(self, number: int, rewrite: Rewrite, problem: BadRow | None = None) -> Outcome:
        if not problem:
            return Outcome(number, self.result_of(rewrite), rewrite.tokens)
        try:
            read_prompt_row(*self._locate(number))  # now in full: an image with a sound header may be cut short
        except BadRow as own_fault:
            return Outcome(number, own_fault, was_read=False)
        return Outcome(number, problem, rewrite.tokens)

    def _locate(self, number: int) -> tuple[Source, int]:
        part, row = self.numbering.locate(number - 1)
        return self.sources[part], row
