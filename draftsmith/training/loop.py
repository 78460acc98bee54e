"""The training loop, to be read from `fit` down."""

import signal
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from itertools import islice
from typing import Any

import torch

from draftsmith.errors import Stopped
from draftsmith.formats.tensors import from_tensors, to_tensors
from draftsmith.head.loss import Objective
from draftsmith.head.model import Head
from draftsmith.head.start import ROWS_PER_DIMENSION, start_copying
from draftsmith.training.batches import Batch, empty_batch, first_states, load_batches
from draftsmith.training.checkpoint import Progress
from draftsmith.training.clocks import Pace, Stopwatch
from draftsmith.training.engine import Engine, choose_optimizer
from draftsmith.training.faults import StopRequest, out_of_memory
from draftsmith.training.output import RunFolder
from draftsmith.training.setup import Setup
from draftsmith.training.supply import Supply
from draftsmith.training.timetable import slots_for
from draftsmith.training.tracking import Trackers, peak_memory_gb, tracking
from draftsmith.training.validation import plan_validations, replay_tokens, score_all
from draftsmith.training.watchdog import Watchdog
from draftsmith.verifier.loading import compute_dtype

MEMORY_MEND = (
    "Lower train.pack_tokens, which is data.max_length unless it is set, or train.ttt_steps; for images, "
    "verifier.mm_processor_kwargs.max_pixels. On several GPUs, verifier.shard=true frees memory too."
)


