"""Before training, the verifier answers the sources that ask for it. The nodes share out the rows."""

import socket
from collections import ChainMap, Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock, Timeout
from transformers import PreTrainedConfig

from draftsmith.data.chat.template import Template
from draftsmith.data.corpus import Unanswered
from draftsmith.data.read.rows import BadRow
from draftsmith.data.report import causes
from draftsmith.devices import device_bytes
from draftsmith.engine.placement import Placement, place_server
from draftsmith.errors import UserError, counted
from draftsmith.files import digest
from draftsmith.progress import Meter
from draftsmith.recipe.schema import Recipe
from draftsmith.regeneration import cache
from draftsmith.regeneration.answering import Answering, has_vllm
from draftsmith.regeneration.journal import Journal
from draftsmith.regeneration.rows import EMPTY_ANSWER, SourceRows
from draftsmith.training.ranks import Ranks
from draftsmith.verifier.loading import parameter_count, weight_bytes

MAX_HOURS_IN_TRANSFORMERS = 2.0
ROWS_PER_EXCHANGE = 2000
INSTALL = "Install it with `pip install vllm`, or set engine.vllm or engine.urls."


class Task(NamedTuple):
    """What is left to answer of one source."""

    wanted: Unanswered
    rows: list[int]  # counted from 1
    journal: Journal | None  # only the first rank of a node has it


