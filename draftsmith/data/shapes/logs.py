"""A row of a server's log, of any API and streamed or not -> a chat completion's request and response."""

import re
from http import HTTPStatus
from typing import Any

from draftsmith.data.read.rows import (
    CUT_SHORT,
    NOT_CHAT,
    BadRow,
    Row,
    first,
    malformed,
    mapping,
    maybe_decoded,
    objects,
)
from draftsmith.data.shapes import apis
from draftsmith.data.shapes.dialects import LISTS, PAIRS, has_media_column
from draftsmith.data.shapes.messages import KEYS_IN_PLACE_OF_TEXT
from draftsmith.data.shapes.streams import events_of, whole_reply

# The fields of a request that limit what its answer may be, with their types.
CONSTRAINTS: dict[str, Any] = {
    "response_format": dict,
    "structured_outputs": dict,
    "tool_choice": str | dict,
    "parallel_tool_calls": bool,
    "stop": str | list,
    "stop_token_ids": list,
}
# The fields of a request that say how its answer is sampled.
SAMPLING = ("temperature", "top_p", "top_k", "presence_penalty", "frequency_penalty", "repetition_penalty")
OLD_CONSTRAINTS = ("json", "regex", "choice", "grammar")  # older releases of vLLM took these as guided_json and so on
ERROR_FIELDS = {"error", "detail", "type", "code", "status", "message", "request_id"}
ERROR_STATUS = r"[45]\d\d|failed|failure|cancelled|error"
ERROR_PHRASES = "|".join(status.phrase for status in HTTPStatus if status >= 400)
PROXY_ERRORS = "upstream connect error or |upstream request timeout$|no healthy upstream$"
ERROR_PAGE = r"<(!doctype html|html)>.{,200}<title>[45]\d\d "
ERROR_TEXT = re.compile(rf"(?is)\s*((\d{{3}} )?({ERROR_PHRASES})\s*$|{PROXY_ERRORS}|{ERROR_PAGE})")
# How a server's reply begins, also where a logger has cut it off or has printed it as a Python object.
REPLY_START = re.compile(
    r"""(?s)\s*(b['"]data:|(b?['"])?(\w*\(|[\[{]).{,200}?"""
    r"""(chatcmpl-|chat\.completion|['"](resp|msg)_\w{8}|choices\W{1,8}(index|message|delta|finish_reason)))"""
)
# LiteLLM logs every reply as a chat completion, and names the request's API in `call_type`.
ENDPOINT_OF_CALL = {"anthropic_messages": "/messages", "responses": "/responses", "aresponses": "/responses"}
OTHER_ENDPOINTS = r"(?<!chat)/(completions|embeddings|score|rerank|tokenize|count_tokens|transcriptions)/?$"


def body_of(logged: Any) -> Row:
    """A logged request or response. Batch files and proxies keep it under `body`."""
    logged = mapping(logged, "request or response")
    body = maybe_decoded(logged.get("body"))
    return body if isinstance(body, dict) else logged


def logged_sampling(row: Row) -> dict[str, float | None]:
    """The sampling options in a row of the standard shape. A server refuses a temperature outside 0 to 2.

    A request that was sent without a temperature has None, which leaves it to the server. Other rows have no such key.
    """
    options = {key: row[key] for key in SAMPLING if type(row.get(key)) in (int, float)}
    if not 0 <= options.get("temperature", 0) <= 2:
        del options["temperature"]
    if row.get("verbatim"):
        options.setdefault("temperature", None)
    return options


def is_log(row: Row) -> bool:
    if wrapped_request(row) is not None or is_batch_reply(row):
        return True
    if {"input", "model"} <= row.keys() and row.keys().isdisjoint((*LISTS, *PAIRS, "output")):
        return True
    has_request_input = "input" in row and row.keys().isdisjoint(("instruction", "output"))  # and not Alpaca's
    if "messages" not in row and not has_request_input:
        return False

    # The row may itself be the request, with the reply in a further column.
    reply = unwrapped_reply(row.get("response"))
    if _looks_like_a_reply(reply):
        return True
    messages = maybe_decoded(row.get("messages"))
    last = messages[-1] if isinstance(messages, list) and messages else None
    if not isinstance(last, dict) or last.get("role") == "assistant":
        return False
    if _failure(reply, row):
        return True
    # A request has its media in its messages, and not in a column.
    return bool(reply) and "model" in row and not has_media_column(row)


