"""The rows on their way from a recipe's sources, through the verifier's answers, to their new form."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple, get_args

from draftsmith.data.chat.tokens import token_record
from draftsmith.data.media.reading import Media, opened_image, portable
from draftsmith.data.prompts import PromptRow, fetch_media, read_prompt_row
from draftsmith.data.read.rows import BadRow, Numbering, Row
from draftsmith.data.shapes.conversation import Conversation, Message, says_something, text_of
from draftsmith.data.shapes.parsing import parse_answer
from draftsmith.data.shapes.standard import NOTES
from draftsmith.data.shapes.writing import openai_message, openai_row
from draftsmith.data.sources import Source
from draftsmith.engine.chat import Written
from draftsmith.files import digest
from draftsmith.recipe.schema import Column
from draftsmith.regeneration.output import ROW_DIGEST
from draftsmith.regeneration.store import AnswerStore

# All other columns of a row, such as an id or a category, pass through unchanged.
CONTENT_COLUMNS = {*get_args(Column), "conversation", "reasoning_content", "thinking"}


class Outcome(NamedTuple):
    number: int
    result: Row | BadRow
    tokens: int = 0  # that the verifier has written
    failed_key: str | None = None  # of the request that has failed, unless the fault is the row's own


class Rewrite:
    """One row, whose answers the verifier replaces turn by turn. Answers that are in the store are taken from there."""

    def __init__(self, prompt_row: PromptRow, store: AnswerStore, repeat: int = 0) -> None:
        original = prompt_row.conversation
        arguments = store.template.arguments | original.template_arguments
        self.conversation = replace(original, messages=list(original.messages), template_arguments=arguments)
        self.prompt_row = prompt_row
        self.store = store
        self.repeat = repeat
        self.waiting = prompt_row.request_turns  # the turns that have no new answer yet
        self.key = ""  # of the next request
        self.notes: dict[int, dict[str, Any]] = {}  # turn -> extra fields for its message in the output
        self.tokens = 0
        self.row_digest = self._digest_of_questions()
        self._take_stored_answers()

    @property
    def request(self) -> Conversation:
        return self.conversation.before(self.waiting[0])

    def accept(self, written: Written) -> None:
        """Take the verifier's answer to `request`. An answer that is of no use is not stored."""
        template = self.store.template
        answer = parse_answer(written.message)
        self.tokens += written.token_count
        words = text_of(answer) + answer.get("reasoning", "")
        for stop_token in template.stop_tokens:
            words = words.replace(stop_token, "")
        if not (words.strip() or _calls(answer)):
            raise BadRow("the verifier's answer is empty", f"message {self.waiting[0] + 1}")
        if max(written.token_ids or [0]) >= template.vocab_size:
            raise BadRow("the server has written a token that the verifier lacks", "it may run another model")
        stored = openai_message(answer, iter(()))
        if written.finish_reason == "length":
            stored["finish_reason"] = "length"
        if written.prompt_ids and written.token_ids:
            stored["tokens"] = token_record(answer, written.prompt_ids, written.token_ids, template)
        self.store.put(self.key, stored, written.token_count)
        self._place(stored)
        self._take_stored_answers()

    def new_answers(self) -> Row:
        """By turn, the messages that differ from the original row's."""
        answers = {}
        for turn, notes in self.notes.items():
            answers[turn] = openai_message(self.conversation.messages[turn], iter(())) | notes
        return {"answers": answers}

    def finished_row(self) -> Row:
        row = openai_row(self.conversation, map(portable, self.conversation.media))
        for turn, message in enumerate(row["messages"]):
            if message["role"] == "assistant":
                message |= self.notes.get(turn, {"weight": 0})
        return labels_of(self.prompt_row.fields) | row | self.conversation.constraints | {ROW_DIGEST: self.row_digest}

    def _digest_of_questions(self) -> str:
        """A digest of all that decides the row's new answers. It is the same for the row in its new form."""
        messages = self.conversation.messages
        answered = set(self.waiting)
        questions = []
        for turn, message in enumerate(messages):
            if turn not in answered:
                questions.append(message)
            elif turn + 1 < len(messages) and messages[turn + 1]["role"] == "tool":
                questions.append({"role": "assistant", "content": [], "calls": _calls(message)})
        key = self.store.key(replace(self.conversation, messages=questions), self.repeat)
        return digest(self.store.with_limit(key), self.waiting)

    def _take_stored_answers(self) -> None:
        while self.waiting:
            self.key = self.store.key(self.request, self.repeat)
            stored = self.store.get(self.key)
            if not stored:
                return
            self._place(stored)

    def _place(self, stored: Message) -> None:
        """Put an answer into the conversation, at the first turn that waits for one."""
        turn = self.waiting.pop(0)
        messages = self.conversation.messages
        answer = parse_answer(stored)
        # The old answer matters only if later messages may refer to it.
        old_answer_matters = turn < len(messages) - 1 and says_something(messages[turn])
        old = messages[turn] if old_answer_matters else answer
        if _calls(old) != _calls(answer):
            # The row's tool results belong to its old calls, so later turns must still see those calls.
            self.notes[turn] = {"weight": 0, "regenerated": stored}
            return
        if _calls(old):  # the same calls, but the tool results refer to the old ids
            answer = answer | {"tool_calls": old["tool_calls"]}
        messages[turn : turn + 1] = [answer]  # this appends it if the row ends with a question
        self.notes[turn] = {key: stored[key] for key in ("finish_reason", "tokens") if key in stored}


