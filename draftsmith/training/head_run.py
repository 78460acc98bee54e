"""What one head does after each update: it logs, and validates and saves when that is due."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from draftsmith.errors import Diverged
from draftsmith.formats.folder import Scores
from draftsmith.formats.tensors import from_tensors, to_tensors
from draftsmith.heads.kinds import AnyHead
from draftsmith.progress import Say
from draftsmith.training.checkpoints import Progress
from draftsmith.training.faults import Watchdog
from draftsmith.training.folder import BY_PROMPT, RunFolder
from draftsmith.training.metrics import Trackers
from draftsmith.training.ranks import Ranks
from draftsmith.training.schedule import LearningRateClock, Update
from draftsmith.training.step import TrainStep, UpdateMetrics
from draftsmith.training.validation import Validator


@dataclass(kw_only=True)
class HeadRun:
    """One head in training, with all that is its own. `train` has one, and a sweep has several."""

    head: AnyHead
    step: TrainStep
    clock: LearningRateClock
    validator: Validator
    watchdog: Watchdog
    folder: RunFolder
    progress: Progress
    trackers: Trackers
    ranks: Ranks
    say: Say
    validate_every: int
    validate_first: bool  # a warm start is scored before it trains, and stays the best head until training matches it
    saved_step: int
    failure: Diverged | None = None

    @property
    def is_over(self) -> bool:
        return self.progress.ended or self.failure is not None

    def start(self) -> None:
        """Call this just before the head's first update in this process."""
        if self.validate_first:
            self._finish_step({"step": 0}, validate=True, save=False)
        self.clock.start()

    def record(self, update: Update, metrics: UpdateMetrics, timing: dict[str, Any], *, must_save: bool) -> None:
        """Count an update that has been made."""
        clock, progress, learning_rate = self.clock, self.progress, self.clock.learning_rate
        # Clocks differ from rank to rank, and all ranks must save together.
        now, unsaved_seconds = self.ranks.max(clock.seconds, clock.seconds - clock.saved_at)
        clock.advance(now)
        line: dict[str, Any] = {"step": progress.step, "epoch": update.epoch, "learning_rate": learning_rate}
        line |= self.watchdog.inspect(update, metrics) | timing
        validate = progress.step % self.validate_every == 0 or progress.ended
        self._finish_step(line, validate=validate, save=clock.save_is_due(unsaved_seconds) or must_save)
        if self.saved_step == progress.step:
            clock.saved_at = clock.seconds

    def save_unless_saved(self) -> None:
        if self.saved_step < self.progress.step and not self.failure:
            self._save(Scores(step=self.progress.step))

    def draw_curves(self) -> None:
        if self.ranks.is_main:
            with suppress(OSError):  # this also runs after a full disk has ended the run
                self.folder.draw()

    def _finish_step(self, line: dict[str, Any], *, validate: bool, save: bool) -> None:
        progress = self.progress
        scores, by_prompt = self._validate() if validate else (Scores(step=progress.step), None)
        if self.ranks.is_main:
            self.folder.log(line | scores.as_dict() | ({BY_PROMPT: by_prompt} if by_prompt else {}))
            self.trackers.log(line | scores.as_dict())
        if is_best := progress.is_beaten_by(scores):
            progress.best = self.folder.record.replace(**dict(scores))
        if save or is_best:
            self._save(scores)
        if validate and not progress.ended:
            self.draw_curves()

    def _validate(self) -> tuple[Scores, dict[str, Any]]:
        """Score the head that would be served, whose weights the export has rounded."""
        served = from_tensors(self.head.spec, self.folder.as_published(to_tensors(self.head)))
        return self.validator.score(served.to(self.ranks.device), self.progress.step, self.say)

    def _save(self, scores: Scores) -> None:
        optimizer = self.step.optimizer_state()
        self.ranks.on_main(lambda: self.folder.save(self.progress, to_tensors(self.head), optimizer, scores))
        self.saved_step = self.progress.step
