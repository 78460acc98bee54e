"""Ids for the tool calls and results that lack them. A server wants one on each, and so do some templates."""

import re
from collections.abc import Iterator

from draftsmith.data.shapes.conversation import Message

USUAL_FORM = "call{place:05}"
NAMED_FORM = "functions.{name}:{count}"  # for a template that prints the id in place of the function's name


def id_forms(template_text: str) -> Iterator[str]:
    """The forms to try on a template, the usual one first."""
    yield USUAL_FORM
    yield NAMED_FORM
    required_prefixes = re.findall(r"""startswith\(\s*["']([\w.:-]+)["']""", template_text)
    for prefix in dict.fromkeys(("call", "call_", "", *required_prefixes)):
        for digits in range(40, 0, -1):
            yield f"{prefix}{{place:0{digits}}}"


def with_ids(messages: list[Message], form: str) -> list[Message]:
    """Results answer the calls in order. No id depends on a later message, so every prompt has the same ones."""
    filled = []
    waiting: list[str] = []
    count = 0
    for turn, message in enumerate(messages):
        if "tool_calls" in message:
            calls = []
            for number, call in enumerate(message["tool_calls"]):
                call_id = form.format(place=100 * turn + number, name=call["function"]["name"], count=count)
                calls.append({"id": call_id} | call)
                count += 1
            waiting = [call["id"] for call in calls]
            message = message | {"tool_calls": calls}
        if message["role"] == "tool":
            answered = waiting.pop(0) if waiting else form.format(place=0, name="unknown", count=count)
            message = message | {"tool_call_id": message.get("tool_call_id", answered)}
        filled.append(message)
    return filled
