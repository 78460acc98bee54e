"""A row -> its entries in the token cache: one for each of its samples, or one that says why it was dropped."""

import re
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import pyarrow as pa

from draftsmith.batch.packs import Sample
from draftsmith.data.chat.answers import AnswerWriter
from draftsmith.data.chat.samples import Loss, Tokenized, read_pretokenized, tokenize
from draftsmith.data.chat.tokens import MIN_ANSWER_TOKENS
from draftsmith.data.grouping import NO_MESSAGE, QUESTION_ROLES, bare_question_hashes, question_hashes
from draftsmith.data.media.reading import Decoded, Shape, hash64, pixel_digest, shape_of
from draftsmith.data.prompts import PromptRow, first_prompt
from draftsmith.data.read.rows import BEYOND_THE_VERIFIER, MARKERS, NO_ANSWER, TOO_LONG, BadRow
from draftsmith.data.shapes.conversation import Conversation, Message, paired_with_media, text_of
from draftsmith.data.shapes.parsing import a_or_an, parse_conversation
from draftsmith.data.sources import Source

FEWEST_SHARED = 64  # fewer tokens than these, such as a template's greeting, are not worth a branch of a prefix tree
HASHED_BLOCK = 128  # tokens
REQUEST = pa.struct(
    {
        "start": pa.int32(),  # of its answer
        "end": pa.int32(),
        "prompt": pa.int64(),  # equal for prompts with the same tokens and pixels
        "content": pa.int64(),  # equal if the answers' tokens are the same too
        "words": pa.int64(),  # equal if the answers differ at most in their reasoning
        "has_reasoning": pa.bool_(),
        "questions": pa.int32(),  # how many of its row's `questions` its prompt holds
    }
)
LOSS = pa.struct({"answer": pa.int64(), "tokens": pa.int64(), "is_whole": pa.bool_()})  # `answer` hashes its request
SCHEMA = pa.schema(
    {
        "row": pa.int64(),
        "input_ids": pa.list_(pa.int32()),  # without the first ones, as far as the row's entry before it has them
        "length": pa.int32(),  # with those; 0 for a dropped row
        "requests": pa.list_(REQUEST),
        "media_spans": pa.list_(pa.list_(pa.int32())),
        "media_digests": pa.list_(pa.int64()),
        "videos": pa.int32(),
        "beginning": pa.int64(),  # equal for samples whose first `FEWEST_SHARED` tokens are the same
        "content": pa.int64(),  # equal for samples with the same tokens, answers and pixels
        # The following describe the whole row, and are set only in its first entry.
        "questions": pa.list_(pa.int64()),  # from `question_hashes`
        "bare_questions": pa.list_(pa.int64()),  # from `bare_question_hashes`
        "losses": pa.list_(LOSS),  # these two are as in `Tokenized`
        "needed_length": pa.int64(),
        "prompt_tokens": pa.int64(),  # of a row that waits for its answer
        "media_tokens": pa.int64(),  # of its images and videos
        "media_files": pa.list_(pa.string()),
        "dropped": pa.string(),
        "is_bad": pa.bool_(),  # it was dropped, and is not sound
        "message": pa.string(),
        "warnings": pa.list_(pa.string()),
    }
)
BLANK = {field.name: 0 for field in SCHEMA if pa.types.is_integer(field.type)} | {"is_bad": False}
UNDESCRIBED_TOOL = "call a tool that their prompt lacks. If the model is given it when it serves, put it into `tools`."
UNUSED_REASONING = "have reasoning, which this chat template does not write. Only their answers are trained on."


class Picture(NamedTuple):
    """An image or a video."""

    shape: Shape
    pixels: int  # their digest

    @classmethod
    def of(cls, decoded: Decoded) -> "Picture":
        return cls(shape_of(decoded), pixel_digest(decoded))

    @property
    def digest(self) -> int:
        return hash64(ascii((self.shape.size, self.pixels)).encode())


