"""Runs a command, and turns what ends it into a message and an exit status."""

import atexit
import errno
import gc
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from draftsmith.cli.heartbeat import heartbeat
from draftsmith.cli.parser import parse
from draftsmith.errors import Stopped, UserError
from draftsmith.files import digest, write_json


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse(argv)
    if not sys.stderr.isatty():
        # In a log, the libraries' progress bars are lines of noise.
        for name in ("HF_HUB_DISABLE_PROGRESS_BARS", "HF_DATASETS_DISABLE_PROGRESS_BARS", "TQDM_DISABLE"):
            os.environ.setdefault(name, "1")
    # torch and transformers make a million lasting objects. Searching those for garbage, on import and at exit,
    # takes seconds.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        with heartbeat(sys.stderr if getattr(arguments, "json", False) else sys.stdout):
            arguments.run(arguments)
    except UserError as error:
        _refuse(str(error))
    except (PermissionError, NotADirectoryError, FileExistsError, IsADirectoryError) as error:
        _refuse(f"Cannot use {error.filename}: {error.strerror}. Choose another path.")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        cause = f"Cannot write {error.filename or 'a file'}: {error.strerror}."
        _refuse(f"{cause}\nWhat was saved before is whole. Make room, and run the same command again.")
    except Stopped as stop:
        sys.exit(128 + stop.signal)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)


def _refuse(message: str) -> NoReturn:
    if _is_first_rank_to_report(message):
        print(f"error: {message}", file=sys.stderr, flush=True)
    sys.exit(2)


def _is_first_rank_to_report(message: str) -> bool:
    """A launcher of several ranks gives each a file for its error, and ends its own traceback with the first one."""
    if not (name := os.environ.get("TORCHELASTIC_ERROR_FILE")):
        return True
    earlier = int(time.time()) - 1  # than any rank that the launcher ends for it; it counts whole seconds
    try:
        write_json(Path(name), {"message": {"message": message, "extraInfo": {"timestamp": earlier}}})
        (Path(name).parents[1] / digest(message)).touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True
