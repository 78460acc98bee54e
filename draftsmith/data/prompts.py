"""Rows as prompts: a request is sent wherever a row has an answer or waits for one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from draftsmith.data.conversation import Conversation, parse_conversation, says_something
from draftsmith.data.images import load_image
from draftsmith.data.rows import BadRow
from draftsmith.data.sources import Source
from draftsmith.errors import UserError
from draftsmith.recipe.schema import SourceSettings

MAX_PROMPT_ROWS = 10_000


@dataclass(frozen=True)
class Script:
    conversation: Conversation
    fields: dict[str, Any]  # the row in the standard shape
    place: str
    image_root: Path
    image_sizes: list[tuple[int, int]]

    @property
    def category(self) -> str:
        return str(self.fields.get("category") or "none")

    @property
    def asks(self) -> list[int]:
        """For each request, how many messages it holds."""
        messages = self.conversation.messages
        turns = (*self.conversation.answers, len(messages))
        return [turn for turn in turns if turn and messages[turn - 1]["role"] in ("user", "tool")]

    def request(self, replies: Sequence[str]) -> Conversation:
        """The request that follows the verifier's `replies`, which stand in where the row has no answer of its own."""
        request = self.conversation.before(self.asks[len(replies)])
        messages = list(request.messages)
        for turn, reply in zip(self.asks, replies, strict=False):
            if not says_something(messages[turn]):
                messages[turn] = {"role": "assistant", "content": [{"type": "text", "text": reply}]}
        return replace(request, messages=messages)


def play(scripts: Sequence[Script], reply: Callable[[dict[int, Conversation]], dict[int, str]]) -> None:
    """Have `reply` answer all scripts' requests, by number, a turn at a time. A script that gets no reply ends."""
    replies: dict[int, list[str]] = {number: [] for number in range(len(scripts))}
    while asked := {n: scripts[n].request(own) for n, own in replies.items() if len(own) < len(scripts[n].asks)}:
        replies = {number: [*replies[number], text] for number, text in sorted(reply(asked).items())}


def read_script(source: Source, row: int) -> Script:
    fields, root = source[row], source.image_root(row)
    conversation = parse_conversation(fields)
    sizes = [load_image(image, root).size for image in conversation.images]
    script = Script(conversation, fields, source.place(row), root, sizes)
    if not script.asks:
        raise BadRow("no user message to answer")
    return script


def read_scripts(path: str) -> list[Script]:
    """Every row must be usable, because a figure is only comparable on the very same prompts."""
    source = Source(SourceSettings(path=path, rows=MAX_PROMPT_ROWS + 1))
    if not 0 < len(source) <= MAX_PROMPT_ROWS:
        raise UserError(f"{path} must have between 1 and {MAX_PROMPT_ROWS:,} rows of prompts.")
    scripts = []
    for row in range(len(source)):
        try:
            scripts.append(read_script(source, row))
        except BadRow as problem:
            raise UserError(f"{source.place(row)}: {problem}") from None
    return scripts