@dataclass(frozen=True, kw_only=True)
class OwnAnswers:
    recipe: Recipe
    config: PreTrainedConfig
    template: Template
    ranks: Ranks
    # Of a run that has begun, the name of each source's answers, or None where it trains on the given ones.
    earlier: Sequence[str | None] | None

    def __call__(self, wanted: list[Unanswered]) -> list[Path | None]:
        """For each training source, the file of the verifier's answers, or None to train on it as it is."""
        names = self._names(wanted)
        with ExitStack() as locks:
            journals = {name: self._open(name, locks) for name in sorted(set(filter(None, names)))}
            done = {name: self._exchange(journal) for name, journal in journals.items()}
            if self.earlier is None:
                pairs = list(zip(wanted, names, strict=True))
                tasks = {name: Task(one, self._todo(one, done[name]), journals[name]) for one, name in pairs if name}
                if (left := [task for task in tasks.values() if task.rows]) and not self._try_to_answer(left):
                    names = [None if name and tasks[name].rows else name for name in names]
                done = {name: self._exchange(journal) for name, journal in journals.items()}
                names = [name if name and done[name] else None for name in names]  # no row could be answered
            elif gone := [name for name in journals if not done[name]]:
                folder = cache.answers_file(gone[0]).parent
                raise UserError(f"This run trains on the verifier's answers in {folder}, which are gone. Restore them.")
        return [cache.answers_file(name, self.ranks.node) if name else None for name in names]

    def _names(self, wanted: list[Unanswered]) -> list[str | None]:
        if self.earlier is not None:
            return [*self.earlier, *[None] * len(wanted)][: len(wanted)]
        if not any(one.is_wanted for one in wanted):
            return [None] * len(wanted)
        key = self.ranks.on_main(lambda: cache.answers_key(self.recipe, self.config, self.template))
        return [cache.answers_name(one.source, key) if one.is_wanted else None for one in wanted]

    def _open(self, name: str, locks: ExitStack) -> Journal | None:
        """On the first rank of each node. Another run that is writing the same answers is waited for."""
        journal = Journal(cache.answers_file(name, self.ranks.node))

        def lock() -> None:
            with suppress(OSError):  # a complete cache may be read-only
                journal.path.parent.mkdir(parents=True, exist_ok=True)
                own = FileLock(journal.path.with_suffix(".lock"))
                try:
                    locks.enter_context(own.acquire(blocking=False))
                except Timeout:
                    self.ranks.say(f"Waiting for another run, which is writing the answers in {journal.path.parent}")
                    locks.enter_context(own.acquire())

        self.ranks.on_main(lock)  # node 0 goes first, or two jobs could each hold a lock that the other waits for
        if not self.ranks.is_first_on_node:
            return None
        if not self.ranks.is_main:
            lock()
        journal.read_earlier()
        return journal

    def _exchange(self, journal: Journal | None) -> set[int]:
        """Give every node the rows that any node has, and return their numbers.

        Nodes disagree if a job was killed and then finished on fewer of them. The first node's answer then holds.
        """
        is_alone = self.ranks.nodes == 1
        own = {n: "" if is_alone else digest(journal.read(n)) for n in journal.offsets} if journal else None
        by_node = [digests for digests in self.ranks.gather(own) if digests is not None]
        agreed = dict(ChainMap(*by_node))
        differing = sorted(n for n, wanted in agreed.items() if any(other.get(n) != wanted for other in by_node))
        for start in range(0, len(differing), ROWS_PER_EXCHANGE):
            numbers = differing[start : start + ROWS_PER_EXCHANGE]
            right = {n: journal.read(n) for n in numbers if journal and own and own.get(n) == agreed[n]}
            for number, row in ChainMap(*self.ranks.gather(right)).items():
                if journal and number not in right:
                    journal.add(number, row)
        self.ranks.gather(None)  # a node's other ranks must not read the file before it is whole
        return set(agreed)

    def _todo(self, wanted: Unanswered, done: set[int]) -> list[int]:
        """If all the rows that are left are unreadable, no engine has to start."""
        numbers = [row + 1 for row in wanted.rows() if row + 1 not in done]
        share = self.recipe.data.max_bad_share
        return numbers if self.ranks.on_main(lambda: wanted.has_readable([n - 1 for n in numbers], share)) else []

    def _try_to_answer(self, tasks: list[Task]) -> bool:
        """False if the run is to go on with the given answers."""
        recipe, ranks, count = self.recipe, self.ranks, sum(len(task.rows) for task in tasks)
        decoding = cache.training_decoding(recipe, self.config, self.template)
        needed = [task.wanted.source.name for task in tasks if task.wanted.is_needed]
        in_vllm = not ranks.any(not has_vllm(recipe.engine))
        if not in_vllm and (problem := self._why_too_slow(count, decoding.max_tokens)):
            if needed:
                raise UserError(f"{needed[0]} has rows without an answer. {problem}\n{INSTALL}")
            ranks.say(f"Warning: {problem} So this run trains on the answers that the data has.")
            ranks.say(f"  By published results, other models' answers cost about a tenth of the acceptance. {INSTALL}")
            return False

        how = f"at temperature {decoding.temperature}, with up to {decoding.max_tokens:,} tokens each"
        ranks.say(f"The verifier answers {counted(count, 'row')} first, {how}. Later runs reuse the answers.")
        answering = Answering(
            recipe=recipe,
            config=self.config,
            template=self.template,
            decoding=decoding,
            in_vllm=in_vllm,
            log=cache.answers_file("").with_name(f"vllm-{socket.gethostname()}-{ranks.node}.log"),
            say=ranks.say,
            placement=server_placement(recipe, self.config, ranks) if in_vllm and not recipe.engine.urls else None,
            patience=recipe.engine.retry_seconds,
        )
        try:
            ranks.on_each_node(lambda: self._answer_own_share(answering, tasks))
        except UserError as error:
            if needed or any(task.wanted.source.settings.regenerate is True for task in tasks):
                raise
            ranks.say(f"Warning: the verifier cannot answer the rows without an answer, so they are left out.\n{error}")
            return False
        return True

    def _why_too_slow(self, rows: int, max_tokens: int) -> str | None:
        parameters = parameter_count(self.recipe.verifier, self.config)
        hours = cache.hours_in_transformers(rows, max_tokens, parameters, self.ranks.device) / self.ranks.nodes
        if hours <= MAX_HOURS_IN_TRANSFORMERS:
            return None
        return f"vLLM is not installed, and transformers would take an estimated {hours:,.0f} hours for {rows:,} rows."

    def _answer_own_share(self, answering: Answering, tasks: list[Task]) -> None:
        ranks, data = self.ranks, self.recipe.data
        rows = SourceRows([task.wanted.source for task in tasks], data.chat_template_kwargs)
        numbers = [start + row for start, task in zip(rows.numbering.starts, tasks, strict=True) for row in task.rows]
        if not (numbers := numbers[ranks.node :: ranks.nodes]):
            return

        def store(number: int, outcome: dict[str, Any]) -> None:
            source, row = rows.numbering.locate(number - 1)
            if journal := tasks[source].journal:
                journal.add(row + 1, outcome)

        failed, done = dict[int, BadRow](), 0
        with answering.outcomes(rows, numbers) as batches:
            meter = Meter("row", len(numbers), work=len(numbers), unit="rows", say=ranks.say)
            for batch in batches:
                for number, outcome, was_read in batch:
                    if not isinstance(outcome, BadRow):
                        store(number, {"answers": outcome.new_answers()})
                    elif was_read:
                        failed[number] = outcome
                done += len(batch)
                meter.advance(done, len(batch), f"{len(failed):,} failed")
        if not failed:
            return

        counts = Counter(problem.reason for problem in failed.values())
        examples = {failed[n].reason: f"{rows.place(n)}: {failed[n]}" for n in sorted(failed, reverse=True)}
        summary = f"The verifier has not answered {counted(len(failed), 'row')}:\n{causes(counts, examples)}"
        if len(failed) - counts[EMPTY_ANSWER] > data.max_bad_share * len(rows) / ranks.nodes:
            mend = "The same command tries them again, and a higher data.max_bad_share goes on without them."
            raise UserError(f"{summary}\n{mend}")
        for number, problem in failed.items():
            store(number, {"failed": str(problem)})
        ranks.say(f"{summary}\nThose rows stay as they are.")


def server_placement(
    recipe: Recipe, config: PreTrainedConfig, ranks: Ranks, *, while_training: bool = False
) -> Placement:
    """The place of the vLLM that a node starts."""
    return place_server(
        weight_bytes=weight_bytes(recipe.verifier, config) if ranks.device.type == "cuda" else 0,
        gpus=torch.cuda.device_count() if ranks.device.type == "cuda" else 0,
        gpu_bytes=device_bytes(ranks.device),
        given=recipe.engine.args,
        trainers=ranks.on_node * while_training,
    )
