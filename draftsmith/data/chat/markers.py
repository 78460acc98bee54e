"""How a chat template marks reasoning, tool calls and the end of a turn, learned by rendering small probe messages.

Nothing here knows a model family. Each probe holds words that no template contains, so the text around those words
shows what the template writes.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from draftsmith.data.chat.template import AS_GIVEN, Template
from draftsmith.data.read.rows import BadRow
from draftsmith.data.shapes.conversation import Conversation, Message, message_of

TEXT = "Zq7text"
THOUGHT = "Zq7thought"
FUNCTION = "Zq7function"
NEXT = "Zq7next"  # ends the question or result before an answer, or is the message after it
TAG = r"(?:<[^<>\s]+>|\[[^\[\]\s]+\])"  # such as </think>, <|end|> or [THINK]
# Templates read one or the other of these arguments.
THINKING_ON = {"enable_thinking": True, "thinking": True}
THINKING_OFF = {"enable_thinking": False, "thinking": False}
AS_PART = "a part of the content"  # in place of a field's name, for a template that wants reasoning as a content part
OF_REASONING = r"\w*(?:think|thought|reason)\w*"  # a name that a template may have for reasoning

_QUESTION = message_of("user", f"Hello {NEXT}")
_PARAMETERS = {"type": "object", "properties": {"place": {"type": "string", "description": "Where to look."}}}
_TOOL = {"type": "function", "function": {"name": FUNCTION, "description": "Looks.", "parameters": _PARAMETERS}}
_CALL = {"type": "function", "function": {"name": FUNCTION, "arguments": {"place": FUNCTION}}}
WITH_TEXT = message_of("assistant", TEXT)
WITH_CALL = message_of("assistant", "") | {"tool_calls": [_CALL]}


class ReasoningBlock(NamedTuple):
    """The text around a turn's reasoning. It is empty if the template does not put it in a block before the text."""

    opening: str
    closing: str
    bridge: str = ""  # what follows the closing where the answer's text comes next, as gpt-oss's final channel does
    field: str | None = None  # where the template looks for a message's reasoning, if it ever writes any

    @property
    def space_before(self) -> str:
        return self.closing.removesuffix(self.closing.lstrip())

    @property
    def space_after(self) -> str:
        return self.closing.removeprefix(self.closing.rstrip())

    def is_open_in(self, prompt: str) -> bool:
        return bool(self.opening) and prompt.rstrip().endswith(self.opening.strip())

    def holding(self, message: Message, reasoning: str) -> Message:
        """The message with its reasoning where the template looks for it."""
        if self.field == AS_PART:
            return message | {"content": [{"type": "thinking", "thinking": reasoning}, *message["content"]]}
        return message | dict.fromkeys(("reasoning", "reasoning_content", self.field or "reasoning"), reasoning)


class Header(NamedTuple):
    """How a prompt and a finished turn go on after the last word of the request."""

    before: str  # what closes the request in a finished turn, where the prompt closes it otherwise
    shared: str  # what both have next
    only_in_prompt: str
    only_in_turn: str


class Ending(NamedTuple):
    """How the end of a finished turn differs from the end of what the model writes."""

    surplus: str  # the template's text after the stop token
    missing: str  # the text up to and including the stop token, where a finished turn lacks it
    stop: str


