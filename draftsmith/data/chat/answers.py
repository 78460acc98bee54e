"""An answer is what the model would write after its prompt: its reasoning, its text, its calls and a stop token.

A template's finished turn is meant for the history of a later prompt, and can differ from that. It may leave out the
reasoning, lack a block that the prompt has opened, or rewrite earlier turns. So the text and the calls are taken from
the finished turn, and are joined to the prompt by the state in which the prompt leaves the reasoning.
"""

import re
from collections import Counter
from dataclasses import replace

from draftsmith.data.chat.encoder import Encoder
from draftsmith.data.chat.markers import NEXT, TAG, TEXT, WITH_TEXT, Header, Markers, ReasoningBlock, shared_start
from draftsmith.data.chat.template import Template
from draftsmith.data.read.rows import CANNOT_EXPRESS, CUT_SHORT, BadRow
from draftsmith.data.shapes.conversation import Conversation, Message, message_of, text_of
from draftsmith.data.shapes.messages import INSTRUCTION_ROLES
from draftsmith.files import digest

# Servers without a reasoning parser, and many data sets, leave reasoning in the content between these tags.
THINK_TAGS = ReasoningBlock("<think>", "</think>")
# Many templates cut a text at "</think>". This stands in for a closing tag that an answer only mentions.
MENTIONED_TAG = "Zq7tag"


