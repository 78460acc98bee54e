"""The output file of `regenerate`, which a later start resumes."""

import json
import os
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from draftsmith.data.read.listing import FAILED_SUFFIX
from draftsmith.data.read.rows import BadRow
from draftsmith.errors import UserError
from draftsmith.files import exclusive, read_json_or_empty, replacing, write_json
from draftsmith.regeneration.rows import SourceRows, questions_of

ROW_NUMBER = "source_row"  # counted from 1, through all the sources
# If one of these entries of a job has changed, its finished rows are looked for in the data as it is now.
OF_THE_DATA = ("data", "numbering (data.train's rows)", "splits")


class Journal:
    """The output file. A row is appended as soon as it is done, so a kill loses only the rows in flight."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.failed_path = path.with_name(path.name.removesuffix(".jsonl") + FAILED_SUFFIX)
        self.offsets: dict[int, int] = {}  # row -> where its line starts
        self.failures, self.examples = Counter[str](), dict[str, str]()  # by reason

    def add(self, number: int, row: dict[str, Any]) -> None:
        self.offsets[number] = _append(self.path, row | {ROW_NUMBER: number})

    def fail(self, number: int, place: str, problem: BadRow) -> None:
        _append(self.failed_path, {ROW_NUMBER: number, "place": place, "error": str(problem)})
        self.failures[problem.reason] += 1
        self.examples.setdefault(problem.reason, f"{place}: {problem}")

    def read_earlier(self) -> None:
        self.path.touch()
        start, line = 0, b"\n"
        with self.path.open("rb") as file:
            for count, line in enumerate(file, start=1):
                try:
                    self.offsets |= {json.loads(line)[ROW_NUMBER]: start} if line.strip() else {}
                except (ValueError, KeyError, TypeError):
                    if line.endswith(b"\n"):
                        raise UserError(f"{self.path} line {count} is not a row of `regenerate`. Remove it.") from None
                    return os.truncate(self.path, start)  # a kill has cut off the last line
                start += len(line)
        with self.path.open("ab") as file:
            file.write(b"" if line.endswith(b"\n") else b"\n")

    def renumber(self, rows: SourceRows) -> None:
        """Find each finished row in the data, in which a line may have been mended, removed or added."""
        numbers = defaultdict[str, deque[int]](deque)
        for number, questions in rows.all_questions():
            numbers[questions].append(number)
        offsets = {}
        with replacing(self.path) as partial, self.path.open("rb") as file, partial.open("wb") as out:
            for old_number in sorted(self.offsets):
                file.seek(self.offsets[old_number])
                row = json.loads(file.readline())
                if not (same := numbers[questions_of(row)]):
                    raise UserError(
                        f"{self.path} was begun with other data: its {ROW_NUMBER} {old_number} is not in data.train.\n"
                        "Go on as before, or give --out a new file."
                    )
                number = same.popleft()
                offsets[number] = out.tell()
                out.write(_line(row | {ROW_NUMBER: number}))
        self.offsets = offsets

    def sort(self) -> None:
        with replacing(self.path) as partial, self.path.open("rb") as file, partial.open("wb") as out:
            for number in sorted(self.offsets):
                file.seek(self.offsets[number])
                out.write(file.readline())


@contextmanager
def open_journal(path: Path, job: dict[str, Any], rows: SourceRows) -> Iterator[Journal]:
    """`job` holds all that decides the rows. A file can be resumed only by the job that began it."""
    job_path, journal = path.with_name(f".{path.name}.job"), Journal(path)
    with exclusive(path.with_name(f".{path.name}.lock"), path):
        changed = []
        if path.exists() and path.stat().st_size:
            if not job_path.exists():
                raise UserError(f"{path} already exists. Give --out a new file.")
            if not (earlier := read_json_or_empty(job_path)):
                problem = f"{job_path} is damaged, so the settings that {path} was begun with are not known."
                raise UserError(f"{problem}\nThe rows in it can be trained on. For the rest, give --out a new file.")
            changed = [name for name in (*earlier, *OF_THE_DATA) if job.get(name) != earlier.get(name)]
            if others := [name for name in changed if name not in OF_THE_DATA]:
                raise UserError(f"{path} was begun with other {others[0]}. Go on as before, or give --out a new file.")
        journal.read_earlier()
        if changed:
            journal.renumber(rows)
        write_json(job_path, job)
        journal.failed_path.unlink(missing_ok=True)  # those rows get another try
        yield journal


def _append(path: Path, row: dict[str, Any]) -> int:
    with path.open("ab") as file:
        start = file.tell()
        file.write(_line(row))
    return start


def _line(row: dict[str, Any]) -> bytes:
    return json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
