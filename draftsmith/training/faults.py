"""What can go wrong in a run: a loss that is not finite, a signal, a dead rank, a failed fast path."""

import re
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

from draftsmith.batch.fast_paths import FastPath
from draftsmith.data.corpus import Corpus
from draftsmith.errors import Diverged, UserError
from draftsmith.progress import Log
from draftsmith.runs.checkpoints import Progress
from draftsmith.training.ranks import Ranks
from draftsmith.training.schedule import Update, UpdatePlan
from draftsmith.training.step import UpdateMetrics

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
PACK_TOO_LARGE = (
    "Lower train.pack_tokens and data.max_length, or train.ttt_steps or head.layers; for "
    "images, verifier.mm_processor_kwargs.max_pixels. On several GPUs, verifier.shard=true frees memory too."
)
ECHO_SECONDS = 1.0  # a second SIGINT this soon is only the launcher passing on the terminal's Ctrl-C

# The run stops once it has skipped MAX_SKIPS of its last SKIP_WINDOW updates.
MAX_SKIPS = 3
SKIP_WINDOW = 10

# Agreement is the share of the data's answer tokens that the verifier would have written itself.
AGREEMENT_TOKENS = 2000  # it is reported once, after this many answer tokens
LOW_AGREEMENT = 0.75


class Watchdog:
    """Looks at every update for a loss that is not finite, and for data that is unlike the verifier's own writing."""

    def __init__(self, plan: UpdatePlan, corpus: Corpus, progress: Progress, log: Log) -> None:
        self.plan = plan
        self.corpus = corpus
        self.progress = progress
        self.log = log
        self.checks_data = True
        self.agreeing = 0.0
        self.compared = 0

    def inspect(self, update: Update, metrics: UpdateMetrics) -> dict[str, Any]:
        """Warn of a fault, or stop the run for it. Returns the update's fields for metrics.jsonl."""
        line = {name: value for name, value in vars(metrics).items() if name != "non_finite_samples"}
        if self.checks_data and self.compared < AGREEMENT_TOKENS:
            self.agreeing += metrics.agreement * update.chains
            self.compared += update.chains
            if self.compared >= AGREEMENT_TOKENS or self.progress.ended:
                self._report_agreement(self.agreeing / self.compared)
        if metrics.skipped:
            line["skipped"] = self._report_skip(update, metrics)
        return line

    def _report_agreement(self, share: float) -> None:
        self.log(f"{share:.0%} of the data's answer tokens are what the verifier would have written greedily")
        # The verifier's own answers can have a low share too, if they were sampled.
        is_regenerated = all(source.answers for source in self.corpus.training_sources)
        if share < LOW_AGREEMENT and not is_regenerated:
            self.log("  A head is accepted more often if it learns from the verifier's own answers.")
            self.log("  With `regenerate: true` on a source, the verifier writes them first.")

    def _report_skip(self, update: Update, metrics: UpdateMetrics) -> list[str]:
        """Record and report a skipped update. Returns the rows that may have caused it."""
        step = self.progress.step
        self.progress.skipped.append(step)

        samples = metrics.non_finite_samples
        if not samples:
            samples = [sample for pack in update.packs for sample in self.plan.samples_of(pack)]
        rows = list(dict.fromkeys(map(self.corpus.place, samples)))
        named_rows = ", ".join(rows[:5])
        if len(rows) > 5:
            named_rows += f" and {len(rows) - 5:,} more"
        quantity = "loss" if metrics.non_finite_samples else "gradient"
        fault = f"The {quantity} is not finite at step {step}, on {named_rows}."

        recent = len([earlier for earlier in self.progress.skipped if earlier > step - SKIP_WINDOW])
        if recent >= min(MAX_SKIPS, len(self.plan.updates)):
            raise Diverged(
                f"{fault}\nThe run stops: it has skipped {recent} of its last {min(step, SKIP_WINDOW)} updates. "
                "Lower train.learning_rate, or remove those rows; a float16 verifier may need verifier.dtype=bfloat16. "
                "Any of these makes a new run: give it another output_dir, and a checkpoint in head.init_from."
            )
        self.log(f"Warning: {fault} The update is skipped.")
        return rows


class StopRequest:
    """Notes SIGTERM and Ctrl-C, for the loop to act on when it can save. A second Ctrl-C does not wait."""

    def __init__(self, on_signal: Callable[[], None] = lambda: None) -> None:
        self.signal = 0  # the number of the first signal, or 0 if none has arrived
        self._first_at = 0.0
        self._on_signal = on_signal

    def __enter__(self) -> "StopRequest":
        self._previous_handlers = {}
        if threading.current_thread() is threading.main_thread():  # Python lets no other thread set a handler
            for number in STOP_SIGNALS:
                self._previous_handlers[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if not self.signal:
            self._first_at = time.monotonic()
            self.signal = number
            self._on_signal()
        elif number == signal.SIGINT and time.monotonic() - self._first_at > ECHO_SECONDS:
            raise KeyboardInterrupt


@contextmanager
def lost_ranks() -> Iterator[None]:
    """When a rank dies, the others end with one line, because their tracebacks would bury its error."""
    try:
        yield
    except RuntimeError as error:
        if re.search("Connection (closed|reset) by peer|Broken pipe", str(error)):
            raise UserError("Another rank has ended, so this one does too. Its error says why.") from None
        raise


def report_fast_paths(paths: Sequence[FastPath], ranks: Ranks) -> None:
    """Log which fast paths have been turned off since the last call, and why. Every rank must call this."""
    report_faults(paths, ranks)
    names_by_obstacle = defaultdict(list)
    for name, where, obstacle in _newly_off([path for path in paths if not path.fault], ranks):
        names_by_obstacle[obstacle].append(name + where)
    for obstacle, names in names_by_obstacle.items():
        ranks.log(f"Fast paths that are off because {obstacle}: {', '.join(names)}")


def report_faults(paths: Sequence[FastPath], ranks: Ranks) -> None:
    """Log one line for each fast path that has failed since the last call. Every rank must call this."""
    for name, where, fault in _newly_off([path for path in paths if path.fault], ranks):
        ranks.log(f"Warning: {name} has failed{where}, so the run takes the slower plain path: {fault}")


def _newly_off(paths: Sequence[FastPath], ranks: Ranks) -> Iterator[tuple[str, str, str]]:
    """Yield (name, where, cause) for each unreported path that is off on some rank. `where` is empty for all ranks."""
    causes = {}
    for path in paths:
        if path.why_off and not path.reported:
            causes[path.name] = path.why_off
            path.reported = True
    by_rank = ranks.gather(causes)
    for name in dict.fromkeys(name for rank_causes in by_rank for name in rank_causes):
        affected = [rank for rank, rank_causes in enumerate(by_rank) if name in rank_causes]
        where = ""
        if len(affected) != ranks.size:
            where = f" on rank {', '.join(map(str, affected))}"
        yield name, where, by_rank[affected[0]][name]
