"""A row in any of the shapes that people keep conversations in -> a row with OpenAI's `messages`.

An assistant message with `"weight": 0` is context and is not trained on, as in OpenAI's fine-tuning files.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from draftsmith.data.read.rows import (
    MARKERS,
    UNKNOWN_SHAPE,
    BadRow,
    Row,
    decoded,
    first,
    listed_media,
    malformed,
    mapping,
    maybe_decoded,
    nested_values,
    objects,
)
from draftsmith.data.shapes.dialects import LISTS, PAIRS, tools_of, with_answers_columns, with_usual_columns
from draftsmith.data.shapes.gateways import LOGGERS_MARK, from_gateway
from draftsmith.data.shapes.logs import CONSTRAINTS, SAMPLING, as_chat_log, body_of, is_log, template_arguments
from draftsmith.data.shapes.messages import INSTRUCTION_ROLES, with_usual_messages

LOG_COLUMNS = ("request", "response")
NOTES = ("verbatim", "absent_column", "why_no_answer")  # what `standard_row` may add to a row


def standard_row(row: Any, columns: Mapping[Any, str] | None = None, *, text_only: bool = False) -> Row:
    """`columns` says which of the row's columns stand for ours. A pre-tokenized row comes back without `messages`."""
    if isinstance(row, list):
        row = {"messages": row}
    if not isinstance(row, dict):
        raise BadRow("not a JSON object")
    row = {key: value for key, value in row.items() if value is not None and key not in NOTES}
    if columns:
        row = _mapped(row, columns)
    row = from_gateway(row)
    row = as_chat_log(row) if is_log(row) else with_usual_columns(row, columns or {}, text_only=text_only)
    shape = next((shape for key, shape in SHAPES.items() if _holds(row, key)), None)
    if shape is None:
        advice = "rename them as docs/data.md shows, or in a recipe say what they hold in the source's `columns`"
        raise BadRow(UNKNOWN_SHAPE, f"its columns are {', '.join(list(row)[:10])}; {advice}")
    row = row | shape(row)
    if "messages" not in row:
        return row
    row = with_answers_columns(with_usual_messages(row | {"tools": tools_of(row)}))
    messages = row["messages"]
    if row.get("system") and not any(message["role"] in INSTRUCTION_ROLES for message in messages):
        messages.insert(0, {"role": "system", "content": row["system"]})
    with malformed("message"):
        _refuse_loggers_marks([row["tools"], messages])
    return row


def _refuse_loggers_marks(value: Any) -> None:
    if isinstance(value, str):
        mark = LOGGERS_MARK.search(value)
        if mark:
            raise BadRow("the logger has cut or hidden a text", f"it has left {mark[0]!r}; let it log whole messages")
    for inner in nested_values(value):
        _refuse_loggers_marks(inner)


def _look_up(value: Any, path: str) -> Any:
    """The value at a path such as `choices.0.text`, or None. An index may be negative, and a key may contain dots."""
    value = maybe_decoded(value)
    if isinstance(value, list):
        from_start = {str(index): entry for index, entry in enumerate(value)}
        from_end = {str(index): entry for index, entry in enumerate(value, start=-len(value))}
        value = from_start | from_end
    if not isinstance(value, dict):
        return None
    if path in value:
        return value[path]
    for key in value:
        if path.startswith(f"{key}."):
            inner = _look_up(value[key], path.removeprefix(f"{key}."))
            if inner is not None:
                return inner
    return None


def _mapped(row: Row, columns: Mapping[Any, str]) -> Row:
    found = {ours: _look_up(row, theirs) for ours, theirs in columns.items()}
    # The mapped columns decide the shape, whatever other columns the row has.
    deciding = [key for key in columns if key in SHAPES]
    if deciding and all(found[key] is None for key in deciding):
        raise BadRow(f"no column `{columns[deciding[0]]}`", f"its columns are {', '.join(list(row)[:10])}")
    hidden = {*columns, *columns.values()}
    if deciding and columns.keys().isdisjoint(LOG_COLUMNS):
        hidden |= {key for key in SHAPES if _holds(row, key) or key in PAIRS}
    if columns.keys() & {*PAIRS.values(), "response"}:
        hidden |= {*PAIRS.values()}
    kept = {key: value for key, value in row.items() if key not in hidden}
    absent = [columns[key] for key, value in found.items() if value is None]
    kept |= {key: value for key, value in found.items() if value is not None}
    if absent:
        kept["absent_column"] = absent[0]
    return kept


