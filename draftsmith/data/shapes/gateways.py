"""The rows of gateways, tracers and agent frameworks -> a logged request with its response."""

import re
from typing import Any

from draftsmith.data.read.rows import NOT_CHAT, BadRow, Row, first, malformed, maybe_decoded, objects
from draftsmith.data.shapes.apis import ANTHROPIC_BLOCKS, ITEM_TYPES, from_anthropic_reply
from draftsmith.data.shapes.dialects import is_tool
from draftsmith.data.shapes.messages import ROW_MARKS

# The column with what was really sent or received, in a row whose usual column has a summary or an edited copy.
RAW_COLUMNS = {
    "request": "proxy_server_request",  # LiteLLM's spend log
    "response": "raw_response",  # OpenHands
}
# A row may keep a request's other fields in one of these.
PARAMETER_COLUMNS = ("model_parameters", "modelParameters", "optional_params", "kwargs")
# OpenTelemetry's attributes -> a request's fields.
SPAN_FIELDS = {
    "gen_ai.input.messages": "messages",
    "gen_ai.tool.definitions": "tools",
    "gen_ai.request.model": "model",
    "gen_ai.request.stop_sequences": "stop",
}
SPAN_IDS = ("spanId", "span_id")
TRACE_IDS = ("traceId", "trace_id")
OTHER_OBSERVATIONS = ("SPAN", "EVENT", "AGENT", "TOOL", "CHAIN", "RETRIEVER", "EVALUATOR", "EMBEDDING", "GUARDRAIL")
# The keys of an event in the local history of Claude Code and of Codex.
CODING_EVENTS = ({"sessionId", "type", "message"}, {"type", "leafUuid"}, {"timestamp", "type", "payload"})
# What loggers leave where they have cut or hidden a text.
LOGGERS_MARK = re.compile(
    r"\(litellm_truncated skipped \d|\[base64_data truncated: |@@@langfuseMedia:|REDACTED_BY_LITE"
    r"|\A(redacted-by-litellm|<fully masked due to failed mask function>|<truncated due to size exceeding limit>"
    r"|[\[<_]+(?i:redacted)[\]>_]+)\Z"
)


def from_gateway(row: Row) -> Row:
    """A gateway's or a tracer's row -> a logged request with its response. Any other row comes back as it is."""
    if any(keys <= row.keys() for keys in CODING_EVENTS):
        advice = "such histories lack the system prompt and the tools, so log the requests at your server or gateway"
        raise BadRow("an event of a coding tool's local history", advice)
    with malformed("log"):
        attributes = _attributes(row)
        if "gen_ai.input.messages" in attributes:
            return _from_span(attributes, row)
        if row.keys().isdisjoint(("messages", "request")) and _is_another_step_of_a_trace(row, attributes):
            raise BadRow(NOT_CHAT, "this step of a trace holds no messages to a model")
        row = _from_observation(row)

    for usual_column, raw_column in RAW_COLUMNS.items():
        body = maybe_decoded(row.get(raw_column))
        if body == {} and maybe_decoded(row.get("messages")) == {}:
            raise BadRow("the gateway has stored no prompt", "in LiteLLM, set store_prompts_in_spend_logs")
        if isinstance(body, dict) and body:
            row = _without(row, raw_column) | {usual_column: body}
    if "raw_messages" in row or "fncall_messages" in row:  # OpenHands has described the tools in the prompt's text
        row = _without(row, "raw_messages", "fncall_messages", "fncall_response", "tools", "kwargs")
    for name in PARAMETER_COLUMNS:
        parameters = maybe_decoded(row.get(name))
        if isinstance(parameters, dict):
            row = parameters | {key: value for key, value in _without(row, name).items() if value not in ("", [])}
    return row


def _without(row: Row, *keys: str) -> Row:
    return {key: value for key, value in row.items() if key not in keys}


def _attributes(row: Row) -> Row:
    """A span's attributes may be the row's own columns, an object, or OTLP's list of keys and typed values."""
    attributes = maybe_decoded(row.get("attributes"))
    if isinstance(attributes, list) and all(map(_is_typed_attribute, attributes)):
        return _untyped({"kvlistValue": {"values": attributes}})
    return attributes if isinstance(attributes, dict) else row


def _is_typed_attribute(entry: Any) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("value"), dict)


