"""A conversation -> samples. Each answer is what the verifier would write after the prompt that vLLM would build."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, islice
from typing import Any, NamedTuple

import numpy as np

from draftsmith.batch.packs import Sample
from draftsmith.data.chat.answers import AnswerWriter
from draftsmith.data.chat.template import Template
from draftsmith.data.media.reading import Shape
from draftsmith.data.read.rows import CANNOT_EXPRESS, NO_ANSWER, BadRow, decoded
from draftsmith.data.shapes.conversation import Conversation, Message, a_or_an, media_count, says_something, text_of
from draftsmith.files import digest

# Text beyond this many characters for each token allowed is certain to be cut, so it is not tokenized.
MAX_CHARACTERS_PER_TOKEN = 256
COUNTED_CHARACTERS = 1 << 16  # of a text that is cut off, only so many are tokenized to estimate its tokens
TURNS_AT_ONCE = 16


class MediaTokens(NamedTuple):
    kind: str
    input_ids: list[int]


class Tokenized(NamedTuple):
    samples: list[Sample]  # none if no answer starts within the length limit
    lost: int  # the answer tokens that the length limit has cut off


def tokenize(conversation: Conversation, shapes: Sequence[Shape], writer: AnswerWriter, max_length: int) -> Tokenized:
    """A conversation gives one sample, or several if the template rewrites earlier turns in later prompts.

    `shapes` has the shape of each of its images and videos.
    """
    max_length = min(max_length, writer.template.max_positions)
    answers = {turn: answer for turn, answer in conversation.answers.items() if turn and says_something(answer)}
    media = [_media_tokens(shape, writer.template) for shape in shapes]
    begun = _first_turns(replace(conversation, answers=answers), media, writer, max_length)
    rest = dict(islice(answers.items(), len(begun.answers) if begun else 0, None))
    return _turn_by_turn(replace(conversation, answers=rest), media, writer, max_length, begun)


def _turn_by_turn(
    conversation: Conversation,
    media: Sequence[MediaTokens],
    writer: AnswerWriter,
    max_length: int,
    begun: Sample | None = None,
) -> Tokenized:
    """Render each answer's own prompt. `begun` is the sample of the turns before these answers."""
    template = writer.template
    limit, encode = max_length * MAX_CHARACTERS_PER_TOKEN, _Encoder(template)
    waiting, samples, lost = dict(conversation.answers), [begun] if begun else [], 0
    for turn in list(waiting):
        request = conversation.before(turn)
        if len(prompt_text := template.render(request)) > limit:
            break
        bare = encode(prompt_text)
        # Tokens are only ever cut from an answer, so an image is whole or absent.
        prompt, media_spans = _with_media(bare, media[: len(request.media)], template)
        if len(prompt) + 2 > max_length:
            break

        message, text = waiting.pop(turn), ""
        if not (answer := written_tokens(message, prompt, template)):
            text = writer.write(request, prompt_text, message)
            # Tokenize the answer after its prompt, since alone it may gain a leading space, unless the two would merge.
            together = encode(prompt_text + text[:limit])
            answer = together[len(bare) :] if together[: len(bare)] == bare else template.encode(text[:limit])
        if not template.media_ids.isdisjoint(answer):
            raise BadRow("a placeholder without an image", f"in the answer of message {turn + 1}")
        input_ids = (prompt + answer)[:max_length]
        lost += len(prompt) + len(answer) - len(input_ids) + estimate_tokens(text[limit:], template)
        if len(answer) >= 2:
            answers = [(len(prompt), len(input_ids))]
            if samples and prompt[: len(samples[-1].input_ids)] == samples[-1].input_ids:
                answers = samples.pop().answers + answers
            samples.append(Sample(input_ids, answers, media_spans))

    if not (samples or waiting):
        raise BadRow(NO_ANSWER)
    unreached = "".join(map(_own_words, waiting.values()))
    return Tokenized(samples, lost + len(waiting) + estimate_tokens(unreached, template))


