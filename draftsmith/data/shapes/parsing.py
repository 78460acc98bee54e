"""A row with OpenAI's messages -> a conversation."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from draftsmith.data.media.locations import Location, MediaAccess
from draftsmith.data.media.reading import Media
from draftsmith.data.read.rows import MARKERS, ROW_NUMBER, BadRow, first, listed_media, mapping, maybe_decoded, objects
from draftsmith.data.shapes.apis import BILLING_HEADER
from draftsmith.data.shapes.conversation import (
    Conversation,
    Message,
    json_text,
    media_count,
)
from draftsmith.data.shapes.logs import CONSTRAINTS
from draftsmith.data.shapes.messages import INSTRUCTION_ROLES, REASONING_FIELDS
from draftsmith.data.shapes.tools import has_broken_call, parse_call, parse_tool, raw_calls
from draftsmith.errors import first_line
from draftsmith.recipe.schema import VideoSampling

ROLES = (*INSTRUCTION_ROLES, "user", "assistant", "tool")
TEXT_PARTS = ("text", "input_text", "output_text")
MEDIA_PARTS = {name: kind for kind in MARKERS for name in (kind, f"{kind}_url", f"input_{kind}")}
API_MEDIA_PARTS = MEDIA_PARTS.keys() - MARKERS.keys()
PART_KEYS = {
    *("type", "text", "image", "image_url", "video", "video_url", "url", "path"),
    *("index", "detail", "cache_control"),
}
BROKEN_ARGUMENTS = "a call's arguments are not a JSON object"
SUPPORTED_CONTENT = "only text, images and video are"
REASONING_PARTS = (*REASONING_FIELDS, "reasoning_text")
NO_CONSTRAINT: tuple[Any, ...] = ("", "auto", True, [], {}, {"type": "text"})
REQUEST_FIELDS = ("model", "max_tokens", "max_completion_tokens", "temperature", "stream")


def is_request(row: dict[str, Any]) -> bool:
    """Whether the row was sent by a server's client. The rows that `regenerate` writes look alike, but are trusted."""
    if row.get("verbatim") or ROW_NUMBER in row:
        return bool(row.get("verbatim"))
    return not row.keys().isdisjoint(REQUEST_FIELDS) or _has_media_of_an_api(row.get("messages"))


def _has_media_of_an_api(messages: Any) -> bool:
    """A logger may keep only a request's messages. Its pictures are still parts such as `image_url`."""
    if not isinstance(messages, list):
        return False
    for message in messages:
        content = message.get("content") if isinstance(message, dict) else None
        if not isinstance(content, list):
            continue
        if any(isinstance(part, dict) and str(_kind(part)) in API_MEDIA_PARTS for part in content):
            return True
    return False


def parse_conversation(row: dict[str, Any], access: MediaAccess | None = None) -> Conversation:
    """`row` is in the shape that `standard_row` gives."""
    if "messages" not in row:
        raise BadRow("pre-tokenized", "it has no messages to send")
    if row.get("audio") or row.get("audios"):
        raise BadRow("audio content is not supported", SUPPORTED_CONTENT)
    access = access or MediaAccess()
    if is_request(row):
        access = replace(access, is_confined=True)
    reader = _MessageReader(row, access)
    messages = []
    answers = {}
    odd_turns = {}
    for turn, raw in enumerate(row["messages"]):
        message, has_broken_arguments = reader.message(raw)
        messages.append(message)
        if raw["role"] != "assistant":
            continue
        if raw.get("regenerated"):
            regenerated = mapping(raw["regenerated"], "regenerated") | {"role": "assistant"}
            answer, _ = reader.message(regenerated)
            answers[turn] = _as_answer(answer, regenerated.get("finish_reason"), regenerated.get("tokens"))
        elif raw.get("weight") != 0:
            if has_broken_arguments:
                odd_turns[turn] = BadRow("malformed `tool_calls`", BROKEN_ARGUMENTS)
            is_last = turn == len(row["messages"]) - 1
            row_finish_reason = row.get("finish_reason") if is_last else None
            answers[turn] = _as_answer(message, raw.get("finish_reason") or row_finish_reason, raw.get("tokens"))

    for kind, marker in MARKERS.items():
        if reader.unused[kind]:
            advice = f"mark its place with {marker} or {a_or_an(kind)} part"
            raise BadRow(f"{a_or_an(kind)} without a placeholder", advice)
    tools = [parse_tool(tool) for tool in objects(row.get("tools"), "tools")]
    template_kwargs = mapping(row.get("chat_template_kwargs"), "chat_template_kwargs")
    # vLLM takes None and "auto" to mean that an argument is not set.
    arguments = {key: value for key, value in template_kwargs.items() if value not in (None, "auto")}
    constraints = {}
    for key, value_type in CONSTRAINTS.items():
        if isinstance(row.get(key), value_type) and row[key] not in NO_CONSTRAINT:
            constraints[key] = row[key]
    return Conversation(messages, answers, reader.placed, tools or None, arguments, constraints, odd_turns)


