"""Rows as prompts: a request is sent wherever a row has an answer or waits for one."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.pool import ThreadPool
from typing import Any

from datasets.utils import tqdm

from draftsmith.batch.packs import PromptBatch, Sample
from draftsmith.data.chat import harmony
from draftsmith.data.chat.samples import prompt_sample
from draftsmith.data.chat.template import Template
from draftsmith.data.grouping import QUESTION_ROLES, conversation_ids
from draftsmith.data.media.locations import is_remote
from draftsmith.data.media.reading import Media, Shape, load_image, shape_of
from draftsmith.data.media.video import opened_video
from draftsmith.data.read.rows import LEFT_OUT_ON_PURPOSE, BadRow
from draftsmith.data.shapes.conversation import Conversation, Message, paired_with_media, says_something
from draftsmith.data.shapes.messages import INSTRUCTION_ROLES
from draftsmith.data.shapes.parsing import parse_conversation
from draftsmith.data.sources import Source
from draftsmith.errors import UserError, counted
from draftsmith.files import digest
from draftsmith.recipe.schema import SourceSettings

MAX_PROMPT_ROWS = 10_000
PARALLEL_DOWNLOADS = 16
SHOWN_SKIPS = 5
NO_QUESTION = "no user message to answer"
# A batch holds at most this many tokens, padding and answers included, unless one prompt is longer.
BATCH_TOKENS = 16384


@dataclass(frozen=True)
class PromptRow:
    """A row of data, read as the requests that it would take to have the verifier write its answers."""

    conversation: Conversation
    fields: dict[str, Any]  # the row in the standard shape
    place: str
    repeated_turns: Collection[int] = ()  # those whose request and answer an earlier row has too
    conversation_id: int = 0  # equal for the rows of one conversation; only `read_prompts` sets it

    @property
    def category(self) -> str:
        category = self.fields.get("category")
        return "none" if category in (None, "") else str(category)

    @property
    def request_turns(self) -> list[int]:
        """For each request, how many messages it holds."""
        messages = self.conversation.messages
        turns = [turn for turn in (*self.conversation.answers, len(messages)) if turn not in self.repeated_turns]
        return [turn for turn in turns if _follows_a_question(messages, turn)]

    def request(self, replies: Sequence[str]) -> Conversation:
        """The request that follows the verifier's `replies`, which stand in where the row has no answer of its own."""
        request = self.conversation.before(self.request_turns[len(replies)])
        messages = list(request.messages)
        for turn, reply in zip(self.request_turns, replies, strict=False):
            if not says_something(messages[turn]):
                messages[turn] = {"role": "assistant", "content": [{"type": "text", "text": reply}]}
        return replace(request, messages=messages)


def _follows_a_question(messages: Sequence[Message], turn: int) -> bool:
    """An agent may put a reminder, as a system or developer message, between the question and its answer."""
    earlier_roles = (messages[number]["role"] for number in reversed(range(turn)))
    return next((role for role in earlier_roles if role not in INSTRUCTION_ROLES), None) in QUESTION_ROLES


def first_prompt(conversation: Conversation, shapes: Sequence[Shape], template: Template) -> Sample:
    prompt_row = PromptRow(conversation, {}, "")
    if not prompt_row.request_turns:
        raise BadRow(NO_QUESTION)
    return prompt_sample(prompt_row.request([]), shapes, template)


def answer_in_turns(
    prompt_rows: Sequence[PromptRow], reply: Callable[[dict[int, Conversation]], dict[int, str]]
) -> None:
    """Pass every row's next request to `reply`, by row number, until none is left. A row without a reply ends."""
    replies: dict[int, list[str]] = {number: [] for number in range(len(prompt_rows))}
    while True:
        requests = {}
        for number, earlier_replies in replies.items():
            if len(earlier_replies) < len(prompt_rows[number].request_turns):
                requests[number] = prompt_rows[number].request(earlier_replies)
        if not requests:
            return
        replies = {number: [*replies[number], text] for number, text in sorted(reply(requests).items())}


def read_prompt_row(source: Source, row: int, check_image: Callable[[Media], object] = load_image) -> PromptRow:
    """`check_image` raises `BadRow` for an image that cannot be used."""
    fields = source.checked(row, with_answers=False)
    prompt_row = PromptRow(parse_conversation(fields, source.media_access(row)), fields, source.place(row))
    for media in prompt_row.conversation.media:
        if media.kind == "video" and not media.frames:
            with opened_video(media):
                continue
        for image in media.frames or [media]:
            check_image(image)
    if not prompt_row.request_turns:
        raise BadRow(NO_QUESTION)
    return prompt_row


