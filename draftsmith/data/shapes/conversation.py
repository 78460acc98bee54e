"""A conversation and its messages, in the form in which vLLM hands them to a chat template."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Self, TypeVar

from draftsmith.data.media.reading import Media
from draftsmith.data.read.rows import MARKERS, BadRow
from draftsmith.data.shapes.messages import INSTRUCTION_ROLES

# A message's content is a list of parts: {"type": "text", "text": ...}, {"type": "image"} and {"type": "video"}.
Message = dict[str, Any]
T = TypeVar("T")


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    # The message to train on at each assistant turn that is more than context, with its `finish_reason`. It differs
    # from the one in `messages` where `regenerate` had to keep a recorded tool call in the history.
    answers: dict[int, Message]
    media: list[Media]  # one for each image or video part, in order
    tools: list[dict[str, Any]] | None
    template_arguments: dict[str, Any]
    constraints: dict[str, Any] = field(default_factory=dict)  # what a logged request asked of its answer
    odd_turns: dict[int, BadRow] = field(default_factory=dict, compare=False)  # answers that can only be context

    def before(self, turn: int) -> Self:
        """The request whose answer is message `turn`."""
        messages = self.messages[:turn]
        count = sum(map(media_count, messages)) if self.media else 0
        return replace(self, messages=messages, answers={}, media=self.media[:count])

    def with_one_system_message(self) -> Self | None:
        """The request with its system messages joined at the start, as vLLM's Messages API joins them.

        None if it has no later system message, or could not have come through that API.
        """
        roles = [message["role"] for message in self.messages]
        if "system" not in roles[1:]:
            return None
        instructions = [message for message in self.messages if message["role"] == "system"]
        # The Messages API has neither developer messages nor media in a system message.
        if "developer" in roles or any(map(media_count, instructions)):
            return None
        others = [message for message in self.messages if message["role"] != "system"]
        return replace(self, messages=[message_of("system", "".join(map(text_of, instructions))), *others])

    @property
    def undescribed_tools(self) -> list[str]:
        """The tools that it calls, though neither its `tools` nor its instructions name them."""
        called = {call["function"]["name"] for message in self.messages for call in message.get("tool_calls", [])}
        called -= {tool["function"]["name"] for tool in self.tools or []}
        instructions = [text_of(message) for message in self.messages if message["role"] in INSTRUCTION_ROLES]
        return sorted(name for name in called if not any(name in text for text in instructions))

    @property
    def stray_markers(self) -> list[str]:
        """The kinds of media whose marker is left in a question as text, perhaps because their column is not read."""
        questions = [text_of(message) for message in self.messages if message["role"] == "user"]
        return [kind for kind, marker in MARKERS.items() if any(marker in text for text in questions)]


def message_of(role: str, text: str) -> Message:
    return {"role": role, "content": [{"type": "text", "text": text}] if text else []}


def text_of(message: Message) -> str:
    return "\n".join(part["text"] for part in message["content"] if "text" in part)


def media_count(message: Message) -> int:
    return sum("text" not in part for part in message["content"])


def paired_with_media(messages: Iterable[Message], media: Iterable[T]) -> Iterator[tuple[Message, list[T]]]:
    """Each message with its share of `media`, which has a value for every image and video of the conversation."""
    remaining = iter(media)
    for message in messages:
        yield message, list(islice(remaining, media_count(message)))


def says_something(message: Message) -> bool:
    return bool(text_of(message) or "tool_calls" in message or "reasoning" in message)


def json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
