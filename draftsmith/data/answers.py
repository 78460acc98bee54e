"""The text that the verifier would write for an answer: what its chat template adds to that turn's prompt."""

from draftsmith.data.conversation import Conversation, Message, text_of
from draftsmith.data.rows import CANNOT_EXPRESS, BadRow
from draftsmith.data.template import CLOSE, OPEN, Template


def answer_text(request: Conversation, prompt: str, answer: Message, template: Template) -> str:
    """With the end-of-turn token, unless the answer was cut short. `prompt` is the request's text."""
    cut_short = answer["finish_reason"] == "length"
    opened = prompt.rstrip().endswith(OPEN)
    message = answer if text_of(answer) else _with_text(answer, "")
    if "reasoning" not in message and (template.thinks or opened):
        message = _split_reasoning(message, prompt.rstrip().endswith(CLOSE), opened and cut_short)

    text = template.render(request, message)
    if "tool_calls" in message and text == template.render(request, _without_calls(message)):
        raise BadRow(CANNOT_EXPRESS, "it leaves out tool calls")
    before = prompt.rpartition(OPEN)[0]
    if opened and text.startswith(before) and not text.startswith(prompt):
        # The template opens the reasoning, but never writes one that is over.
        text = f"{prompt}{message.get('reasoning', '')}\n{CLOSE}\n\n{text[len(before) :]}"
    if not text.startswith(prompt):
        cause = "has reasoning, and thinking is off" if message.get("reasoning") else "does not follow its own prompt"
        raise BadRow(CANNOT_EXPRESS, f"message {len(request.messages) + 1} {cause}")
    surplus, missing = template.ending
    text = text[len(prompt) :].removesuffix(surplus) + missing
    return _up_to_the_cut(text, message, template) if cut_short else text


def _with_text(message: Message, text: str) -> Message:
    return message | {"content": [{"type": "text", "text": text}] if text else []}


def _without_calls(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "tool_calls"}


def _split_reasoning(message: Message, thinking_is_over: bool, may_be_unfinished: bool) -> Message:
    text = text_of(message)
    has_opening = text.lstrip().startswith(OPEN)
    before, closed, after = (text.lstrip().removeprefix(OPEN) if has_opening else text).partition(CLOSE)
    if has_opening or (closed and not thinking_is_over and OPEN not in before) or may_be_unfinished:
        reasoning, message = before.strip("\n"), _with_text(message, after.lstrip("\n"))
    elif closed:
        reasoning = ""  # the answer only mentions the tag, and this keeps a template from splitting it there
    else:
        return message
    return message | {"reasoning": reasoning, "reasoning_content": reasoning}


def _up_to_the_cut(text: str, message: Message, template: Template) -> str:
    """Without what the template writes to close the reasoning and the turn."""
    if ends := [token for token in template.added_tokens.values() if text.endswith(token)]:
        text = text.removesuffix(max(ends, key=len))
    if not text_of(message) and text.rstrip().endswith(CLOSE):
        text = text.rstrip().removesuffix(CLOSE).rstrip("\n")
    return text
