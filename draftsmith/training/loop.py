"""The training loop, to be read from `fit` down."""

import signal
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from itertools import islice
from typing import Any

import torch

from draftsmith.devices import out_of_memory, peak_memory_gb
from draftsmith.errors import Stopped
from draftsmith.formats.record import Scores
from draftsmith.formats.tensors import from_tensors, to_tensors
from draftsmith.training.assembly import announce, assemble, describe_launch
from draftsmith.training.batches import Batch, load_batches
from draftsmith.training.checkpoint import Progress
from draftsmith.training.clocks import Pace, Stopwatch
from draftsmith.training.faults import PACK_TOO_LARGE, StopRequest, report_fallbacks
from draftsmith.training.output import RunFolder
from draftsmith.training.setup import Setup
from draftsmith.training.supply import Supply
from draftsmith.training.tracking import Trackers, tracking
from draftsmith.training.validation import plan_validations, replay_tokens, score_all
from draftsmith.training.watchdog import Watchdog


class Job:
    def __init__(self, setup: Setup, folder: RunFolder, progress: Progress) -> None:
        self.setup, self.folder, self.progress = setup, folder, progress
        self.recipe, self.ranks, self.say = setup.recipe, setup.ranks, setup.display.say
        self.updates = [] if progress.ended else setup.timetable.updates[progress.step :]
        self.saved_step = progress.step

        self.validations = plan_validations(setup)
        packs = [number for update in self.updates for number in update.packs]
        self.supply = Supply(setup, packs, replay_tokens(self.validations))
        for validation in self.validations:
            validation.record(self.supply)
        self.head, self.engine = assemble(setup, self.supply, folder, progress)
        launch = describe_launch(setup, self.supply, self.engine)
        self.ranks.on_main(lambda: folder.begin(launch, progress))
        announce(setup, launch)

    def fit(self, started: float) -> None:
        """`started` is when this process began the run, by `time.monotonic`."""
        setup, progress, ranks, timetable = self.setup, self.progress, self.ranks, self.setup.timetable
        total, watch = len(timetable.updates), Stopwatch(ranks.device)
        order = [n for u in self.updates for n in timetable.share(u.packs, self.engine.slots, ranks.rank, ranks.size)]
        progress.tracker_run = progress.tracker_run or uuid.uuid4().hex[:12]
        with ExitStack() as stack:
            stack.callback(self._draw)
            self.trackers: Trackers = stack.enter_context(tracking(setup, progress.tracker_run))
            batches = stack.enter_context(closing(load_batches(setup, self.supply, order, watch)))
            stop = stack.enter_context(StopRequest())
            if setup.start.tensors and not progress.step:
                self._conclude_step({"step": 0}, validate=True, save=False)
            meter = stack.enter_context(setup.display.progress(total, sum(update.tokens for update in self.updates)))
            pace, watchdog = Pace(self.recipe.train, total, progress, started), Watchdog(setup, progress)

            for update in self.updates:
                watch.restart()
                rate = pace.learning_rate
                with out_of_memory(f"training, at step {progress.step + 1}", PACK_TOO_LARGE):
                    metrics = self.engine.update(self._next_packs(batches, stop), update.chains, rate)
                watch.lap("head")
                # Clocks and signals differ from rank to rank, and all ranks must save and stop together.
                signalled, now, unsaved, memory = ranks.most(
                    stop.signal, pace.seconds, pace.seconds - pace.saved_at, peak_memory_gb(ranks.device)
                )
                pace.advance(now)
                report_fallbacks([*self.supply.fast_paths, self.engine.objective.compiled_step], ranks, self.say)

                step = progress.step
                speed = meter.advance(step, update.tokens, metrics.loss, pace.seconds_left)
                line = {"step": step, "epoch": update.epoch, "learning_rate": rate} | watchdog.judge(update, metrics)
                line |= {"tokens_per_second": speed, "peak_memory_gb": memory, "seconds": watch.read()}
                validate = step % self.recipe.validation.every == 0 or progress.ended
                self._conclude_step(line, validate, save=pace.save_is_due(unsaved) or bool(signalled))
                pace.saved_at = pace.seconds if self.saved_step == step else pace.saved_at
                if progress.ended:
                    break
                if signalled:
                    self._stop(int(signalled))
        if progress.step < total:
            self.say(f"train.max_hours has ended the run after {progress.step:,} of {total:,} updates")

    def _next_packs(self, batches: Iterator[Batch], stop: StopRequest) -> Iterator[Batch]:
        for batch in islice(batches, self.engine.slots):
            # The launcher of a single process kills it 5 seconds after a signal, so it gives up the update in hand.
            if stop.signal and self.ranks.size == 1:
                if self.saved_step < self.progress.step:
                    self._save(Scores(step=self.progress.step))
                self._stop(stop.signal)
            yield batch

    def _conclude_step(self, line: dict[str, Any], validate: bool, save: bool) -> None:
        progress = self.progress
        scores = self._validate() if validate else Scores(step=progress.step)
        if self.ranks.is_main:
            self.folder.log(line | scores.as_dict())
            self.trackers.log(line | scores.as_dict())
        if is_best := progress.is_beaten_by(scores):
            progress.best = self.ranks.on_main(lambda: self.folder.record(scores))
        if save or is_best:
            self._save(scores)
        if validate and not progress.ended:
            self._draw()

    def _validate(self) -> Scores:
        # What is scored is what would be served: the weights as the export rounds them.
        served = from_tensors(self.head.spec, to_tensors(self.head, self.folder.export_dtype)).to(self.ranks.device)
        return score_all(self.validations, served, self.supply, self.progress.step)

    def _save(self, scores: Scores) -> None:
        optimizer = self.engine.optimizer_state()
        self.ranks.on_main(
            lambda: self.folder.save(self.progress, to_tensors(self.head, torch.float32), optimizer, scores)
        )
        self.saved_step = self.progress.step

    def _stop(self, number: int) -> None:
        name = signal.Signals(number).name
        self.say(f"{name}: stopped at step {self.progress.step}. The same command resumes there.")
        self.ranks.accelerator.end_training()
        raise Stopped(number)

    def _draw(self) -> None:
        if self.ranks.is_main:
            with suppress(OSError):  # this also runs after a full disk has ended the run
                self.folder.draw()
