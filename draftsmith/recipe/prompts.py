"""The prompts that `check`, `compare` and `evaluate` are given -> a source of rows."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import InstanceOf, SkipValidation

from draftsmith.errors import UserError
from draftsmith.recipe.loading import read_source
from draftsmith.recipe.rows import Table, rows_file
from draftsmith.recipe.schema import SourceSettings

GivenPrompts = Annotated[
    str | Path | Mapping[str, Any] | Sequence[str | Mapping[str, Any]] | InstanceOf[Table], SkipValidation
]


def prompts_source(prompts: GivenPrompts) -> SourceSettings:
    """A string by itself is a source, as in data.train, and a string in a list is a user's message."""
    if isinstance(prompts, Path):
        return SourceSettings(path=str(prompts))
    if isinstance(prompts, str) or (isinstance(prompts, Mapping) and "path" in prompts):
        return read_source(prompts, "prompts")
    if isinstance(prompts, Sequence) and prompts:
        return SourceSettings(path=rows_file([{"turns": [row]} if isinstance(row, str) else row for row in prompts]))
    if isinstance(prompts, Sequence) or not isinstance(prompts, Table):
        raise UserError(f"prompts: give a file, a list of texts or rows, or a Dataset, but got {prompts!r:.60}.")
    return SourceSettings(path=rows_file(prompts))