def _holds(row: Row, key: str) -> bool:
    """Whether the column `key` holds a conversation. A column of that name may also be an id or a count."""
    if row.get(key) is None:
        return False
    value = maybe_decoded(row[key]) if key in (*LOG_COLUMNS, "conversation", "turns") else row[key]
    if key in LOG_COLUMNS:
        required_field = "messages" if key == "request" else "choices"
        return isinstance(value, dict) and required_field in body_of(value)
    if key in PAIRS:
        if PAIRS[key] in row:
            return True
        # A question without its answer gives way to a complete pair in other columns.
        return not any(question in row and answer in row for question, answer in PAIRS.items())
    if key == "input_ids":
        return "loss_mask" in row
    return key in ("messages", "conversations") or isinstance(value, list)


def _log(row: Row) -> Row:
    """A logged request with its response. Only the response is trained on."""
    request = body_of(row["request"] if _holds(row, "request") else row)
    request = request | mapping(request.get("extra_body"), "extra_body")
    if request.get("continue_final_message") or request.get("add_generation_prompt") is False:
        raise BadRow("the logged request does not ask for a new answer")
    messages = _as_context(objects(request.get("messages"), "messages"))
    # An error has no message. Its request is still a prompt.
    response = maybe_decoded(row.get("response"))
    choices = objects(body_of(response).get("choices"), "choices") if isinstance(response, dict) else []
    choice = choices[0] if choices else {}
    reply = {"content": response} if isinstance(response, str) else mapping(choice.get("message"), "message")
    if reply:
        messages.append(reply | {"role": "assistant", "finish_reason": choice.get("finish_reason")})

    arguments = template_arguments(request)
    tools = tools_of(request) or row.get("tools")
    fields = {"messages": messages, "tools": tools, "chat_template_kwargs": arguments, "verbatim": True}
    fields |= {key: request.get(key) for key in (*CONSTRAINTS, "media_io_kwargs")}
    fields |= {key: request[key] for key in SAMPLING if key in request}
    # The model saw only the request, so these columns of the row are cleared.
    return dict.fromkeys(("system", "image", "images", "video", "videos")) | fields


def _listed(key: str, row: Row) -> Row:
    return {key: None, "messages": objects(row[key], key)}


def _pair(key: str, row: Row) -> Row:
    """A question in the column `key` with its answer, as in Alpaca, perhaps after a `history`."""
    answer_key = next((name for name in (PAIRS[key], *PAIRS.values(), "response") if name in row), PAIRS[key])
    question = row[key]
    answer: Any = row.get(answer_key)
    used_columns = [key, answer_key]
    question_messages = maybe_decoded(question)
    if _is_messages(question_messages):
        messages = _as_context(question_messages)
        answer_messages = maybe_decoded(answer)
        if _is_messages(answer_messages):
            answer = answer_messages
    else:
        passage = first(row, "input", "context")
        if key == "instruction" and passage not in (None, ""):
            question = f"{question}\n{passage}" if question else passage
            used_columns.append("input" if "input" in row else "context")
        used_columns.append("history")
        history = decoded(row.get("history") or [], "history")
        if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
            raise BadRow("malformed `history`", "it must be a list of [question, answer] pairs")
        for kind, marker in MARKERS.items():
            if isinstance(question, str) and marker not in f"{question}{history}":
                question = marker * len(listed_media(row, kind)) + question
        earlier_texts = [text for pair in history for text in pair]
        messages = _alternating([*earlier_texts, question])
    if _is_messages(answer):
        messages += answer
    elif answer is not None:
        messages.append({"role": "assistant", "content": answer})
    return dict.fromkeys(used_columns) | {"messages": messages}


def _turns(row: Row) -> Row:
    """MT-Bench: a user's turns, each waiting for its answer."""
    turns = decoded(row["turns"], "turns")
    if _is_messages(turns):
        return {"turns": None, "messages": turns}
    contents = []
    for question in turns:
        contents += [question, None]
    return {"turns": None, "messages": _alternating(contents)}


# Column -> the reader of that shape. The first column that a row has decides its shape.
SHAPES: dict[str, Callable[[Row], Row]] = {
    **dict.fromkeys(LOG_COLUMNS, _log),
    **{key: partial(_listed, key) for key in LISTS},
    "input_ids": lambda row: {},
    **{key: partial(_pair, key) for key in PAIRS},
    "turns": _turns,
}


def _is_messages(value: Any) -> bool:
    if not (isinstance(value, list) and value):
        return False
    return all(isinstance(entry, dict) and "role" in entry for entry in value)


def _alternating(contents: list[Any]) -> list[Row]:
    return [{"role": ("user", "assistant")[turn % 2], "content": content} for turn, content in enumerate(contents)]


def _as_context(messages: list[Row]) -> list[Row]:
    return [message | {"weight": 0} for message in messages]