@dataclass(frozen=True)
class RowTokenizer:
    source: Source
    writer: AnswerWriter
    max_length: int
    takes_prompts: bool  # a row without an answer is kept as a prompt, as validation needs no more

    def batch(self, rows: range) -> pa.RecordBatch:
        return pa.RecordBatch.from_pylist([entry for row in rows for entry in self.entries(row)], SCHEMA)

    def entries(self, row: int) -> list[dict[str, Any]]:
        template = self.writer.template
        row_columns: dict[str, Any] = {}  # the columns that describe the whole row
        conversation = None
        pictures: list[Picture] = []
        try:
            fields = self.source.checked(row, with_answers=self.uses_given_answers)
            if "messages" in fields:
                conversation = parse_conversation(fields, self.source.media_access(row))
                files = (file for media in conversation.media for file in media.files)
                row_columns["media_files"] = [_storable(str(file)[:4096]) for file in files]
                # Decoded in full: a truncated file has a sound header, and must not stop the run hours later.
                pictures = [Picture.of(template.decode(media)) for media in conversation.media]
                tokenized = self._tokenize(conversation, fields, [picture.shape for picture in pictures])
            else:
                tokenized = read_pretokenized(fields, template, self.max_length)
            row_columns["losses"] = _loss_records(tokenized.losses, conversation, pictures, row)
            row_columns["needed_length"] = tokenized.needed_length
            row_columns["warnings"] = self._warnings(conversation, fields, tokenized) or None
            if not tokenized.samples:
                raise BadRow(TOO_LONG)
        except BadRow as problem:
            if problem.reason == TOO_LONG and self.max_length >= template.max_positions:
                problem = BadRow(BEYOND_THE_VERIFIER)
            if problem.reason == NO_ANSWER and conversation and not self.takes_prompts:
                row_columns |= self._prompt_sizes(conversation, pictures)
            dropped = {"dropped": _storable(problem.reason), "is_bad": not problem.is_sound, "warnings": None}
            message = _storable(f"{self.source.place(row)}: {problem}")
            return [BLANK | row_columns | dropped | {"row": row, "message": message}]

        sample_entries = _sample_entries(tokenized, conversation, pictures, template.stop_ids)
        entries = [BLANK | entry | {"row": row} for entry in sample_entries]
        return [entries[0] | row_columns, *entries[1:]]

    @property
    def uses_given_answers(self) -> bool:
        return not self.takes_prompts and self.source.settings.regenerate is not True

    def _prompt_sizes(self, conversation: Conversation, pictures: list[Picture]) -> dict[str, int]:
        with suppress(BadRow):  # it will fail in the same way when it is to be answered
            prompt = first_prompt(conversation, [picture.shape for picture in pictures], self.writer.template)
            media_tokens = sum(end - start for start, end in prompt.media_spans)
            return {"prompt_tokens": prompt.length, "media_tokens": media_tokens}
        return {}

    def _tokenize(self, conversation: Conversation, fields: dict[str, Any], shapes: list[Shape]) -> Tokenized:
        try:
            return tokenize(conversation, shapes, self.writer, self.max_length)
        except BadRow as problem:
            if problem.reason != NO_ANSWER:
                raise
        request_turns = PromptRow(conversation, fields, "").request_turns if self.takes_prompts else []
        if request_turns:
            prompt = first_prompt(conversation, shapes, self.writer.template)
            needed_length = prompt.length + MIN_ANSWER_TOKENS
            if needed_length > self.max_length:
                return Tokenized([], [], [Loss(request_turns[0], 0, is_whole=True)], needed_length)
            return Tokenized([prompt], request_turns[:1])
        if fields.get("why_no_answer"):
            raise BadRow(NO_ANSWER, fields["why_no_answer"], is_sound=True)
        if "custom_id" in fields and fields.get("verbatim"):
            raise BadRow(NO_ANSWER, "give the batch's output file in the same source, by a folder or a glob")
        raise BadRow(NO_ANSWER)

    def _warnings(self, conversation: Conversation | None, fields: dict[str, Any], tokenized: Tokenized) -> list[str]:
        warnings = []
        if "absent_column" in fields:
            warnings.append(f"have nothing in the mapped column `{fields['absent_column']}`.")
        if not conversation:
            return warnings
        problems = [re.sub(r"message \d+", "it", str(problem)) for problem in tokenized.odd_turns]
        for problem in dict.fromkeys(problems):
            warnings.append(_storable(f"have an answer that is only context: {problem}"))
        if conversation.undescribed_tools:
            warnings.append(UNDESCRIBED_TOOL)
        if self.writer.template.vision:
            for kind in conversation.stray_markers:
                problem = f"have {a_or_an(kind).replace(kind, MARKERS[kind])} placeholder without {a_or_an(kind)}"
                warnings.append(f"{problem}, and are trained as text. Their {kind}s belong in `{kind}s`.")
        has_reasoning = any("reasoning" in answer for answer in conversation.answers.values())
        if has_reasoning and not self.writer.writes_reasoning:
            warnings.append(UNUSED_REASONING)
        return warnings


