"""The output file of `regenerate`, which a later start resumes."""

import json
import os
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from draftsmith.data.answers import ROW_NUMBER
from draftsmith.data.read.listing import FAILED_SUFFIX
from draftsmith.data.read.rows import BadRow
from draftsmith.errors import UserError
from draftsmith.files import FORMAT_VERSION, exclusive, read_json_or_empty, replacing, require_known_format, write_json
from draftsmith.regeneration.rows import SourceRows

# If one of these entries of a job has changed, its finished rows are looked for in the data as it is now.
OF_THE_DATA = ("data", "numbering (data.train's rows)", "splits")
COMMIT = "commit of the verifier"


class Journal:
    """The output file. A row is appended as soon as it is done, so a kill loses only the rows in flight."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.failed_path = path.with_name(path.name.removesuffix(".jsonl") + FAILED_SUFFIX)
        self.offsets: dict[int, int] = {}  # row -> where its line starts
        self.failures, self.examples = Counter[str](), dict[str, str]()  # by reason
        self._bytes_read = 0
        self._lines_read = 0

    def add(self, number: int, row: dict[str, Any]) -> None:
        self.offsets[number] = _append(self.path, row | {ROW_NUMBER: number})

    def fail(self, number: int, place: str, problem: BadRow) -> None:
        _append(self.failed_path, {ROW_NUMBER: number, "place": place, "error": str(problem)})
        self.failures[problem.reason] += 1
        self.examples.setdefault(problem.reason, f"{place}: {problem}")

    def catch_up(self) -> None:
        """Read the lines that have been added since the last call, by an earlier start or by another rank."""
        if not self.path.exists():
            self.path.touch()
        start, line = self._bytes_read, b"\n"
        with self.path.open("rb") as file:
            file.seek(start)
            for line in file:
                try:
                    self.offsets |= {json.loads(line)[ROW_NUMBER]: start} if line.strip() else {}
                except (ValueError, KeyError, TypeError):
                    if line.endswith(b"\n"):
                        place = f"{self.path} line {self._lines_read + 1}"
                        raise UserError(f"{place} is not a row of `regenerate`. Remove it.") from None
                    return os.truncate(self.path, start)  # a kill has cut off the last line
                start += len(line)
                self._bytes_read = start
                self._lines_read += 1
        if not line.endswith(b"\n"):
            with self.path.open("ab") as file:
                file.write(b"\n")

    def read(self, number: int) -> dict[str, Any]:
        with self.path.open("rb") as file:
            file.seek(self.offsets[number])
            return json.loads(file.readline())

    def renumber(self, rows: SourceRows) -> None:
        """Find each finished row in the data, in which a line may have been mended, removed or added."""
        finished = {number: rows.questions_of(self.read(number)) for number in self.offsets}
        in_place, free, offsets = set[int](), defaultdict[str, deque[int]](deque), {}
        for number, questions in rows.all_questions():
            if finished.get(number) == questions:
                in_place.add(number)
            else:
                free[questions].append(number)
        with replacing(self.path) as partial, partial.open("wb") as out:
            for old_number, questions in sorted(finished.items()):
                if old_number not in in_place and not free[questions]:
                    raise UserError(
                        f"{self.path} was begun with other data: its {ROW_NUMBER} {old_number} is not in data.train.\n"
                        "Go on as before, or give --out a new file."
                    )
                number = old_number if old_number in in_place else free[questions].popleft()
                offsets[number] = out.tell()
                out.write(_line(self.read(old_number) | {ROW_NUMBER: number}))
        self.offsets = offsets

    def sort(self) -> None:
        with replacing(self.path) as partial, self.path.open("rb") as file, partial.open("wb") as out:
            for number in sorted(self.offsets):
                file.seek(self.offsets[number])
                out.write(file.readline())


def has_begun(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def earlier_pin(path: Path) -> dict[str, Any] | None:
    """The commit of the Hub's verifier that has written the rows so far."""
    return read_json_or_empty(_job_path(path)).get(COMMIT) if has_begun(path) else None


def _job_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.job")


@contextmanager
def open_journal(path: Path, job: dict[str, Any], rows: SourceRows) -> Iterator[Journal]:
    """`job` holds all that decides the rows. A file can be resumed only by the job that began it."""
    job_path, journal = _job_path(path), Journal(path)
    with exclusive(path.with_name(f".{path.name}.lock"), path):
        changed = []
        if has_begun(path):
            if not job_path.exists():
                raise UserError(f"{path} already exists. Give --out a new file.")
            if not (earlier := read_json_or_empty(job_path)):
                problem = f"{job_path} is damaged, so the settings that {path} was begun with are not known."
                raise UserError(f"{problem}\nThe rows in it can be trained on. For the rest, give --out a new file.")
            require_known_format(earlier, job_path)
            changed = [name for name in job if earlier.get(name, job[name]) != job[name]]
            if others := [name for name in changed if name not in OF_THE_DATA]:
                raise UserError(f"{path} was begun with other {others[0]}. Go on as before, or give --out a new file.")
        journal.catch_up()
        if changed:
            journal.renumber(rows)
        write_json(job_path, {"format_version": FORMAT_VERSION} | job)
        journal.failed_path.unlink(missing_ok=True)  # those rows get another try
        yield journal


def _append(path: Path, row: dict[str, Any]) -> int:
    with path.open("ab") as file:
        start = file.tell()
        file.write(_line(row))
    return start


def _line(row: dict[str, Any]) -> bytes:
    return json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
