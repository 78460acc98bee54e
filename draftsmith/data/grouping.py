"""Which requests belong to one conversation, in whatever rows they lie.

A conversation is known by its first user message. But an opening that much of a source has, such as "Summarise the
document" or a worked example, tells nothing. There the conversation begins where they part, which may be in the
system prompt.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from draftsmith.data.media.reading import hash64
from draftsmith.data.shapes.conversation import Conversation, Message, media_count, paired_with_media

# An opening is too common to identify a conversation if it continues in more ways than both of these allow: a count,
# and a share of the source's conversations.
FORKS_OF_A_CONVERSATION = 3
COMMON_SHARE = 0.1
QUESTION_ROLES = ("user", "tool")
NO_MESSAGE: Message = {"content": []}


def question_hashes(conversation: Conversation, pixels: list[Any]) -> list[int]:
    """A hash of the first user message, and then one of all that is asked up to each turn.

    The assistant's messages are left out, because a log's history can differ from the verifier's own answers.
    """
    first = next((message for message in conversation.messages if message["role"] == "user"), NO_MESSAGE)
    hashes = [hash64(ascii((first["content"], pixels[: media_count(first)])).encode())]
    asked: list[Any] = [conversation.tools]
    for message, shown in paired_with_media(conversation.messages, pixels):
        if message["role"] != "assistant":
            asked += [message["content"], *shown]
        if message["role"] in QUESTION_ROLES:
            hashes.append(hash64(ascii((hashes[-1], asked)).encode()))
            asked = []
    return hashes


def bare_question_hashes(conversation: Conversation, pixels: list[Any]) -> list[int]:
    """The `question_hashes` of the conversation without its instructions: the system messages and the tools."""
    pairs = paired_with_media(conversation.messages, pixels)
    kept = [(message, shown) for message, shown in pairs if message["role"] in QUESTION_ROLES]
    bare = replace(conversation, messages=[message for message, _ in kept], tools=None)
    return question_hashes(bare, [picture for _, shown in kept for picture in shown])


def find_conversations(
    questions: np.ndarray, bare_questions: np.ndarray, row_of: np.ndarray, source_of: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each question, the hash that names its conversation, and whether it lies in a common opening.

    `questions` has the `question_hashes` of one row after another, and `bare_questions` their
    `bare_question_hashes`. The other two arrays have each question's row and source.
    """
    instructions_change = _has_changing_instructions(questions, bare_questions, row_of)
    questions = np.where(instructions_change, bare_questions, questions)
    follows_another = np.diff(row_of, prepend=-1) == 0
    before = np.roll(questions, 1)

    is_common = np.zeros(len(questions), bool)
    for source in np.unique(source_of):
        of_source = source_of == source
        steps = np.flatnonzero(of_source & follows_another)
        distinct_steps = steps[np.unique(questions[steps], return_index=True)[1]]
        openings, continuations = np.unique(before[distinct_steps], return_counts=True)
        conversations = len(np.unique(questions[of_source])) - len(openings)
        max_forks = max(FORKS_OF_A_CONVERSATION, COMMON_SHARE * conversations)
        is_common |= np.isin(questions, openings[continuations > max_forks])

    begins_a_conversation = ~follows_another | np.roll(is_common, 1)
    return questions[last_where(begins_a_conversation)], is_common


def _has_changing_instructions(questions: np.ndarray, bare_questions: np.ndarray, row_of: np.ndarray) -> np.ndarray:
    """Whether each question's opening has a system prompt or tools that change from one request to the next.

    An agent may put the time or retrieved text there, and each of its requests would seem to be another conversation.
    That shows where most of an opening's rows go on in a longer row, but only if the instructions are left out.
    """
    opening_of = questions[last_where(np.diff(row_of, prepend=-1) != 0)]
    ends_a_row = np.diff(row_of, append=-1) != 0
    goes_on = np.isin(questions, questions[~ends_a_row])
    goes_on_when_bare = np.isin(bare_questions, bare_questions[~ends_a_row])

    rows = _count_distinct(questions, opening_of, among=ends_a_row)
    changed = _count_distinct(bare_questions, opening_of, among=ends_a_row & goes_on_when_bare & ~goes_on)
    return 2 * changed > rows


def _count_distinct(values: np.ndarray, groups: np.ndarray, among: np.ndarray) -> np.ndarray:
    """For each index, how many different values its group has where `among` is true. No two groups share a value."""
    firsts = np.unique(values[among], return_index=True)[1]
    in_order = np.sort(groups[among][firsts])
    return in_order.searchsorted(groups, "right") - in_order.searchsorted(groups, "left")


def conversation_ids(rows: Sequence[Conversation]) -> list[int]:
    """For the rows of one source, a hash that is equal for those of one conversation."""
    questions: list[int] = []
    bare_questions: list[int] = []
    counts = []
    for row in rows:
        digests = [media.content_digest for media in row.media]
        hashes = question_hashes(row, digests)
        questions += hashes
        bare_questions += bare_question_hashes(row, digests)
        counts.append(len(hashes))
    row_of = np.repeat(np.arange(len(rows)), counts)
    source_of = np.zeros_like(row_of)
    conversation_of, _ = find_conversations(np.array(questions), np.array(bare_questions), row_of, source_of)
    last_questions = np.cumsum(counts) - 1
    return conversation_of[last_questions].tolist()


def last_where(mask: np.ndarray) -> np.ndarray:
    """For each index, the greatest index up to it at which the mask is true."""
    return np.maximum.accumulate(np.where(mask, np.arange(len(mask)), 0))