def _as_answer(message: Message, finish_reason: Any, tokens: Any) -> Message:
    answer = message | {"finish_reason": finish_reason}
    # `regenerate` stores the verifier's tokens as an object. In another tool's data, `tokens` may be a count.
    if isinstance(tokens, dict):
        answer["tokens"] = tokens
    return answer


def a_or_an(kind: str) -> str:
    return "an image" if kind == "image" else f"a {kind}"


def parse_answer(raw: dict[str, Any]) -> Message:
    """A server's reply -> a message."""
    if has_broken_call(raw):
        raise BadRow("malformed `tool_calls`", BROKEN_ARGUMENTS)
    message, _ = _MessageReader({"verbatim": True}, MediaAccess()).message(raw | {"role": "assistant"})
    return message


class _MessageReader:
    """Reads a row's messages in order, and gives each placeholder the next of the row's images or videos."""

    def __init__(self, row: dict[str, Any], access: MediaAccess) -> None:
        self.row = row
        self.access = access
        self.listed = {kind: listed_media(row, kind) for kind in MARKERS}
        self.verbatim = row.get("verbatim")  # in a server's log, a string is never a JSON-encoded list of parts
        # For each kind, the indices into `listed` that no placeholder has taken yet, as an ordered set.
        self.unused = {kind: dict.fromkeys(range(len(listed))) for kind, listed in self.listed.items()}
        self.placed: list[Media] = []

    def message(self, raw: dict[str, Any]) -> tuple[Message, bool]:
        """The message, and whether the arguments of one of its tool calls are broken."""
        role = raw["role"]
        if role not in ROLES:
            raise BadRow("unknown role", f"{role[:40]!r} is none of {', '.join(ROLES)}")
        entries = self._entries(raw.get("content"), role)
        thoughts = [_thought(entry) for entry in entries if _kind(entry) in REASONING_PARTS]
        parts = []
        for entry in entries:
            if _kind(entry) not in REASONING_PARTS:
                parts += self._parts(entry, role)
        if role == "system":
            parts = list(_without_billing_header(parts))
        message = {"role": role, "content": parts}
        for key in ("name", "tool_call_id"):
            if raw.get(key):
                message[key] = str(raw[key])
        if role != "assistant":
            return message, False

        if media_count(message):
            raise BadRow(f"{a_or_an(self.placed[-1].kind)} in an answer")
        reasoning = next((raw[key] for key in REASONING_FIELDS if raw.get(key)), "\n".join(thoughts))
        if reasoning:
            message |= dict.fromkeys(("reasoning", "reasoning_content"), _text(reasoning))
        calls = [parse_call(call) for call in raw_calls(raw)]
        if calls:
            message["tool_calls"] = [call for call, _ in calls]
        return message, any(is_broken for _, is_broken in calls)

    def _entries(self, content: Any, role: str) -> list[dict[str, Any]]:
        """A message's content in any form -> a list of objects."""
        if content is None:
            return []
        if role == "tool":
            if not isinstance(content, str) and not _is_parts(content, allow_media=True):
                content = json_text(content)
        elif not self.verbatim:
            parts = maybe_decoded(content)
            if _is_parts(parts, allow_media=role != "assistant"):
                content = parts
        entries = content if isinstance(content, list) else [content]
        return [entry if isinstance(entry, dict) else {"text": entry} for entry in entries]

    def _parts(self, entry: dict[str, Any], role: str) -> list[dict[str, str]]:
        kind = _kind(entry)
        media_kind = MEDIA_PARTS.get(str(kind))
        if media_kind:
            reference = first(entry, f"{media_kind}_url", media_kind, "url", "path")
            return [self._place(media_kind, reference, entry.get("index"))]
        if kind not in TEXT_PARTS and not entry.get("type") and not re.match("(input_)?audio", kind):
            raise BadRow("content is not text", f"put {str(entry)[:40]} in quotes")
        if kind not in TEXT_PARTS:
            raise BadRow(f"{str(kind)[:30]} content is not supported", SUPPORTED_CONTENT)
        text = _text(entry.get("text"))
        # In an answer, or in a row that lists no media of its kind, a marker is ordinary text.
        kinds = "|".join(kind for kind, marker in MARKERS.items() if self.listed[kind] and marker in text)
        if role == "assistant" or not kinds:
            return [{"type": "text", "text": text}]
        parts: list[dict[str, str]] = []
        # LLaVA's data puts the marker on a line of its own, and a request has no such line break.
        for index, piece in enumerate(re.split(rf"\n?<({kinds})>\n?", text)):
            if index % 2:  # the split puts the kind of each marker between the texts
                parts.append(self._place(piece))
            elif piece:
                parts.append({"type": "text", "text": piece})
        return parts

    def _place(self, kind: str, reference: Any = None, index: Any = None) -> dict[str, str]:
        """Record an image or a video, and return its part. Without a `reference`, it is taken from the row's list."""
        if not reference:
            listed = self.listed[kind]
            if index is None:
                index = next(iter(self.unused[kind]), None)
            if not isinstance(index, int) or not 0 <= index < len(listed):
                raise BadRow(f"a placeholder without {a_or_an(kind)}", f"the row lists {len(listed)} {kind}s")
            self.unused[kind].pop(index, None)
            reference = listed[index]
        if kind == "image":
            media = Media(kind, _location(reference, kind), self.access)
        elif isinstance(reference, list) and reference:
            frames = tuple(_location(frame, "image") for frame in reference)
            media = Media(kind, frames, self.access, self._sampling())
        else:
            media = Media(kind, _location(reference, kind), self.access, self._sampling())
        self.placed.append(media)
        return {"type": kind}

    def _sampling(self) -> dict[str, Any]:
        media_io_kwargs = mapping(self.row.get("media_io_kwargs"), "media_io_kwargs")
        options = mapping(media_io_kwargs.get("video"), "media_io_kwargs")
        try:
            VideoSampling.model_validate(options)
        except ValidationError as error:
            raise BadRow("`media_io_kwargs` that draftsmith cannot follow", first_line(error)) from None
        return options


