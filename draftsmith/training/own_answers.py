"""Before training, the verifier answers the sources that ask for it. Whoever has room takes the next rows."""

import socket
from collections import ChainMap, Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout
from torch.distributed import Store
from transformers import PreTrainedConfig

from draftsmith.data.chat.template import Template
from draftsmith.data.corpus import TrainingSource
from draftsmith.data.prompts import unanswerable_rows
from draftsmith.data.read.rows import BadRow
from draftsmith.data.report import causes
from draftsmith.errors import UserError, counted
from draftsmith.files import digest
from draftsmith.recipe.schema import Recipe
from draftsmith.regeneration import cache
from draftsmith.regeneration.answering import Answering, has_vllm
from draftsmith.regeneration.journal import Journal
from draftsmith.regeneration.meter import AnswerMeter
from draftsmith.regeneration.rows import EMPTY_ANSWER, Rewrite, SourceRows
from draftsmith.runs.identity import another_run
from draftsmith.training.ranks import Ranks
from draftsmith.verifier.files import fingerprint
from draftsmith.verifier.loading import parameter_count

MAX_HOURS_IN_TRANSFORMERS = 2.0
ROWS_PER_EXCHANGE = 2000
ROWS_PER_CLAIM = 4
INSTALL = "Install it with `pip install vllm`, or set engine.vllm or engine.urls."


class Task(NamedTuple):
    """What is left to answer of one source."""

    wanted: TrainingSource
    rows: list[int]  # counted from 1
    file: Path  # of this node's answers


