"""The training loop, in which one pass of the verifier feeds any number of heads. Read it from `fit` down."""

import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice

from draftsmith.batch.fast_paths import FastPath
from draftsmith.devices import out_of_memory, peak_memory_gb
from draftsmith.errors import Diverged, ServerLost, Stopped
from draftsmith.progress import Meter
from draftsmith.training.batches import BatchLoader, SharedBatch
from draftsmith.training.faults import PACK_TOO_LARGE, StopRequest, report_fast_paths
from draftsmith.training.head_run import HeadRun
from draftsmith.training.ranks import Ranks
from draftsmith.training.schedule import Update, UpdatePlan, per_rank


@dataclass(kw_only=True)
class Trainer:
    runs: list[HeadRun]
    plan: UpdatePlan
    loader: BatchLoader
    ranks: Ranks
    fast_paths: list[FastPath]

    def fit(self) -> None:
        """Heads that resume from different steps join the loop where their checkpoints are."""
        plan, ranks, total = self.plan, self.ranks, len(self.plan.updates)
        self.step = plan.first_step([run.progress for run in self.runs])
        updates, waiting = plan.updates[self.step :], [run for run in self.runs if not run.is_over]
        tokens = sum(update.tokens for update in updates)

        with ExitStack() as stack:
            for run in self.runs:
                stack.callback(run.draw_curves)
            batches = stack.enter_context(self.loader.load(*plan.visits(updates, ranks.rank, ranks.size)))
            stop = stack.enter_context(StopRequest(self.loader.source.stop_waiting))
            waiting, began = self._start_those_due(waiting, waited=0), time.monotonic()
            meter = Meter("step", total, work=tokens, unit="tokens", say=ranks.say, bar=ranks.is_main)
            stack.enter_context(meter)
            for update in updates:
                signalled = self._train_on(update, self._next_batches(batches, stop), stop, meter)
                if all(run.is_over for run in self.runs):
                    break
                if signalled:
                    self._stop(signalled)
                waiting = self._start_those_due(waiting, waited=time.monotonic() - began)
        for run in self.runs:
            if run.progress.step < total and not run.failure:
                run.say(f"train.max_hours has ended the run after {run.progress.step:,} of {total:,} updates")

    def _start_those_due(self, waiting: list[HeadRun], *, waited: float) -> list[HeadRun]:
        """Returns the runs that go on waiting. The seconds that a run has waited do not use up its time budget."""
        for run in waiting:
            if run.progress.step == self.step:
                run.clock.origin += waited
                run.start()
        return [run for run in waiting if run.progress.step > self.step]

    def _train_on(self, update: Update, batches: Iterator[SharedBatch], stop: StopRequest, meter: Meter) -> int:
        """Make one update of each head that is due. Returns any signal that a rank has got."""
        stopwatch, ranks = self.loader.stopwatch, self.ranks
        due = {n: run for n, run in enumerate(self.runs) if run.progress.step == self.step and not run.is_over}
        stopwatch.restart()
        with out_of_memory(f"training, at step {self.step + 1}", PACK_TOO_LARGE):
            for run in due.values():
                run.step.begin(update.chains, run.clock.learning_rate)
            for batch in batches:
                for number, run in due.items():
                    run.step.add(batch.for_head(number))
            results = [(run, run.step.finish()) for run in due.values()]
        stopwatch.lap("head")
        self.step += 1

        signalled, memory = ranks.max(stop.signal, peak_memory_gb(ranks.device))
        report_fast_paths(self.fast_paths, ranks)
        losses = ", ".join(f"{metrics.loss:.3f}" for _, metrics in results)
        seconds_left = max((run.clock.seconds_left for run in due.values()), default=float("inf"))
        meter.advance(self.step, update.tokens, f"loss {losses}", seconds_left)

        seconds = stopwatch.read()
        speed = update.tokens / sum(seconds.values())
        timing = {"tokens_per_second": speed, "peak_memory_gb": memory, "seconds": seconds}
        for run, metrics in results:
            try:
                run.record(update, metrics, timing, must_save=bool(signalled))
            except Diverged as error:  # one bad learning rate must not cost a sweep its other heads
                run.failure = Diverged(str(error))  # without the traceback, which would keep the verifier in memory
                run.trackers.finish(failed=True)
                if len(self.runs) > 1:
                    run.say("Warning: this head has diverged, and the others go on without it.")
        return int(signalled)

    def _next_batches(self, batches: Iterator[SharedBatch], stop: StopRequest) -> Iterator[SharedBatch]:
        """This rank's batches for one update."""
        try:
            for batch in islice(batches, per_rank(self.plan.packs_per_update, self.ranks.size)):
                # A single process gives up the update in hand, because its launcher kills it 5 seconds after a signal.
                if stop.signal and self.ranks.size == 1:
                    self._save_all()
                    self._stop(stop.signal)
                yield batch
        except ServerLost as error:
            self._save_all()
            raise ServerLost(f"{error}\nThe run has stopped at step {self.step}, and resumes there.") from None

    def _save_all(self) -> None:
        for run in self.runs:
            run.save_unless_saved()

    def _stop(self, number: int) -> None:
        self.ranks.say(f"{signal.Signals(number).name}: stopped at step {self.step}. The same command resumes there.")
        self.ranks.leave()
        raise Stopped(number)
