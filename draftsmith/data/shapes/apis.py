"""The Responses API and the Anthropic Messages API -> chat completions, into which vLLM turns them too."""

from collections.abc import Iterator
from typing import Any

from draftsmith.data.read.rows import BadRow, Row, first, mapping, objects

ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "redacted_thinking")
CALL_ITEMS = ("function_call", "custom_tool_call")
RESULT_ITEMS = ("function_call_output", "custom_tool_call_output")
ITEM_TYPES = (*CALL_ITEMS, *RESULT_ITEMS, "reasoning")
# A custom tool takes free text. vLLM shows it to the model as a function with exactly these parameters.
CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The freeform text payload for this tool."}},
    "required": ["input"],
    "additionalProperties": False,
}
# Claude Code puts a line into the system prompt that changes with every request, and vLLM removes it.
BILLING_HEADER = "x-anthropic-billing-header"


def from_responses_request(request: Row) -> Row:
    messages = [{"role": "system", "content": request["instructions"]}] if request.get("instructions") else []
    text_options = mapping(request.get("text"), "text")
    response_format = mapping(text_options.get("format"), "text.format")
    if response_format.get("type") == "json_schema":
        json_schema = {key: value for key, value in response_format.items() if key != "type"}
        response_format = {"type": "json_schema", "json_schema": json_schema}
    items = input_items(request)
    return request | {
        "messages": messages + from_items(items),
        "continue_final_message": bool(items) and items[-1].get("status") in ("in_progress", "incomplete"),
        "tools": list(_functions(objects(request.get("tools"), "tools"))),
        "tool_choice": _named_tool(request.get("tool_choice")),
        "reasoning_effort": mapping(request.get("reasoning"), "reasoning").get("effort"),
        "response_format": response_format or None,
    }


def _functions(tools: list[Row]) -> Iterator[Row]:
    """The tools as the model sees them. The server runs the other kinds itself, and they are not in the prompt."""
    for tool in tools:
        kind = tool.get("type")
        if kind in ("function", None):
            yield tool
        elif kind == "custom":
            yield {"name": tool.get("name"), "description": tool.get("description"), "parameters": CUSTOM_PARAMETERS}
        elif kind == "namespace":
            for member in objects(tool.get("tools"), "tools"):
                if member.get("type") in ("function", None):
                    yield member | {"name": _full_name(tool.get("name"), member.get("name"))}


def _full_name(namespace: Any, name: Any) -> Any:
    return f"{namespace}__{name}" if namespace else name


def input_items(request: Row) -> list[Row]:
    if isinstance(request["input"], str):
        return [{"role": "user", "content": request["input"]}]
    return objects(request["input"], "input")


def has_items(entries: list[Row]) -> bool:
    """Whether a list of messages is really one of the Responses API's items or replies."""
    without_role = (entry for entry in entries if entry.keys().isdisjoint(("role", "from")))
    return any(entry.get("type") in ITEM_TYPES or entry.get("object") == "response" for entry in without_role)


def from_items(items: list[Row]) -> list[Row]:
    """The Responses API has an item each for an answer's reasoning, its text and its calls."""
    messages: list[Row] = []

    def open_answer(unless_it_has: str | None = None) -> Row:
        """The answer that the next item belongs to: the last message if it is the assistant's, or else a new one."""
        if not messages or messages[-1]["role"] != "assistant" or unless_it_has in messages[-1]:
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        kind = item.get("type")
        if kind in CALL_ITEMS:
            arguments = item.get("arguments") if kind == "function_call" else {"input": item.get("input") or ""}
            function = {"name": _full_name(item.get("namespace"), item.get("name")), "arguments": arguments}
            open_answer().setdefault("tool_calls", []).append({"id": item.get("call_id"), "function": function})
        elif kind in RESULT_ITEMS:
            messages.append({"role": "tool", "content": item.get("output"), "tool_call_id": item.get("call_id")})
        elif kind == "reasoning":
            open_answer(unless_it_has="reasoning")["reasoning"] = _joined(item.get("content") or item.get("summary"))
        elif item.get("role") == "assistant":
            open_answer(unless_it_has="content")["content"] = _joined(item.get("content"))
        elif "role" in item:
            messages.append({"role": item["role"], "content": item.get("content")})
        else:
            raise BadRow(f"{str(kind)[:30]} items are not supported", "only messages, reasoning and function calls are")
    return messages


def from_responses_reply(reply: Row) -> Row:
    """A chat completion's choice."""
    items = []
    has_called = False
    for item in objects(reply.get("output"), "output"):
        # In a stream, the line break between two calls can become a message of its own.
        is_blank = item.get("role") == "assistant" and not _joined(item.get("content")).strip()
        if not (has_called and is_blank):
            items.append(item)
        has_called |= item.get("type") in CALL_ITEMS
    messages = from_items(items)
    if len(messages) > 1:
        raise BadRow("the server has answered in several turns", is_sound=True)
    finish_reason = "stop" if reply.get("status") in ("completed", None) else "length"
    return {"message": next(iter(messages), {}), "finish_reason": finish_reason}


