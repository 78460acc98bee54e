"""The tokens of a conversation's requests: the prompt that vLLM would build, and what the verifier would write next."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, dropwhile, pairwise
from typing import Any, NamedTuple

import numpy as np

from draftsmith.data.chat.answers import AnswerWriter
from draftsmith.data.chat.loops import without_loop
from draftsmith.data.chat.placeholders import MediaTokens, expand_placeholders
from draftsmith.data.chat.template import Template
from draftsmith.data.read.rows import CUT_SHORT, BadRow
from draftsmith.data.shapes.conversation import Conversation, Message, media_count, text_of
from draftsmith.files import digest

# Text beyond this many characters for each token allowed is certain to be cut, so it is not tokenized.
MAX_CHARACTERS_PER_TOKEN = 256
COUNTED_CHARACTERS = 1 << 16  # of a text that is cut off, only so many are tokenized to estimate its tokens
MIN_ANSWER_TOKENS = 2  # an answer of one token has nothing to draft
TURNS_AT_ONCE = 6  # how many new answers of a long conversation are rendered together
COST_OF_A_MOVED_INSTRUCTION = 3  # in whole prompts that must be rendered for it


class Request(NamedTuple):
    """A prompt with its answer, as it differs from the request before it."""

    turn: int
    shared: int  # the tokens at the start of the prompt that the request before it has too
    prompt: list[int]  # the rest of the prompt
    answer: list[int]
    media_spans: tuple[tuple[int, int], ...]  # of the whole prompt
    lost_tokens: int

    @property
    def length(self) -> int:
        return self.shared + len(self.prompt) + len(self.answer)


def tokenize_requests(
    conversation: Conversation, media: Sequence[MediaTokens], writer: AnswerWriter, max_length: int
) -> list[Request]:
    """The requests whose answers start within `max_length`.

    A turn that the template cannot express is added to the conversation's `odd_turns`.
    """
    requests = _in_linear_time(conversation, media, writer, max_length)
    return requests or list(_turn_by_turn(conversation, media, writer, max_length))


def _turn_by_turn(
    conversation: Conversation, media: Sequence[MediaTokens], writer: AnswerWriter, max_length: int
) -> Iterator[Request]:
    """Render each answer's own prompt, as far as it leaves room for an answer.

    Prompts only grow until the next user message. There a template may drop the reasoning, and they may fit again.
    """
    template = writer.template
    max_characters = max_length * MAX_CHARACTERS_PER_TOKEN
    before: list[int] = []
    is_full = False
    for turn, message in conversation.answers.items():
        follows_the_user = conversation.messages[turn - 1]["role"] == "user"
        if turn in conversation.odd_turns or (is_full and not follows_the_user):
            continue
        request = conversation.before(turn)
        try:
            prompt_text = template.render(request)
        except BadRow as problem:
            conversation.odd_turns[turn] = problem.alone()
            continue
        if len(prompt_text) > max_characters:
            return
        unexpanded = writer.encode(prompt_text)
        # Tokens are only ever cut from an answer, so an image is whole or absent.
        prompt, media_spans = expand_placeholders(unexpanded, media[: len(request.media)], template)
        room = max_length - len(prompt)
        is_full = room < MIN_ANSWER_TOKENS
        if is_full and follows_the_user:
            return
        if is_full:
            continue

        text = ""
        answer = written_tokens(message, prompt, template)
        if not answer:
            try:
                text = writer.write(request, prompt_text, message)
            except BadRow as problem:
                conversation.odd_turns[turn] = problem.alone()
                continue
            # Tokenize the answer after its prompt, since alone it may gain a leading space, unless the two would merge.
            together = writer.encode(prompt_text + text[:max_characters])
            if together[: len(unexpanded)] == unexpanded:
                answer = together[len(unexpanded) :]
            else:
                answer = template.encode(text[:max_characters])
        if not template.media_ids.isdisjoint(answer):
            raise BadRow("a placeholder without an image", f"in the answer of message {turn + 1}")
        if message.get("finish_reason") in CUT_SHORT:
            answer = answer[: without_loop(answer)]

        shared = common_length(before, prompt)
        lost_tokens = len(answer[room:]) + estimate_tokens(text[max_characters:], template)
        yield Request(turn, shared, prompt[shared:], answer[:room], media_spans, lost_tokens)
        before = prompt + answer[:room]


def _in_linear_time(
    conversation: Conversation, media: Sequence[MediaTokens], writer: AnswerWriter, max_length: int
) -> list[Request] | None:
    """The requests of a long conversation, or None if they can only be found turn by turn.

    Rendering every prompt takes quadratic time. Instead, a few turns at a time are rendered right after the opening
    messages. Each request is built on the one before it, so a mistake shows when the last is compared with its own
    prompt. A request that is rendered whole would hide earlier mistakes, so the one before it is compared too.
    """
    answers = conversation.answers
    if len(answers) <= TURNS_AT_ONCE or any("tokens" in answer for answer in answers.values()):
        return None
    moved = writer.template.moved_instructions(conversation)
    if len(answers) <= COST_OF_A_MOVED_INSTRUCTION * len(moved):
        return None
    requests: list[Request] = []
    latest_tokens: list[int] = []  # the whole prompt and the answer of the latest request
    try:
        for request in _a_few_turns_at_a_time(conversation, moved, media, writer, max_length):
            if request.lost_tokens or request.length > max_length:
                break
            was_rendered_whole = request.shared == 0
            if was_rendered_whole and requests:
                own = _whole_request(conversation, requests[-1].turn, media, writer, max_length)
                if not _agree(own, requests[-1], latest_tokens):
                    return None
                shared = common_length(latest_tokens, request.prompt)
                request = request._replace(shared=shared, prompt=request.prompt[shared:])
            requests.append(request)
            latest_tokens[request.shared :] = request.prompt + request.answer
    except BadRow:
        return None  # the error would name a turn of the shortened conversation
    if not requests:
        return None

    later = {turn: answer for turn, answer in answers.items() if turn >= requests[-1].turn}
    rest = _turn_by_turn(replace(conversation, answers=later), media, writer, max_length)
    if not _agree(next(rest, None), requests[-1], latest_tokens):
        return None
    return [*requests, *rest]


def _whole_request(
    conversation: Conversation, turn: int, media: Sequence[MediaTokens], writer: AnswerWriter, max_length: int
) -> Request | None:
    """One turn's request, which shares no tokens with another. None if it has no answer to train on."""
    alone = replace(conversation, answers={turn: conversation.answers[turn]})
    return next(_turn_by_turn(alone, media, writer, max_length), None)