def _untyped(value: Row) -> Any:
    """OTLP wraps every value in an object that names its type, such as {"stringValue": "a"}."""
    if "kvlistValue" in value:
        return {entry["key"]: _untyped(entry.get("value", {})) for entry in value["kvlistValue"].get("values", [])}
    if "arrayValue" in value:
        return [_untyped(entry) for entry in value["arrayValue"].get("values", [])]
    if "intValue" in value:
        return int(value["intValue"])
    return next(iter(value.values()), None)


def _from_span(attributes: Row, row: Row) -> Row:
    request = {}
    for attribute, field in SPAN_FIELDS.items():
        if attributes.get(attribute):
            request[field] = maybe_decoded(attributes[attribute])
    instructions = maybe_decoded(attributes.get("gen_ai.system_instructions"))
    if instructions:
        request["messages"] = [{"role": "system", "parts": instructions}, *request["messages"]]
    replies = maybe_decoded(attributes.get("gen_ai.output.messages")) or []
    reasons = maybe_decoded(attributes.get("gen_ai.response.finish_reasons")) or [None]
    choices = [{"message": reply, "finish_reason": reply.get("finish_reason") or reasons[0]} for reply in replies]
    others = _without(attributes, *SPAN_FIELDS, "gen_ai.system_instructions", "gen_ai.output.messages")
    log = {"request": request, "response": {"choices": choices}, "error": attributes.get("error.type")}
    if attributes is row:
        return log | _without(others, *log)
    marks = {key: row[key] for key in row if key.lower() in ROW_MARKS}
    return log | marks | {"attributes": others}


def _is_another_step_of_a_trace(row: Row, attributes: Row) -> bool:
    if first(row, *TRACE_IDS) and row.get("type") in OTHER_OBSERVATIONS:
        return True
    context = row.get("context")
    is_a_span = first(row, *SPAN_IDS) or (isinstance(context, dict) and first(context, *SPAN_IDS))
    return bool(is_a_span) and attributes is not row


def _from_observation(row: Row) -> Row:
    """Langfuse has the request or only its messages in `input`, and the reply or only its content in `output`."""
    request = maybe_decoded(row.get("input"))
    is_generation = row.get("type") == "GENERATION"
    if not is_generation:
        if not (isinstance(request, dict) and "messages" in request):
            return row
    elif isinstance(request, list):
        request = {"messages": request}
    elif not isinstance(request, dict):
        request = {"input": request}
    elif request.keys().isdisjoint(("messages", "input")):
        raise BadRow("a generation whose `input` has no messages", f"its keys are {', '.join(request)[:100]}")
    for name in PARAMETER_COLUMNS:
        parameters = maybe_decoded(row.get(name))
        if isinstance(parameters, dict):
            request = parameters | request

    # For LangChain, Langfuse appends each tool's definition as a message.
    messages = objects(request.get("messages"), "messages")
    definitions = [message for message in messages if _is_a_tools_definition(message)]
    if definitions:
        messages = [message for message in messages if not _is_a_tools_definition(message)]
        request = request | {"messages": messages, "tools": [message["content"] for message in definitions]}

    others = _without(row, "input", "output", *PARAMETER_COLUMNS)
    if row.get("level") == "ERROR":
        error = first(row, "statusMessage", "status_message") or "error"
        return others | {"request": request, "response": None, "error": error}
    return others | {"request": request, "response": _reply_of(row), "error": None}


def _is_a_tools_definition(message: Row) -> bool:
    return message.get("role") == "tool" and "tool_call_id" not in message and is_tool(message.get("content"))


def _reply_of(observation: Row) -> Any:
    output = observation.get("output") or None
    decoded = maybe_decoded(output)
    entries = decoded if isinstance(decoded, list) else [decoded]
    if not (entries and all(isinstance(entry, dict) for entry in entries)):
        return output
    kind = entries[0].get("type")
    if kind in ITEM_TYPES or (kind == "message" and "stop_reason" not in entries[0]):
        return {"object": "response", "output": entries}
    block_types = ("text", "thinking", *ANTHROPIC_BLOCKS)
    if isinstance(decoded, list) and all(entry.get("type") in block_types for entry in entries):
        return {"choices": [from_anthropic_reply({"content": entries})]}
    if entries[0].get("role") == "assistant" and kind != "message":
        metadata = maybe_decoded(observation.get("metadata"))
        finish_reason = metadata.get("finish_reason") if isinstance(metadata, dict) else None
        return {"choices": [{"message": entries[0], "finish_reason": finish_reason}]}
    return output
