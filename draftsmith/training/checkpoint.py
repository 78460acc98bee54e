"""A run's checkpoints. Each is a head's folder in float32, with the optimizer's state and the run's progress beside it.

They hold only safetensors and JSON, and are the same under DDP and DeepSpeed and at any world size.
"""

import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from draftsmith.errors import UserError, first_line
from draftsmith.files import flush_to_disk, read_json, write_json
from draftsmith.formats.findings import require_importable
from draftsmith.formats.record import Record, Scores
from draftsmith.formats.tensors import read_tensors
from draftsmith.spec import HeadSpec
from draftsmith.tensor_files import write_tensors

FORMAT_VERSION = 1
STATE, OPTIMIZER = "checkpoint.json", "optimizer.safetensors"


class Progress(BaseModel):
    """There is no random state to keep: after the head's first weights, all follows from the seed and the step."""

    step: int = 0
    position: float = 0.0  # on the schedule; ahead of `step` if time is short
    seconds: float = 0.0
    ended: bool = False
    skipped: list[int] = []  # the steps whose loss was not finite
    best: Record | None = None  # of the best head so far
    tracker_run: str | None = None

    def is_beaten_by(self, scores: Scores) -> bool:
        """Acceptance can peak while the loss still falls, so the last head need not be the one to serve."""
        to_beat = self.best.validation.acceptance_length if self.best and self.best.validation else 0
        return scores.validation is not None and scores.validation.acceptance_length >= to_beat


@dataclass(frozen=True)
class Checkpoint:
    folder: Path

    def read_state(self) -> tuple[dict[str, Any], Progress]:
        """The run's identity, and how far it had got."""
        try:
            state = read_json(self.folder / STATE)
            if state["format_version"] > FORMAT_VERSION:
                raise UserError(f"{self.folder} was written by a newer draftsmith. Upgrade to resume it.")
            return state["identity"], Progress.model_validate(state["progress"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise self._damaged(error) from None

    def read_head(self, spec: HeadSpec) -> dict[str, Tensor]:
        tensors, findings = read_tensors(spec, self._read("model.safetensors"))
        require_importable(findings)
        return tensors

    def read_optimizer(self) -> dict[str, Tensor]:
        return self._read(OPTIMIZER)

    def _read(self, name: str) -> dict[str, Tensor]:
        try:
            return load_file(self.folder / name)
        except (OSError, SafetensorError) as error:
            raise self._damaged(error) from None

    def _damaged(self, error: Exception) -> UserError:
        return UserError(f"{self.folder} is damaged: {first_line(error)}\nRemove it to resume from the one before.")


@dataclass(frozen=True)
class Checkpoints:
    folder: Path

    def steps(self) -> list[int]:
        return sorted(int(p.name[5:]) for p in self.folder.glob("step-*") if re.fullmatch(r"step-\d{6,}", p.name))

    def __getitem__(self, step: int) -> Checkpoint:
        return Checkpoint(self.folder / f"step-{step:06}")

    def save(
        self,
        identity: dict[str, Any],
        progress: Progress,
        write_head: Callable[[Path], None],
        optimizer: dict[str, Tensor],
    ) -> None:
        """A checkpoint gets its name only when all of it is on the disk."""
        staged, state = (
            self.folder / ".partial",
            {"identity": identity, "progress": progress.model_dump(mode="json", exclude_none=True)},
        )
        try:
            write_head(staged)
            write_tensors(staged / OPTIMIZER, optimizer)
            write_json(staged / STATE, {"format_version": FORMAT_VERSION} | state)
            flush_to_disk(*staged.iterdir(), staged)
            staged.rename(self[progress.step].folder)
            flush_to_disk(self.folder)
        finally:
            self.tidy()

    def remove(self, steps: list[int]) -> None:
        for step in steps:
            self[step].folder.rename(self.folder / ".partial")
            self.tidy()

    def tidy(self) -> None:
        shutil.rmtree(self.folder / ".partial", ignore_errors=True)