@dataclass(eq=False)
class Markers:
    template: Template

    def __post_init__(self) -> None:
        self._is_off: dict[str, bool] = {}
        self._endings: dict[tuple[bool, str], Ending] = {}

    @cached_property
    def reasoning(self) -> ReasoningBlock | None:
        """None if the template shows no sign that its model reasons."""
        if self.template.refusal:
            return None
        return self._block_in_turns() or self._block_in_content() or self._block_without_reasoning()

    def thinking_is_off(self, arguments: dict[str, Any]) -> bool:
        """Whether the template has a switch for thinking, and these arguments leave it off."""
        key = repr(arguments)
        if key not in self._is_off:
            prompt = self._render(None, arguments)
            prompt_when_off = self._render(None, arguments | THINKING_OFF)
            prompt_when_on = self._render(None, arguments | THINKING_ON)
            self._is_off[key] = prompt == prompt_when_off and prompt != prompt_when_on
        return self._is_off[key]

    def is_closed_in(self, prompt: str) -> bool:
        """Whether the prompt ends with a finished reasoning block, so that the model goes straight to its text."""
        block = self.reasoning
        if not (block and block.closing):
            return False
        opening = re.escape(block.opening.strip())
        closing = re.escape(block.closing.strip())
        empty_block = re.search(rf"(?s).*{opening}\s*{closing}(.*)", prompt[-1000:])
        if empty_block and block.bridge:
            return block.bridge.startswith(empty_block[1].rstrip())
        return prompt.rstrip().endswith(block.closing.strip()) and not self._closing_ends_every_message

    @cached_property
    def _closing_ends_every_message(self) -> bool:
        assert self.reasoning
        return self._render(None, {}).rpartition(NEXT)[2].strip() == self.reasoning.closing.strip()

    def header(self, request: Conversation, prompt: str, turn: str) -> Header:
        """Compare a prompt's end with the start of a finished turn.

        `prompt` and `turn` start after the request's NEXT, and `turn` stops before the answer's text.
        A template may close a message differently when it is the last. The two texts then differ at first, and are
        aligned again at the name of the next speaker.
        """
        closed = prompt
        with suppress(BadRow):
            closed = shared_start(prompt, self.template.render_history(request).rpartition(NEXT)[2])
        parting = len(shared_start(prompt, turn))
        pieces = re.finditer(rf"{TAG}|\w+", prompt.removeprefix(closed))
        speaker = next((piece for piece in pieces if piece[0] in turn[parting:]), None)
        before = ""
        if speaker and not prompt[len(closed) : parting].strip():
            before = turn[: turn.index(speaker[0], parting)]
            prompt = prompt[len(closed) + speaker.start() :]
        turn = turn.removeprefix(before)
        shared = shared_start(prompt, turn)
        return Header(before, shared, prompt.removeprefix(shared), turn.removeprefix(shared))

    def ending(self, has_calls: bool, arguments: dict[str, Any]) -> Ending:
        key = (has_calls, repr(arguments))
        if key not in self._endings:
            self._endings[key] = self._find_ending(has_calls, arguments)
        return self._endings[key]

    @cached_property
    def call_opening(self) -> str:
        """What the model writes just before a function's name. It is empty if the template writes no calls."""
        with_call = self._render(WITH_CALL, {}).rpartition(NEXT)[2]
        with_text = self._render(WITH_TEXT, {}, with_tools=True).rpartition(NEXT)[2]
        opening, found, _ = with_call.removeprefix(shared_start(with_call, with_text)).partition(FUNCTION)
        return opening.strip() if found else ""

    @cached_property
    def space_before_calls(self) -> str:
        """The white space that the template puts between an answer's text and its calls."""
        both = self._render(WITH_CALL | {"content": WITH_TEXT["content"]}, THINKING_ON)
        _, found, after = both.rpartition(TEXT)
        return _search(r"^\s*", after) if found and FUNCTION in after else ""

    @cached_property
    def around_text_before_calls(self) -> tuple[str, str] | None:
        """What the model writes before and after a text that precedes its calls. None if the template shows that.

        A template may print the text after the calls, or as reasoning, though a parser would then not find it.
        """
        both = self._render(WITH_CALL | {"content": WITH_TEXT["content"]}, THINKING_ON)
        before, found, after = both.rpartition(TEXT)
        if found and FUNCTION not in after:
            return "", ""
        if not (found and self.reasoning and self.reasoning.opening and before.endswith(self.reasoning.opening)):
            return None
        # The reasoning is one of several named channels. The text belongs in the channel of the calls.
        prompt = self._render(None, THINKING_ON, with_tools=True)
        call = self._render(WITH_CALL, THINKING_ON).removeprefix(prompt)
        tags = re.fullmatch(rf"({TAG})\w+({TAG})", self.reasoning.opening)  # around the channel's name
        if not tags:
            return None
        channel = re.search(rf"{re.escape(tags[1])}\w+", call)
        if not channel:
            return None
        return channel[0] + tags[2], after.removesuffix(call)

    def _block_in_turns(self) -> ReasoningBlock | None:
        """From a finished turn that has reasoning. Some templates write it only in a turn that calls a tool."""
        fields = ["reasoning_content", "reasoning", *re.findall(OF_REASONING, str(self.template.text))]
        if self.template.takes_parts:
            fields.append(AS_PART)
        for message in (WITH_TEXT, WITH_CALL):
            prompt = self._render(None, THINKING_ON, with_tools=message is WITH_CALL)
            for field in dict.fromkeys(fields):
                if field == AS_PART:
                    probe = ReasoningBlock("", "", field=field).holding(message, THOUGHT)
                else:
                    probe = message | {field: THOUGHT}
                turn = self._render(probe, THINKING_ON)
                if THOUGHT in turn:
                    return self._block_around_thought(prompt, turn, field, has_text=message is WITH_TEXT)
        return None

    def _block_around_thought(self, prompt: str, turn: str, field: str, has_text: bool) -> ReasoningBlock:
        """`turn` is a rendered probe that shows THOUGHT, and `prompt` is the same request without its answer."""
        before, _, after = turn.rpartition(THOUGHT)
        if prompt.startswith(before) and not re.search(TAG, prompt.removeprefix(before)):
            opening = prompt.removeprefix(before)  # plain words with which only the prompt opens the reasoning
        elif before.startswith(prompt):
            opening = before.removeprefix(prompt)
        else:
            opening = ""
        if not opening.strip():
            opening = self._last_tag(before)

        if has_text:
            between = after.partition(TEXT)[0]
            closing = _search(rf"^\s*{TAG}\s*", between) or between
            bridge = between.removeprefix(closing)
        else:
            closing = _search(rf"^\s*{TAG}\s*", after)
            bridge = ""
        if opening and closing.strip() and TEXT not in before:
            return ReasoningBlock(opening, closing, bridge, field)
        return ReasoningBlock("", "", field=field)

    def _block_in_content(self) -> ReasoningBlock | None:
        """From a content of typed pieces, in a list or under a key. The names to try are the template's own."""
        text = str(self.template.text)
        kinds = dict.fromkeys(["text", *re.findall(r"""type\W+(\w+)["']""", text)])
        thoughts = [kind for kind in kinds if re.fullmatch(OF_REASONING, kind)]
        keys = dict.fromkeys(["", *re.findall(r"""content["'\]]*(?:\.get\(|\.|\[)["']?(\w+)""", text)])
        for thought, kind, key in product(thoughts, kinds, keys):
            pieces = [
                {"type": thought, "text": THOUGHT, "content": THOUGHT, thought: THOUGHT},
                {"type": kind, "text": TEXT, "content": TEXT, kind: TEXT},
            ]
            content = {key: pieces} if key else pieces
            turn = self._render(WITH_TEXT | {AS_GIVEN: content}, THINKING_ON)
            block = re.search(rf"({TAG}\s*){THOUGHT}(\s*{TAG}\s*)((?:{TAG}\s*)*){TEXT}", turn)
            if block:
                return ReasoningBlock(*block.groups())
        return None

    def _last_tag(self, text: str) -> str:
        """The tag at the end, or the last two if the prompt ends with that tag even when thinking is off."""
        last = _search(rf"{TAG}[^<>\[\]]*$", text)
        off = self._render(None, THINKING_OFF)
        on = self._render(None, THINKING_ON)
        is_shared = last and off != on and off.endswith(last) and not off.endswith(text[-len(last) - 1 :])
        return _search(rf"{TAG}[^<>\[\]]*{re.escape(last)}$", text) if is_shared else last

    def _block_without_reasoning(self) -> ReasoningBlock | None:
        """For a template that never writes reasoning: from an empty block, or from a prompt that opens one."""
        finished = self._render(WITH_TEXT, THINKING_ON).rpartition(NEXT)[2].partition(TEXT)[0]
        for arguments in (THINKING_OFF, THINKING_ON):
            prompt = self._render(None, arguments).rpartition(NEXT)[2]
            header = self.header(Conversation([_QUESTION], {}, [], None, arguments), prompt, finished)
            empty = re.fullmatch(rf"(\s*{TAG}[^<>\[\]]*?)(\n?{TAG}\s*)", header.only_in_prompt)
            if empty:
                return ReasoningBlock(empty[1], empty[2])
            opened = re.fullmatch(r"\s*([<\[])([\w:]+[>\]])\s*", header.only_in_prompt)
            if opened:
                closing_tag = f"{opened[1]}/{opened[2]}"
                if header.only_in_turn.strip() == closing_tag:
                    return ReasoningBlock(opened[0], header.only_in_turn)
                return ReasoningBlock(opened[0], f"\n{closing_tag}\n\n")
        in_the_turn = re.search(r"(<([\w:]+)>\s*?)(\n?</\2>\s*)$", finished)
        if in_the_turn:
            return ReasoningBlock(in_the_turn[1], in_the_turn[3])
        # The prompt and the finished turn may both open the block. Then only its name tells it from a header.
        opened = re.search(r"<([\w:]*(?:think|thought|reason)\w*)>\s*$", prompt)
        return ReasoningBlock(opened[0], f"\n</{opened[1]}>\n\n") if opened else None

    def _find_ending(self, has_calls: bool, arguments: dict[str, Any]) -> Ending:
        """An answer ends at the first stop token after its last word. That can be the next speaker's tag, as in GLM."""
        message = WITH_CALL if has_calls else WITH_TEXT
        last_word = FUNCTION if has_calls else TEXT
        reply = message_of("tool" if has_calls else "user", NEXT)
        closing = self._render(message, arguments).rpartition(last_word)[2]
        onward = self._render(None, arguments, message, reply, with_tools=has_calls).rpartition(NEXT)[0]
        onward = onward.rpartition(last_word)[2]
        for text in (closing, onward):
            stop = _first_of(self.template.stop_tokens, text)
            if stop:
                written = text[: text.index(stop) + len(stop)]
                shared = _common_start(written, closing)
                return Ending(closing.removeprefix(shared), written.removeprefix(shared), stop)

        # The generation config lists none of the tokens that end the template's turns.
        added = [token for token in self.template.added_tokens.values() if token.strip()]
        last_token = max((token for token in added if closing.rstrip().endswith(token)), key=len, default=None)
        stop = self._unwritten_stop(has_calls)
        if stop and last_token and (not has_calls or self.ending(False, arguments).surplus.startswith(last_token)):
            return Ending(closing[closing.rindex(last_token) :], stop, stop)
        if not has_calls:
            stop = _first_of(added, closing)
            if stop:
                return Ending(closing.partition(stop)[2], "", stop)
            eos_token = self.template.tokenizer.eos_token
            return Ending(closing, eos_token, eos_token)  # as in LLaVA
        usual = self.ending(False, arguments)
        if last_token and not usual.missing:
            return Ending(closing.rpartition(last_token)[2], "", last_token)
        return usual

    def _unwritten_stop(self, has_calls: bool) -> str | None:
        """A stop token that the model ends its answers with, though the template writes another in the history.

        Only a generation config with several stop tokens is trusted. A single one may be left from the base model.
        """
        configured = self.template.stop_ids[:-1]  # the last is the tokenizer's
        if len(set(configured)) < 2:
            return None
        tokenizer = self.template.tokenizer

        def unlikeliness(token: str) -> tuple[bool, ...]:
            is_for_calls = bool(re.search("(?i)call|tool", token))
            ends_documents = token == tokenizer.pad_token or bool(re.search("(?i)end.?of.?text", token))
            return is_for_calls != has_calls, ends_documents, token == tokenizer.eos_token

        written = self._render(WITH_CALL, {}) + self._render(WITH_TEXT, {})
        unwritten = [token for token in self.template.stop_tokens if token not in written]
        return min(unwritten, key=unlikeliness, default=None)

    def _render(
        self, answer: Message | None, arguments: dict[str, Any], *later: Message, with_tools: bool = False
    ) -> str:
        """A short conversation, or "" if the template refuses it. A probe's error is no fault of the user's rows."""
        if self.template.refusal:
            return ""
        tools = [_TOOL] if with_tools or (answer and "tool_calls" in answer) else None
        request = Conversation([_QUESTION, *later], {}, [], tools, arguments)
        try:
            return self.template.render(request, answer)
        except BadRow:
            return ""


def shared_start(first: str, second: str) -> str:
    """The common beginning of two texts, without the first characters of two tags that differ."""
    return re.sub(r"(<[^<>\s]*|\[[^\[\]\s]*)$", "", _common_start(first, second))


def _common_start(first: str, second: str) -> str:
    for index, (left, right) in enumerate(zip(first, second, strict=False)):
        if left != right:
            return first[:index]
    return first[: len(second)]


def _search(pattern: str, text: str) -> str:
    found = re.search(pattern, text)
    return found[0] if found else ""


def _first_of(tokens: list[str], text: str) -> str | None:
    """The token that comes first in the text. Of two at the same place, the longer one."""
    present = [token for token in tokens if token in text]
    return min(present, key=lambda token: (text.index(token), -len(token)), default=None)
