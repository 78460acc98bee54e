"""Other tools' spellings of a message's speaker, text, reasoning, calls and marks -> OpenAI's."""

import re
from collections.abc import Sequence
from copy import copy
from fnmatch import fnmatchcase
from typing import Any

from draftsmith.data.read.rows import MARKED, BadRow, Row, first, malformed, maybe_decoded, objects
from draftsmith.data.shapes.apis import from_anthropic_messages, from_items, has_anthropic_blocks, has_items

INSTRUCTION_ROLES = ("system", "developer")
SPEAKERS = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
CALLING_SPEAKERS = ("function_call", "tool_call")  # their text is the JSON of a call
UNSEEN_SPEAKERS = ("exit",)  # an agent framework's own notes, which no model has seen
TEXT_KEYS = ("content", "value", "text", "message", "parts")
REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")
REASONING_LISTS = ("reasoning_details", "thinking_blocks")
KEYS_IN_PLACE_OF_TEXT = ("tool_calls", "function_call", "regenerated", *REASONING_FIELDS, *REASONING_LISTS)
# A message with only these keys can rightly have no text.
KEYS_BESIDE_TEXT = {
    *("role", "from", "name", "id", "type", "status", "weight", "finish_reason", "tool_call_id"),
    *("refusal", "annotations", "stop_reason", *TEXT_KEYS),
}
# The mark on a message or a part -> the value that makes it only context.
CONTEXT_MARKS = {
    **dict.fromkeys(("weight", "loss", "loss_weight", "loss_scale", "step_loss_mask"), False),
    **dict.fromkeys(("train", "training", "trainable", "learn", "label"), False),
    **dict.fromkeys(("masked", "ignore"), True),
}
# The marks that also count as a row's columns. A column such as `label` or `loss` is more often a class or a score.
ROW_MARKS = ("weight", "loss_weight", "loss_scale", "train", "training", "trainable", "learn", "ignore")
SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
SPAN_MARKS = ("train_detail", "training_detail")  # lists of a text's spans, each with a mark
THOUGHT_BEFORE_CALLS = r"(?s)\s*<think>(.*?)</think>"
VALUE_PART_TYPES = (
    *("text", "reasoning", "tool_call", "tool_calls", "tools"),
    *("image", "image_url", "video", "video_url", "audio", "audio_url"),
)


def with_usual_messages(row: Row) -> Row:
    raw_messages = [message for message in row["messages"] if message.get("role") not in UNSEEN_SPEAKERS]
    if has_items(raw_messages):
        with malformed("message"):
            raw_messages = from_items([item for entry in raw_messages for item in _items_of(entry)])
    # LLaMA-Factory may store each content as the JSON of its parts. A single answer or tool result can look like that
    # by chance, so contents are decoded only if all of them do.
    decoded_contents = (maybe_decoded(_content_of(raw)) for raw in raw_messages)
    are_encoded = not row.get("verbatim") and all(map(_is_value_parts, decoded_contents))

    messages = []
    tools = []
    with malformed("message"):
        for raw in raw_messages:
            content = _content_of(raw)
            if are_encoded:
                content = maybe_decoded(content)
            others = {key: value for key, value in raw.items() if key == "parts" or key != _text_key(raw)}
            message = _with_usual_marks(others | {"content": content})
            if _is_value_parts(content):
                message |= _from_value_parts(content)
                for part in content:
                    if part["type"] == "tools":
                        tools += objects(part["value"], "tools")
            messages += _with_usual_parts(_with_reasoning(message))
        if has_anthropic_blocks(messages):
            messages = from_anthropic_messages(messages)

    tools = tools or objects(row.get("tools"), "tools")
    row = row | {"messages": _with_openai_roles(messages)}
    if tools:
        row["tools"] = [{"parameters": first(tool, *SCHEMA_KEYS)} | tool for tool in tools]
    return row


def _items_of(entry: Row) -> list[Row]:
    return objects(entry["output"], "output") if entry.get("object") == "response" else [entry]


def _text_key(message: Row) -> str:
    return next((key for key in TEXT_KEYS if message.get(key) is not None), "content")


def _content_of(message: Row) -> Any:
    content = message.get(_text_key(message))
    if content is None and not any(map(message.get, KEYS_IN_PLACE_OF_TEXT)) and "content" not in message:
        known_keys = {*KEYS_BESIDE_TEXT, *CONTEXT_MARKS}
        unknown_keys = [key for key, value in message.items() if key not in known_keys and value]
        if unknown_keys:
            raise BadRow(f"a message has `{unknown_keys[0][:30]}` and no `content`", "rename that key")
    return content


def _with_usual_marks(message: Row) -> Row:
    """An answer is learned whole or not at all, so a mark on one of its parts makes all of it context."""
    parts = message["content"] if isinstance(message["content"], list) else []
    spans = [span for key in SPAN_MARKS for span in objects(message.get(key), key)]
    for marked in (message, *parts, *spans):
        if isinstance(marked, dict) and any(_is_context(key, marked[key]) for key in marked.keys() & CONTEXT_MARKS):
            return message | {"weight": 0}
    return message


def is_ignored(key: str, ignored: Sequence[str]) -> bool:
    """`ignored` has patterns for the keys that the user has called harmless."""
    return any(fnmatchcase(key, pattern) for pattern in ignored)