def _without_billing_header(parts: list[dict[str, str]]) -> Iterator[dict[str, str]]:
    for part in parts:
        if not part.get("text", "").startswith(BILLING_HEADER):
            yield part
            continue
        _, _, later_lines = part["text"].partition("\n")
        if later_lines:
            yield part | {"text": later_lines}


def _kind(entry: dict[str, Any]) -> Any:
    """A part's `type`. A part without one, such as {"image": ...}, is known by its first key."""
    return entry.get("type") or next((key for key, value in entry.items() if value is not None), "text")


def _thought(entry: dict[str, Any]) -> str:
    """The text of a part that holds reasoning. Mistral's API nests a list of text parts in it."""
    thought = first(entry, *REASONING_FIELDS, "text", "value") or ""
    if isinstance(thought, list):
        return "".join(_thought(part) if isinstance(part, dict) else _text(part) for part in thought)
    return _text(thought)


def _is_parts(value: Any, allow_media: bool) -> bool:
    """Whether it is a list of content parts. The test is strict, because a tool's result can be similar JSON."""

    def is_part(entry: Any) -> bool:
        if not isinstance(entry, dict) or any(entry[key] is not None for key in entry.keys() - PART_KEYS):
            return False
        kind = entry.get("type")
        if kind in TEXT_PARTS:
            return "text" in entry
        return allow_media and isinstance(kind, str) and kind in MEDIA_PARTS

    return isinstance(value, list) and bool(value) and all(map(is_part, value))


def _text(value: Any) -> str:
    if isinstance(value, int | float):
        return json.dumps(value)
    if not isinstance(value, str):
        raise BadRow("content is not text", f"put {str(value)[:40]} in quotes")
    return value


def _location(reference: Any, kind: str) -> Location:
    if isinstance(reference, dict):
        reference = reference.get("bytes") or reference.get("url") or reference.get("path")
    if not isinstance(reference, str | bytes):
        raise BadRow(f"unreadable {kind}", "it is neither a path, a URL nor bytes")
    return reference
