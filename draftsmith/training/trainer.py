"""The training loop. Read it from `fit` down."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from draftsmith.batch.fast_paths import FastPath
from draftsmith.devices import out_of_memory, peak_memory_gb
from draftsmith.errors import ServerLost, Stopped
from draftsmith.formats.folder import Scores
from draftsmith.formats.tensors import from_tensors, to_tensors
from draftsmith.heads.kinds import AnyHead
from draftsmith.progress import Meter
from draftsmith.training.batches import Batch, BatchLoader
from draftsmith.training.checkpoints import Progress
from draftsmith.training.faults import PACK_TOO_LARGE, StopRequest, Watchdog, report_fallbacks
from draftsmith.training.folder import RunFolder
from draftsmith.training.metrics import Trackers
from draftsmith.training.ranks import Ranks
from draftsmith.training.schedule import LearningRateClock, Update, UpdatePlan
from draftsmith.training.step import TrainStep
from draftsmith.training.validation import Validator


@dataclass(kw_only=True)
class Trainer:
    head: AnyHead
    step: TrainStep
    plan: UpdatePlan
    loader: BatchLoader
    clock: LearningRateClock
    validator: Validator
    watchdog: Watchdog
    folder: RunFolder
    progress: Progress
    ranks: Ranks
    fast_paths: list[FastPath]
    validate_every: int
    validate_first: bool  # a warm start is scored before it trains, and stays the best head until training matches it

    def fit(self, trackers: Trackers) -> None:
        plan, progress, ranks = self.plan, self.progress, self.ranks
        self.trackers, self.saved_step = trackers, progress.step
        updates, total = plan.remaining(progress), len(plan.updates)
        shares = (plan.share(update.packs, self.step.packs_per_rank, ranks.rank, ranks.size) for update in updates)
        packs = [number for share in shares for number in share]
        epochs = [update.epoch for update in updates for _ in range(self.step.packs_per_rank)]
        tokens = sum(update.tokens for update in updates)

        with ExitStack() as stack:
            stack.callback(self._draw_curves)
            batches = stack.enter_context(self.loader.load(packs, epochs))
            stop = stack.enter_context(StopRequest(self.loader.source.stop_waiting))
            if self.validate_first:
                self._finish_step({"step": 0}, validate=True, save=False)
            meter = Meter("step", total, work=tokens, unit="tokens", say=ranks.say, bar=ranks.is_main)
            stack.enter_context(meter)
            self.clock.start()
            for update in updates:
                signalled = self._train_on(update, self._next_batches(batches, stop), stop, meter)
                if progress.ended:
                    break
                if signalled:
                    self._stop(signalled)
        if progress.step < total:
            ranks.say(f"train.max_hours has ended the run after {progress.step:,} of {total:,} updates")

    def _train_on(self, update: Update, batches: Iterator[Batch], stop: StopRequest, meter: Meter) -> int:
        """Make one update, log it, and validate and save if that is due. Returns any signal that a rank has got."""
        clock, stopwatch, progress, ranks = self.clock, self.loader.stopwatch, self.progress, self.ranks
        stopwatch.restart()
        learning_rate = clock.learning_rate
        with out_of_memory(f"training, at step {progress.step + 1}", PACK_TOO_LARGE):
            metrics = self.step.update(batches, update.chains, learning_rate)
        stopwatch.lap("head")

        # Clocks and signals differ from rank to rank, and all ranks must save and stop together.
        own = stop.signal, clock.seconds, clock.seconds - clock.saved_at, peak_memory_gb(ranks.device)
        signalled, now, unsaved_seconds, memory = ranks.max(*own)
        clock.advance(now)
        report_fallbacks(self.fast_paths, ranks)
        meter.advance(progress.step, update.tokens, f"loss {metrics.loss:.3f}", clock.seconds_left)

        seconds = stopwatch.read()
        line: dict[str, Any] = {"step": progress.step, "epoch": update.epoch, "learning_rate": learning_rate}
        line |= self.watchdog.inspect(update, metrics)
        line |= {
            "tokens_per_second": update.tokens / sum(seconds.values()),
            "peak_memory_gb": memory,
            "seconds": seconds,
        }
        validate = progress.step % self.validate_every == 0 or progress.ended
        self._finish_step(line, validate=validate, save=clock.save_is_due(unsaved_seconds) or bool(signalled))
        if self.saved_step == progress.step:
            clock.saved_at = clock.seconds
        return int(signalled)

    def _next_batches(self, batches: Iterator[Batch], stop: StopRequest) -> Iterator[Batch]:
        """This rank's batches for one update."""
        try:
            for batch in islice(batches, self.step.packs_per_rank):
                # A single process gives up the update in hand, because its launcher kills it 5 seconds after a signal.
                if stop.signal and self.ranks.size == 1:
                    self._save_unless_saved()
                    self._stop(stop.signal)
                yield batch
        except ServerLost as error:
            self._save_unless_saved()
            raise ServerLost(f"{error}\nThe run has stopped at step {self.progress.step}, and resumes there.") from None

    def _save_unless_saved(self) -> None:
        if self.saved_step < self.progress.step:
            self._save(Scores(step=self.progress.step))

    def _finish_step(self, line: dict[str, Any], *, validate: bool, save: bool) -> None:
        progress = self.progress
        scores = self._validate() if validate else Scores(step=progress.step)
        if self.ranks.is_main:
            self.folder.log(line | scores.as_dict())
            self.trackers.log(line | scores.as_dict())
        if is_best := progress.is_beaten_by(scores):
            progress.best = self.folder.record.replace(**dict(scores))
        if save or is_best:
            self._save(scores)
        if validate and not progress.ended:
            self._draw_curves()

    def _validate(self) -> Scores:
        """Score the head that would be served, whose weights the export has rounded."""
        served = from_tensors(self.head.spec, to_tensors(self.head, self.folder.export_dtype))
        return self.validator.score(served.to(self.ranks.device), self.progress.step)

    def _save(self, scores: Scores) -> None:
        optimizer = self.step.optimizer_state()
        self.ranks.on_main(lambda: self.folder.save(self.progress, to_tensors(self.head), optimizer, scores))
        self.saved_step = self.progress.step

    def _stop(self, number: int) -> None:
        name = signal.Signals(number).name
        self.ranks.say(f"{name}: stopped at step {self.progress.step}. The same command resumes there.")
        self.ranks.leave()
        raise Stopped(number)

    def _draw_curves(self) -> None:
        if self.ranks.is_main:
            with suppress(OSError):  # this also runs after a full disk has ended the run
                self.folder.draw()