def _first_turns(
    conversation: Conversation, media: Sequence[MediaTokens], writer: AnswerWriter, max_length: int
) -> Sample | None:
    """A long conversation's turns as one sample, in linear time, as far as they fit. None if that cannot be done.

    Rendering every prompt takes quadratic time. Instead, a few turns at a time are rendered right after the opening
    messages, and their tokens are joined. The result is used only if it equals the last turn's own prompt.
    """
    turns, messages = list(conversation.answers), conversation.messages
    if len(turns) <= TURNS_AT_ONCE or any("tokens" in answer for answer in conversation.answers.values()):
        return None
    media_before = [0, *accumulate(map(media_count, messages))]
    input_ids, answers = list[int](), list[tuple[int, int]]()
    for start in range(0, len(turns) - 1, TURNS_AT_ONCE):
        own = turns[start : start + TURNS_AT_ONCE + 1]  # the first is also the last of the turns before
        kept = [*range(media_before[turns[0]]), *range(media_before[own[0]], media_before[own[-1]])]
        short = replace(
            conversation,
            messages=messages[: turns[0]] + messages[own[0] : own[-1] + 1],
            answers={turn - own[0] + turns[0]: conversation.answers[turn] for turn in own},
            media=[conversation.media[number] for number in kept],
        )
        try:
            samples, lost = _turn_by_turn(short, [media[number] for number in kept], writer, max_length)
        except BadRow:
            return None  # its message would name the wrong turn
        if lost or len(samples) != 1 or len(samples[0].answers) != len(own):
            break
        known = samples[0].answers[0][1] if start else 0
        if (shift := len(input_ids) - known) + len(samples[0].input_ids) > max_length:
            break
        input_ids += samples[0].input_ids[known:]
        answers += [(begin + shift, end + shift) for begin, end in samples[0].answers[bool(start) :]]
    if not answers:
        return None
    last = turns[len(answers) - 1]
    alone = replace(conversation, answers={last: conversation.answers[last]})
    samples = _turn_by_turn(alone, media, writer, max_length).samples
    is_same = samples and (samples[0].input_ids, samples[0].answers) == (input_ids, answers[-1:])
    return replace(samples[0], answers=answers) if is_same else None


def token_record(message: Message, prompt: list[int], written: list[int], template: Template) -> dict[str, Any]:
    """The tokens that the verifier has written after the prompt, to be kept beside the message that they spell."""
    calls = [call["function"] for call in message.get("tool_calls", [])]
    said = text_of(message), message.get("reasoning"), calls
    return {"ids": written, "check": digest(template.identity, prompt, said, written)}


def written_tokens(message: Message, prompt: list[int], template: Template) -> list[int]:
    """The verifier's very tokens. None are given if the tokenizer, the template, the prompt or the text has changed."""
    kept = message.get("tokens")
    is_valid = isinstance(kept, dict) and kept == token_record(message, prompt, kept.get("ids", []), template)
    return kept["ids"] if kept and is_valid and template.media_ids.isdisjoint(kept["ids"]) else []


def given_tokens(row: dict[str, Any], template: Template, max_length: int) -> Tokenized:
    """A pre-tokenized row. Its mask is true at the tokens of the answers."""
    input_ids, mask = (_vector(row[key], key) for key in ("input_ids", "loss_mask"))
    if len(input_ids) != len(mask) or not np.isin(mask, (0, 1)).all():
        raise BadRow("malformed `loss_mask`", f"it must have a 0 or 1 for each of the {len(input_ids):,} tokens")
    if ((input_ids < 0) | (input_ids >= template.vocab_size) | (input_ids % 1 != 0)).any():
        raise BadRow("tokens of another tokenizer", f"this verifier's ids run from 0 to {template.vocab_size - 1:,}")
    if np.isin(input_ids, list(template.media_ids)).any():
        raise BadRow("a placeholder without an image", "give rows with images as messages")

    max_length = min(max_length, template.max_positions)
    # The first token has no state before it, so it cannot be an answer's.
    edges = np.flatnonzero(np.diff(mask[1:].astype(int), prepend=0, append=0)) + 1
    spans = [(start, end) for start, end in edges.reshape(-1, 2).tolist() if end - start >= 2]
    if not spans:
        raise BadRow(NO_ANSWER)
    kept = [(start, min(end, max_length)) for start, end in spans if start + 2 <= max_length]
    lost = sum(end - start for start, end in spans) - sum(end - start for start, end in kept)
    return Tokenized([Sample(input_ids[: kept[-1][1]].astype(int).tolist(), kept)] if kept else [], lost)


