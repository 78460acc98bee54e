"""The text that the verifier would write for an answer: what its chat template adds to that turn's prompt."""

from draftsmith.data.conversation import Conversation, Message, text_of
from draftsmith.data.rows import CANNOT_EXPRESS, BadRow
from draftsmith.data.template import CLOSE, OPEN, Template


def answer_text(request: Conversation, prompt: str, answer: Message, template: Template) -> str:
    """With the end-of-turn token, unless the answer was cut short. `prompt` is the request's text."""
    cut_short = answer["finish_reason"] in ("length", "abort", "content_filter")
    opened = prompt.rstrip().endswith(OPEN)
    message = answer if text_of(answer) else _with_text(answer, "")
    if template.thinks or opened:
        message = _split_reasoning(message, prompt, cut_short)

    text = template.render(request, message)
    if "tool_calls" in message and text == template.render(request, _without_calls(message)):
        raise BadRow(CANNOT_EXPRESS, "it leaves out tool calls")
    if "tool_calls" in message and text_of(message).strip() not in text:
        raise BadRow(CANNOT_EXPRESS, "it leaves out the text beside a tool call")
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


def _split_reasoning(message: Message, prompt: str, cut_short: bool) -> Message:
    """Tell reasoning in the content from an answer that only mentions its tags."""
    text, given = text_of(message), message.get("reasoning")
    has_opening = text.lstrip().startswith(OPEN)
    before, closed, after = (text.lstrip().removeprefix(OPEN) if has_opening else text).partition(CLOSE)
    if given:
        is_reasoning = has_opening and bool(closed)  # the same reasoning once more
    elif closed:
        on_its_own_line = before.endswith("\n") and after.startswith("\n")
        is_reasoning = has_opening or (OPEN not in before and (on_its_own_line or not prompt.rstrip().endswith(CLOSE)))
    else:
        is_reasoning = cut_short and (has_opening or prompt.rstrip().endswith(OPEN))
    if not (is_reasoning or closed):
        return message
    # Reasoning that is there, though empty, keeps a template from splitting the content by itself.
    reasoning = given or (before.strip("\n") if is_reasoning else "")
    message = _with_text(message, after.lstrip("\n")) if is_reasoning else message
    return message | {"reasoning": reasoning, "reasoning_content": reasoning}


def _up_to_the_cut(text: str, message: Message, template: Template) -> str:
    """Without what the template writes to close the reasoning and the turn."""
    if ends := [token for token in template.added_tokens.values() if text.endswith(token)]:
        text = text.removesuffix(max(ends, key=len))
    if not text_of(message) and text.rstrip().endswith(CLOSE):
        text = text.rstrip().removesuffix(CLOSE).rstrip("\n")
    return text
