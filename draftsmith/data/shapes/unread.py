"""Refuse a row whose other columns seem to hold a part of its conversation, which would be lost without notice.

A value passes if it repeats what was read, or if its key or its form shows that it is only a label.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any, NamedTuple

from draftsmith.data.read.rows import (
    IMAGE_SUFFIXES,
    VIDEO_SUFFIXES,
    BadRow,
    Row,
    malformed,
    maybe_decoded,
    nested_values,
)
from draftsmith.data.shapes.apis import BILLING_HEADER
from draftsmith.data.shapes.dialects import PAIRS, SWITCHES, is_tool
from draftsmith.data.shapes.logs import CONSTRAINTS
from draftsmith.data.shapes.messages import (
    CONTEXT_MARKS,
    KEYS_BESIDE_TEXT,
    KEYS_IN_PLACE_OF_TEXT,
    SPAN_MARKS,
    is_ignored,
)
from draftsmith.data.shapes.standard import NOTES

READ_COLUMNS = {
    *("messages", "tools", "image", "images", "video", "videos", "audio", "audios", "finish_reason"),
    *("chat_template_kwargs", "media_io_kwargs", *CONSTRAINTS, *NOTES),
}
READ_IN_A_LOG = {"response", "body", "extra_body", "input", "text", "documents"}
READ_IN_A_MESSAGE = {*KEYS_BESIDE_TEXT, *KEYS_IN_PLACE_OF_TEXT, *CONTEXT_MARKS, *SPAN_MARKS, "tokens"}
READ_IN_A_MESSAGE -= {"value", "text", "message"}  # the one that held the text has become `content`
READ_IN_A_TEXT_PART = {"type", "text", "annotations", "citations", "cache_control", "index", *CONTEXT_MARKS}
STRUCTURE_KEYS = ("type", "role", "id", "signature", "cache_control")  # their values are not content

# The patterns below are for a whole key in snake case.
NEVER_SEEN_BY_A_MODEL = r"rejected(_\w+)?|references?|ground_truth|reward_model|logprobs"
NOTES_OF_A_FRAMEWORK = r"extra|info|\w*configs?|test_results?"
LABEL = (
    r"(\w+_)?(ids?|uu?id|idx|index|hash|digest|key|signature|name|title|sources?|origin|dataset|split|subset|topic"
    r"|(sub)?categor(y|ies)|subject|domain|task|type|kind|format|tags?|labels?|level|difficulty|quality|language|lang"
    r"|licen[cs]e|model|generator|version|author|user|url|link|date|time|timestamp|at|scores?|ratings?|status|error"
    r"|reason|effort|headers?|agent|country|state|ip|moderation|tier|mode|method|provider|environment|region|endpoint)"
    r"|used_in\w*|error_\w+|original_\w+|answer"
)
ABOUT_THE_ANSWER = r"\w+_answer|(quality|difficulty)_explanation|intent|knowledge|constraints|patch|action"
# What a key's name says that it holds.
KINDS = {
    "reasoning": r"(\w+_)?(reasoning|thinking|thoughts?|cot|rationale)(_(content|text|trace|process|steps))?",
    "tools": r"(\w+_)?(tools|functions|tool_(definitions|schemas?|specs?))(_\d+_\w+)?",
    "calls": r"(tool_|function_)?calls",
    "system": r"system(_(prompt|message|instructions?))?|instructions",
    "images": r"(\w+_)?(frame|image|img|picture|photo)s?(_?(path|file|url|data|base64|\d+)s?)?",
    "videos": r"(\w+_)?videos?(_?(path|file|url|data|base64|\d+)s?)?",
    "context": r"(\w+_)?(context|passage|paragraph|document|article|choice|option|table|object|audio)s?"
    r"(_?(text|path|file|url|data|[a-e]|\d+)s?)?|[a-e]",
    "mark": r"(\w+_)?(mask|train_on|loss_on|to_train)(_\w+)?",
}
MARK_OF_TURNS = r"(\w+_)?(loss|weights?|train|training|masked|learn|learnable|supervised?)(_\w+)?"
# A gateway or a framework writes much text of its own, and in that only these kinds count.
IN_ANY_PLACE = ("tools", "reasoning")
OF_THE_ANSWER = ("completion", "reasoning", "text")  # these do not matter where the verifier writes the answers
WORD_OR_TWO = re.compile(r"[!-~]{0,300}[^.?!\W]|[\w &/,+-]{0,24}")
MAX_NAMED = 12  # unread values in one error message
ADVICE = {
    "mark": 'mark each answer that is only context with `"weight": 0`',
    "calls": "put the calls into their message's `tool_calls`",
    "in a message": "move it into the message's `content` or `reasoning`",
    "in the prompt": "put it into the prompt's messages",
}


class Unread(NamedTuple):
    path: str
    kind: str  # one of `KINDS`, or "completion" or "text"
    is_in_a_message: bool = False


def require_read(row: Row, ignored: Sequence[str], *, with_answers: bool) -> None:
    """`row` is in the standard shape, and `ignored` has patterns for the keys that the user has called harmless."""
    if "messages" not in row:
        return
    search = _Search(row, ignored)
    unread: dict[str, Unread] = {}
    with malformed("row"):
        for finding in search:
            if with_answers or finding.kind not in OF_THE_ANSWER:
                unread.setdefault(finding.path[:80], finding)
            if len(unread) == MAX_NAMED:
                break
    if unread:
        path, first = next(iter(unread.items()))
        ignoring = f"if no model saw or wrote it, give the source `ignore: [{', '.join(unread)}]`"
        raise BadRow(f"`{path}` is not read", f"{ignoring}; otherwise {search.advice(first)}")


class _Search:
    """Iterates over a row's unread values.

    Where `takes_prose` is true, any text of more than a few words counts as unread. Elsewhere a value counts only if
    its key or its structure tells what it is.
    """

    def __init__(self, row: Row, ignored: Sequence[str]) -> None:
        self.row = row
        self.ignored = ignored
        self.is_log = bool(row.get("verbatim"))
        self.is_pair = any(key in row and row[key] is None for key in PAIRS)
        last = row["messages"][-1] if row["messages"] else {}
        self.has_answer = last.get("role") == "assistant" or bool(row.get("why_no_answer"))
        self.answer = "".join(_contents(last.get("content"))) if last.get("role") == "assistant" else ""
        self._nearest_texts: list[str] = []

    def __iter__(self) -> Iterator[Unread]:
        columns = self.row
        read = READ_COLUMNS
        if self.is_log:
            if self.row.get("request"):
                columns = self.row | self.row["request"] | {"request": None}
            read = READ_COLUMNS | READ_IN_A_LOG
        elif self.has_answer and not self.is_pair:
            read = READ_COLUMNS | PAIRS.keys()  # beside a whole conversation, these restate its question
        takes_prose = not (self.is_log and self.has_answer)
        for key in columns:
            if key in read:
                continue
            if isinstance(maybe_decoded(columns[key]), list) and self._is_a_mark(key):
                yield Unread(key, "mark")
            for unread in self._in_field(key, key, columns[key], takes_prose):
                is_system_column = unread.kind == "system" and unread.path == key
                if takes_prose or unread.kind in IN_ANY_PLACE or is_system_column:
                    yield unread
        for message in self.row["messages"]:
            if not (self.is_log and message.get("weight") == 0):  # in a request, vLLM has ignored other keys too
                yield from self._in_message(message)

    def advice(self, unread: Unread) -> str:
        if unread.kind in ADVICE:
            return ADVICE[unread.kind]
        if unread.is_in_a_message:
            return ADVICE["in a message"]
        if unread.kind == "text":
            return (
                f"put it into the messages, or if it is the answer's reasoning, {_mapping_advice('reasoning', unread)}"
            )
        if unread.path == unread.kind or (unread.kind == "context" and not self.is_pair):
            return ADVICE["in the prompt"]
        return _mapping_advice(unread.kind, unread)

    def _in_message(self, message: Row) -> Iterator[Unread]:
        others = {key: value for key, value in message.items() if key not in READ_IN_A_MESSAGE}
        for part in filter(_is_a_text_part, _parts(message)):
            others |= {key: value for key, value in part.items() if key not in READ_IN_A_TEXT_PART}
        self._nearest_texts = list(_texts(_bare_content(message))) if others else []
        for key, value in others.items():
            if value is not None and self._is_a_mark(key):
                yield Unread(key, "mark")
            for unread in self._in_field(key, key, value, takes_prose=True):
                yield unread._replace(is_in_a_message=True)

    def _is_a_mark(self, key: str) -> bool:
        """Whether the key's name suggests that it says which turns are trained on."""
        name = _snake_case(key)
        if re.fullmatch(LABEL, name) or is_ignored(key, self.ignored):
            return False
        return bool(re.fullmatch(MARK_OF_TURNS, name))

    def _in_field(self, path: str, key: str, value: Any, takes_prose: bool) -> Iterator[Unread]:
        name = _snake_case(key)
        if value in (None, "", [], {}) or re.fullmatch(NEVER_SEEN_BY_A_MODEL, name):
            return
        if is_ignored(path, self.ignored) or is_ignored(key, self.ignored):
            return
        kind = _kind_by_name(name)
        if kind == "mark":
            yield Unread(path, kind)
        elif kind and not (kind in IN_ANY_PLACE and isinstance(value, dict)):
            if not all(text.lower() in SWITCHES or self._was_read(text) for text in _contents(value)):
                yield Unread(path, kind)
        elif re.fullmatch(NOTES_OF_A_FRAMEWORK, name):
            for unread in self._in_value(path, value, takes_prose=False):
                if unread.kind in IN_ANY_PLACE:
                    yield unread
        else:
            yield from self._in_value(path, value, takes_prose and not self._is_a_label(name, value))

    def _is_a_label(self, name: str, value: Any) -> bool:
        if name.endswith("solution"):  # a solution much longer than the answer holds its reasoning
            return len(str(value)) <= 2 * len(self.answer)
        return bool(re.fullmatch(LABEL, name) or (self.has_answer and re.fullmatch(ABOUT_THE_ANSWER, name)))

    def _in_value(self, path: str, value: Any, takes_prose: bool) -> Iterator[Unread]:
        if isinstance(value, str) and value.strip() in self._read_texts:
            return
        value = maybe_decoded(value)
        if isinstance(value, list):
            if self.answer and self.answer in value:  # the list holds alternatives to the answer
                return
            for entry in value:
                yield from self._in_value(path, entry, takes_prose)
        elif is_tool(value) or _is_a_call(value):
            kind = "tools" if is_tool(value) else "calls"
            if str(value.get("function", value)["name"]) not in self._names[kind]:
                yield Unread(path, kind)
        elif isinstance(value, dict):
            for key, inner in value.items():
                if key not in ("role", "from"):
                    yield from self._in_field(f"{path}.{key}", key, inner, takes_prose)
        elif isinstance(value, bytes):
            yield Unread(path.removesuffix(".bytes"), "images")
        elif isinstance(value, str) and takes_prose:
            kind = self._kind_of_text(value)
            if kind:
                yield Unread(path, kind)

    def _kind_of_text(self, text: str) -> str:
        """What an unread text seems to be, or "" if it is harmless."""
        if text.startswith("data:image/"):
            return "images"
        if re.fullmatch(r"\S+", text) and text.lower().endswith(IMAGE_SUFFIXES + VIDEO_SUFFIXES):
            if any(self.row.get(key) for key in ("image", "images", "video", "videos")):
                return ""
            return "images" if text.lower().endswith(IMAGE_SUFFIXES) else "videos"
        is_short = text.lower() in SWITCHES or ((self.has_answer or self.is_log) and WORD_OR_TWO.fullmatch(text))
        if is_short or self._was_read(text) or self._is_the_conversation_as_text(text):
            return ""
        return "text" if self.has_answer else "completion"

    def _is_the_conversation_as_text(self, text: str) -> bool:
        """Whether it holds the first line of every message, as a copy that a chat template has rendered does."""
        if not self.answer:
            return False
        for message in self.row["messages"]:
            for content in _contents(message.get("content")):
                lines = content.splitlines()
                if lines and lines[0].strip() not in text:
                    return False
        return True

    def _was_read(self, text: str) -> bool:
        """Whether the conversation has this text. A short one could be in it by chance, so it must match in full."""
        text = text.strip()
        if text in self._read_texts or text.startswith(BILLING_HEADER):
            return True
        return len(text) > 8 and any(text in read for read in chain(self._nearest_texts, self._read_texts))

    @cached_property
    def _read_texts(self) -> set[str]:
        read = [self.row.get(key) for key in ("tools", "image", "images", "video", "videos")]
        for message in self.row["messages"]:
            read += [_bare_content(message), *map(message.get, KEYS_IN_PLACE_OF_TEXT)]
        return {"", *(text.strip() for text in _texts(read))}

    @cached_property
    def _names(self) -> dict[str, set[str]]:
        calls = [message.get("tool_calls") or message.get("function_call") for message in self.row["messages"]]
        return {"tools": set(_texts(self.row.get("tools"))), "calls": set(_texts(calls))}


