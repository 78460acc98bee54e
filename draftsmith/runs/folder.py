"""What a run keeps in `output_dir`. Only rank 0 reads or writes it."""

import json
import platform
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
import torch

from draftsmith import __version__
from draftsmith.data.answers import answers_path
from draftsmith.data.corpus import Corpus
from draftsmith.data.split import NO_PROMPTS
from draftsmith.errors import UserError
from draftsmith.files import (
    FORMAT_VERSION,
    PRIVATE,
    content_digest,
    flush_to_disk,
    read_json,
    read_json_or_empty,
    refuse_to_overwrite,
    replacing,
    user_path,
    write_json,
)
from draftsmith.formats.convert import write_head
from draftsmith.formats.folder import Pairing
from draftsmith.formats.record import RECORD, Record, Scores, read_record
from draftsmith.formats.tensors import rounded, with_folded_gains
from draftsmith.heads.kinds import Spec
from draftsmith.progress import Log
from draftsmith.recipe.loading import recipe_yaml
from draftsmith.recipe.schema import Recipe
from draftsmith.recipe.secrets import without_keys
from draftsmith.runs.checkpoints import WEIGHTS, Checkpoint, Damaged, Progress, damage_to
from draftsmith.runs.identity import ANSWERS, TRAINED_PROMPTS, Identity, another_run
from draftsmith.runs.upgrade import read_identity
from draftsmith.verifier.commit import pin_record

LIBRARIES = ("torch", "transformers", "tokenizers", "accelerate", "deepspeed", "datasets")
METRICS = "metrics.jsonl"
PAGE = "report.html"
LOCK = ".lock"
UNFINISHED = "checkpoints/.partial"  # a checkpoint's name while it is being written or removed
BY_PROMPT = "validation_by_prompt"  # in metrics.jsonl, for `compare` to pair two runs' prompts
SAMPLED_BY_PROMPT = "sampled_validation_by_prompt"


def read_metrics(output_dir: Path) -> list[dict[str, Any]]:
    file = output_dir / METRICS
    lines = file.read_text().splitlines(keepends=True) if file.exists() else []
    # A kill can tear the last line, and a lost machine can leave zeros in place of the last few.
    return [json.loads(line) for line in lines if line.endswith("}\n") and "\0" not in line]


def earlier_identity(output_dir: Path) -> Identity | None:
    """The identity of the run in this folder, unless no run has left a checkpoint or a head there."""
    states = sorted(output_dir.glob("checkpoints/step-*/checkpoint.json"), reverse=True)
    if [state.parent.name for state in states] == ["step-000000"]:
        return None  # a warm start that has made no update gives way to any other run
    for state in states:
        with suppress(Damaged):
            identity, _ = Checkpoint(state.parent).read_state()
            return identity
    if (output_dir / "head").exists():
        return _identity_in_run_file(output_dir)
    return None


def trained_prompts(head: str, corpus: Corpus) -> np.ndarray:
    """The hashes of the prompts that the head in head.init_from was trained on, if it is still in its run's folder."""
    path = user_path(head).resolve()
    if not path.is_dir():
        return NO_PROMPTS
    for folder in (path, *path.parents[:2]):  # the path may be a run's folder, its head, or one of its checkpoints
        identity = _identity_in_run_file(folder)
        if identity:
            return identity.trained_prompts(folder, corpus)
    return NO_PROMPTS


def _identity_in_run_file(output_dir: Path) -> Identity | None:
    with suppress(ValueError, KeyError):
        return read_identity(read_json_or_empty(output_dir / "run.json"), output_dir / "run.json", output_dir)
    return None


def earlier_pin(output_dir: Path) -> dict[str, Any] | None:
    """The commit of the Hub's verifier that the run in this folder began with. That run must have begun."""
    return read_json_or_empty(output_dir / "run.json").get("verifier")


