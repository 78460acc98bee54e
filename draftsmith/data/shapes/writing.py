"""A conversation -> OpenAI's messages, for a request to a server or a row of a file."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from draftsmith.data.media.reading import data_url
from draftsmith.data.shapes.call_ids import USUAL_FORM, with_ids
from draftsmith.data.shapes.conversation import Conversation, Message, json_text


def request_body(conversation: Conversation) -> dict[str, Any]:
    """The body of a chat completion request. It lacks the conversation's constraints, which only `regenerate` sends."""
    messages = with_ids(conversation.messages, USUAL_FORM)
    return openai_row(replace(conversation, messages=messages), map(data_url, conversation.media))


def openai_row(conversation: Conversation, urls: Iterator[Any]) -> dict[str, Any]:
    """`urls` has a URL for each image and video, or else the list of a video's frames."""
    row: dict[str, Any] = {"messages": [openai_message(message, urls) for message in conversation.messages]}
    if conversation.tools:
        row["tools"] = conversation.tools
    if conversation.template_arguments:
        row["chat_template_kwargs"] = conversation.template_arguments
    sampling = next((media.sampling for media in conversation.media if media.sampling), None)
    if sampling:
        row["media_io_kwargs"] = {"video": sampling}
    return row


def openai_message(message: Message, urls: Iterator[Any]) -> dict[str, Any]:
    parts = [part if "text" in part else _media_part(part["type"], next(urls)) for part in message["content"]]
    # A string that begins with a bracket could be read back as a list of parts.
    is_plain = len(parts) == 1 and "text" in parts[0] and not parts[0]["text"].lstrip().startswith("[")
    written = dict(message)
    if is_plain:
        written["content"] = parts[0]["text"]
    elif parts:
        written["content"] = parts
    else:
        written["content"] = None if message["role"] == "assistant" else ""
    if "tool_calls" in message:
        written["tool_calls"] = [
            call | {"function": call["function"] | {"arguments": json_text(call["function"]["arguments"])}}
            for call in message["tool_calls"]
        ]
    return written


def _media_part(kind: str, url: str | list[str]) -> dict[str, Any]:
    if isinstance(url, list):
        return {"type": kind, kind: url}
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}
