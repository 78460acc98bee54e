"""The file that `regenerate` writes: collecting its rows in order, and reading those of an earlier start."""

import json
import os
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from draftsmith.data.answers import answer_line
from draftsmith.data.read.listing import FAILED_SUFFIX
from draftsmith.data.read.rows import ROW_NUMBER, BadRow, Row
from draftsmith.errors import UserError, counted
from draftsmith.files import PRIVATE, refuse_to_overwrite, replacing

ROW_DIGEST = "source_digest"  # an output row's field with a digest of its questions, its verifier and its decoding
COMMIT = "verifier_commit"


class FinishedRows:
    """Rows by their numbers, in a scratch file."""

    def __init__(self, scratch: IO[bytes]) -> None:
        self._scratch = scratch
        self.offsets: dict[int, int] = {}

    def add(self, number: int, row: Row) -> None:
        self.offsets[number] = self._scratch.seek(0, os.SEEK_END)
        self._scratch.write(answer_line(row, number))

    def line(self, number: int) -> bytes:
        self._scratch.seek(self.offsets[number])
        return self._scratch.readline()

    def save(self, path: Path) -> None:
        with replacing(path, PRIVATE) as partial, partial.open("wb") as file:
            file.writelines(self.line(number) for number in sorted(self.offsets))


def rows_in(path: Path) -> Iterator[Row]:
    """The rows that an earlier start of `regenerate` has written. Any other file is refused."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                row = None
            if isinstance(row, dict) and ROW_NUMBER in row:
                yield row
                continue
            if number == 1:
                raise UserError(f"{path} already exists. Give --out a new file.")
            # A process that is killed can leave half a row at the file's end.
            is_cut_off = row is None and line.startswith(b'{"') and not line.endswith(b"\n")
            if line.strip() and not is_cut_off:
                raise UserError(f"{path} line {number} is not a row of `regenerate`. Remove it.")


def earlier_pin(path: Path) -> dict[str, Any] | None:
    """The commit of the Hub's verifier that has written the rows so far."""
    return next((row.get(COMMIT) for row in rows_in(path)), None)


def earlier_rows(path: Path, row_digests: dict[int, str], problems: dict[int, BadRow]) -> Iterator[tuple[int, Row]]:
    """The file's rows under their numbers in today's data. Their messages stay, with any edits of the user's."""
    numbers_by_digest: dict[str, deque[int]] = defaultdict(deque)
    for number in sorted(row_digests):
        numbers_by_digest[row_digests[number]].append(number)
    unmatched = 0
    for row in rows_in(path):
        unused_numbers = numbers_by_digest.get(str(row.get(ROW_DIGEST)))
        if unused_numbers:
            yield unused_numbers.popleft(), row
        elif row[ROW_NUMBER] in problems:
            problem = f"{path} has row {row[ROW_NUMBER]} of the data, which can no longer be used"
            raise UserError(f"{problem}: {problems[row[ROW_NUMBER]]}.\nFix that, or give --out a new file.")
        else:
            unmatched += 1
    if unmatched:
        raise UserError(
            f"{path} was begun with other data, another verifier or other sampling, and would lose "
            f"{counted(unmatched, 'row')}.\nGive --out a new file. Only the requests that have changed are asked again."
        )


def failures_file(path: Path) -> Path:
    """Where the rows that have failed are listed. A file of the user's under that name is refused."""
    failures = path.with_name(path.name.removesuffix(".jsonl") + FAILED_SUFFIX)
    if failures.exists():
        with failures.open("rb") as file:
            line = file.readline(1 << 20)
        lists_failures = b'"place": ' in line and f'"{ROW_NUMBER}": '.encode() in line
        if line and not lists_failures:
            refuse_to_overwrite(failures.parent, [failures.name], "Give --out a new file.")
    return failures