class _PrefixHasher:
    """Hashes prefixes of a row's latest sample. The blocks that it shares with earlier samples are not hashed again."""

    def __init__(self) -> None:
        self.tokens = array("i")
        self._hashes = [sha256()]  # entry n is the state after the first n blocks

    def branch(self, sample: Sample) -> None:
        self.tokens[sample.shared :] = array("i", sample.input_ids)
        del self._hashes[sample.shared // HASHED_BLOCK + 1 :]

    def digest(self, length: int, extra: object) -> bytes:
        blocks = length // HASHED_BLOCK
        for block in range(len(self._hashes) - 1, blocks):
            self._hashes.append(self._hashes[-1].copy())
            self._hashes[-1].update(self.tokens[block * HASHED_BLOCK : (block + 1) * HASHED_BLOCK])
        hashed = self._hashes[blocks].copy()
        hashed.update(self.tokens[blocks * HASHED_BLOCK : length])
        hashed.update(ascii(extra).encode())
        return hashed.digest()[:8]


def _sample_entries(
    tokenized: Tokenized, conversation: Conversation | None, pictures: list[Picture], stop_ids: list[int]
) -> list[dict[str, Any]]:
    """The entries of a row's samples. Runs and stored states are named by these hashes, so they must never change."""
    pixels = [(picture.shape.size, picture.pixels) for picture in pictures]
    digests = [picture.digest for picture in pictures]
    messages = conversation.messages if conversation else []
    asked_before = [0, *accumulate(message["role"] in QUESTION_ROLES for message in messages)]
    if conversation:
        questions = question_hashes(conversation, pixels)
        bare_questions = bare_question_hashes(conversation, pixels)
    else:
        questions = _pretokenized_questions(tokenized.samples[0], stop_ids)
        bare_questions = questions
    turns = iter(tokenized.turns)
    hasher = _PrefixHasher()
    entries = []
    for sample in tokenized.samples:
        hasher.branch(sample)
        requests = []
        for start, end in sample.answers or [(sample.length, sample.length)]:
            media_in_prompt = bisect_left(sample.media_spans, (start,))
            prompt = hasher.digest(start, ([], pixels[:media_in_prompt]))
            turn = next(turns)
            answer = conversation.answers.get(turn, NO_MESSAGE) if conversation else NO_MESSAGE
            request = {"start": start, "end": end, "prompt": int.from_bytes(prompt, signed=True)}
            request["content"] = hash64(prompt, hasher.tokens[start:end])
            request["words"] = hash64(prompt, ascii(_words(answer)).encode())
            request["has_reasoning"] = "reasoning" in answer
            request["questions"] = 1 + asked_before[turn] if conversation else len(questions)
            requests.append(request)

        count = len(sample.media_spans)
        entry = {
            "input_ids": sample.input_ids,
            "length": sample.length,
            "requests": requests,
            "media_spans": sample.media_spans,
            "media_digests": digests[:count],
            "videos": sum(bool(picture.shape.timing) for picture in pictures[:count]),
            "beginning": hash64(hasher.tokens[:FEWEST_SHARED]),
            "content": int.from_bytes(hasher.digest(sample.length, (sample.answers, pixels[:count])), signed=True),
        }
        entries.append(entry)

    entries[0]["questions"] = questions
    entries[0]["bare_questions"] = bare_questions
    return entries


def _loss_records(
    losses: Sequence[Loss], conversation: Conversation | None, pictures: list[Picture], row: int
) -> list[dict[str, Any]]:
    """The `losses` column. A loss is identified by the messages up to its answer, or if pre-tokenized, by its place."""
    if not losses:
        return []
    if not conversation:
        hashes = {loss.turn: hash64(ascii((row, loss.turn)).encode()) for loss in losses}
    else:
        hashes = {}
        pixels = [picture.pixels for picture in pictures]
        history = hash64(ascii(conversation.tools).encode())
        for turn, (message, shown) in enumerate(paired_with_media([*conversation.messages, NO_MESSAGE], pixels)):
            history = hash64(ascii((history, _words(message), shown)).encode())
            hashes[turn] = history
    return [{"answer": hashes[loss.turn], "tokens": loss.tokens, "is_whole": loss.is_whole} for loss in losses]


def _words(message: Message) -> tuple[str, list[Any]]:
    return text_of(message), [call["function"] for call in message.get("tool_calls", [])]


def _pretokenized_questions(sample: Sample, stop_ids: list[int]) -> list[int]:
    """The questions of a pre-tokenized row: a hash of its tokens up to each turn's end before its first answer."""
    prompt = sample.input_ids[: sample.answers[0][0]]
    ends = [position + 1 for position, token in enumerate(prompt) if token in stop_ids] or [len(prompt)]
    hashes = [0]
    for start, end in pairwise([0, *ends]):
        hashes.append(hash64(ascii((hashes[-1], prompt[start:end])).encode()))
    return hashes[1:]


def _storable(text: str) -> str:
    """Arrow refuses half of a surrogate pair."""
    return text.encode(errors="replace").decode()