class Job:
    def __init__(self, setup: Setup, folder: RunFolder, progress: Progress) -> None:
        self.setup, self.folder, self.progress = setup, folder, progress
        self.recipe, self.ranks, self.say = setup.recipe, setup.ranks, setup.display.say
        self.updates = [] if progress.ended else setup.timetable.updates[progress.step :]
        self.slots = slots_for(self.recipe.packs_per_update, self.ranks.size)
        self.saved_step = progress.step

        self.validations = plan_validations(setup)
        packs = [number for update in self.updates for number in update.packs]
        self.supply = Supply(setup, packs, replay_tokens(self.validations))
        for validation in self.validations:
            validation.record(self.supply)
        with out_of_memory("building the head", "Lower head.draft_vocab_size, or launch with train/zero2.yaml."):
            self.head = self._head()
            self.engine = self._engine()
        self._announce()

    def fit(self, started: float) -> None:
        """`started` is when this process began the run, by `time.monotonic`."""
        setup, progress, settings = self.setup, self.progress, self.recipe.train
        timetable, watch, rank, size = setup.timetable, Stopwatch(self.ranks.device), self.ranks.rank, self.ranks.size
        order = [n for update in self.updates for n in timetable.share(update.packs, self.slots, rank, size)]
        progress.tracker_run = progress.tracker_run or uuid.uuid4().hex[:12]
        with ExitStack() as stack:
            stack.callback(self._draw)
            self.trackers: Trackers = stack.enter_context(tracking(setup, progress.tracker_run))
            batches = stack.enter_context(closing(load_batches(setup, self.supply, order, watch)))
            stop = stack.enter_context(StopRequest())
            if setup.start.tensors and not progress.step:
                self._conclude_step({"step": 0}, validate=True, save=False)
            tokens = sum(update.tokens for update in self.updates)
            meter = stack.enter_context(setup.display.progress(len(timetable.updates), tokens))
            pace, watchdog = Pace(settings, len(timetable.updates), progress, started), Watchdog(setup, progress)

            for update in self.updates:
                watch.restart()
                rate = pace.learning_rate
                with out_of_memory(f"training, at step {progress.step + 1}", MEMORY_MEND):
                    metrics = self.engine.update(self._next_packs(batches, stop), update.chains, rate)
                watch.lap("head")
                signalled, now, unsaved, memory = self.ranks.most(
                    stop.signal, pace.seconds, pace.seconds - pace.saved_at, peak_memory_gb(self.ranks.device)
                )
                pace.advance(now)

                step = progress.step
                speed = meter.advance(step, update.tokens, metrics.loss, pace.seconds_left)
                line = {"step": step, "epoch": update.epoch, "learning_rate": rate} | watchdog.judge(update, metrics)
                line |= {"tokens_per_second": speed, "peak_memory_gb": memory, "seconds": watch.read()}
                due = step % settings.save_every == 0 or unsaved >= 60 * settings.save_minutes
                validate = step % self.recipe.validation.every == 0 or progress.ended
                self._conclude_step(line, validate, save=due or bool(signalled) or progress.ended)
                pace.saved_at = pace.seconds if self.saved_step == step else pace.saved_at
                if progress.ended:
                    break
                if signalled:
                    self._stop(int(signalled))
        if progress.step < len(timetable.updates):
            self.say(f"train.max_hours has ended the run after {progress.step:,} of {len(timetable.updates):,} updates")

    def _next_packs(self, batches: Iterator[Batch], stop: StopRequest) -> Iterator[Batch]:
        for batch in islice(batches, self.slots):
            # The launcher of a single process kills it 5 seconds after a signal, so it gives up the update in hand.
            if stop.signal and self.ranks.size == 1:
                if self.saved_step < self.progress.step:
                    self._save({"step": self.progress.step})
                self._stop(stop.signal)
            yield batch

    def _conclude_step(self, line: dict[str, Any], validate: bool, save: bool) -> None:
        progress, scores = self.progress, {"step": line["step"]} | (self._validate() if validate else {})
        if self.ranks.is_main:
            self.folder.log(line | scores)
            self.trackers.log(line | scores)
        # Acceptance can peak while the loss still falls, so the last head need not be the one to serve.
        to_beat = progress.best["validation"]["acceptance_length"] if progress.best else 0
        is_best = validate and scores["validation"]["acceptance_length"] >= to_beat
        if is_best:
            progress.best = scores | self.ranks.on_main(lambda: self.folder.record)
        if save or is_best:
            self._save(scores)
        if validate and not progress.ended:
            self._draw()

    def _validate(self) -> dict[str, Any]:
        # What is scored is what would be served: the weights as the export rounds them.
        served = from_tensors(self.head.spec, to_tensors(self.head, self.folder.export_dtype)).to(self.ranks.device)
        return score_all(self.validations, served, self.supply, self.progress.step)

    def _save(self, scores: dict[str, Any]) -> None:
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

    def _head(self) -> Head:
        setup, spec = self.setup, self.setup.start.spec
        torch.manual_seed(self.recipe.seed)
        if self.progress.step:
            checkpoint = self.folder.checkpoints[self.progress.step]
            self.say(f"Resuming from {checkpoint.folder}")
            head = from_tensors(spec, self.ranks.tensors_from_main(lambda: checkpoint.read_head(spec)))
        else:
            head = setup.start.build(setup.split, self.supply.ends)
            if self.recipe.head.start_copying and not setup.start.tensors:
                self.say("Fitting the head's first weights to the states of the first packs")
                rows = ROWS_PER_DIMENSION * spec.hidden_size
                start_copying(head, self.supply.ends, *first_states(setup, self.supply, rows))
        self.say("\n".join(setup.split.lines(head.draft_ids)))
        head.lm_head.requires_grad_(not self.recipe.train.freeze_output_head)
        return head.to(self.ranks.device)

    def _engine(self) -> Engine:
        ranks, settings, progress = self.ranks, self.recipe.train, self.progress
        objective = Objective(self.head, self.supply.ends.output_head, settings, compute_dtype(ranks.device))
        ranks.wait()
        engine = Engine(ranks, objective, settings, self.slots, empty_batch(self.setup, self.supply))
        if progress.step:
            moments = ranks.tensors_from_main(self.folder.checkpoints[progress.step].read_optimizer)
            engine.restore(moments, progress.step - len(progress.skipped))
        return engine

    def _announce(self) -> None:
        ranks, packs = self.ranks, self.recipe.packs_per_update
        launch = {
            "world_size": ranks.size,
            "device": ranks.device.type,
            "wrapper": None if isinstance(self.engine.module, Objective) else type(self.engine.module).__name__,
            "zero_stage": ranks.zero_stage,
            "verifier_shards": ranks.on_node if self.supply.is_sharded else 1,
            "optimizer": choose_optimizer(ranks, self.recipe.train),
        }
        ranks.on_main(lambda: self.folder.begin(launch, self.progress))
        wrapper = f" under {launch['wrapper']}" if launch["wrapper"] else ""
        self.say(
            f"Training with {launch['optimizer']} on {ranks.size} x {launch['device']}{wrapper}; "
            f"an update is {packs} x {self.recipe.pack_tokens:,} tokens at most"
        )
        if packs % ranks.size:
            self.say("Some ranks will idle. Make train.tokens_per_update a multiple of ranks x pack size.")