def _agree(whole: Request | None, request: Request, tokens: list[int]) -> bool:
    """Whether a request from a window, whose prompt and answer are `tokens`, equals the one that was rendered whole."""
    return whole is not None and whole.prompt + whole.answer == tokens and whole.answer == request.answer


def _a_few_turns_at_a_time(
    conversation: Conversation, moved: list[int], media: Sequence[MediaTokens], writer: AnswerWriter, max_length: int
) -> Iterator[Request]:
    """Tokenize shortened conversations, each with the opening messages and a window of turns.

    A window begins with the last two turns of the one before it. Those are only context, and show by how much the
    window's positions must be shifted to become those of the whole conversation.

    `moved` has the indices of the instructions that go to a prompt's start. Each of them changes all the tokens after
    it, so the request that follows it is rendered whole.
    """
    turns = [turn for turn in conversation.answers if turn not in conversation.odd_turns]
    messages = conversation.messages
    media_before = [0, *accumulate(map(media_count, messages))]
    opening = min(turns, default=0)  # how many messages come before the first answer
    latest = None
    start = 0
    while start < len(turns) - 2:
        window = turns[start : start + TURNS_AT_ONCE + 2]
        first = opening if latest is None else max(_first_in_context(messages, opening, window), opening)
        instructions = [messages[number] for number in moved if opening <= number < first]
        skipped = first - opening - len(instructions)  # the messages left out between the opening and the window
        kept_media = [*range(media_before[opening]), *range(media_before[first], media_before[window[-1]])]
        short = replace(
            conversation,
            messages=messages[:opening] + instructions + messages[first : window[-1] + 1],
            answers={turn - skipped: conversation.answers[turn] for turn in window},
            media=[conversation.media[number] for number in kept_media],
            odd_turns={},
        )
        requests = list(_turn_by_turn(short, [media[number] for number in kept_media], writer, max_length))
        odd_turns = {turn + skipped: problem for turn, problem in short.odd_turns.items()}
        if odd_turns and (latest is None or odd_turns.keys().isdisjoint(window[:2])):
            conversation.odd_turns.update(odd_turns)
            turns[start : start + len(window)] = [turn for turn in window if turn not in odd_turns]
            continue
        if len(requests) < len(window):
            return
        start += TURNS_AT_ONCE
        if latest is None:
            yield from requests[:2]
            latest = requests[1]
        for turn, (before, request) in zip(window[2:], pairwise(requests[1:]), strict=True):
            if any(latest.turn < number < turn for number in moved):
                latest = _whole_request(conversation, turn, media, writer, max_length)
                if latest is None:
                    return
            else:
                latest = _shifted(request._replace(turn=turn), latest.length - before.length, latest)
            yield latest


