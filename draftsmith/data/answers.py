"""The verifier's own answers to a source's rows, laid over the rows as they are read."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from draftsmith.data.read.rows import Row

ROW_NUMBER = "source_row"  # counted from 1


@dataclass(frozen=True)
class AnswerFile:
    """A line has a row's new `answers` by their turns, or why it has `failed`, and ends with the row's number.

    It holds neither the questions nor the images, which stay in the source.
    """

    file: Path

    def applied_to(self, fields: Row, row: int) -> Row:
        if (offset := self._offsets.get(row + 1)) is None:
            return fields
        with self.file.open("rb") as file:
            file.seek(offset)
            outcome = json.loads(file.readline())
        if "failed" in outcome:
            return fields | {"why_no_answer": outcome["failed"]}
        messages = dict(enumerate(fields["messages"])) | {int(turn): own for turn, own in outcome["answers"].items()}
        return fields | {"messages": list(messages.values()), "finish_reason": None}

    @cached_property
    def _offsets(self) -> dict[int, int]:
        offsets, start = dict[int, int](), 0
        with self.file.open("rb") as file:
            for line in file:
                if found := re.search(rf'"{ROW_NUMBER}": (\d+)}}\n$'.encode(), line[-40:]):
                    offsets[int(found[1])] = start  # a later line has another node's answer, which holds
                start += len(line)
        return offsets
