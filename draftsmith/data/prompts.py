"""Rows as prompts: a request is sent wherever a row has an answer or waits for one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from draftsmith.batch.packs import PromptBatch, Sample
from draftsmith.data.chat.conversation import Conversation, parse_conversation, says_something
from draftsmith.data.chat.media import load_image
from draftsmith.data.chat.template import Template
from draftsmith.data.chat.tokens import prompt_sample
from draftsmith.data.read.rows import BadRow
from draftsmith.data.read.sources import Source
from draftsmith.errors import UserError
from draftsmith.recipe.schema import SourceSettings

MAX_PROMPT_ROWS = 10_000
# A batch holds at most this many tokens, padding and answers included, unless one prompt is longer.
BATCH_TOKENS = 16384


@dataclass(frozen=True)
class PromptRow:
    """A row of data, read as the requests that it would take to have the verifier write its answers."""

    conversation: Conversation
    fields: dict[str, Any]  # the row in the standard shape
    place: str
    image_root: Path
    image_sizes: list[tuple[int, int]]

    @property
    def category(self) -> str:
        return str(self.fields.get("category") or "none")

    @property
    def request_turns(self) -> list[int]:
        """For each request, how many messages it holds."""
        messages = self.conversation.messages
        turns = (*self.conversation.answers, len(messages))
        return [turn for turn in turns if turn and messages[turn - 1]["role"] in ("user", "tool")]

    def request(self, replies: Sequence[str]) -> Conversation:
        """The request that follows the verifier's `replies`, which stand in where the row has no answer of its own."""
        request = self.conversation.before(self.request_turns[len(replies)])
        messages = list(request.messages)
        for turn, reply in zip(self.request_turns, replies, strict=False):
            if not says_something(messages[turn]):
                messages[turn] = {"role": "assistant", "content": [{"type": "text", "text": reply}]}
        return replace(request, messages=messages)


def answer_in_turns(
    prompt_rows: Sequence[PromptRow], reply: Callable[[dict[int, Conversation]], dict[int, str]]
) -> None:
    """Pass every row's next request to `reply`, by row number, until none is left. A row without a reply ends."""
    replies: dict[int, list[str]] = {number: [] for number in range(len(prompt_rows))}
    while asked := {
        n: prompt_rows[n].request(own) for n, own in replies.items() if len(own) < len(prompt_rows[n].request_turns)
    }:
        replies = {number: [*replies[number], text] for number, text in sorted(reply(asked).items())}


def read_prompt_row(source: Source, row: int) -> PromptRow:
    fields, root = source[row], source.image_root(row)
    conversation = parse_conversation(fields)
    sizes = [load_image(image, root).size for image in conversation.images]
    prompt_row = PromptRow(conversation, fields, source.place(row), root, sizes)
    if not prompt_row.request_turns:
        raise BadRow("no user message to answer")
    return prompt_row


def read_prompt_rows(path: str) -> list[PromptRow]:
    """Every row must be usable, because a figure is only comparable on the very same prompts."""
    source = Source(SourceSettings(path=path, rows=MAX_PROMPT_ROWS + 1))
    if not 0 < len(source) <= MAX_PROMPT_ROWS:
        raise UserError(f"{path} must have between 1 and {MAX_PROMPT_ROWS:,} rows of prompts.")
    prompt_rows = []
    for row in range(len(source)):
        try:
            prompt_rows.append(read_prompt_row(source, row))
        except BadRow as problem:
            raise UserError(f"{source.place(row)}: {problem}") from None
    return prompt_rows


def by_length(prompts: dict[int, Sample], max_tokens: int) -> Iterator[list[int]]:
    """The keys of `prompts`, in batches of similar length."""
    batch: list[int] = []
    for key in sorted(prompts, key=lambda key: len(prompts[key].input_ids)):
        if batch and (len(batch) + 1) * (len(prompts[key].input_ids) + max_tokens) > BATCH_TOKENS:
            yield batch
            batch = []
        batch.append(key)
    if batch:
        yield batch


def request_batches(
    requests: dict[int, tuple[PromptRow, Conversation]],
    template: Template,
    max_tokens: int,
    refuse: Callable[[int, BadRow], None],
) -> Iterator[PromptBatch]:
    """Images are decoded a batch at a time. `refuse` is called for a request that the template cannot express."""
    prompts = {}
    for key, (prompt_row, request) in requests.items():
        try:
            prompts[key] = prompt_sample(request, prompt_row.image_sizes, template)
        except BadRow as problem:
            refuse(key, problem)
    for keys in by_length(prompts, max_tokens):
        chosen = (requests[key] for key in keys)
        images = [load_image(image, row.image_root) for row, request in chosen for image in request.images]
        yield PromptBatch(keys, [prompts[key] for key in keys], template.pixel_inputs(images))
