"""OpenAI's messages <-> a conversation, in the form in which vLLM hands one to a chat template."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from draftsmith.data.chat.media import ImageRef, data_url
from draftsmith.data.read.rows import IMAGE_MARKER, BadRow, first, mapping, maybe_decoded, objects

ROLES = ("system", "developer", "user", "assistant", "tool")
TEXT_PARTS, IMAGE_PARTS = ("text", "input_text", "output_text"), ("image", "image_url", "input_image")
PART_KEYS = {"type", "text", "image", "image_url", "url", "path", "index", "detail"}
REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")
REASONING_PARTS = (*REASONING_FIELDS, "reasoning_text")
TOOL_FIELDS = ("name", "description", "parameters")
IMAGE = {"type": "image"}
Message = dict[str, Any]  # its content is a list of {"type": "text", "text": ...} and IMAGE


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    # The message to train on at each assistant turn that is more than context, with its `finish_reason`. It differs
    # from the one in `messages` where `regenerate` had to keep a recorded tool call in the history.
    answers: dict[int, Message]
    images: list[ImageRef]  # one for each image part, in order
    tools: list[dict[str, Any]] | None
    template_arguments: dict[str, Any]

    def before(self, turn: int) -> Self:
        """The request whose answer is message `turn`."""
        messages = self.messages[:turn]
        images = sum(message["content"].count(IMAGE) for message in messages)
        return replace(self, messages=messages, answers={}, images=self.images[:images])

    @property
    def has_stray_marker(self) -> bool:
        """Whether a question has <image> as plain text. Its image may then be in a column that is not read."""
        return any(IMAGE_MARKER in text_of(message) for message in self.messages if message["role"] == "user")


def message_of(role: str, text: str) -> Message:
    return {"role": role, "content": [{"type": "text", "text": text}] if text else []}


def text_of(message: Message) -> str:
    return "\n".join(part["text"] for part in message["content"] if part != IMAGE)


def says_something(message: Message) -> bool:
    return bool(text_of(message) or "tool_calls" in message or "reasoning" in message)


def parse_conversation(row: dict[str, Any]) -> Conversation:
    """`row` is in the shape that `standard_row` gives."""
    if "messages" not in row:
        raise BadRow("pre-tokenized", "it has no messages to send")
    for kind in ("video", "audio"):
        if row.get(kind) or row.get(f"{kind}s"):
            raise BadRow(f"{kind} content is not supported", "only text and images are")
    listed = maybe_decoded(row.get("images") or row.get("image") or [])
    reader = _MessageReader(listed if isinstance(listed, list) else [listed], bool(row.get("verbatim")))
    messages, answers = [], {}
    for turn, raw in enumerate(row["messages"]):
        messages.append(reader.message(raw))
        if raw["role"] == "assistant" and raw.get("regenerated"):
            own = mapping(raw["regenerated"], "regenerated") | {"role": "assistant"}
            answers[turn] = reader.message(own) | {"finish_reason": own.get("finish_reason")}
        elif raw["role"] == "assistant" and raw.get("weight") != 0:
            of_the_row = row.get("finish_reason") if turn == len(row["messages"]) - 1 else None
            answers[turn] = messages[-1] | {"finish_reason": raw.get("finish_reason") or of_the_row}
    if reader.unused:
        raise BadRow("an image without a placeholder", f"mark its place with {IMAGE_MARKER} or an image part")
    tools = [_tool(tool) for tool in objects(row.get("tools"), "tools")]
    given = mapping(row.get("chat_template_kwargs"), "chat_template_kwargs")
    arguments = {key: value for key, value in given.items() if value not in (None, "auto")}  # vLLM's "not set"
    return Conversation(messages, answers, reader.placed, tools or None, arguments)


def parse_answer(raw: dict[str, Any]) -> Message:
    """A server's reply -> a message."""
    return _MessageReader([], verbatim=True).message(raw | {"role": "assistant"})