def labels_of(fields: Row) -> Row:
    """The columns that pass through to the output unchanged."""
    others = fields.keys() - CONTENT_COLUMNS - {*NOTES, ROW_DIGEST}
    return {key: value for key, value in fields.items() if key in others and isinstance(value, str | int | float)}


def _calls(message: Message) -> list[dict[str, Any]]:
    return [call["function"] for call in message.get("tool_calls", [])]


def check_header(image: Media) -> None:
    """Raise `BadRow` if the image cannot be opened. Its pixels are not decoded."""
    with opened_image(image):
        pass


class SourceRows:
    """The rows of some sources, numbered from 1 through all of them. `result_of` gives what is kept of a row."""

    def __init__(self, sources: list[Source], store: AnswerStore, result_of: Callable[[Rewrite], Row]) -> None:
        self.sources = sources
        self.store = store
        self.result_of = result_of
        self.numbering = Numbering(sources)
        self.repeats: dict[int, int] = {}  # number -> how many equal rows come before it

    def __len__(self) -> int:
        return self.numbering.total

    def interleaved(self, numbers: Iterable[int]) -> list[int]:
        """The numbers with the sources mixed evenly, so that the speed so far predicts the time that is left."""

        def share_of_its_source(number: int) -> float:
            source, row = self._locate(number)
            return row / len(source)

        return sorted(sorted(numbers), key=share_of_its_source)

    def fetch_media(self) -> None:
        for source in self.sources:
            fetch_media(source)

    def place(self, number: int) -> str:
        source, row = self._locate(number)
        return source.place(row)

    def labels(self, number: int) -> Row:
        source, row = self._locate(number)
        return labels_of(source[row])

    def begin(self, number: int, check_image: Callable[[Media], object] = check_header) -> Rewrite | Outcome:
        """The row, ready for its next request. A row that cannot be read has its outcome at once."""
        try:
            prompt_row = read_prompt_row(*self._locate(number), check_image)
            return Rewrite(prompt_row, self.store, self.repeats.get(number, 0))
        except BadRow as problem:
            return Outcome(number, problem.alone())

    def finish(self, number: int, rewrite: Rewrite, problem: BadRow | None = None) -> Outcome:
        try:
            if not problem:
                return Outcome(number, self.result_of(rewrite), rewrite.tokens)
            # The fault may be the row's own, so decode its images: one with a valid header may still be cut short.
            read_prompt_row(*self._locate(number))
        except BadRow as row_problem:
            return Outcome(number, row_problem.alone())
        return Outcome(number, problem.alone(), rewrite.tokens, rewrite.key)

    def _locate(self, number: int) -> tuple[Source, int]:
        part, row = self.numbering.locate(number - 1)
        return self.sources[part], row