def is_anthropic_request(request: Row) -> bool:
    has_its_tools = any("input_schema" in tool for tool in objects(request.get("tools"), "tools"))
    has_its_fields = any(request.get(key) for key in ("system", "stop_sequences", "output_config"))
    has_thinking = isinstance(request.get("thinking"), dict)
    if has_its_tools or has_its_fields or has_thinking:
        return True
    return has_anthropic_blocks(objects(request.get("messages"), "messages"))


def has_anthropic_blocks(messages: list[Row]) -> bool:
    for message in messages:
        if not isinstance(message.get("content"), list):
            continue
        for block in message["content"]:
            if isinstance(block, dict) and (block.get("type") in ANTHROPIC_BLOCKS or _is_image_block(block)):
                return True
    return False


def from_anthropic_request(request: Row) -> Row:
    system = _system_text(request.get("system"))
    output_config = mapping(request.get("output_config"), "output_config")
    messages = from_anthropic_messages(objects(request.get("messages"), "messages"))
    if system:
        messages.insert(0, {"role": "system", "content": system})
    schema = first(mapping(output_config.get("format"), "output_config.format"), "schema", "json_schema")
    thinking_is_off = mapping(request.get("thinking"), "thinking").get("type") == "disabled"
    choice = mapping(request.get("tool_choice"), "tool_choice")
    renamed_choices = {"any": "required", "tool": _named_tool(choice)}
    return request | {
        "messages": messages,
        "system": None,
        "tools": [tool | {"parameters": tool.get("input_schema")} for tool in objects(request.get("tools"), "tools")],
        "tool_choice": renamed_choices.get(choice.get("type", ""), choice.get("type")),
        "parallel_tool_calls": False if choice.get("disable_parallel_tool_use") else None,
        "reasoning_effort": "none" if thinking_is_off else output_config.get("effort"),
        "response_format": schema and {"type": "json_schema", "json_schema": {"name": "json_schema", "schema": schema}},
        "stop": request.get("stop_sequences"),
    }


def from_anthropic_messages(messages: list[Row]) -> list[Row]:
    converted: list[Row] = []
    for message in messages:
        if message.get("role") == "system":
            text = _system_text(message.get("content"))
            if text:
                converted.append(message | {"content": text})
        elif isinstance(message.get("content"), list):
            converted += _from_blocks(message)
        else:
            converted.append(message)
    return converted


def from_anthropic_reply(reply: Row) -> Row:
    """A chat completion's choice. The blocks of a reply are pieces of one text."""
    *_, message = _from_blocks({"role": "assistant", "content": objects(reply.get("content"), "content")})
    is_whole = reply.get("stop_reason") in ("end_turn", "tool_use", None)
    message["content"] = _joined(message["content"])
    return {"message": message, "finish_reason": "stop" if is_whole else "length"}


def _from_blocks(message: Row) -> list[Row]:
    """The results of tools become messages of their own, before the rest of the message that holds them."""
    results: list[Row] = []
    parts: list[Row] = []
    calls: list[Row] = []
    thoughts: list[str] = []
    for block in objects(message["content"], "content"):
        kind = block.get("type")
        if kind == "tool_result":
            results += _from_tool_result(block)
        elif kind == "tool_use":
            calls.append({"id": block.get("id"), "function": {"name": block["name"], "arguments": block.get("input")}})
        elif kind == "thinking":
            thoughts.append(block.get("thinking") or "")
        elif kind == "text":
            if block.get("text"):
                parts.append({"type": "text", "text": block["text"]})
        elif kind != "redacted_thinking":
            parts.append(_image_part(block) if _is_image_block(block) else block)
    extras = {"tool_calls": calls, "reasoning": "".join(thoughts)}
    if not parts and message.get("role") == "user":
        return results
    rest = message | {"content": parts} | {key: value for key, value in extras.items() if value}
    return [*results, rest]


def _from_tool_result(block: Row) -> list[Row]:
    """A tool message with the result's text, followed by a user message with its images if it has any."""
    content = block.get("content")
    images = []
    if isinstance(content, list):
        for part in content:
            if not _has_text(part) and not _is_image_block(part):
                raise BadRow("a tool's result that is neither text nor an image", str(part)[:60])
        images = [_image_part(part) for part in content if _is_image_block(part)]
    messages: list[Row] = [
        {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": _joined(content, "\n")}
    ]
    if images:
        messages.append({"role": "user", "content": images})
    return messages


def _is_image_block(block: Any) -> bool:
    return isinstance(block, dict) and block.get("type") == "image" and isinstance(block.get("source"), dict)


def _image_part(block: Row) -> Row:
    source = block["source"]
    url = source.get("url") or f"data:{source.get('media_type', 'image/jpeg')};base64,{source.get('data', '')}"
    return {"type": "image_url", "image_url": {"url": url}}


def _system_text(content: Any) -> str:
    texts = [block.get("text") or "" for block in content] if isinstance(content, list) else [content or ""]
    return "".join(text for text in texts if not text.startswith(BILLING_HEADER))


def _joined(content: Any, separator: str = "") -> str:
    if not isinstance(content, list):
        return content or ""
    return separator.join(part if isinstance(part, str) else part["text"] for part in content if _has_text(part))


def _has_text(part: Any) -> bool:
    return isinstance(part, str) or isinstance(part.get("text"), str)


def _named_tool(choice: Any) -> Any:
    if isinstance(choice, dict) and "name" in choice:
        return {"type": "function", "function": {"name": choice["name"]}}
    return choice