def fetch_media(source: Source) -> None:
    """Download the source's remote images and videos, many at a time. A failure shows when its row is read."""
    if not source.allowed_domains:
        return
    remote: dict[str, Media] = {}
    for row in range(len(source)):
        with suppress(BadRow):
            for media in parse_conversation(source[row], source.media_access(row)).media:
                for item in media.frames or [media]:
                    if is_remote(item.locations[0]):
                        remote[str(item.location)] = item
    if not remote:
        return

    def fetch(media: Media) -> None:
        with suppress(BadRow):
            media.open()

    with ThreadPool(PARALLEL_DOWNLOADS) as pool:
        downloads = pool.imap_unordered(fetch, remote.values())
        for _ in tqdm(downloads, total=len(remote), desc=f"Fetching the media of {source.name}"):
            pass


@dataclass(frozen=True)
class Prompts:
    rows: list[PromptRow]
    skipped: list[str]  # the place of each row that cannot be used, with the reason

    def all_unusable(self) -> UserError:
        first = f" The first is {self.skipped[0]}" if self.skipped else ""
        return UserError(f"None of the rows can be used as a prompt.{first}")


def read_prompts(
    settings: SourceSettings, allowed_domains: Sequence[str] = (), architectures: Sequence[str] | None = None
) -> Prompts:
    """The verifier's `architectures` decide which history vLLM gives a request that continues an earlier response."""
    rows = min(settings.rows or math.inf, MAX_PROMPT_ROWS + 1)
    uses_harmony = harmony.ARCHITECTURE in (architectures or ())
    first_rows = settings.model_copy(update={"rows": rows})
    source = Source(first_rows, allowed_domains=allowed_domains, uses_harmony=uses_harmony)
    if not 0 < len(source) <= MAX_PROMPT_ROWS:
        advice = "To take the first rows of a longer file, give it as '{path: FILE, rows: 500}'."
        raise UserError(f"{settings.path} must have between 1 and {MAX_PROMPT_ROWS:,} rows of prompts. {advice}")
    fetch_media(source)
    prompts = Prompts([], [])
    seen: set[str] = set()
    for row in range(len(source)):
        try:
            prompt_row = _without_repeats(read_prompt_row(source, row), seen)
            if prompt_row.request_turns:
                prompts.rows.append(prompt_row)
        except BadRow as problem:
            if problem.reason not in LEFT_OUT_ON_PURPOSE:
                text = str(problem).replace("data.allowed_media_domains", "--allowed-media-domains")
                prompts.skipped.append(f"{source.place(row)}: {text}")
    if not prompts.rows:
        raise prompts.all_unusable()
    if settings.prompts:
        prompts.skipped.extend(f"{name}: not a picture" for name in source.left_out)
    ids = conversation_ids([prompt_row.conversation for prompt_row in prompts.rows])
    grouped = [replace(prompt_row, conversation_id=key) for prompt_row, key in zip(prompts.rows, ids, strict=True)]
    return Prompts(grouped, prompts.skipped)


def _without_repeats(prompt_row: PromptRow, seen: set[str]) -> PromptRow:
    """Mark the requests that an earlier row has too, as the rows of a log repeat the history of their conversation.

    `seen` has the digests of the earlier rows' requests, and gains this row's.
    """
    conversation = prompt_row.conversation
    media_digests = (media.content_digest for media in conversation.media)
    history = digest(ascii((conversation.tools, conversation.template_arguments)))
    repeated = []
    for turn, (message, pictures) in enumerate(paired_with_media(conversation.messages, media_digests)):
        history = digest(history, ascii((message["role"], message["content"], message.get("tool_calls"), pictures)))
        if turn in conversation.answers and says_something(message):
            if history in seen:
                repeated.append(turn)
            seen.add(history)
    return replace(prompt_row, repeated_turns=repeated)


def skipped_note(skipped: Sequence[str]) -> str:
    lines = [f"Skipped {counted(len(skipped), 'row')} of the prompts:", *skipped[:SHOWN_SKIPS]]
    if len(skipped) > SHOWN_SKIPS:
        lines.append(f"and {len(skipped) - SHOWN_SKIPS:,} more")
    return "\n  ".join(lines)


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
    requests: dict[int, Conversation], template: Template, max_tokens: int
) -> tuple[Iterator[PromptBatch], dict[int, BadRow]]:
    """The batches, whose media are decoded one batch at a time, and the requests that the template cannot express."""
    prompts = {}
    problems = {}
    for key, request in requests.items():
        try:
            shapes = [shape_of(template.decode(media)) for media in request.media]
            prompts[key] = prompt_sample(request, shapes, template)
        except BadRow as problem:
            problems[key] = problem

    def batch_of(keys: list[int]) -> PromptBatch:
        decoded = (template.decode(media) for key in keys for media in requests[key].media)
        return PromptBatch(keys, [prompts[key] for key in keys], template.pixel_inputs(decoded))

    return map(batch_of, by_length(prompts, max_tokens)), problems
