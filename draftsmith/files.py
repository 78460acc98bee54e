"""Users' paths, digests of content, and writing files so that a reader, or a kill, never meets half of one."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

LARGE_FILE_BYTES = 1 << 26


def user_path(path: str | Path) -> Path:
    """`~` expanded. Unlike `Path.expanduser`, this leaves a file called `~draft.png` alone."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name))


def cache_folder() -> Path:
    return user_path(os.environ.get("DRAFTSMITH_CACHE") or "~/.cache/draftsmith")


def digest(*parts: Any) -> str:
    """Of values that JSON can hold."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def file_digest(path: Path) -> str:
    """Of the content. A large file is read again only when the file system says that it has changed."""
    memo = cache_folder() / "digests" / digest(str(path.resolve()), stamp(path))
    if memo.exists():
        return memo.read_text()
    with path.open("rb") as file:
        content = hashlib.file_digest(file, "sha256").hexdigest()[:24]
    if path.stat().st_size > LARGE_FILE_BYTES:
        with replacing(memo) as partial:
            partial.write_text(content)
    return content


def stamp(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which takes the place of `path` once it is written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())