def prompt_sample(request: Conversation, shapes: Sequence[Shape], template: Template) -> Sample:
    """A request as a sample without an answer. `shapes` may also list the media of later turns."""
    media = [_media_tokens(shape, template) for shape in shapes[: len(request.media)]]
    text = template.render(request)[: template.max_positions * MAX_CHARACTERS_PER_TOKEN]
    input_ids, media_spans = _with_media(template.encode(text), media, template)
    if len(input_ids) >= template.max_positions:
        raise BadRow("too long for the verifier", f"it takes {template.max_positions:,} tokens")
    return Sample(input_ids, [], media_spans)


class _Encoder:
    """Encodes a conversation's ever longer texts in linear time: nothing merges across an added token."""

    def __init__(self, template: Template) -> None:
        self.template = template
        self.text, self.ids = "", list[int]()  # the last text, up to the end of its last added token

    def __call__(self, text: str) -> list[int]:
        ids = []
        if self.ids and text.startswith(self.text):
            ids = self.template.encode(self.template.added_tokens[self.ids[-1]] + text[len(self.text) :])
        ids = self.ids + ids[1:] if ids and ids[0] == self.ids[-1] else self.template.encode(text)
        added = self.template.added_tokens
        last = next((index for index in reversed(range(len(ids))) if ids[index] in added), None)
        if last is not None and (start := text.rfind(added[ids[last]])) >= 0:
            self.text, self.ids = text[: start + len(added[ids[last]])], ids[: last + 1]
        return ids


def _own_words(answer: Message) -> str:
    return answer.get("reasoning", "") + text_of(answer) + str(answer.get("tool_calls", ""))


def estimate_tokens(text: str, template: Template) -> int:
    counted = len(template.encode(text[:COUNTED_CHARACTERS])) if text else 0
    return round(counted * max(1, len(text) / COUNTED_CHARACTERS))


def _vector(value: Any, key: str) -> np.ndarray:
    try:
        vector = np.array(decoded(value, key))
    except ValueError:
        vector = np.array(None)
    vector = vector[0] if vector.ndim == 2 and len(vector) == 1 else vector  # saved as a batch of one
    if vector.ndim != 1 or vector.dtype.kind not in "biuf":
        raise BadRow(f"malformed `{key}`", "it must be a list of numbers")
    return vector


def _media_tokens(shape: Shape, template: Template) -> MediaTokens:
    assert template.vision  # or it could not have been decoded
    return MediaTokens("video" if shape.timing else "image", template.vision.token_ids(shape))


def _with_media(
    prompt: list[int], media: Sequence[MediaTokens], template: Template
) -> tuple[list[int], tuple[tuple[int, int], ...]]:
    """The prompt with its placeholders replaced, and where each image or video then lies."""
    if (vision := template.vision) is None or (not media and template.media_ids.isdisjoint(prompt)):
        return prompt, ()
    waiting = {}  # placeholder -> its replacements, from the last to the first
    for kind, placeholder in vision.placeholder_ids.items():
        waiting[placeholder] = [one.input_ids for one in reversed(media) if one.kind == kind]
        if prompt.count(placeholder) < len(waiting[placeholder]):
            raise BadRow(CANNOT_EXPRESS, f"it leaves out {a_or_an(kind)}")
    expanded, spans, skipped = list[int](), list[tuple[int, int]](), None
    for index, token in enumerate(prompt):
        if index == skipped:
            continue
        if token not in template.media_ids:
            expanded.append(token)
            continue
        if not waiting.get(token):
            name = template.tokenizer.convert_ids_to_tokens(token)
            kind = "video" if token == vision.placeholder_ids.get("video") else "image"
            raise BadRow(f"a placeholder without {a_or_an(kind)}", f"the text holds {name}")
        around = (*expanded[-1:], *prompt[index + 1 : index + 2])
        if token == vision.placeholder_ids.get("video") and around == vision.dropped_around_video:
            expanded.pop()
            skipped = index + 1
        spans.append((len(expanded), len(expanded) + len(waiting[token][-1])))
        expanded += waiting[token].pop()
    return expanded, tuple(spans)