def _shifted(request: Request, shift: int, before: Request) -> Request:
    """A window's request at its positions in the whole conversation, where it follows `before`."""
    shared = request.shared + shift
    earlier_media = [span for span in before.media_spans if span[1] <= shared]
    new_media = [(begin + shift, end + shift) for begin, end in request.media_spans if end > request.shared]
    return request._replace(shared=shared, media_spans=(*earlier_media, *new_media))


def _first_in_context(messages: list[Message], opening: int, turns: list[int]) -> int:
    """The first message after the opening ones that these turns are rendered with.

    A user message among them can make a template rewrite all since the user message before it.
    """
    has_question = any(message["role"] == "user" for message in messages[:opening])
    if has_question and all(message["role"] != "user" for message in messages[turns[0] : turns[-1]]):
        return turns[0]
    backwards = reversed(range(turns[0]))
    from_the_question = dropwhile(lambda number: messages[number]["role"] != "user", backwards)
    return next((number for number in from_the_question if messages[number]["role"] == "assistant"), 0)


def common_length(first: Sequence[int] | np.ndarray, second: Sequence[int] | np.ndarray) -> int:
    """The length of the common prefix of two sequences of tokens."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(np.not_equal(first[:length], second[:length]))
    return int(differences[0]) if len(differences) else length


def token_record(message: Message, prompt: list[int], written: list[int], template: Template) -> dict[str, Any]:
    """The tokens that the verifier has written after the prompt, to be kept beside the message that they spell."""
    calls = [call["function"] for call in message.get("tool_calls", [])]
    content = text_of(message), message.get("reasoning"), calls
    return {"ids": written, "check": digest(template.identity, prompt, content, written)}


def written_tokens(message: Message, prompt: list[int], template: Template) -> list[int]:
    """The tokens in the message's `token_record`, or [] if the tokenizer, template, prompt or text has changed."""
    record = message.get("tokens")
    if not isinstance(record, dict):
        return []
    ids = record.get("ids", [])
    if record != token_record(message, prompt, ids, template) or not template.media_ids.isdisjoint(ids):
        return []
    return ids


def estimate_tokens(text: str, template: Template) -> int:
    counted = len(template.encode(text[:COUNTED_CHARACTERS])) if text else 0
    return round(counted * max(1, len(text) / COUNTED_CHARACTERS))