class AnswerWriter:
    def __init__(self, template: Template) -> None:
        self.template = template
        self.markers = Markers(template)
        self.encode = Encoder(template)
        self._headers: dict[str, Header] = {}

    @property
    def writes_reasoning(self) -> bool:
        return self.markers.reasoning is not None

    def write(self, request: Conversation, prompt: str, answer: Message) -> str:
        """`prompt` is the request's text. An answer that was cut short ends at its last word, with no stop token."""
        cut_short = answer["finish_reason"] in CUT_SHORT
        calls = answer.get("tool_calls", [])
        reasoning, text, block = self._reasoning_and_text(request, prompt, answer, cut_short)
        if cut_short and not (reasoning or text or calls):
            return ""
        if calls:  # a server leaves the space before the calls in the text, and the template would write it again
            text = text.removesuffix(self.markers.space_before_calls) if text.strip() else ""
        mention = MENTIONED_TAG
        if mention in reasoning + text + str(calls):
            mention += digest(reasoning, text)
        text = self._without_text_tags(request, prompt, text).replace(THINK_TAGS.closing, mention)
        if not text or text != text_of(answer):
            answer = answer | message_of("assistant", text)
        message: Message = {key: answer[key] for key in ("role", "content", "tool_calls") if key in answer}

        written = self._turn(request, prompt, reasoning, message, block)
        _require_calls_and_text(written, reasoning, message, block)
        if cut_short and not calls:
            # A probe in place of the answer's last words shows what the template writes after them.
            if text:
                probe = self._turn(request, prompt, reasoning, WITH_TEXT, block)
            else:
                probe = self._turn(request, prompt, TEXT, message, block)
            written = written.removesuffix(probe.rpartition(TEXT)[2])
        else:
            ending = self.markers.ending(bool(calls), request.template_arguments)
            written = written.removesuffix(ending.surplus) + ending.missing
            stops = written.count(ending.stop) - (reasoning + text + str(calls)).count(ending.stop)
            if stops > 1 and ending.stop in self.template.stop_tokens:
                raise BadRow(CANNOT_EXPRESS, f"it writes message {len(request.messages) + 1} as several turns")
            if cut_short:
                written = written.removesuffix(ending.stop)
        return written.replace(mention, THINK_TAGS.closing)

    def _without_text_tags(self, request: Conversation, prompt: str, text: str) -> str:
        """A server without a parser logs the tags that the template puts around a text, such as <|START_RESPONSE|>."""
        tag = re.match(TAG, text)
        if not tag:
            return text
        before, _, after = self._finished(request, prompt, WITH_TEXT).partition(TEXT)
        if not before.endswith(tag[0]):
            return text
        closing = re.match(TAG, after)
        return text.removeprefix(tag[0]).removesuffix(closing[0] if closing else "")

    def _turn(
        self, request: Conversation, prompt: str, reasoning: str, message: Message, block: ReasoningBlock | None
    ) -> str:
        """All that follows the prompt, up to the end of the template's finished turn."""
        has_text_and_calls = "tool_calls" in message and text_of(message)
        around = self.markers.around_text_before_calls if has_text_and_calls else None
        if around:
            only_calls = message | message_of("assistant", "")
            calls = self._without_reasoning(self._finished(request, prompt, only_calls))
            before = self._turn(request, prompt, reasoning, only_calls, block).removesuffix(calls)
            return before + around[0] + text_of(message) + around[1] + calls
        if not block:
            return self._finished(request, prompt, message)

        is_open = block.is_open_in(prompt)
        if not reasoning.strip():
            finished = self._finished(request, prompt, message)
            if is_open:
                return block.closing + self._without_reasoning(finished)
            return finished

        if self._thinking_is_off(request, prompt):
            raise BadRow(CANNOT_EXPRESS, f"message {len(request.messages) + 1} has reasoning, and thinking is off")
        finished = self._finished(request, prompt, block.holding(message, reasoning))
        opening = "" if is_open else block.opening
        if not block.opening or _starts_with(finished, opening.strip(), reasoning.strip(), block.closing.strip()):
            return finished
        body = self._without_reasoning(self._finished(request, prompt, message))
        return opening + reasoning.strip("\n") + block.closing + body

    def _finished(self, request: Conversation, prompt: str, message: Message) -> str:
        """The template's finished turn after the prompt, or else after the header that it shares with the prompt."""
        text = self.template.render(request, message)
        if text.startswith(prompt):
            return text.removeprefix(prompt)
        # Earlier turns may have been rewritten, so both texts are read from a mark after the last of those.
        marked = _marked(request)
        prompt_end = self.template.render(marked).rpartition(NEXT)[2]
        finished = self.template.render(marked, message).rpartition(NEXT)[2]
        if finished.startswith(prompt_end):
            return finished.removeprefix(prompt_end)
        header = self._header(marked, prompt_end)
        opening = header.shared + header.only_in_prompt
        finished = finished.removeprefix(header.before)
        shared = opening if finished.startswith(opening) else shared_start(header.shared, finished)
        only_in_prompt = opening.removeprefix(shared)
        # A prompt may begin the answer with words of its own. If they replace words of the turn, they name another
        # speaker, and the answer cannot follow them.
        only_adds = shared == header.shared and not header.only_in_turn.strip()
        if only_in_prompt.strip() and not re.search(TAG, only_in_prompt) and not only_adds:
            raise BadRow(CANNOT_EXPRESS, f"message {len(request.messages) + 1} does not follow its own prompt")
        rest = finished.removeprefix(shared)
        return self._without_reasoning(rest) if only_in_prompt else rest

    def _header(self, marked: Conversation, prompt_end: str) -> Header:
        if prompt_end in self._headers:
            return self._headers[prompt_end]
        turn = self.template.render(marked, WITH_TEXT).rpartition(NEXT)[2].partition(TEXT)[0]
        header = self.markers.header(marked, prompt_end, turn)
        # Every instruction gives the prompt another end, and keeping all of those would fill the memory.
        if marked.messages[-1]["role"] not in INSTRUCTION_ROLES:
            self._headers[prompt_end] = header
        return header

    def _without_reasoning(self, finished: str) -> str:
        """Remove an empty reasoning block, or its second half, from the start of a finished turn."""
        block = self.markers.reasoning
        if not (block and block.closing):
            return finished
        opening = re.escape(block.opening.strip())
        closing = re.escape(block.closing.strip())
        return re.sub(rf"^\s*({opening})?\s*{closing}({re.escape(block.space_after)})?", "", finished)

    def _thinking_is_off(self, request: Conversation, prompt: str) -> bool:
        if self.markers.reasoning and self.markers.reasoning.is_open_in(prompt):
            return False
        return self.markers.is_closed_in(prompt) or self.markers.thinking_is_off(request.template_arguments)

    def _reasoning_and_text(
        self, request: Conversation, prompt: str, answer: Message, cut_short: bool
    ) -> tuple[str, str, ReasoningBlock | None]:
        """The answer's reasoning, its text, and the block in which to write the reasoning.

        The reasoning may be in a field, or between tags in the content. A text may also only mention those tags.
        """
        reasoning_field = answer.get("reasoning", "")
        text = text_of(answer)
        template_block = self.markers.reasoning
        if not template_block:
            return "", text, None
        is_open = template_block.is_open_in(prompt)
        candidates = (template_block, THINK_TAGS) if template_block.opening else (THINK_TAGS,)
        for block in candidates:
            opening = block.opening.strip()
            has_opening = text.lstrip().startswith(opening)
            inside = text.lstrip().removeprefix(opening) if has_opening else text
            before, closed, after = inside.partition(block.closing.strip())
            if reasoning_field:
                is_reasoning = has_opening and bool(closed)  # the content repeats the reasoning field
            elif not closed:
                is_reasoning = cut_short and (has_opening or (is_open and block is THINK_TAGS))
            elif has_opening or opening in before:
                is_reasoning = has_opening
            else:  # the opening was part of the prompt, of this model or of the one that wrote the data
                on_its_own_line = before.endswith("\n") and after.startswith("\n")
                could_be = on_its_own_line or not self._thinking_is_off(request, prompt)
                is_reasoning = is_open or (block is THINK_TAGS and could_be)
            if not is_reasoning:
                continue

            reasoning = reasoning_field or before.removesuffix(block.space_before).strip("\n")
            rest = after.removeprefix(block.space_after).lstrip("\n").removeprefix(block.bridge)
            breaks_before = before[len(before.rstrip("\n")) :]
            breaks_after = after.removesuffix(after.lstrip("\n"))
            closing_in_row = breaks_before + closed + breaks_after
            if template_block.field is None and "\n" in closing_in_row and closed == template_block.closing.strip():
                # The template never writes reasoning, so the row knows better where the model breaks its lines.
                return reasoning, rest, template_block._replace(closing=closing_in_row)
            return reasoning, rest, template_block
        if reasoning_field:  # a server leaves the space after the reasoning in the text
            text = text.removeprefix(template_block.space_after)
        return reasoning_field, text, template_block


