"""One file or table, read by row number, so that the token cache never has to copy an image."""

import json
import math
import re
import zlib
from array import array
from codecs import BOM_UTF8
from datetime import date
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa

from draftsmith.data.read import unpacking
from draftsmith.data.read.pictures import PictureRows
from draftsmith.data.read.rows import BadRow
from draftsmith.data.read.unpacking import MAX_ROW_BYTES, PIECE_BYTES, UNREADABLE, changed
from draftsmith.errors import first_line
from draftsmith.files import file_digest, stamp

# What tells one JSON document from JSONL: an array with no second array on the next line, an object that spans lines,
# or an OpenTelemetry export.
JSON_DOCUMENT_START = rb"\s*(\[(?![^\n]*\]\s*\n\s*\[)|\{\s*(\n|\"resourceSpans\"))"


class JsonLines:
    """Parsed line by line: Arrow's reader would turn the answer "42" into a number, and stop at one bad line."""

    def __init__(self, file: Path, name: str, limit: int | None, unit: str = "line") -> None:
        self.file = file
        self.name = name
        self.unit = unit
        # Each array has a value for every line that is not blank.
        self.offsets = array("q")
        self.line_numbers = array("q")
        self.checksums = array("L")  # they show if the file is saved again while it is in use
        with file.open("rb") as opened:
            offset = 0
            line_number = 1
            while len(self.offsets) != limit and (piece := opened.readline(PIECE_BYTES)):
                is_blank = not piece.removeprefix(BOM_UTF8).strip()
                checksum = zlib.crc32(piece)
                while piece and not piece.endswith(b"\n"):
                    piece = opened.readline(PIECE_BYTES)
                    checksum = zlib.crc32(piece, checksum)
                if not is_blank:
                    self.offsets.append(offset)
                    self.line_numbers.append(line_number)
                    self.checksums.append(checksum)
                offset = opened.tell()
                line_number += 1

    @property
    def version(self) -> str:
        return file_digest(self.file)

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, row: int) -> Any:
        try:
            with self.file.open("rb") as file:
                file.seek(self.offsets[row])
                line = file.readline(MAX_ROW_BYTES + 1)
        except FileNotFoundError:
            raise changed(self.name) from None
        _refuse_large(len(line))
        if zlib.crc32(line) != self.checksums[row]:
            raise changed(self.name)
        try:
            value = json.loads(line.decode("utf-8-sig"), parse_constant=lambda name: None)  # pandas writes NaN for null
        except UnicodeDecodeError:
            raise BadRow("not UTF-8 text", "save the file as UTF-8") from None
        except (ValueError, RecursionError) as error:
            if b"}\r{" in line:
                raise BadRow("broken JSON", "its lines end in a bare CR; save it with LF or CRLF") from None
            raise BadRow("broken JSON", re.sub(r"line \d+ (column \d+).*", r"\1", str(error))) from None
        if isinstance(value, dict) and UNREADABLE in value:
            raise BadRow("a row that does not fit the header", str(value[UNREADABLE]))
        return value

    def place(self, row: int) -> str:
        return f"{self.name} {self.unit} {self.line_numbers[row]}"


class ArrowTable:
    """Memory-mapped by `datasets`. Images stay the bytes of their files, for `load_image` to check and decode.

    `files` lists the mapped files if they are the user's, who may change them. It is empty for a copy in the cache.
    """

    def __init__(self, table: datasets.table.Table, name: str, version: str, files: tuple[Path, ...] = ()) -> None:
        self.table = table
        self.name = name
        self.version = version
        self.stamps = {file: stamp(file) for file in files}

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, row: int) -> Any:
        if any(stamp(file) != earlier for file, earlier in self.stamps.items()):
            raise changed(self.name)
        row_table = self.table.fast_slice(row, 1)
        _refuse_large(row_table.nbytes)
        try:
            return _as_written(row_table.to_pylist()[0], pa.struct(row_table.schema))
        except (ValueError, OverflowError, pa.ArrowException) as error:
            raise BadRow("damaged row", first_line(error)) from None

    def place(self, row: int) -> str:
        return f"{self.name} row {row + 1}"


Reader = JsonLines | ArrowTable | PictureRows


def open_file(file: Path, name: str, limit: int | None) -> Reader:
    """`name` says what kind of file it is, because a downloaded file has a name of its own."""
    suffix, compression = unpacking.kind_of(name)
    start = unpacking.first_bytes(file, name, compression)
    unpacking.refuse_other_formats(start, name, suffix)
    if suffix in unpacking.TABLE_SUFFIXES:
        table = datasets.table.MemoryMappedTable.from_file(str(unpacking.as_arrow(file, name, suffix, limit)))
        return ArrowTable(table, name, file_digest(file))
    if suffix in unpacking.SHEET_SUFFIXES:
        return JsonLines(unpacking.sheet_as_lines(file, name, suffix), name, limit, unit="row")
    if re.match(JSON_DOCUMENT_START, start.removeprefix(BOM_UTF8)):
        return JsonLines(unpacking.document_as_lines(file, name, limit), name, limit, unit="row")
    if compression:
        return JsonLines(unpacking.unpacked_lines(file, name, limit), name, limit)
    return JsonLines(file, name, limit)


def _refuse_large(size: int) -> None:
    if size > MAX_ROW_BYTES:
        raise BadRow("row too large", f"over {MAX_ROW_BYTES >> 20} MiB")


def _as_written(value: Any, kind: pa.DataType) -> Any:
    """Undo what Arrow did to make unlike rows fit one schema."""
    if isinstance(value, dict) and pa.types.is_struct(kind):
        # A tool's arguments have a null for every argument of every other tool.
        return {key: _as_written(inner, kind[key].type) for key, inner in value.items() if inner is not None}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_written(inner, kind.value_type) for inner in value]
    if isinstance(value, str) and isinstance(kind, pa.JsonType):
        # `datasets` stores the text "42" as it stores the number.
        return json.loads(value) if value.lstrip().startswith(('"', "[", "{")) else value
    if isinstance(value, float) and math.isnan(value):
        return None
    if isinstance(value, date):  # Arrow reads a text that looks like a date as one
        return value.isoformat().removesuffix("T00:00:00")
    return value if isinstance(value, str | bytes | int | float | list | dict | None) else str(value)