def as_chat_log(row: Row) -> Row:
    """If the log has no answer, the row gets `why_no_answer`, and its request is still a prompt."""
    if is_batch_reply(row):
        advice = "give the batch's input file and its output file as one source: a folder or a glob"
        raise BadRow("a batch reply without its request", advice)
    request = wrapped_request(row) or row
    request = request | mapping(request.get("extra_body"), "extra_body")
    logged_url, _, _query = str(first(row, "url", "path", "endpoint")).partition("?")
    url = ENDPOINT_OF_CALL.get(str(row.get("call_type")), logged_url)
    with malformed("log"):
        reply = unwrapped_reply(row.get("response"))
        is_embedding = isinstance(reply, dict) and reply.get("object") == "list"
        if is_embedding or re.search(OTHER_ENDPOINTS, url) or request.keys().isdisjoint(("messages", "input")):
            raise BadRow(NOT_CHAT)
        if url.endswith("/responses") or apis.has_items(objects(request.get("messages"), "messages")):
            request = {"input": maybe_decoded(request.get("messages"))} | request
            request.pop("messages", None)
        if "messages" not in request:
            if request.get("previous_response_id"):
                raise BadRow("it continues a response that the log lacks", str(request["previous_response_id"])[:80])
            request = apis.from_responses_request(request)
        elif _is_anthropic(request, reply, url):
            request = apis.from_anthropic_request(request)
        guided = {name: request[f"guided_{name}"] for name in OLD_CONSTRAINTS if request.get(f"guided_{name}")}
        if guided:
            request["structured_outputs"] = guided
        choice, why_no_answer = _choice(reply, row)
        if _hides_reasoning(request):
            choice, why_no_answer = {}, "the request had the server leave out the reasoning, by `include_reasoning`"
    request = {key: value for key, value in request.items() if key not in ("body", "extra_body")}
    return row | {"request": request, "response": {"choices": [choice]}, "why_no_answer": why_no_answer}


def template_arguments(request: Row) -> Row:
    """What vLLM gives the chat template for this request: its chat_template_kwargs, and two of its other fields."""
    arguments = {key: request[key] for key in ("reasoning_effort", "documents") if request.get(key)}
    if "reasoning_effort" in arguments:
        arguments["enable_thinking"] = arguments["reasoning_effort"] != "none"
    return arguments | mapping(request.get("chat_template_kwargs"), "chat_template_kwargs")


def _hides_reasoning(request: Row) -> bool:
    """Whether the reply may lack reasoning that the model wrote. A log does not say if the model thinks by default."""
    if request.get("include_reasoning") is not False:
        return False
    arguments = template_arguments(request)
    return arguments.get("enable_thinking") is not False and arguments.get("thinking") is not False


def wrapped_request(row: Row) -> Row | None:
    """The request in the row's column `request` or `body`, if that holds one."""
    column = maybe_decoded(first(row, "request", "body"))
    request = body_of(column) if isinstance(column, dict) else {}
    is_chat_request = "messages" in request
    is_responses_request = "input" in request and "messages" not in row
    is_of_another_endpoint = "model" in request and row.keys().isdisjoint(("messages", "conversations", "prompt"))
    if is_chat_request or is_responses_request or is_of_another_endpoint:
        return request
    return None


def unwrapped_reply(response: Any) -> Any:
    """The reply in one piece, without the envelope that holds its status."""
    reply = maybe_decoded(response.removeprefix("\ufeff") if isinstance(response, str) else response)
    if isinstance(response, str) and not _is_of_an_api(reply):
        reply = response  # a model's own JSON, or no JSON at all
    if isinstance(reply, dict):
        inner = first(reply, "body", "chunks", "events")
        if inner is not None:
            reply = maybe_decoded(inner)
    if isinstance(reply, dict) and reply.get("object") == "chat.completion.chunk":
        return {"error": "only one chunk of the stream is in this row"}
    with malformed("log"):
        events = events_of(reply)
        if events is not None:
            return whole_reply(events)
    if isinstance(reply, str) and REPLY_START.match(reply):
        raise BadRow("a logged reply that is not whole JSON", "log the body as the server sent it, and in full")
    return reply


