"""A row in any of the shapes that people keep conversations in -> a row with OpenAI's `messages`.

An assistant message with `"weight": 0` is context and is not trained on, as in OpenAI's fine-tuning files.
"""

from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any

from draftsmith.data.read.rows import (
    MARKERS,
    UNKNOWN_SHAPE,
    BadRow,
    Row,
    decoded,
    first,
    listed_media,
    mapping,
    maybe_decoded,
    objects,
)
from draftsmith.data.shapes.conversation import REASONING_FIELDS
from draftsmith.data.shapes.dialects import LISTS, PAIRS, with_usual_columns, with_usual_messages
from draftsmith.data.shapes.logs import CONSTRAINTS, as_chat_log, body_of, is_log

SPEAKERS = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
}
LOG = ("request", "response")
NOTES = ("verbatim", "absent_column", "unused_columns", "why_no_answer")  # what `standard_row` may add to a row


def standard_row(row: Any, columns: Mapping[Any, str] | None = None, *, text_only: bool = False) -> Row:
    """`columns` says which of the row's columns stand for ours. A pre-tokenized row comes back without `messages`."""
    row = {"messages": row} if isinstance(row, list) else row
    if not isinstance(row, dict):
        raise BadRow("not a JSON object")
    row = {key: value for key, value in row.items() if value is not None}
    if columns:
        row = _mapped(row, columns)
    row = as_chat_log(row) if is_log(row) else with_usual_columns(row, columns or {}, text_only=text_only)
    shape = next((shape for key, shape in SHAPES.items() if _holds(row, key)), None)
    if shape is None:
        mend = "rename them as docs/data.md shows, or in a recipe say what they hold in the source's `columns`"
        raise BadRow(UNKNOWN_SHAPE, f"its columns are {', '.join(list(row)[:10])}; {mend}")
    row = row | shape(row)
    if "messages" not in row:
        return row
    row = with_usual_messages(row)
    messages = _with_openai_roles(row["messages"])
    if row.get("system") and not any(message["role"] in ("system", "developer") for message in messages):
        messages.insert(0, {"role": "system", "content": row["system"]})
    return row | {"messages": messages}


def _mapped(row: Row, columns: Mapping[Any, str]) -> Row:
    def look_up(value: Any, key: str) -> Any:
        value = maybe_decoded(value)
        return value.get(key) if isinstance(value, dict) else None

    found = {ours: row.get(theirs, reduce(look_up, theirs.split("."), row)) for ours, theirs in columns.items()}
    # The mapped columns decide the shape, whatever other columns the row has.
    deciding = [key for key in columns if key in SHAPES]
    if deciding and all(found[key] is None for key in deciding):
        raise BadRow(f"no column `{columns[deciding[0]]}`", f"its columns are {', '.join(list(row)[:10])}")
    hidden = {*columns, *columns.values()}
    if deciding and columns.keys().isdisjoint(LOG):
        hidden |= {key for key in SHAPES if _holds(row, key) or key in PAIRS}
    if columns.keys() & {*PAIRS.values(), "response"}:
        hidden |= {*PAIRS.values()}
    kept = {key: value for key, value in row.items() if key not in hidden}
    absent = next((columns[key] for key, value in found.items() if value is None), None)
    return kept | {key: value for key, value in (found | {"absent_column": absent}).items() if value is not None}


def _holds(row: Row, key: str) -> bool:
    """Whether the column `key` holds a conversation. A column of that name may also be an id or a count."""
    if key not in row:
        return False
    value = maybe_decoded(row[key]) if key in (*LOG, "conversation", "turns") else row[key]
    if key in LOG:
        return isinstance(value, dict) and ("messages" if key == "request" else "choices") in body_of(value)
    if key in PAIRS:
        return PAIRS[key] in row or not any(pair <= row.keys() for pair in map(set, PAIRS.items()))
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
    choice = next(iter(objects(body_of(response).get("choices"), "choices")), {}) if isinstance(response, dict) else {}
    if reply := mapping(choice.get("message") or (isinstance(response, str) and {"content": response}), "message"):
        messages.append(reply | {"role": "assistant", "finish_reason": choice.get("finish_reason")})

    # vLLM gives the template these two fields of a request, too.
    arguments = {key: request[key] for key in ("reasoning_effort", "documents") if request.get(key)}
    if "reasoning_effort" in arguments:
        arguments["enable_thinking"] = arguments["reasoning_effort"] != "none"
    arguments |= mapping(request.get("chat_template_kwargs"), "chat_template_kwargs")
    seen = {"messages": messages, "tools": request.get("tools"), "chat_template_kwargs": arguments, "verbatim": True}
    seen |= {key: request.get(key) for key in (*CONSTRAINTS, "media_io_kwargs")}
    return dict.fromkeys(("system", "image", "images", "video", "videos")) | seen  # they were not in the request


def _listed(key: str, row: Row) -> Row:
    return {"messages": objects(row[key], key)}


def _pair(key: str, row: Row) -> Row:
    """A question in the column `key` with its answer, as in Alpaca, perhaps after a `history`."""
    question, answer = row[key], first(row, PAIRS[key], *PAIRS.values(), "response")
    if _is_messages(asked := maybe_decoded(question)):
        messages = _as_context(asked)
        answer = replies if _is_messages(replies := maybe_decoded(answer)) else answer
    else:
        if key == "instruction" and (passage := first(row, "input", "context")) not in (None, ""):
            question = f"{question}\n{passage}" if question else passage
        history = decoded(row.get("history") or [], "history")
        if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
            raise BadRow("malformed `history`", "it must be a list of [question, answer] pairs")
        for kind, marker in MARKERS.items():
            if isinstance(question, str) and marker not in f"{question}{history}":
                question = marker * len(listed_media(row, kind)) + question
        messages = _alternating([*(text for pair in history for text in pair), question])
    reply = {"role": "assistant", "content": answer, "reasoning": first(row, *REASONING_FIELDS)}
    return {"messages": messages + (answer if _is_messages(answer) else [reply] if answer is not None else [])}


def _turns(row: Row) -> Row:
    """MT-Bench: a user's turns, each waiting for its answer."""
    turns = decoded(row["turns"], "turns")
    return {"messages": turns if _is_messages(turns) else _alternating([x for turn in turns for x in (turn, None)])}


# Column -> the reader of that shape. The first column that a row has decides its shape.
SHAPES: dict[str, Callable[[Row], Row]] = {
    **dict.fromkeys(LOG, _log),
    **{key: partial(_listed, key) for key in LISTS},
    "input_ids": lambda row: {},
    **{key: partial(_pair, key) for key in PAIRS},
    "turns": _turns,
}


def _is_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, dict) and "role" in v for v in value)


def _alternating(contents: list[Any]) -> list[Row]:
    return [{"role": ("user", "assistant")[turn % 2], "content": content} for turn, content in enumerate(contents)]


def _as_context(messages: list[Row]) -> list[Row]:
    return [message | {"weight": 0} for message in messages]


def _with_openai_roles(turns: list[Row]) -> list[Row]:
    """ShareGPT's keys and speakers -> OpenAI's."""
    messages: list[Row] = []
    for turn in turns:
        speaker, content = str(first(turn, "role", "from")).strip().lower(), first(turn, "content", "value")
        if speaker != "function_call":
            messages.append(turn | {"role": SPEAKERS.get(speaker, speaker), "content": content})
            continue
        # What the assistant says and the calls that it makes are one answer.
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "weight": turn.get("weight")})
        messages[-1]["tool_calls"] = objects(messages[-1].get("tool_calls"), "tool_calls") + objects(content, speaker)
    return messages
