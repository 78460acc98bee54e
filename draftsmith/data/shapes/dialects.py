"""Other tools' names for columns, messages and parts -> the names that draftsmith reads."""

import re
from collections.abc import Collection
from typing import Any, get_args

from draftsmith.data.read.rows import (
    IMAGE_SUFFIXES,
    MARKERS,
    VIDEO_SUFFIXES,
    BadRow,
    Row,
    first,
    malformed,
    maybe_decoded,
    objects,
)
from draftsmith.data.shapes.apis import from_anthropic_messages, has_anthropic_blocks
from draftsmith.recipe.schema import Column

PAIRS = {"instruction": "output", "prompt": "completion", "question": "answer"}
LISTS = ("messages", "conversations", "conversation")
DECIDING_COLUMNS = (*PAIRS, *LISTS, "turns", "input_ids")
SYSTEM_COLUMNS = ("system_prompt", "system_message", "sys_prompt")
PASSAGES = ("context", "passage", "input")
MEDIA_COLUMNS = {
    "image": r"(image|img|picture|photo)s?(_?(path|file|filename|url)s?)?",
    "video": r"video_?(path|file|filename|url)s?",
}
LOOKS_LIKE_CONTENT = (
    r"(\w+_)?(context|passage|paragraph|document|article|choice|option|table|frame|image|img|picture|photo|video|audio)"
    r"s?(_?(text|path|file|url|data|base64|\d+)s?)?"
)
TEXT_KEYS = ("content", "value", "text", "message", "parts")
# A message with only these keys can rightly have no text.
KEYS_BESIDE_TEXT = {
    *("role", "from", "name", "id", "type", "status", "weight", "loss_weight", "finish_reason", "tool_call_id"),
    *("refusal", "annotations", "stop_reason", *TEXT_KEYS),
}
KEYS_IN_PLACE_OF_TEXT = ("tool_calls", "function_call", "reasoning", "reasoning_content", "thinking", "regenerated")


def with_usual_columns(row: Row, mapped: Collection[str], *, text_only: bool = False) -> Row:
    """`mapped` names the columns that the user has chosen. Unused columns that look like content are noted.

    For a `text_only` verifier, a column such as `image_url` is a note on the row, and not its picture.
    """
    has_shape = not row.keys().isdisjoint(DECIDING_COLUMNS)
    for key in list(row):
        name = "system" if key.lower() in SYSTEM_COLUMNS else key.lower()  # a spreadsheet's header often has capitals
        if name not in row and (name in ("system", *PAIRS.values()) if has_shape else name in get_args(Column)):
            row = _renamed(row, key, name)
    if row.keys().isdisjoint(DECIDING_COLUMNS) and {"input", "output"} <= row.keys():
        row = _renamed(row, "input", "prompt")

    listed = next((key for key in LISTS if _is_turns(row.get(key))), None)
    asking = [key for key in PAIRS if key in row]
    if listed:
        row = _with_separate_answer(row, listed, mapped)
    elif asking:
        row = _usual_pair(dict(row), next((key for key in asking if PAIRS[key] in row), asking[0]))
    for kind in () if text_only else MARKERS:
        row = _with_media_column(row, kind, listed)
    unused = [key for key, value in row.items() if _looks_like_content(key, value, row)]
    return row | {"unused_columns": unused} if unused else row


def has_media_column(row: Row) -> bool:
    names = "|".join(["videos?", *MEDIA_COLUMNS.values()])
    return any(value and re.fullmatch(names, key) for key, value in row.items())


def _with_separate_answer(row: Row, key: str, mapped: Collection[str]) -> Row:
    """Messages that wait for an answer, which has a column of its own. An `answer` there is often only a label."""
    turns, names = objects(row[key], key), ["completion", "response", "output"] + ["answer"] * ("answer" in mapped)
    waits = str(first(turns[-1], "role", "from")).lower() in ("user", "human", "tool", "observation")
    if not waits or (answer := first(row, *names)) is None:
        return row
    if not (replies := _as_turns(answer)) and not isinstance(answer, str):
        return row
    return row | {key: turns + (replies or [{"role": "assistant", "content": answer}])}


def _usual_pair(row: Row, key: str) -> Row:
    answer_key = next((name for name in (PAIRS[key], *PAIRS.values(), "response") if name in row), None)
    question = maybe_decoded(row[key])
    if turns := _as_turns(question):
        row[key] = turns
        if answer_key and (replies := _as_turns(row[answer_key])):
            row[answer_key] = replies
    elif isinstance(row[key], list) and not answer_key and all(isinstance(turn, str) for turn in question):
        return _renamed(row, key, "turns")  # as MT-Bench is kept on the Hub
    elif key == "instruction":
        if isinstance(row.get("input"), str) and isinstance(row.get("context"), str):
            row["input"] = "\n".join(filter(None, dict.fromkeys([row["input"], row.pop("context")])))
    elif isinstance(row[key], str):
        for name in PASSAGES:
            passages: list[Any] = row[name] if isinstance(row.get(name), list) else [row.get(name)]
            if passages and all(isinstance(passage, str) for passage in passages):
                row[key] = "\n".join([row[key], *(passage for passage in passages if passage not in row[key])])
                del row[name]
    return row


