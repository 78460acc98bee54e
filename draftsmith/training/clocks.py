"""Where an update's time goes, and how much of a run's time is left."""

import time
from itertools import pairwise
from typing import Any

import torch

from draftsmith.recipe.schema import TrainSettings
from draftsmith.training.checkpoint import Progress
from draftsmith.training.optimizer import schedule

PHASES = ("data", "verifier", "head")


class Stopwatch:
    """On an accelerator it times by events in the device's own queue, so that it never makes the host wait."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.restart()

    def restart(self) -> None:
        self.marks: list[tuple[str, Any]] = []
        self.lap("")

    def lap(self, phase: str) -> None:
        """The time since the last lap was spent on `phase`."""
        if self.device.type == "cuda":
            self.marks.append((phase, torch.cuda.Event(enable_timing=True)))
            self.marks[-1][1].record()
        else:
            self.marks.append((phase, time.perf_counter()))

    def read(self) -> dict[str, float]:
        seconds, by_events = dict.fromkeys(PHASES, 0.0), self.device.type == "cuda"
        if by_events:
            self.marks[-1][1].synchronize()
        for (_, start), (phase, end) in pairwise(self.marks):
            seconds[phase] += start.elapsed_time(end) / 1000 if by_events else end - start
        return seconds


class Pace:
    """Moves a run along its schedule: by one update at a time, or faster where `train.max_hours` would run out."""

    def __init__(self, settings: TrainSettings, updates: int, progress: Progress, started: float) -> None:
        self.settings, self.updates, self.progress = settings, updates, progress
        self.origin = started - progress.seconds  # earlier starts of the run count too
        self.saved_at = self.moved_at = self.seconds

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.origin

    @property
    def seconds_left(self) -> float:
        return 3600 * (self.settings.max_hours or float("inf")) - self.moved_at

    @property
    def learning_rate(self) -> float:
        position = min(self.progress.position, self.updates - 1)
        return self.settings.learning_rate * schedule(position, self.updates, self.settings.warmup_share)

    def save_is_due(self, unsaved_seconds: float) -> bool:
        by_count = self.progress.step % self.settings.save_every == 0
        return by_count or unsaved_seconds >= 60 * self.settings.save_minutes or self.progress.ended

    def advance(self, now: float) -> None:
        """After an update. `now` is the `seconds` on which the ranks have agreed."""
        progress, took, left = self.progress, now - self.moved_at, self.seconds_left
        progress.step, progress.seconds, self.moved_at = progress.step + 1, now, now
        out_of_time = 2 * took > left  # for another such update
        progress.ended = out_of_time or progress.step == self.updates
        if not progress.ended:
            progress.position = max(progress.step, progress.position + (self.updates - progress.position) * took / left)
