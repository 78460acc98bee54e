"""Sends a run's metrics to Weights & Biases and to other trackers."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

from draftsmith.errors import UserError, first_line
from draftsmith.files import user_path
from draftsmith.progress import Log
from draftsmith.recipe.schema import Recipe, TrackingSettings
from draftsmith.recipe.secrets import is_public_name, public_settings

CONNECT_SECONDS = 15
UPLOAD_SECONDS = 60


class TrackedRun(NamedTuple):
    recipe: Recipe
    id: str
    is_named_by_the_user: bool  # or else its folder may be named after the values of a sweep, which may be private

    @property
    def name(self) -> str | None:
        """Without one, Weights & Biases keeps the name that the run has, or makes one up."""
        name = user_path(self.recipe.output_dir).name
        return name if self.is_named_by_the_user or is_public_name(name, self.recipe) else None


class Trackers:
    """Weights & Biases, or any other tracker that accelerate knows. One that fails is dropped."""

    def __init__(self, log: Log) -> None:
        self.started: list[Any] = []
        self._log = log

    def send(self, line: dict[str, Any]) -> None:
        values = {}
        for name, value in _flat(line):
            if name != "step" and isinstance(value, int | float) and math.isfinite(value):
                values[name] = value
        self._each(lambda tracker: tracker.log(values, step=line["step"]))

    def finish(self, *, failed: bool) -> None:
        def finish_tracker(tracker: Any) -> None:
            if tracker.name == "wandb":
                exit_code = 1 if failed else 0
                tracker.run.finish(exit_code)
            else:
                tracker.finish()

        self._each(finish_tracker)
        self.started.clear()

    def _each(self, action: Callable[[Any], None]) -> None:
        for tracker in list(self.started):
            try:
                action(tracker)
            except Exception as error:  # a scheduler's SIGTERM, for one, also ends wandb's background process
                self.started.remove(tracker)
                self._log(f"Warning: {tracker.name} has failed, and gets no more metrics: {first_line(error)}")


def require_trackers(settings: TrackingSettings) -> None:
    for name in settings.to or []:
        if name not in map(str, get_available_trackers()):
            fix = f"pip install {name}" if name in LOGGER_TYPE_TO_CLASS else f"use {', '.join(LOGGER_TYPE_TO_CLASS)}"
            raise UserError(f"tracking.to names '{name}', which is not there: {fix}; or [] for none.")


def tracker_names(settings: TrackingSettings) -> list[str]:
    if settings.to is not None:
        return settings.to
    if os.environ.get("WANDB_MODE") or _has_wandb_login():
        return ["wandb"]
    return []


@contextmanager
def tracking(runs: Sequence[TrackedRun], log: Log) -> Iterator[list[Trackers]]:
    """Start the trackers of each run."""
    by_run = [Trackers(log) for _ in runs]
    wandb_mode = None
    failed = True
    try:
        for run, trackers in zip(runs, by_run, strict=True):
            recipe = run.recipe
            folder = user_path(recipe.output_dir)
            project = recipe.tracking.project
            settings = {name.replace(".", "/"): value for name, value in _flat(public_settings(recipe))}
            for name in tracker_names(recipe.tracking):
                if name == "wandb":
                    tracker, wandb_mode = _start_wandb(project, folder, run, settings, wandb_mode, log)
                else:
                    tracker = _start_other_tracker(name, project, folder, settings)
                trackers.started.append(tracker)
        yield by_run
        failed = False
    finally:
        for trackers in by_run:
            trackers.finish(failed=failed)


def _start_other_tracker(name: str, project: str, folder: Path, settings: dict[str, Any]) -> Any:
    tracker_class = LOGGER_TYPE_TO_CLASS[name]
    if tracker_class.requires_logging_directory:
        tracker = tracker_class(project, str(folder / name))
    else:
        tracker = tracker_class(project)
    tracker.start()
    tracker.store_init_configuration({key: value for key, value in settings.items() if value is not None})
    return tracker


def _start_wandb(
    project: str, folder: Path, run: TrackedRun, settings: dict[str, Any], earlier_mode: str | None, log: Log
) -> tuple[Any, str]:
    """The tracker and its mode. The later runs of a sweep start beside the first one, in `earlier_mode`."""
    import wandb

    def start(mode: str) -> tuple[Any, str]:
        options = {
            "id": run.id,
            "resume": "allow" if mode == "online" else None,
            "mode": mode,
            "config": settings,
            "dir": os.environ.get("WANDB_DIR", str(folder)),
            "name": os.environ.get("WANDB_NAME", run.name),
        }
        if earlier_mode:
            options["reinit"] = "create_new"
        quiet = wandb.Settings(init_timeout=CONNECT_SECONDS, finish_timeout=UPLOAD_SECONDS, console="off", silent=True)
        quiet.x_disable_meta = True  # W&B would record the command line, with all of its settings
        quiet.disable_git = True  # and the URL of the working directory's repository
        tracker = LOGGER_TYPE_TO_CLASS["wandb"](project, **options, settings=quiet)
        tracker.start()
        where = tracker.run.url if mode == "online" else f"{mode}, in {Path(tracker.run.dir).parent}"
        log(f"Weights & Biases: {where}")
        return tracker, mode

    mode = earlier_mode or wandb.setup().settings.mode  # from WANDB_MODE, or from `wandb offline`
    if earlier_mode or mode != "online":
        return start(mode)
    try:
        if not _has_wandb_login():
            raise wandb.Error("there is no login; `wandb login` makes one")
        return start(mode)
    except wandb.Error as error:
        log(f"Weights & Biases records offline, for `wandb sync` to upload: {first_line(error)}")
        wandb.teardown()  # the failed start still holds the id
        return start("offline")


def _has_wandb_login() -> bool:
    """`wandb.init` would prompt for a missing login. `wandb login` stores one in the netrc file."""
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    if not user_path(os.environ.get("NETRC", "~/.netrc")).is_file():
        return False  # before the import, which takes seconds
    import wandb
    from wandb.sdk.lib.wbauth import read_netrc_auth

    with suppress(wandb.Error):
        return read_netrc_auth(host=wandb.setup().settings.base_url) is not None
    return False


def _flat(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the leaves of nested dicts and lists with their paths: {"a": {"b": [5]}} gives ("a/b/1", 5)."""
    if not isinstance(value, dict | list):
        yield name, value
        return
    children = value.items() if isinstance(value, dict) else enumerate(value, start=1)
    for key, inner in children:
        yield from _flat(inner, f"{name}/{key}" if name else str(key))