def _with_media_column(row: Row, kind: str, listed: str | None) -> Row:
    """A list of messages must say where the image goes, so without a placeholder such a column stays unused."""
    names = [key for key, value in row.items() if re.fullmatch(MEDIA_COLUMNS[kind], key.lower()) and value]
    if len(names) != 1 or row.get(kind) or row.get(f"{kind}s") or "input_ids" in row:
        return row
    given = str(row[listed] if listed else first(row, *PAIRS))
    if (listed or _is_turns(first(row, *PAIRS))) and MARKERS[kind] not in given:
        return row
    return row if f"{kind}_url" in given else _renamed(row, names[0], kind)


def _looks_like_content(key: str, value: Any, row: Row) -> bool:
    is_read = key in ("image", "images", "video", "videos") or (key == "context" and "instruction" in row)
    if is_read or not value or not isinstance(value, str | bytes | list | dict) or key in (*PAIRS, *PAIRS.values()):
        return False
    names_a_file = isinstance(value, str) and re.fullmatch(r"\S+", value) and not key.endswith(("id", "name"))
    if names_a_file and str(value).lower().endswith(IMAGE_SUFFIXES + VIDEO_SUFFIXES):
        return not (row.get("image") or row.get("images") or row.get("video") or row.get("videos"))
    is_named_so = re.fullmatch(LOOKS_LIKE_CONTENT, key.lower())
    return bool(is_named_so) and str(value)[:80] not in str(first(row, *LISTS, *PAIRS))


def _renamed(row: Row, old: str, new: str) -> Row:
    return {new if key == old else key: value for key, value in row.items() if key != new or key == old}


def _is_turns(value: Any) -> bool:
    turns = maybe_decoded(value)
    are_turns = isinstance(turns, list) and all(isinstance(t, dict) and t.keys() & {"role", "from"} for t in turns)
    return bool(are_turns and turns)


def _as_turns(value: Any) -> list[Row]:
    turns = [value] if isinstance(value, dict) else maybe_decoded(value)
    return [turn | {"role": first(turn, "role", "from")} for turn in turns] if _is_turns(turns) else []


def with_usual_messages(row: Row) -> Row:
    """The row's messages with their text in `content`, and with OpenAI's parts."""
    messages, tools = [], []
    # One answer or one tool's result may happen to be JSON of that form. Then the question is not.
    are_encoded = not row.get("verbatim") and all(_has_values(maybe_decoded(_content_of(m))) for m in row["messages"])
    for given in row["messages"]:
        message = given | {"content": _content_of(given)}
        if given.get("loss_weight") == 0:
            message["weight"] = 0
        if _has_values(parts := maybe_decoded(message["content"]) if are_encoded else message["content"]):
            message |= _from_values(parts)
            tools += [tool for part in parts if part["type"] == "tools" for tool in objects(part["value"], "tools")]
        messages.append(message)
    if has_anthropic_blocks(messages):
        with malformed("message"):
            messages = from_anthropic_messages(messages)
    tools = tools or objects(row.get("tools"), "tools")
    tools = [{"parameters": tool["input_schema"]} | tool if "input_schema" in tool else tool for tool in tools]
    return row | {"messages": messages} | ({"tools": tools} if tools else {})


def _content_of(message: Row) -> Any:
    content = first(message, *TEXT_KEYS)
    if content is None and not any(map(message.get, KEYS_IN_PLACE_OF_TEXT)) and "content" not in message:
        texts = [key for key, value in message.items() if key not in KEYS_BESIDE_TEXT and value]
        if texts:
            raise BadRow(f"a message has `{texts[0][:30]}` and no `content`", "rename that key")
    return content


def _has_values(parts: Any) -> bool:
    return isinstance(parts, list) and bool(parts) and all(map(_has_a_value, parts))


def _has_a_value(part: Any) -> bool:
    """LLaMA-Factory's parts are `{"type": ..., "value": ...}`."""
    kinds = ("text", "reasoning", "tool_call", "tool_calls", "tools", "image", "image_url", "video", "video_url")
    is_one = isinstance(part, dict) and part.keys() == {"type", "value"}
    return is_one and part["type"] in (*kinds, "audio", "audio_url")


def _from_values(parts: list[Row]) -> Row:
    calls = [call for part in parts if "tool_call" in part["type"] for call in objects(part["value"], "tool_calls")]
    content = [{"type": part["type"], part["type"]: part["value"]} for part in parts if "tool" not in part["type"]]
    return {"content": content} | ({"tool_calls": calls} if calls else {})
