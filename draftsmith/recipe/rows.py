"""Rows that a Python program holds in memory -> a file in the cache, which is then read as any other source."""

import hashlib
import io
import json
import shutil
from base64 import b64encode
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, Protocol, get_args, runtime_checkable

from draftsmith.errors import UserError, first_line
from draftsmith.files import cached_file, given_rows_folder
from draftsmith.recipe.schema import Column, SourceSettings


@runtime_checkable
class Table(Protocol):
    """Such as a `datasets.Dataset`."""

    def to_parquet(self, path_or_buf: Any, /) -> Any: ...


Rows = Sequence[Mapping[str, Any]] | Table


def with_rows_in_files(sources: Any) -> Any:
    """The value of data.train or data.validation, with the path of a file wherever it has rows."""
    if _are_rows(sources):
        return rows_file(sources)
    if isinstance(sources, list | tuple):
        return [with_rows_in_files(source) for source in sources]
    if not isinstance(sources, Mapping):
        return sources
    if "path" not in sources and any(isinstance(value, Table) for value in sources.values()):
        raise UserError(f"This data set has splits. Give one of them, such as dataset[{next(iter(sources))!r}].")
    if _are_rows(sources.get("path")):
        return {**sources, "path": rows_file(sources["path"])}
    return sources


def rows_file(rows: Rows) -> str:
    """The file is named by its content, so the same rows resume the same run."""
    with TemporaryFile() as scratch:
        if isinstance(rows, Sequence):
            scratch.writelines(_json_line(row, number) for number, row in enumerate(rows))
        else:
            rows.to_parquet(scratch)
        scratch.seek(0)
        name = hashlib.file_digest(scratch, "sha256").hexdigest()[:16]
        scratch.seek(0)
        extension = "jsonl" if isinstance(rows, Sequence) else "parquet"
        path = given_rows_folder() / f"{name}.{extension}"
        return str(cached_file(path, lambda file: shutil.copyfileobj(scratch, file)))


def _are_rows(value: Any) -> bool:
    """Whether the value holds rows of data, and not a path or the settings of sources."""
    if not isinstance(value, list | tuple):
        return isinstance(value, Table)
    if not value:
        return False
    first = value[0]
    if isinstance(first, Mapping):
        # A source is a mapping too. It has some of a source's settings, and none of a row's columns.
        has_source_setting = any(key in SourceSettings.model_fields for key in first)
        has_row_column = any(key in get_args(Column) for key in first)
        return has_row_column or not has_source_setting
    if isinstance(first, list | tuple) and first:  # a row may be a bare list of messages
        message = first[0]
        return isinstance(message, Mapping) and any(key in ("role", "from") for key in message)
    return False


def _json_line(row: Any, number: int) -> bytes:
    try:
        return json.dumps(row, default=as_json).encode() + b"\n"
    except (TypeError, ValueError) as error:
        raise UserError(f"Cannot use the row at index {number}: {first_line(error)}") from None


def as_json(value: Any) -> Any:
    """For `json.dumps`: paths, arrays and their scalars, the bytes of a file, and PIL images."""
    if isinstance(value, Path):
        return str(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "getexif"):
        mode = "RGB" if value.mode == "CMYK" else value.mode  # PNG has no CMYK
        png = io.BytesIO()
        value.convert(mode).save(png, "PNG")
        return f"data:image/png;base64,{b64encode(png.getvalue()).decode()}"
    if isinstance(value, bytes):
        return f"data:application/octet-stream;base64,{b64encode(value).decode()}"
    raise TypeError(f"it holds a {type(value).__name__}, which is no text, number, list, mapping or image")
