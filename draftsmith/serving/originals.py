"""The rows that `regenerate` rewrites, numbered from 1 through all of a recipe's training sources."""

from pathlib import Path
from typing import Any

from draftsmith.data.rows import BadRow, Numbering
from draftsmith.data.sources import Source
from draftsmith.errors import UserError
from draftsmith.recipe.schema import DataSettings
from draftsmith.serving.fleet import Fleet
from draftsmith.serving.local import LocalModel
from draftsmith.serving.rewrite import Rewrite

Outcome = tuple[int, dict[str, Any] | BadRow]  # a row's number, and its new form or why it has none


class Originals:
    def __init__(self, data: DataSettings, out: Path) -> None:
        self.template_arguments = data.chat_template_kwargs
        self.sources = [Source(settings, data.image_root) for settings in data.train]
        for source in self.sources:
            if source.would_hold(out):
                raise UserError(f"{out} would be part of {source.name}, which is being read. Give --out another place.")
            if not len(source):
                raise UserError(f"{source.name} has no rows.")
        self.numbering = Numbering(self.sources)

    def __len__(self) -> int:
        return self.numbering.total

    def place(self, number: int) -> str:
        source, row = self._locate(number)
        return source.place(row)

    def rewrite(self, writer: Fleet | LocalModel, numbers: list[int]) -> list[Outcome]:
        rewrites, unreadable = {}, []
        for number in numbers:
            try:
                rewrites[number] = Rewrite(*self._locate(number), self.template_arguments)
            except BadRow as problem:
                unreadable.append((number, problem))
        problems = writer.complete(list(rewrites.values()))
        return [*unreadable, *((n, problems.get(done) or done.finished_row()) for n, done in rewrites.items())]

    def _locate(self, number: int) -> tuple[Source, int]:
        part, row = self.numbering.locate(number - 1)
        return self.sources[part], row