@dataclass(frozen=True, kw_only=True)
class RunFolder:
    path: Path
    identity: Identity
    spec: Spec
    pairing: Pairing
    record: Record  # without scores
    export_dtype: torch.dtype
    keep_checkpoints: int
    trained_prompts: np.ndarray

    @property
    def head(self) -> Path:
        return self.path / "head"

    @property
    def metrics(self) -> Path:
        return self.path / METRICS

    def checkpoint(self, step: int) -> Checkpoint:
        return Checkpoint(self.path / "checkpoints" / f"step-{step:06}")

    def saved_steps(self) -> list[int]:
        names = (path.name for path in self.path.glob("checkpoints/step-*"))
        return sorted(int(name.removeprefix("step-")) for name in names if re.fullmatch(r"step-\d{6,}", name))

    def earlier_run(self, log: Log) -> tuple[Progress, bool]:
        """How far an earlier start of this run has got, and whether it has finished. Another run is refused."""
        steps = self.saved_steps()
        has_head = (self.head / "config.json").exists()
        run_file = read_json_or_empty(self.path / "run.json")
        if steps == [0] or not (steps or has_head):
            self._refuse_the_users_files()
            return Progress(), False  # nothing has been learned here, so any settings may start afresh

        damaged: dict[int, Damaged] = {}
        if steps:
            identity, progress = self._newest_intact_checkpoint(steps, damaged).read_state()
        else:
            identity, progress = self._state_without_checkpoints()
        change = identity.difference(self.identity)
        if change:
            raise another_run(self.path, change)

        best_step = 0
        if progress.best and progress.best.step:
            best_step = progress.best.step
        # The checkpoint of `progress.step` has been verified above.
        has_best = best_step in steps and (best_step == progress.step or self._is_intact(best_step, damaged))
        for step, problem in damaged.items():
            new_place = self._set_aside(self.checkpoint(step).folder)
            log(f"{problem}. It has been moved to {new_place}.")

        finished = has_head and run_file.get("finished", False) and (progress.ended or not steps)
        damage = self._damage_to_head(run_file.get("digests", {})) if finished else None
        if damage:
            if not has_best:
                raise UserError(f"{self.head} is damaged: {damage}\nIts checkpoint is gone too, so restore the head.")
            new_place = self._set_aside(self.head)
            log(f"{self.head} is damaged: {damage}. It has been moved to {new_place}.")
            self._publish_best(progress)
            self.finish()
        return progress, finished

    def _newest_intact_checkpoint(self, steps: list[int], damaged: dict[int, Damaged]) -> Checkpoint:
        """The newer checkpoints that are passed over are added to `damaged`."""
        for step in reversed(steps):
            if self._is_intact(step, damaged):
                return self.checkpoint(step)
        raise UserError(f"{damaged[steps[-1]]}\nThe run has no whole checkpoint. Restore one, or start anew.")

    def _state_without_checkpoints(self) -> tuple[Identity, Progress]:
        """The identity and the progress of a run that has left only its head. Any other head is refused."""
        identity = _identity_in_run_file(self.path)
        if not (identity and read_record(self.head).validation):
            raise UserError(f"{self.head} holds a head. Pass another output_dir=, or remove that folder.")
        return identity, Progress(best=read_record(self.head))

    def _refuse_the_users_files(self) -> None:
        if self.saved_steps() or "identity" in read_json_or_empty(self.path / "run.json"):
            return
        names = ("recipe.yaml", METRICS, "run.json", PAGE, "head", ANSWERS, TRAINED_PROMPTS)
        refuse_to_overwrite(self.path, names, "Pass another output_dir=.")

    def _is_intact(self, step: int, damaged: dict[int, Damaged]) -> bool:
        """Verify the checkpoint of this step. If it is damaged, the reason is added to `damaged`."""
        try:
            self.checkpoint(step).verify()
        except Damaged as problem:
            damaged[step] = problem
        return step not in damaged

    def _damage_to_head(self, digests: dict[str, str]) -> str | None:
        for name in ("config.json", RECORD):
            if not read_json_or_empty(self.head / name):
                return f"{name} cannot be read"
        return damage_to(self.head / WEIGHTS, digests)

    def _set_aside(self, folder: Path) -> Path:
        (self.path / "damaged").mkdir(exist_ok=True)
        return folder.replace(mkdtemp(prefix=f"{folder.name}-", dir=self.path / "damaged"))

    def _publish_best(self, progress: Progress) -> None:
        best = progress.best
        if best and best.step is not None and best.step in self.saved_steps():
            self._publish(self.checkpoint(best.step).read_head(self.spec), best)

    def begin(self, progress: Progress, *, recipe: Recipe, launch: dict[str, Any]) -> None:
        """Restore the folder to what it was at `progress`, removing whatever a kill has left of later steps."""
        shutil.rmtree(self.path / UNFINISHED, ignore_errors=True)
        for partial in (*self.path.glob(".*.partial"), *self.head.glob(".*.partial")):
            partial.unlink()
        if not progress.step:
            if self.saved_steps() and self.head.exists():
                shutil.rmtree(self.head)  # the head of an earlier warm start that never made an update
            self._remove(self.saved_steps())
        self._publish_best(progress)

        installed = {dist.name: dist.version for dist in distributions() if dist.name in LIBRARIES}
        versions = {"python": platform.python_version(), "draftsmith": __version__} | installed
        run_file = {
            "format_version": FORMAT_VERSION,
            "output_dir": recipe.output_dir,
            "finished": False,
            "launch": launch,
            "versions": versions,
            "verifier": pin_record(recipe.verifier),
            "identity": self.identity.model_dump(),
        }
        write_json(self.path / "run.json", run_file)  # first, because it shows that the other files are a run's
        self._keep_answers()
        with replacing(self.path / TRAINED_PROMPTS, PRIVATE) as partial, partial.open("wb") as file:
            np.save(file, self.trained_prompts)
        with replacing(self.path / "recipe.yaml") as partial:
            partial.write_text(recipe_yaml(without_keys(recipe)), encoding="utf-8")
        lines = read_metrics(self.path)
        kept = [line for line in lines if line["step"] <= progress.step] if progress.step else []
        with replacing(self.metrics) as partial:
            partial.write_text("".join(json.dumps(line) + "\n" for line in kept))

    def _keep_answers(self) -> None:
        """Copy the verifier's answers into the run's folder, so that the run can resume without the cache."""
        for file in self.identity.answer_files(self.path):
            if file and not file.exists():
                with replacing(file, PRIVATE) as partial:
                    shutil.copyfile(answers_path(file.stem), partial)
        for leftover in (self.path / ANSWERS).glob(".*.partial"):
            leftover.unlink()

    def append_metrics(self, line: dict[str, Any]) -> None:
        # JSON has no NaN.
        plain = json.loads(json.dumps(line), parse_constant=lambda name: None)
        with self.metrics.open("a") as file:
            file.write(json.dumps(plain) + "\n")

    def save(
        self, progress: Progress, head: dict[str, torch.Tensor], optimizer: dict[str, torch.Tensor], scores: Scores
    ) -> None:
        """The checkpoint is written first, because after a kill `begin` can rebuild everything else from it."""
        record = self.record.replace(**dict(scores))
        staged = self.path / UNFINISHED
        flush_to_disk(self.metrics)
        try:
            self._write(staged, head, record)
            Checkpoint(staged).write(self.identity, progress, optimizer)
            staged.rename(self.checkpoint(progress.step).folder)
            flush_to_disk(staged.parent)
        finally:
            shutil.rmtree(staged, ignore_errors=True)

        best = progress.best
        if best and best.step == progress.step:
            self._publish(head, best)
        older_steps = self.saved_steps()[: -self.keep_checkpoints]
        self._remove([step for step in older_steps if not best or step != best.step])

    def finish(self) -> None:
        flush_to_disk(*self.head.iterdir(), self.head)
        ended = {"finished": True, "digests": {WEIGHTS: content_digest(self.head / WEIGHTS)}}
        write_json(self.path / "run.json", read_json(self.path / "run.json") | ended)

    def _remove(self, steps: list[int]) -> None:
        for step in steps:
            # Renamed first, so that a kill cannot leave half of a checkpoint under a checkpoint's name.
            renamed = self.checkpoint(step).folder.rename(self.path / UNFINISHED)
            shutil.rmtree(renamed, ignore_errors=True)

    def as_published(self, head: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return rounded(with_folded_gains(head), self.export_dtype)

    def _publish(self, head: dict[str, torch.Tensor], record: Record) -> None:
        self._write(self.head, self.as_published(head), record)

    def _write(self, folder: Path, tensors: dict[str, torch.Tensor], record: Record) -> None:
        write_head(folder, self.spec, tensors, "speculators", self.pairing, record)
