"""A conversation -> OpenAI's messages, for a request or for a row of a data file."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from draftsmith.data.conversation import IMAGE, Conversation, Message
from draftsmith.data.images import data_url


def request_body(conversation: Conversation, image_root: Path) -> dict[str, Any]:
    body = openai_row(conversation, (data_url(image, image_root) for image in conversation.images))
    # A server wants an id on every call and result, and data often has none.
    waiting: list[str] = []
    for turn, message in enumerate(body["messages"]):
        if "tool_calls" in message:
            waiting = [call.setdefault("id", f"call{turn:03}{n:02}") for n, call in enumerate(message["tool_calls"])]
        if message["role"] == "tool":
            message.setdefault("tool_call_id", waiting.pop(0) if waiting else "call00000")
    return body


def openai_row(conversation: Conversation, urls: Iterator[str]) -> dict[str, Any]:
    """`urls` has one for each image."""
    row = {"messages": [openai_message(message, urls) for message in conversation.messages]}
    extras = {"tools": conversation.tools, "chat_template_kwargs": conversation.template_arguments}
    return row | {key: value for key, value in extras.items() if value}


def openai_message(message: Message, urls: Iterator[str]) -> dict[str, Any]:
    parts: list[Any] = [
        {"type": "image_url", "image_url": {"url": next(urls)}} if p == IMAGE else p for p in message["content"]
    ]
    # A string that begins with a bracket could be read back as a list of parts.
    is_plain = len(parts) == 1 and "text" in parts[0] and not parts[0]["text"].lstrip().startswith("[")
    written = message | {"content": parts[0]["text"] if is_plain else parts or None}
    if message["role"] != "assistant" and not parts:
        written["content"] = ""
    if "tool_calls" in message:
        written["tool_calls"] = [
            call | {"function": call["function"] | {"arguments": _json(call["function"]["arguments"])}}
            for call in message["tool_calls"]
        ]
    return written


def _json(arguments: dict[str, Any]) -> str:
    return json.dumps(arguments, ensure_ascii=False, default=str)