class _MessageReader:
    """Reads a row's messages in order, and gives each image placeholder the next of the row's images."""

    def __init__(self, images: list[Any], verbatim: bool) -> None:
        self.listed = [_image_ref(image) for image in images]
        self.verbatim = verbatim  # true for a server's log, in which a string is never a JSON-encoded list of parts
        self.unused = set(range(len(images)))
        self.placed: list[ImageRef] = []

    def message(self, raw: dict[str, Any]) -> Message:
        role = raw["role"]
        if role not in ROLES:
            raise BadRow("unknown role", f"{role[:40]!r} is none of {', '.join(ROLES)}")
        entries = self._entries(raw.get("content"), role)
        thoughts = [_thought(entry) for entry in entries if _kind(entry) in REASONING_PARTS]
        parts = [part for entry in entries if _kind(entry) not in REASONING_PARTS for part in self._parts(entry, role)]
        message = {"role": role, "content": parts} | {k: str(raw[k]) for k in ("name", "tool_call_id") if raw.get(k)}
        if role == "assistant":
            if IMAGE in parts:
                raise BadRow("an image in an answer")
            if given := next(filter(None, map(raw.get, REASONING_FIELDS)), "\n".join(thoughts)):
                message |= dict.fromkeys(("reasoning", "reasoning_content"), _text(given))
            if calls := objects(raw.get("tool_calls") or raw.get("function_call"), "tool_calls"):
                message["tool_calls"] = [_tool_call(call) for call in calls]
        return message

    def _entries(self, content: Any, role: str) -> list[dict[str, Any]]:
        if role == "tool" and not isinstance(content, str | None) and not _is_parts(content, images=True):
            content = json.dumps(content, ensure_ascii=False, default=str)
        elif role != "tool" and not self.verbatim and _is_parts(parts := maybe_decoded(content), role != "assistant"):
            content = parts
        given = content if isinstance(content, list) else [] if content is None else [content]
        return [entry if isinstance(entry, dict) else {"text": entry} for entry in given]

    def _parts(self, entry: dict[str, Any], role: str) -> list[dict[str, str]]:
        kind = _kind(entry)
        if kind in IMAGE_PARTS:
            return [self._place(first(entry, "image_url", "image", "url", "path"), entry.get("index"))]
        if kind not in TEXT_PARTS and not entry.get("type") and not re.match("video|audio", kind):
            raise BadRow("content is not text", f"put {str(entry)[:40]} in quotes")
        if kind not in TEXT_PARTS:
            raise BadRow(f"{str(kind)[:30]} content is not supported", "only text and images are")
        text = _text(entry.get("text"))
        # In an answer, or in a row that lists no images, the marker is ordinary text.
        if role == "assistant" or not self.listed or IMAGE_MARKER not in text:
            return [{"type": "text", "text": text}]
        parts = []
        # LLaVA's data puts the marker on a line of its own, and a request has no such line break.
        for index, piece in enumerate(re.split(rf"\n?{IMAGE_MARKER}\n?", text)):
            parts += [self._place()] if index else []
            parts += [{"type": "text", "text": piece}] if piece else []
        return parts

    def _place(self, inline: Any = None, index: Any = None) -> dict[str, str]:
        if inline:
            self.placed.append(_image_ref(inline))
            return IMAGE
        index = min(self.unused, default=None) if index is None else index
        if not isinstance(index, int) or not 0 <= index < len(self.listed):
            raise BadRow("a placeholder without an image", f"the row lists {len(self.listed)} images")
        self.unused.discard(index)
        self.placed.append(self.listed[index])
        return IMAGE


def _kind(entry: dict[str, Any]) -> Any:
    return entry.get("type") or next((key for key, value in entry.items() if value is not None), "text")


