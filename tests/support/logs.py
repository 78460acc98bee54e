"""One exchange as each of vLLM's APIs has it, whole and streamed. tests/engine/test_data.py logs a real server."""

import json

SCHEMA = {"type": "object", "properties": {"town": {"type": "string"}}}
ARGUMENTS = '{"town": "Oslo"}'
REASONING, TEXT = "It may rain.", "Let me look.\n\u2028data: 北京"


def call(identity):
    return {"id": identity, "type": "function", "function": {"name": "forecast", "arguments": ARGUMENTS}}


def halves(text):
    return [text[: len(text) // 2], text[len(text) // 2 :]]


def chat_request(question):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
    messages += [{"role": "assistant", "content": "First.", "reasoning": "Hm.", "tool_calls": [call("a")]}]
    messages += [{"role": "tool", "tool_call_id": "a", "content": "Wet."}]
    tool = {"name": "forecast", "description": "Weather.", "parameters": SCHEMA}
    return {"model": "m", "messages": messages, "tools": [{"type": "function", "function": tool}]}


def chat_reply():
    message = {"role": "assistant", "content": TEXT, "reasoning": REASONING, "tool_calls": [call("b"), call("c")]}
    return {"object": "chat.completion", "choices": [{"index": 0, "message": message, "finish_reason": "tool_calls"}]}


def chat_chunks():
    deltas = [{"role": "assistant", "content": ""}, *({"reasoning": half} for half in halves(REASONING))]
    deltas += [{"content": half} for half in halves(TEXT)]
    deltas += [{"tool_calls": [{"index": n, "id": "bc"[n], "function": {"name": "forecast"}}]} for n in (0, 1)]
    deltas += [
        {"tool_calls": [{"index": n, "function": {"arguments": half}}]} for half in halves(ARGUMENTS) for n in (0, 1)
    ]
    choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
    choices += [
        {"index": 1, "delta": {"content": "another choice"}},
        {"index": 0, "delta": {}, "finish_reason": "tool_calls"},
    ]
    return [{"object": "chat.completion.chunk", "choices": own} for own in [*([choice] for choice in choices), []]]


def responses_items(reasoning, text, *identities):
    items = [{"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": reasoning}]}]
    items += [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}]
    return items + [
        {"type": "function_call", "call_id": one, "name": "forecast", "arguments": ARGUMENTS} for one in identities
    ]


def responses_request(question):
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": question}]},
        *responses_items("Hm.", "First.", "a"),
    ]
    items += [{"type": "function_call_output", "call_id": "a", "output": "Wet."}]
    tools = [{"type": "function", "name": "forecast", "description": "Weather.", "parameters": SCHEMA}]
    return {"model": "m", "instructions": "Be brief.", "input": items, "tools": [*tools, {"type": "web_search"}]}


def with_other_kinds_of_tool():
    """A request of the Responses API with a custom tool and a namespace, each of which has been called."""
    forecast = {"type": "function", "name": "forecast", "description": "Weather.", "parameters": SCHEMA}
    tools = [
        {"type": "custom", "name": "patch", "description": "Edits."},
        {"type": "namespace", "name": "weather", "description": "Skies.", "tools": [forecast]},
    ]
    items = [
        {"role": "user", "content": "Fix it."},
        {"type": "custom_tool_call", "call_id": "a", "name": "patch", "input": "-a\n+北"},
        {"type": "custom_tool_call_output", "call_id": "a", "output": "Done."},
        {"type": "function_call", "call_id": "b", "namespace": "weather", "name": "forecast", "arguments": ARGUMENTS},
        {"type": "function_call_output", "call_id": "b", "output": "Wet."},
    ]
    return {"model": "m", "input": items, "tools": tools}


def responses_reply():
    return {"object": "response", "status": "completed", "output": responses_items(REASONING, TEXT, "b", "c")}


def responses_events():
    events = [{"type": "response.created", "response": {"status": "in_progress", "output": []}}]
    events += [{"type": "response.reasoning_text.delta", "delta": half} for half in halves(REASONING)]
    events += [{"type": "response.output_text.delta", "delta": half} for half in halves(TEXT)]
    return [*events, {"type": "response.completed", "response": responses_reply()}]


def anthropic_blocks(reasoning, text, *identities):
    blocks = [{"type": "thinking", "thinking": reasoning, "signature": "s"}, {"type": "text", "text": text}]
    return blocks + [
        {"type": "tool_use", "id": one, "name": "forecast", "input": {"town": "Oslo"}} for one in identities
    ]


def anthropic_request(question):
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "Wet."}]}
    messages = [
        {"role": "user", "content": question},
        {"role": "assistant", "content": anthropic_blocks("Hm.", "First.", "a")},
    ]
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: 7", "Be ", "brief.")]
    request = {
        "model": "m",
        "max_tokens": 8,
        "system": system,
        "messages": [*messages, {"role": "user", "content": [result]}],
    }
    return request | {"tools": [{"name": "forecast", "description": "Weather.", "input_schema": SCHEMA}]}


def anthropic_reply():
    blocks = anthropic_blocks(REASONING, TEXT, "b", "c")
    return {"type": "message", "role": "assistant", "content": blocks, "stop_reason": "tool_use"}


def anthropic_events():
    events = [{"type": "message_start", "message": {"content": []}}, {"type": "ping"}]
    pieces = [("thinking", REASONING), ("text", TEXT), ("partial_json", ARGUMENTS), ("partial_json", ARGUMENTS)]
    for index, (block, (key, text)) in enumerate(zip(anthropic_blocks("", "", "b", "c"), pieces, strict=True)):
        events.append({"type": "content_block_start", "index": index, "content_block": block | {"input": {}}})
        events += [{"type": "content_block_delta", "index": index, "delta": {key: half}} for half in halves(text)]
    return [*events, {"type": "message_delta", "delta": {"stop_reason": "tool_use"}}, {"type": "message_stop"}]


def event_text(events):
    lines = [
        f"event: {e.get('type')}\n" * ("type" in e) + f"data: {json.dumps(e, ensure_ascii=False)}\n\n" for e in events
    ]
    return ": keep-alive\n\n" + "".join(lines) + "data: [DONE]\n\n"


APIS = {
    "chat": (chat_request, chat_reply(), chat_chunks()),
    "responses": (responses_request, responses_reply(), responses_events()),
    "anthropic": (anthropic_request, anthropic_reply(), anthropic_events()),
}


def batch_request(identity, body, url="/v1/chat/completions"):
    return {"custom_id": identity, "method": "POST", "url": url, "body": body}


def batch_reply(identity, body, status=200, error=None):
    return {"id": "vllm-1", "custom_id": identity, "response": {"status_code": status, "body": body}, "error": error}
