"""The files that `regenerate` writes. A row is appended as soon as it is done, so a kill loses only those in flight."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from draftsmith.data.sources import FAILED_SUFFIX
from draftsmith.errors import UserError
from draftsmith.files import exclusive, read_json, replacing, write_json

NUMBER = "source_row"  # counted from 1, through all the sources


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.failed_path = path.with_name(path.name.removesuffix(".jsonl") + FAILED_SUFFIX)
        self.offsets: dict[int, int] = {}  # row -> where its line starts
        self.failures: list[str] = []

    def add(self, number: int, row: dict[str, Any]) -> None:
        self.offsets[number] = _append(self.path, row | {NUMBER: number})

    def fail(self, number: int, place: str, problem: str) -> None:
        _append(self.failed_path, {NUMBER: number, "place": place, "error": problem})
        self.failures.append(f"{place}: {problem}")

    def read_earlier(self) -> None:
        self.failed_path.unlink(missing_ok=True)  # those rows get another try
        self.path.touch()
        start, line = 0, b"\n"
        with self.path.open("rb") as file:
            for count, line in enumerate(file, start=1):
                try:
                    self.offsets |= {json.loads(line)[NUMBER]: start} if line.strip() else {}
                except (ValueError, KeyError, TypeError):
                    if line.endswith(b"\n"):
                        raise UserError(f"{self.path} line {count} is not a row of `regenerate`. Remove it.") from None
                    return os.truncate(self.path, start)  # a kill tore it
                start += len(line)
        with self.path.open("ab") as file:
            file.write(b"" if line.endswith(b"\n") else b"\n")

    def sort(self) -> None:
        with replacing(self.path) as partial, self.path.open("rb") as file, partial.open("wb") as out:
            for number in sorted(self.offsets):
                file.seek(self.offsets[number])
                out.write(file.readline())


@contextmanager
def open_journal(path: Path, job: dict[str, Any]) -> Iterator[Journal]:
    """`job` is all that decides the rows. A file goes on only under the job that began it."""
    job_path, journal = path.with_name(f".{path.name}.job"), Journal(path)
    with exclusive(path.with_name(f".{path.name}.lock"), path):
        if path.exists() and path.stat().st_size:
            if not job_path.exists():
                raise UserError(f"{path} already exists. Give --out a new file.")
            if changed := [name for name, value in read_json(job_path).items() if job.get(name) != value]:
                raise UserError(f"{path} was begun with other {changed[0]}. Go on as before, or give --out a new file.")
        write_json(job_path, job)
        journal.read_earlier()
        yield journal


def _append(path: Path, row: dict[str, Any]) -> int:
    with path.open("ab") as file:
        start = file.tell()
        file.write(json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
    return start