def _thought(entry: dict[str, Any]) -> str:
    """The text of a part that holds reasoning. Mistral's API nests a list of text parts in it."""
    given = first(entry, *REASONING_FIELDS, "text", "value") or ""
    if isinstance(given, list):
        return "".join(_thought(part) if isinstance(part, dict) else _text(part) for part in given)
    return _text(given)


def _is_parts(value: Any, images: bool) -> bool:
    """Whether it is a list of content parts. The test is strict, because a tool's result can be similar JSON."""

    def is_part(entry: Any) -> bool:
        if not isinstance(entry, dict) or any(entry[key] is not None for key in entry.keys() - PART_KEYS):
            return False
        return entry.get("type") in IMAGE_PARTS * images + TEXT_PARTS * ("text" in entry)

    return isinstance(value, list) and bool(value) and all(map(is_part, value))


def _text(value: Any) -> str:
    if isinstance(value, int | float):
        return json.dumps(value)
    if not isinstance(value, str):
        raise BadRow("content is not text", f"put {str(value)[:40]} in quotes")
    return value


def _image_ref(image: Any) -> ImageRef:
    if isinstance(image, dict):
        image = image.get("bytes") or image.get("url") or image.get("path")
    if not isinstance(image, str | bytes):
        raise BadRow("unreadable image", "it is neither a path, a URL nor bytes")
    return image


def _function(entry: dict[str, Any], key: str) -> dict[str, Any]:
    function = mapping(entry.get("function"), key) or entry
    if not (function.get("name") and isinstance(function["name"], str)):
        raise BadRow(f"malformed `{key}`", "an entry has no function name")
    return function


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Templates print a tool as JSON, so it has the fields that vLLM keeps, in vLLM's order, nulls included."""
    given = _function(tool, "tools")
    function = {key: maybe_decoded(given.get(key)) if key == "parameters" else given.get(key) for key in TOOL_FIELDS}
    strict = {} if given.get("strict") is None else {"strict": given["strict"]}
    return {"type": "function", "function": function | strict}


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    function = _function(call, "tool_calls")
    arguments = mapping(function.get("arguments"), "tool_calls")
    identity = {"id": str(call["id"])} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def request_body(conversation: Conversation, image_root: Path) -> dict[str, Any]:
    body = openai_row(conversation, (data_url(image, image_root) for image in conversation.images))
    # A server wants an id on every call and result, and data often has none.
    waiting: list[str] = []
    for turn, message in enumerate(body["messages"]):
        if "tool_calls" in message:
            waiting = [call.setdefault("id", f"call{turn:03}{n:02}") for n, call in enumerate(message["tool_calls"])]
        if message["role"] == "tool":
            message.setdefault("tool_call_id", waiting.pop(0) if waiting else "call00000")
    return body


def openai_row(conversation: Conversation, urls: Iterator[str]) -> dict[str, Any]:
    """`urls` has a URL for each image."""
    row = {"messages": [openai_message(message, urls) for message in conversation.messages]}
    extras = {"tools": conversation.tools, "chat_template_kwargs": conversation.template_arguments}
    return row | {key: value for key, value in extras.items() if value}


def openai_message(message: Message, urls: Iterator[str]) -> dict[str, Any]:
    parts: list[Any] = [
        {"type": "image_url", "image_url": {"url": next(urls)}} if p == IMAGE else p for p in message["content"]
    ]
    # A string that begins with a bracket could be read back as a list of parts.
    is_plain = len(parts) == 1 and "text" in parts[0] and not parts[0]["text"].lstrip().startswith("[")
    written = message | {"content": parts[0]["text"] if is_plain else parts or None}
    if message["role"] != "assistant" and not parts:
        written["content"] = ""
    if "tool_calls" in message:
        written["tool_calls"] = [
            call | {"function": call["function"] | {"arguments": _json(call["function"]["arguments"])}}
            for call in message["tool_calls"]
        ]
    return written


def _json(arguments: dict[str, Any]) -> str:
    return json.dumps(arguments, ensure_ascii=False, default=str)