def require_meant_for_training(row: Row, ignored: Sequence[str]) -> None:
    for key, value in row.items():
        mark = key.lower()  # a spreadsheet's header often has capitals
        if mark in ROW_MARKS and _is_context(mark, value) and not is_ignored(key, ignored):
            advice = f"its `{key}` is {value}; to train on such rows, give the source `ignore: [{key}]`"
            raise BadRow(MARKED, advice)


def _is_context(key: str, value: Any) -> bool:
    return as_switch(value) is CONTEXT_MARKS[key]


def as_switch(value: Any) -> bool | None:
    """A flag as a bool, also if it is the text of a sheet's cell. None for a value that is neither true nor false."""
    text = str(value).strip().lower()
    if re.fullmatch(r"false|no|0+(\.0*)?", text):
        return False
    if re.fullmatch(r"true|yes|1(\.0*)?", text):
        return True
    return None


def _with_reasoning(message: Row) -> Row:
    """Join a message's reasoning blocks. Summaries and encrypted blocks are left out: the model did not write them."""
    blocks = [block for key in REASONING_LISTS for block in objects(message.get(key), key)]
    if not blocks or any(map(message.get, REASONING_FIELDS)):
        return message
    return message | {"reasoning": "".join(first(block, "text", "thinking", "content") or "" for block in blocks)}


def _with_usual_parts(message: Row) -> list[Row]:
    """The parts of OpenTelemetry, Gemini and OpenHands. A tool's result becomes a message of its own."""
    if not isinstance(message["content"], list) or _speaker(message) in CALLING_SPEAKERS:
        return [message]
    if _speaker(message) == "tool" and "parts" not in message:  # the list may be the tool's own JSON
        return [message]
    parts: list[Any] = []
    calls = []
    results = []
    for part in message["content"]:
        fields = part if isinstance(part, dict) else {}
        kind = fields.get("type")
        call = part if kind == "tool_call" else first(fields, "functionCall", "function_call")
        result = part if kind == "tool_call_response" else first(fields, "functionResponse", "function_response")
        if call:
            calls.append({"id": call.get("id"), "name": call["name"], "arguments": first(call, "arguments", "args")})
        elif result:
            content = first(result, "response", "result")
            results.append({"role": "tool", "tool_call_id": result.get("id"), "content": content})
        elif kind in ("text", "reasoning") and "content" in fields:
            parts.append({"type": kind, "text": fields["content"]})
        elif fields.get("thought") is True:
            parts.append({"type": "reasoning", "text": fields.get("text")})
        elif kind in ("blob", "uri"):
            url = fields.get("uri") or f"data:{fields['mime_type']};base64,{fields['content']}"
            parts.append({"type": f"{fields['modality']}_url", "url": url})
        elif "image_urls" in fields:
            parts += [{"type": "image_url", "url": url} for url in fields["image_urls"]]
        else:
            parts.append(part)
    if results and not parts:
        return results
    rest = message | {"content": parts}
    if calls:
        rest["tool_calls"] = calls
    return [*results, rest]


def _is_value_parts(content: Any) -> bool:
    """Whether it is a list of LLaMA-Factory's parts, which are `{"type": ..., "value": ...}`."""
    return isinstance(content, list) and bool(content) and all(map(_is_value_part, content))


def _is_value_part(part: Any) -> bool:
    return isinstance(part, dict) and part.keys() == {"type", "value"} and part["type"] in VALUE_PART_TYPES


def _from_value_parts(parts: list[Row]) -> Row:
    """A message's content and calls. The parts that list tools belong to the row, and are left out."""
    content = []
    calls = []
    for part in parts:
        kind = part["type"]
        if kind in ("tool_call", "tool_calls"):
            calls += objects(part["value"], "tool_calls")
        elif kind != "tools":
            content.append({"type": kind, kind: part["value"]})
    if calls:
        return {"content": content, "tool_calls": calls}
    return {"content": content}


def _speaker(turn: Row) -> str:
    speaker = str(first(turn, "role", "from")).strip().lower()
    return SPEAKERS.get(speaker, speaker)


def _with_openai_roles(turns: list[Row]) -> list[Row]:
    messages: list[Row] = []
    for turn in turns:
        if _speaker(turn) not in CALLING_SPEAKERS:
            messages.append({key: copy(value) for key, value in turn.items()} | {"role": _speaker(turn)})
            continue
        # What the assistant says and the calls that it makes are one answer.
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": None})
        answer = turn | messages[-1]
        messages[-1] = answer
        if turn.get("weight") == 0:
            answer["weight"] = 0
        calls = turn["content"]
        thought = re.match(THOUGHT_BEFORE_CALLS, calls) if isinstance(calls, str) else None
        if thought:
            answer["reasoning"] = thought[1].strip("\n")
            calls = calls[thought.end() :]
        if isinstance(calls, str) and calls.lstrip().startswith("<tool_call>"):
            calls = [text.strip().removesuffix("</tool_call>") for text in calls.split("<tool_call>")[1:]]
        if not isinstance(answer.get("tool_calls"), list):
            answer["tool_calls"] = objects(answer.get("tool_calls"), "tool_calls")
        answer["tool_calls"] += objects(calls, _speaker(turn))
    return messages