def _parts(message: Row) -> list[Any]:
    """A message's content parts. A tool's result has none, because a list there may be any JSON."""
    if isinstance(message.get("content"), list) and message["role"] != "tool":
        return message["content"]
    return []


def _is_a_call(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() - {"id", "type"} == {"name", "arguments"}


def _is_a_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text"


def _bare_content(message: Row) -> Any:
    """The content, with only the text of each text part."""
    return [part.get("text") if _is_a_text_part(part) else part for part in _parts(message)] or message.get("content")


def _mapping_advice(column: str, unread: Unread) -> str:
    return f"give it `columns: {{{column}: {unread.path[:80]}}}`"


def _texts(value: Any) -> Iterator[str]:
    """All strings in a value, and in the JSON that those hold."""
    if isinstance(value, str):
        yield value
    for entry in nested_values(maybe_decoded(value)):
        yield from _texts(entry)


def _contents(value: Any) -> Iterator[str]:
    """The strings and the bytes in a value, without the JSON around them and the names of their types."""
    value = maybe_decoded(value)
    if isinstance(value, dict):
        value = [inner for key, inner in value.items() if key not in STRUCTURE_KEYS]
    if isinstance(value, list):
        for entry in value:
            yield from _contents(entry)
    elif isinstance(value, str):
        yield value
    elif isinstance(value, bytes):
        yield repr(value[:64])


@lru_cache(maxsize=4096)
def _snake_case(key: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", str(key)[-100:]).lower()


@lru_cache(maxsize=4096)
def _kind_by_name(name: str) -> str | None:
    return next((kind for kind, pattern in KINDS.items() if re.fullmatch(pattern, name)), None)
