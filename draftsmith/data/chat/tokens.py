"""A conversation -> samples. Each answer is what the verifier would write after the prompt that vLLM would build."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from draftsmith.batch.packs import Sample
from draftsmith.data.chat.answers import AnswerWriter
from draftsmith.data.chat.conversation import Conversation, Message, says_something, text_of
from draftsmith.data.chat.template import Template, why_text_only
from draftsmith.data.read.rows import CANNOT_EXPRESS, NO_ANSWER, BadRow, decoded

# Text beyond this many characters for each token allowed is certain to be cut, so it is not tokenized.
MAX_CHARACTERS_PER_TOKEN = 256
COUNTED_CHARACTERS = 1 << 16  # of a text that is cut off, only so many are tokenized to estimate its tokens


class Tokenized(NamedTuple):
    samples: list[Sample]  # none if no answer starts within the length limit
    lost: int  # the answer tokens that the length limit has cut off


def tokenize(
    conversation: Conversation, image_sizes: Sequence[tuple[int, int]], writer: AnswerWriter, max_length: int
) -> Tokenized:
    """A conversation gives one sample, or several if the template rewrites earlier turns in later prompts."""
    template = writer.template
    max_length = min(max_length, template.max_positions)
    limit, encode = max_length * MAX_CHARACTERS_PER_TOKEN, _Encoder(template)
    waiting = {turn: answer for turn, answer in conversation.answers.items() if turn and says_something(answer)}
    samples: list[Sample] = []
    lost = 0
    for turn in list(waiting):
        request = conversation.before(turn)
        sizes, prompt_text = tuple(image_sizes[: len(request.images)]), template.render(request)
        if len(prompt_text) > limit:
            break
        bare = encode(prompt_text)
        # Tokens are only ever cut from an answer, so an image is whole or absent.
        prompt = _expand_images(bare, sizes, template)
        if len(prompt) + 2 > max_length:
            break

        text = writer.write(request, prompt_text, waiting.pop(turn))
        # Tokenize the answer after its prompt, since alone it may gain a leading space, unless the two would merge.
        together = encode(prompt_text + text[:limit])
        answer = together[len(bare) :] if together[: len(bare)] == bare else template.encode(text[:limit])
        if not template.image_ids.isdisjoint(answer):
            raise BadRow("a placeholder without an image", f"in the answer of message {turn + 1}")
        input_ids = (prompt + answer)[:max_length]
        lost += len(prompt) + len(answer) - len(input_ids) + _estimate_tokens(text[limit:], template)
        if len(answer) >= 2:
            answers = [(len(prompt), len(input_ids))]
            if samples and prompt[: len(samples[-1].input_ids)] == samples[-1].input_ids:
                answers = samples.pop().answers + answers
            samples.append(Sample(input_ids, answers, sizes))

    if not (samples or waiting):
        raise BadRow(NO_ANSWER)
    unreached = "".join(map(_own_words, waiting.values()))
    return Tokenized(samples, lost + len(waiting) + _estimate_tokens(unreached, template))


def given_tokens(row: dict[str, Any], template: Template, max_length: int) -> Tokenized:
    """A pre-tokenized row. Its mask is true at the tokens of the answers."""
    input_ids, mask = (_vector(row[key], key) for key in ("input_ids", "loss_mask"))
    if len(input_ids) != len(mask) or not np.isin(mask, (0, 1)).all():
        raise BadRow("malformed `loss_mask`", f"it must have a 0 or 1 for each of the {len(input_ids):,} tokens")
    if ((input_ids < 0) | (input_ids >= template.vocab_size) | (input_ids % 1 != 0)).any():
        raise BadRow("tokens of another tokenizer", f"this verifier's ids run from 0 to {template.vocab_size - 1:,}")
    if np.isin(input_ids, list(template.image_ids)).any():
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


def prompt_sample(request: Conversation, image_sizes: Sequence[tuple[int, int]], template: Template) -> Sample:
    """A request as a sample without an answer. `image_sizes` may also list the images of later turns."""
    image_sizes = image_sizes[: len(request.images)]
    text = template.render(request)[: template.max_positions * MAX_CHARACTERS_PER_TOKEN]
    input_ids = _expand_images(template.encode(text), image_sizes, template)
    if len(input_ids) >= template.max_positions:
        raise BadRow("too long for the verifier", f"it takes {template.max_positions:,} tokens")
    return Sample(input_ids, [], tuple(image_sizes))


class _Encoder:
    """Encodes a conversation's ever longer texts in linear time: nothing merges across an added token."""

    def __init__(self, template: Template) -> None:
        self.template = template
        self.text, self.ids = "", list[int]()  # the last text that ended in an added token

    def __call__(self, text: str) -> list[int]:
        ids = []
        if self.ids and text.startswith(self.text):
            ids = self.template.encode(self.template.added_tokens[self.ids[-1]] + text[len(self.text) :])
        ids = self.ids + ids[1:] if ids and ids[0] == self.ids[-1] else self.template.encode(text)
        if ids and ids[-1] in self.template.added_tokens and text.endswith(self.template.added_tokens[ids[-1]]):
            self.text, self.ids = text, ids
        return ids


def _own_words(answer: Message) -> str:
    return answer.get("reasoning", "") + text_of(answer) + str(answer.get("tool_calls", ""))


def _estimate_tokens(text: str, template: Template) -> int:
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


def _expand_images(prompt: list[int], sizes: Sequence[tuple[int, int]], template: Template) -> list[int]:
    if (vision := template.vision) is None:
        if sizes:
            raise BadRow(f"images, but the verifier {why_text_only(template.config)}")
        return prompt
    placeholders = prompt.count(vision.placeholder_id)
    if placeholders > len(sizes) or not (template.image_ids - {vision.placeholder_id}).isdisjoint(prompt):
        raise BadRow("a placeholder without an image", f"the text holds {vision.placeholder}, or an image's token")
    if placeholders < len(sizes):
        raise BadRow(CANNOT_EXPRESS, "it leaves out an image")
    remaining = iter(sizes)
    expanded: list[int] = []
    for token in prompt:
        expanded += vision.token_ids(next(remaining)) if token == vision.placeholder_id else [token]
    return expanded
