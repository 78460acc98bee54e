"""Sends the metrics to Weights & Biases, or to any other tracker that accelerate knows."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

from draftsmith.errors import UserError, first_line
from draftsmith.files import user_path
from draftsmith.recipe.schema import TrackingSettings
from draftsmith.training.setup import Setup

CONNECT_SECONDS, UPLOAD_SECONDS = 15, 60


class Trackers:
    def __init__(self, say: Callable[[str], None]) -> None:
        self.started: list[Any] = []
        self.say = say

    def log(self, line: dict[str, Any]) -> None:
        numbers = ((name, value) for name, value in _flat(line) if name != "step" and isinstance(value, int | float))
        values = {name: value for name, value in numbers if math.isfinite(value)}
        self._each(lambda tracker: tracker.log(values, step=line["step"]))

    def finish(self, *, failed: bool) -> None:
        self._each(lambda tracker: tracker.run.finish(int(failed)) if tracker.name == "wandb" else tracker.finish())

    def _each(self, action: Callable[[Any], None]) -> None:
        for tracker in list(self.started):
            try:
                action(tracker)
            except Exception as error:  # no tracker is worth a run, and a scheduler's SIGTERM also ends wandb's service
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
def tracking(setup: Setup, run_id: str) -> Iterator[Trackers]:
    recipe, folder, trackers = setup.recipe, user_path(setup.recipe.output_dir), Trackers(setup.display.say)
    started = trackers.started
    settings = dict(_flat(recipe.model_dump(mode="json", exclude={"data": {"train", "validation"}})))
    try:
        for name in tracker_names(recipe.tracking) if setup.ranks.is_main else []:
            if name == "wandb":
                started.append(_start_wandb(setup, folder, run_id, settings))
                continue
            kind = LOGGER_TYPE_TO_CLASS[name]
            started.append(kind(recipe.tracking.project, *[str(folder / name)] * kind.requires_logging_directory))
            started[-1].start()
            started[-1].store_init_configuration({key: value for key, value in settings.items() if value is not None})
        yield trackers
    except BaseException:
        trackers.finish(failed=True)
        raise
    trackers.finish(failed=False)


def _start_wandb(setup: Setup, folder: Path, run_id: str, settings: dict[str, Any]) -> Any:
    import wandb

    def start(mode: str) -> Any:
        options = {"id": run_id, "resume": "allow" if mode == "online" else None, "mode": mode, "config": settings}
        options |= {"dir": os.environ.get("WANDB_DIR", str(folder)), "name": os.environ.get("WANDB_NAME", folder.name)}
        quiet = wandb.Settings(init_timeout=CONNECT_SECONDS, finish_timeout=UPLOAD_SECONDS, console="off", silent=True)
        tracker = LOGGER_TYPE_TO_CLASS["wandb"](setup.recipe.tracking.project, **options, settings=quiet)
        tracker.start()
        where = tracker.run.url if mode == "online" else f"{mode}, in {Path(tracker.run.dir).parent}"
        setup.display.say(f"Weights & Biases: {where}")
        return tracker

    mode = wandb.setup().settings.mode  # from WANDB_MODE, or from `wandb offline`
    if mode != "online":
        return start(mode)
    try:
        if not _has_wandb_login():
            raise wandb.Error("there is no login; `wandb login` makes one")
        return start(mode)
    except wandb.Error as error:
        setup.display.say(f"Weights & Biases records offline, for `wandb sync` to upload: {first_line(error)}")
        wandb.teardown()  # the failed start still holds the id
        return start("offline")


def _has_wandb_login() -> bool:
    """Looked up here, because `wandb.init` would prompt for a missing one."""
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    if not user_path(os.environ.get("NETRC", "~/.netrc")).is_file():
        return False
    import wandb
    from wandb.sdk.lib.wbauth import read_netrc_auth

    try:
        return bool(read_netrc_auth(host=wandb.setup().settings.base_url))
    except wandb.Error:  # what stands there is no key
        return False


def _flat(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """{"a": {"b": [5]}} gives ("a/b/1", 5)."""
    if not isinstance(value, dict | list):
        yield name, value
        return
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value, start=1):
        yield from _flat(inner, f"{name}/{key}" if name else str(key))