def _marked(request: Conversation) -> Conversation:
    """The request with NEXT at the end of its last question or tool result.

    Only instructions may follow that message. They get no mark, because a template may move them or leave them out.
    """
    messages = list(request.messages)
    others = [index for index, message in enumerate(messages) if message["role"] not in INSTRUCTION_ROLES]
    if not others or messages[others[-1]]["role"] == "assistant":
        raise BadRow(CANNOT_EXPRESS, f"message {len(messages) + 1} does not follow its own prompt")
    last = messages[others[-1]]
    *parts, end = last["content"] or [{"type": "text", "text": ""}]
    if "text" in end:
        parts.append(end | {"text": end["text"] + NEXT})
    else:
        parts += [end, {"type": "text", "text": NEXT}]
    messages[others[-1]] = last | {"content": parts}
    return replace(request, messages=messages)


def _starts_with(text: str, *pieces: str) -> bool:
    """Whether the text begins with these pieces, with any white space between them."""
    for piece in pieces:
        text = text.lstrip()
        if not text.startswith(piece):
            return False
        text = text.removeprefix(piece)
    return True


def _require_calls_and_text(written: str, reasoning: str, message: Message, block: ReasoningBlock | None) -> None:
    """Refuse an answer of which the template has left out a tool call, or the text beside one."""
    prose = reasoning + text_of(message)
    has_text = text_of(message).strip() in written
    if block and block.opening:
        for marker in (block.opening.strip(), block.closing.strip()):  # a tool can be named "think"
            written = written.replace(marker, "")
            prose = prose.replace(marker, "")
    for name, calls in Counter(call["function"]["name"] for call in message.get("tool_calls", [])).items():
        if not has_text and name in written:
            raise BadRow(CANNOT_EXPRESS, "it leaves out the text beside a tool call")
        if written.count(name) < calls + prose.count(name):
            raise BadRow(CANNOT_EXPRESS, "it leaves out tool calls")
