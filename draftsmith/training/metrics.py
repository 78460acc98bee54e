"""A run's metrics: timing an update's phases, sending the numbers to trackers, and drawing them."""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from netrc import NetrcParseError, netrc
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

from draftsmith.errors import UserError, first_line
from draftsmith.files import replacing, user_path
from draftsmith.progress import Say
from draftsmith.recipe.schema import Recipe, TrackingSettings
from draftsmith.training.ranks import Ranks

PHASES = ("data", "verifier", "head")
CONNECT_SECONDS, UPLOAD_SECONDS = 15, 60
KEY_LENGTH = 40  # a shorter password is no key of Weights & Biases


class Stopwatch:
    """Times the phases of an update. On CUDA it uses events in the device's queue, so that the host need not wait."""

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


class Trackers:
    """Weights & Biases, or any other tracker that accelerate knows. One that fails is dropped."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self.started: list[Any] = []
        self.say = say

    def log(self, line: dict[str, Any]) -> None:
        numbers = ((name, value) for name, value in _flat(line) if name != "step" and isinstance(value, int | float))
        values = {name: value for name, value in numbers if math.isfinite(value)}
        self._each(lambda tracker: tracker.log(values, step=line["step"]))

    def finish(self, *, failed: bool) -> None:
        self._each(lambda tracker: tracker.run.finish(int(failed)) if tracker.name == "wandb" else tracker.finish())
        self.started.clear()

    def _each(self, action: Callable[[Any], None]) -> None:
        for tracker in list(self.started):
            try:
                action(tracker)
            except Exception as error:  # a scheduler's SIGTERM, for one, also ends wandb's background process
                self.started.remove(tracker)
                self.say(f"Warning: {tracker.name} has failed, and gets no more metrics: {first_line(error)}")


def require_trackers(settings: TrackingSettings) -> None:
    for name in settings.to or []:
        if name not in map(str, get_available_trackers()):
            mend = f"pip install {name}" if name in LOGGER_TYPE_TO_CLASS else f"use {', '.join(LOGGER_TYPE_TO_CLASS)}"
            raise UserError(f"tracking.to names '{name}', which is not there: {mend}; or [] for none.")


def tracker_names(settings: TrackingSettings) -> list[str]:
    if settings.to is None:
        return ["wandb"] if os.environ.get("WANDB_MODE") or _has_wandb_login() else []
    return settings.to


@contextmanager
def tracking(runs: Sequence[tuple[Recipe, str]], ranks: Ranks) -> Iterator[list[Trackers]]:
    """Start the trackers of each recipe, under its run's id, on rank 0."""
    everyones, wandb_mode, failed = [Trackers(ranks.say) for _ in runs], None, True
    try:
        for (recipe, run_id), trackers in zip(runs, everyones, strict=True):
            folder, project = user_path(recipe.output_dir), recipe.tracking.project
            settings = dict(_flat(recipe.model_dump(mode="json", exclude={"data": {"train", "validation"}})))
            for name in tracker_names(recipe.tracking) if ranks.is_main else []:
                if name == "wandb":
                    tracker, wandb_mode = _start_wandb(project, folder, run_id, settings, wandb_mode, ranks.say)
                    trackers.started.append(tracker)
                    continue
                kind = LOGGER_TYPE_TO_CLASS[name]
                trackers.started.append(
                    tracker := kind(project, *[str(folder / name)] * kind.requires_logging_directory)
                )
                tracker.start()
                tracker.store_init_configuration({key: value for key, value in settings.items() if value is not None})
        yield everyones
        failed = False
    finally:
        for trackers in everyones:
            trackers.finish(failed=failed)


def _start_wandb(
    project: str, folder: Path, run_id: str, settings: dict[str, Any], earlier_mode: str | None, say: Say
) -> tuple[Any, str]:
    """The tracker and its mode. The later runs of a sweep start beside the first one, in `earlier_mode`."""
    import wandb

    def start(mode: str) -> tuple[Any, str]:
        options = {"id": run_id, "resume": "allow" if mode == "online" else None, "mode": mode, "config": settings}
        options |= {"dir": os.environ.get("WANDB_DIR", str(folder)), "name": os.environ.get("WANDB_NAME", folder.name)}
        options |= {"reinit": "create_new"} if earlier_mode else {}
        quiet = wandb.Settings(init_timeout=CONNECT_SECONDS, finish_timeout=UPLOAD_SECONDS, console="off", silent=True)
        tracker = LOGGER_TYPE_TO_CLASS["wandb"](project, **options, settings=quiet)
        tracker.start()
        where = tracker.run.url if mode == "online" else f"{mode}, in {Path(tracker.run.dir).parent}"
        say(f"Weights & Biases: {where}")
        return tracker, mode

    mode = earlier_mode or wandb.setup().settings.mode  # from WANDB_MODE, or from `wandb offline`
    if earlier_mode or mode != "online":
        return start(mode)
    try:
        if not _has_wandb_login():
            raise wandb.Error("there is no login; `wandb login` makes one")
        return start(mode)
    except wandb.Error as error:
        say(f"Weights & Biases records offline, for `wandb sync` to upload: {first_line(error)}")
        wandb.teardown()  # the failed start still holds the id
        return start("offline")


def _has_wandb_login() -> bool:
    """`wandb.init` would prompt for a missing login. `wandb login` stores one in the netrc file."""
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    try:
        logins = netrc(user_path(os.environ.get("NETRC", "~/.netrc")))
    except (OSError, ValueError, NetrcParseError):
        return False
    if not logins.hosts:
        return False  # before the import, which takes seconds
    import wandb

    url = wandb.setup().settings.base_url
    # wandb has renamed its default host, and still accepts a login under the old name.
    hosts = [urlsplit(url).netloc] + ["api.wandb.ai"] * (url == wandb.Settings().base_url)
    return any(len(password) >= KEY_LENGTH for *_, password in filter(None, map(logins.authenticators, hosts)))


def _flat(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """{"a": {"b": [5]}} gives ("a/b/1", 5)."""
    if not isinstance(value, dict | list):
        yield name, value
        return
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value, start=1):
        yield from _flat(inner, f"{name}/{key}" if name else str(key))


def draw_curves(lines: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.6))
    figure.subplots_adjust(left=0.05, right=0.98, bottom=0.14, top=0.9, wspace=0.22)
    loss, accuracy, acceptance = figure.subplots(1, 3)
    updates = [line for line in lines if "loss" in line and not line.get("skipped")]
    for axes, key, title in ((loss, "step_losses", "loss"), (accuracy, "step_accuracies", "accuracy on training text")):
        for number, values in enumerate(zip(*(line[key] for line in updates), strict=True), start=1):
            axes.plot([line["step"] for line in updates], values, linewidth=1, label=f"draft {number}")
        axes.set(title=title, xlabel="update")
    for key, label in (("validation", "greedy"), ("sampled_validation", "sampled")):
        if points := [(line["step"], line[key]["acceptance_length"]) for line in lines if key in line]:
            acceptance.plot(*zip(*points, strict=True), marker="o", label=label)
    acceptance.set(title="acceptance length on held-out prompts", xlabel="update")
    acceptance.sharex(loss)
    for axes in (loss, acceptance):
        if axes.lines:
            axes.legend(loc="upper right" if axes is loss else "lower right")
    with replacing(path) as partial:
        figure.savefig(partial, format="png", dpi=90)
