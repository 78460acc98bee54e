"""A conversation -> samples. Each answer is what the verifier would write after the prompt that vLLM would build."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from draftsmith.batch.packs import Sample
from draftsmith.data.chat.conversation import Conversation, Message, says_something, text_of
from draftsmith.data.chat.media import Vision
from draftsmith.data.chat.template import THINK_CLOSE, THINK_OPEN, Template
from draftsmith.data.read.rows import CANNOT_EXPRESS, NO_ANSWER, BadRow, decoded

# Text beyond this many characters for each token allowed is certain to be cut, so it is not tokenized.
MAX_CHARACTERS_PER_TOKEN = 256
COUNTED_CHARACTERS = 1 << 16  # of a text that is cut off, only so many are tokenized to estimate its tokens


class Tokenized(NamedTuple):
    samples: list[Sample]  # none if no answer starts within the length limit
    lost: int  # the answer tokens that the length limit has cut off


def tokenize(
    conversation: Conversation, image_sizes: Sequence[tuple[int, int]], template: Template, max_length: int
) -> Tokenized:
    """A conversation gives one sample, or several if the template rewrites earlier turns in later prompts."""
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
        prompt = _expand_images(bare, sizes, template.vision)
        if len(prompt) + 2 > max_length:
            break

        text = answer_text(request, prompt_text, waiting.pop(turn), template)
        # Tokenize the answer after its prompt, since alone it may gain a leading space, unless the two would merge.
        together = encode(prompt_text + text[:limit])
        answer = together[len(bare) :] if together[: len(bare)] == bare else template.encode(text[:limit])
        if template.vision and template.vision.placeholder_id in answer:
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
    if template.vision and template.vision.placeholder_id in input_ids:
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
    input_ids = _expand_images(template.encode(text), image_sizes, template.vision)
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


def _expand_images(prompt: list[int], sizes: Sequence[tuple[int, int]], vision: Vision | None) -> list[int]:
    if vision is None:
        if sizes:
            raise BadRow("images, but the verifier takes only text")
        return prompt
    placeholders = prompt.count(vision.placeholder_id)
    if placeholders > len(sizes):
        raise BadRow("a placeholder without an image", f"the text holds {vision.placeholder}")
    if placeholders < len(sizes):
        raise BadRow(CANNOT_EXPRESS, "it leaves out an image")
    remaining = iter(sizes)
    expanded: list[int] = []
    for token in prompt:
        expanded += vision.token_ids(next(remaining)) if token == vision.placeholder_id else [token]
    return expanded


def answer_text(request: Conversation, prompt: str, answer: Message, template: Template) -> str:
    """What the template adds to `prompt`, the request's text, for this answer.

    It ends in the end-of-turn token, unless the answer was cut short.
    """
    cut_short = answer["finish_reason"] in ("length", "abort", "content_filter")
    opened = prompt.rstrip().endswith(THINK_OPEN)
    message = answer if text_of(answer) else _with_text(answer, "")
    if template.thinks or opened:
        message = _split_reasoning(message, prompt, cut_short)

    text = template.render(request, message)
    if "tool_calls" in message and text == template.render(request, _without_calls(message)):
        raise BadRow(CANNOT_EXPRESS, "it leaves out tool calls")
    if "tool_calls" in message and text_of(message).strip() not in text:
        raise BadRow(CANNOT_EXPRESS, "it leaves out the text beside a tool call")
    before = prompt.rpartition(THINK_OPEN)[0]
    if opened and text.startswith(before) and not text.startswith(prompt):
        # The template opens the reasoning in a prompt, but leaves the reasoning out of a finished turn.
        text = f"{prompt}{message.get('reasoning', '')}\n{THINK_CLOSE}\n\n{text[len(before) :]}"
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
    has_opening = text.lstrip().startswith(THINK_OPEN)
    before, closed, after = (text.lstrip().removeprefix(THINK_OPEN) if has_opening else text).partition(THINK_CLOSE)
    if given:
        is_reasoning = has_opening and bool(closed)  # the content repeats the reasoning field
    elif closed:
        on_its_own_line = before.endswith("\n") and after.startswith("\n")
        is_reasoning = has_opening or (
            THINK_OPEN not in before and (on_its_own_line or not prompt.rstrip().endswith(THINK_CLOSE))
        )
    else:
        is_reasoning = cut_short and (has_opening or prompt.rstrip().endswith(THINK_OPEN))
    if not (is_reasoning or closed):
        return message
    # An empty reasoning field, unlike a missing one, keeps a template from splitting the content by itself.
    reasoning = given or (before.strip("\n") if is_reasoning else "")
    message = _with_text(message, after.lstrip("\n")) if is_reasoning else message
    return message | {"reasoning": reasoning, "reasoning_content": reasoning}


def _up_to_the_cut(text: str, message: Message, template: Template) -> str:
    """Remove what the template wrote to close the reasoning and the turn, which a cut answer never reached."""
    if ends := [token for token in template.added_tokens.values() if text.endswith(token)]:
        text = text.removesuffix(max(ends, key=len))
    if not text_of(message) and text.rstrip().endswith(THINK_CLOSE):
        text = text.rstrip().removesuffix(THINK_CLOSE).rstrip("\n")
    return text