def _is_of_an_api(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value and events_of(value))
    if not isinstance(value, dict):
        return False
    is_only_an_error = not value.keys().isdisjoint(("error", "detail")) and value.keys() <= ERROR_FIELDS
    is_wrapped = "status_code" in value or (isinstance(value.get("body"), dict) and "choices" in value["body"])
    is_typed = value.get("object") in ("response", "error", "list") or value.get("type") == "message"
    choices = value.get("choices")  # a model's own JSON may list the choices of a quiz
    has_choices = isinstance(choices, list) and not any(isinstance(choice, str | int | float) for choice in choices)
    return has_choices or is_typed or is_wrapped or is_only_an_error


def _looks_like_a_reply(reply: Any) -> bool:
    fields = {"choices", "output", "error", "detail", "object", "stop_reason", "status_code"}
    return isinstance(reply, dict) and not fields.isdisjoint(reply)


def _is_anthropic(request: Row, reply: Any, url: str) -> bool:
    """The request decides only if nothing else does, because clients send `thinking` to the chat API too."""
    if url.endswith("/messages"):
        return True
    if url.endswith("/chat/completions") or (isinstance(reply, dict) and "choices" in reply):
        return False
    return _is_anthropic_reply(reply) or apis.is_anthropic_request(request)


def _is_anthropic_reply(reply: Any) -> bool:
    return isinstance(reply, dict) and reply.get("type") == "message"


def _choice(reply: Any, row: Row) -> tuple[Row, str | None]:
    """The reply as a chat completion's first choice. If the server has failed, an empty one and the reason."""
    fields = reply if isinstance(reply, dict) else {}
    if fields.get("choices"):
        choice = dict(objects(fields["choices"], "choices")[0])
    elif fields.get("output") and not fields.get("error"):
        choice = apis.from_responses_reply(fields)
    elif _is_anthropic_reply(reply):
        choice = apis.from_anthropic_reply(fields)
    else:
        return _choice_of_other_reply(reply, row)

    message = mapping(choice.get("message"), "message")
    if isinstance(choice.get("stop_reason"), str):  # a `stop` text has ended the answer, so it has no stop token
        choice["finish_reason"] = "length"
    calls = objects(message.get("tool_calls"), "tool_calls")
    arguments = mapping(calls[-1].get("function"), "tool_calls").get("arguments") if calls else {}
    if choice.get("finish_reason") in CUT_SHORT and not isinstance(maybe_decoded(arguments), dict):
        return {}, "the reply breaks off inside a tool call"
    if choice.get("finish_reason") == "error":
        return {}, "the server broke off its reply with an error"
    is_empty = not any(map(message.get, ("content", "parts", *KEYS_IN_PLACE_OF_TEXT)))
    if is_empty:
        return choice, "the server's reply is empty"
    return choice, None


def _choice_of_other_reply(reply: Any, row: Row) -> tuple[Row, str | None]:
    """Like `_choice`, for a reply in no API's form: an error, a bare text or a bare message."""
    failure = _failure(reply, row)
    if failure:
        return {}, f"the server replied with an error: {failure[:200]}"
    if isinstance(reply, str):
        return {"message": {"content": reply}}, None
    if isinstance(reply, dict) and reply.get("role") == "assistant":
        return {"message": reply}, None
    return {}, None


def _failure(reply: Any, row: Row) -> str | None:
    """The server's error, which a log may keep in the reply, in the envelope around it, or in the row."""
    envelope = None if reply is row.get("response") else maybe_decoded(row.get("response"))
    for fields in (reply, envelope, row):
        if not isinstance(fields, dict):
            continue
        error = first(fields, "error", "detail")
        if not error and fields.get("object") == "error":
            error = fields
        if error and (fields is not row or "error" in row):  # a row's `detail` column may hold anything
            return str(error.get("message", error) if isinstance(error, dict) else error)
        status = str(first(fields, "status_code", "status"))
        if re.fullmatch(ERROR_STATUS, status):
            return str(fields.get("error_str") or f"status {status}")
    if isinstance(reply, str) and ERROR_TEXT.match(reply):
        return reply.strip()
    return None


def is_batch_reply(row: Row) -> bool:
    has_request = not row.keys().isdisjoint(("body", "request", "messages", "input", "prompt", "instruction"))
    has_reply = isinstance(maybe_decoded(row.get("response")), dict) or row.get("error")
    return "custom_id" in row and bool(has_reply) and not has_request