@dataclass(frozen=True)
class OwnAnswers:
    recipe: Recipe
    config: PreTrainedConfig
    template: Template
    ranks: Ranks

    def files(self, wanted: list[TrainingSource], earlier: Sequence[str | None] | None) -> list[Path | None]:
        """For each training source, the file of the verifier's answers, or None to train on it as it is.

        A run that has begun has the names of its `earlier` answers, and asks for no more.
        """
        if earlier is None:
            names = self._names(wanted)
        else:
            names = [*earlier, *[None] * len(wanted)][: len(wanted)]
            for source, name in zip(wanted, names, strict=True):
                if source.is_needed and not name:
                    raise another_run(self.recipe.output_dir, f"it had no answers to {source.source.name}")
        with ExitStack() as locks:
            journals = {name: self._open(name, locks) for name in sorted(set(filter(None, names)))}
            done = {name: self._exchange(journal) for name, journal in journals.items()}
            if earlier is None:
                tasks = {
                    name: Task(one, self._todo(one, done[name]), cache.answers_file(name, self.ranks.node))
                    for one, name in zip(wanted, names, strict=True)
                    if name
                }
                if (left := [task for task in tasks.values() if task.rows]) and not self._try_to_answer(left):
                    names = [None if name and tasks[name].rows else name for name in names]
                done = {name: self._exchange(journal) for name, journal in journals.items()}
                names = [name if name and done[name] else None for name in names]  # no row could be answered
            elif gone := [name for name in journals if not done[name]]:
                folder = cache.answers_file(gone[0]).parent
                raise UserError(f"This run trains on the verifier's answers in {folder}, which are gone. Restore them.")
        return [cache.answers_file(name, self.ranks.node) if name else None for name in names]

    def _names(self, wanted: list[TrainingSource]) -> list[str | None]:
        if not any(one.wants_answers for one in wanted):
            return [None] * len(wanted)
        of_weights = self.ranks.on_main(lambda: fingerprint(self.recipe.verifier, self.config))
        key = cache.answers_key(self.recipe, self.config, self.template, of_weights)
        return [cache.answers_name(one.source, key) if one.wants_answers else None for one in wanted]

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
                    self.ranks.log(f"Waiting for another run, which is writing the answers in {journal.path.parent}")
                    locks.enter_context(own.acquire())

        self.ranks.on_main(lock)  # node 0 goes first, or two jobs could each hold a lock that the other waits for
        if not self.ranks.is_first_on_node:
            return None
        if not self.ranks.is_main:
            lock()
        return journal

    def _exchange(self, journal: Journal | None) -> set[int]:
        """Give every node the rows that any node has, and return their numbers.

        Nodes disagree if a job was killed and then finished on fewer of them. The first node's answer then holds.
        """
        if journal:
            journal.catch_up()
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

    def _todo(self, wanted: TrainingSource, done: set[int]) -> list[int]:
        """The readable rows that have no answer yet. Each rank checks a part of them."""
        rows = [row for row in wanted.rows_to_answer() if row + 1 not in done]
        rank, size = self.ranks.rank, self.ranks.size
        own_rows = rows[len(rows) * rank // size : len(rows) * (rank + 1) // size]
        problems = dict(ChainMap(*self.ranks.on_each_rank(lambda: unanswerable_rows(wanted.source, own_rows))))
        wanted.refuse_broken_rows(problems, self.recipe.data.max_bad_share)
        return [row + 1 for row in rows if row not in problems]

    def _try_to_answer(self, tasks: list[Task]) -> bool:
        """False if the run is to go on with the given answers."""
        recipe, ranks, count = self.recipe, self.ranks, sum(len(task.rows) for task in tasks)
        decoding = cache.training_decoding(recipe, self.config, self.template)
        needed = [task.wanted.source.name for task in tasks if task.wanted.is_needed]
        in_vllm = not ranks.any(not has_vllm(recipe.engine))
        if not in_vllm and (problem := self._why_too_slow(count, decoding.max_tokens)):
            if needed:
                raise UserError(f"{needed[0]} has rows without an answer. {problem}\n{INSTALL}")
            ranks.log(f"Warning: {problem} So this run trains on the answers that the data has.")
            ranks.log(f"  By published results, other models' answers cost about a tenth of the acceptance. {INSTALL}")
            return False

        how = f"at temperature {decoding.temperature}, with up to {decoding.max_tokens:,} tokens each"
        ranks.log(f"The verifier answers {counted(count, 'row')} first, {how}. Later runs reuse the answers.")
        answering = Answering(
            recipe=recipe,
            config=self.config,
            template=self.template,
            decoding=decoding,
            in_vllm=in_vllm,
            device=ranks.device,
            log_file=cache.answers_file("").with_name(f"vllm-{socket.gethostname()}-{ranks.node}.log"),
            log=ranks.log,
            ranks_on_node=ranks.on_node,
            patience=recipe.engine.retry_seconds,
        )
        try:
            self._answer(answering, tasks)
        except UserError as error:
            if needed or any(task.wanted.source.settings.regenerate is True for task in tasks):
                raise
            ranks.log(f"Warning: the verifier cannot answer the rows without an answer, so they are left out.\n{error}")
            return False
        return True

    def _why_too_slow(self, rows: int, max_tokens: int) -> str | None:
        parameters = parameter_count(self.recipe.verifier, self.config)
        devices = self.ranks.nodes if self.ranks.device.type == "cpu" else self.ranks.size
        hours = cache.hours_in_transformers(rows, max_tokens, parameters, self.ranks.device) / devices
        if hours <= MAX_HOURS_IN_TRANSFORMERS:
            return None
        return f"vLLM is not installed, and transformers would take an estimated {hours:,.0f} hours for {rows:,} rows."

    def _answer(self, answering: Answering, tasks: list[Task]) -> None:
        """A node's first rank runs all of its servers. In transformers, each rank answers on its own device."""
        ranks, data = self.ranks, self.recipe.data
        rows = SourceRows([task.wanted.source for task in tasks], data.chat_template_kwargs, Rewrite.new_answers)
        starts = rows.numbering.starts
        numbers = rows.interleaved(start + row for start, task in zip(starts, tasks, strict=True) for row in task.rows)
        counters = ranks.new_counters()
        meter = AnswerMeter(len(numbers), ranks.log, totals=counters)

        def store(number: int, outcome: dict[str, Any]) -> None:
            source, row = rows.numbering.locate(number - 1)
            Journal(tasks[source].file).add(row + 1, outcome)

        own_failures: dict[int, BadRow] = {}
        own_error = None
        try:
            if ranks.is_first_on_node or not answering.in_vllm:
                with answering.outcomes(rows, _claimed(numbers, counters)) as batches:
                    for number, result, _, was_read in chain.from_iterable(meter.watch(batches)):
                        if not isinstance(result, BadRow):
                            store(number, result)
                        elif was_read:
                            own_failures[number] = result
        except UserError as error:
            own_error = error
            if ranks.nodes > 1:  # the other nodes may go on for hours
                print(f"Warning: node {ranks.node} answers no more rows. {error}", flush=True)
        errors = [error for error in ranks.gather(own_error) if error]
        if errors and counters.add("rows", 0) < len(numbers):
            raise errors[0]
        meter.finish()
        failed = dict(ChainMap(*ranks.gather(own_failures)))
        if not failed:
            return

        counts = Counter(problem.reason for problem in failed.values())
        examples = {failed[n].reason: f"{rows.place(n)}: {failed[n]}" for n in sorted(failed, reverse=True)}
        summary = f"The verifier has not answered {counted(len(failed), 'row')}:\n{causes(counts, examples)}"
        if len(failed) - counts[EMPTY_ANSWER] > data.max_bad_share * len(rows):
            mend = "The same command tries them again, and a higher data.max_bad_share goes on without them."
            raise UserError(f"{summary}\n{mend}")
        if ranks.is_main:
            for number, problem in failed.items():
                store(number, {"failed": str(problem)})
        ranks.log(f"{summary}\nThose rows stay as they are.")


def _claimed(numbers: list[int], counters: Store) -> Iterator[int]:
    """The rows that no other rank has taken yet."""
    while (end := counters.add("claimed", ROWS_PER_CLAIM)) < len(numbers) + ROWS_PER_CLAIM:
        yield from numbers[end - ROWS_PER_CLAIM : end]
