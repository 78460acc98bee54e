"""Users' paths, digests of content, locks, and atomic writes, which never leave half a file."""

import fcntl
import hashlib
import json
import os
import re
import shutil
import socket
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from filelock import FileLock

from draftsmith.errors import UserError

FORMAT_VERSION = 2  # of the runs, checkpoints, heads and reports that users store
DIGEST_LENGTH = 24
LARGE_FILE_BYTES = 1 << 26
PRIVATE = 0o600  # the mode of a file that holds the user's text, which may be confidential
# The recipes and the sample data lie inside the package in a wheel, and beside it in a clone.
_PACKAGE = Path(__file__).parent
_ROOT = _PACKAGE / "_bundled" if (_PACKAGE / "_bundled").is_dir() else _PACKAGE.parent

BUNDLED_RECIPES = {path.stem: path for path in sorted((_ROOT / "recipes").glob("*.yaml"))}
BUNDLED_DATA = {f"bundled:{name}": _ROOT / "data" / f"{name}.jsonl" for name in ("sample", "prompts")}


def user_path(path: str | Path) -> Path:
    """The path with `~` expanded. Unlike `Path.expanduser`, this leaves a file called `~draft.png` alone."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name))


def cache_folder() -> Path:
    return user_path(os.environ.get("DRAFTSMITH_CACHE") or "~/.cache/draftsmith")


def scratch_in_cache() -> IO[bytes]:
    """A file without a name, for what may be too large for /tmp. If the cache is read-only, /tmp has to do."""
    with suppress(OSError):
        cache_folder().mkdir(parents=True, exist_ok=True)
        return TemporaryFile(dir=cache_folder())
    return TemporaryFile()


def given_rows_folder() -> Path:
    """Where the rows that a Python program has passed in memory are kept."""
    return cache_folder().absolute() / "given-rows"


def pages_folder() -> Path:
    """Where the pages of a TIFF file are kept as separate pictures."""
    return cache_folder().resolve() / "pages"


def digest(*parts: Any) -> str:
    """A short hash of values that JSON can hold."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:DIGEST_LENGTH]


def file_digest(path: Path) -> str:
    """A hash of the content. A large file is read again only when the file system says that it has changed."""
    if path.stat().st_size <= LARGE_FILE_BYTES:
        return content_digest(path)
    memo = cache_folder() / "digests" / digest(str(path.resolve()), stamp(path))
    with suppress(OSError):  # the cache may be read-only
        if not _read_digest(memo):
            memo.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(memo.with_suffix(".lock")):  # one rank reads it, and the others wait
                if not _read_digest(memo):
                    with replacing(memo) as partial:
                        partial.write_text(content_digest(path))
    return _read_digest(memo) or content_digest(path)


def _read_digest(path: Path) -> str | None:
    """None if the file is missing or damaged."""
    text = path.read_text(errors="replace") if path.is_file() else ""
    return text if re.fullmatch("[0-9a-f]{24}", text) else None


def content_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:DIGEST_LENGTH]


def stamp(path: Path) -> tuple[int, ...] | None:
    """A file's size and times, which change when the file does. None if there is no such file."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yield a temporary path, which takes the place of `path` once it is written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        partial.touch(mode)
        yield partial
        flush_to_disk(partial)  # otherwise a crash of the machine could leave an empty file under the final name
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def cached_file(path: Path, write: Callable[[IO[bytes]], None], is_current: Callable[[], bool] = lambda: True) -> Path:
    """A file in the cache, which `write` makes if it is missing, damaged or not current.

    An intact file is read without a lock, so the cache may be read-only.
    """
    if is_whole(path) and is_current():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    # Other ranks wait on a lock, not in a collective, which would time out.
    with FileLock(path.with_name(f".{path.name}.lock")):
        if is_whole(path) and is_current():
            return path
        for leftover in path.parent.glob(f".{path.name}.*.partial"):
            leftover.unlink()
        with TemporaryFile(dir=path.parent) as scratch:  # it has no name, so a kill leaves nothing behind
            write(scratch)
            scratch.seek(0)
            with replacing(path, PRIVATE) as partial, partial.open("wb") as file:
                shutil.copyfileobj(scratch, file, 1 << 20)
        with replacing(path.with_name(f"{path.name}.digest")) as partial:
            partial.write_text(file_digest(path))
    return path


def is_whole(path: Path) -> bool:
    """Whether a file of the cache is still as `cached_file` has written it."""
    return path.is_file() and _read_digest(path.with_name(f"{path.name}.digest")) == file_digest(path)


def flush_to_disk(*paths: Path) -> None:
    """Sync files or folders, so that they survive even a crash of the machine."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def exclusive(lock: Path, guarded: Path) -> Iterator[None]:
    """Refuse a second process. A POSIX lock ends with its process, and forked workers do not inherit it."""
    lock.parent.mkdir(parents=True, exist_ok=True)
    with lock.open("a+") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise UserError(
                f"{guarded} is in use by another job ({lock.read_text()}). Stop that one, or write somewhere else."
            ) from None
        except OSError as error:
            raise UserError(f"Cannot lock {lock}: {error.strerror}. Write to a file system that has locks.") from None
        file.truncate(0)
        print(f"process {os.getpid()} on {socket.gethostname()}", end="", file=file, flush=True)
        yield


def refuse_to_overwrite(folder: Path, names: Iterable[str], fix: str) -> None:
    """Raise if any of the names has content in `folder`. Call it before a command first writes there."""
    for name in names:
        path = folder / name
        if not path.exists():
            continue
        has_content = any(path.iterdir()) if path.is_dir() else path.stat().st_size > 0
        if has_content:
            raise UserError(f"This would overwrite {path}, which draftsmith has not written. {fix}")


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def require_known_format(stored: Any, path: Path) -> None:
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(f"{path} is in format {version}, of a newer draftsmith. Upgrade to read it.")


def read_json_or_empty(path: Path) -> dict[str, Any]:
    """Read an optional JSON object. A missing or damaged file, as a crash can leave, gives an empty one."""
    with suppress(FileNotFoundError, ValueError):
        value = read_json(path)
        if isinstance(value, dict):
            return value
    return {}


def write_tensors(path: Path, tensors: dict[str, Any], metadata: dict[str, str] | None = None) -> None:
    # Imported here, because a recipe is validated before torch loads.
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    with replacing(path) as partial:
        try:
            contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
            save_file(contiguous, partial, {"format": "pt"} | (metadata or {}))
        except SafetensorError as error:
            os_error = re.search(r"os error (\d+)", str(error))
            if not os_error:
                raise
            code = int(os_error[1])
            raise OSError(code, os.strerror(code), str(path)) from None
        # safetensors makes its files private, and a server often runs as another user.
        partial.chmod(path.parent.stat().st_mode & 0o666)
