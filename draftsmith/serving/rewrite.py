"""One row, with the verifier's answers taking the place of its own turn by turn."""

from dataclasses import replace
from typing import Any, get_args

from draftsmith.data.conversation import Conversation, ImageRef, Message, parse_answer, says_something
from draftsmith.data.images import data_url, locate
from draftsmith.data.prompts import read_script
from draftsmith.data.rows import BadRow
from draftsmith.data.sources import Source
from draftsmith.recipe.schema import Column
from draftsmith.serving.messages import openai_message, openai_row

REWRITTEN_COLUMNS = {
    *get_args(Column),
    "conversation",
    "context",
    "reasoning_content",
    "thinking",
    "verbatim",
    "absent_column",
}


class Rewrite:
    def __init__(self, source: Source, row: int, template_arguments: dict[str, Any]) -> None:
        self.script = read_script(source, row)
        given = self.script.conversation
        arguments = template_arguments | given.template_arguments
        self.conversation = replace(given, messages=list(given.messages), template_arguments=arguments)
        self.waiting = self.script.asks
        self.notes: dict[int, dict[str, Any]] = {}  # turn -> what its written message has beside the usual fields
        # Such as an id or a category.
        self.labels = {
            key: value
            for key, value in self.script.fields.items()
            if key not in REWRITTEN_COLUMNS and isinstance(value, str | int | float)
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
            # The recorded results answer the recorded calls, so those stay in the history that later turns see.
            self.notes[turn] = {"weight": 0, "regenerated": openai_message(answer, iter(())) | ending}
            return
        messages[turn : turn + 1] = [answer | ({"tool_calls": old["tool_calls"]} if _calls(old) else {})]
        self.notes[turn] = ending

    def finished_row(self) -> dict[str, Any]:
        row = openai_row(self.conversation, map(self._lasting, self.conversation.images))
        for turn, message in enumerate(row["messages"]):
            if message["role"] == "assistant":
                message |= self.notes.get(turn, {"weight": 0})
        return self.labels | row

    def _lasting(self, image: ImageRef) -> str:
        """A reference that holds wherever the row is written."""
        if isinstance(image, bytes):
            return data_url(image, self.script.image_root)
        return image if image.startswith("data:") else str(locate(image, self.script.image_root))


def _calls(message: Message) -> list[dict[str, Any]]:
    return [call["function"] for call in message.get("tool_calls", [])]
