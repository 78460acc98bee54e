"""One file or table, read by row number, so that the token cache never has to copy an image."""

import gzip
import json
import math
import re
import shutil
import zlib
from array import array
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from datetime import date
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from draftsmith.data.read.rows import BadRow
from draftsmith.errors import UserError, first_line
from draftsmith.files import cache_folder, file_digest, replacing

MAX_ROW_BYTES = 64 << 20
MAX_DOCUMENT_BYTES = 4 << 30
PARQUET_BATCH = 256


class JsonLines:
    """Parsed line by line: Arrow's reader would turn the answer "42" into a number, and stop at one bad line."""

    def __init__(self, file: Path, name: str, limit: int | None, unit: str = "line") -> None:
        self.file, self.name, self.unit = file, name, unit
        self.offsets, self.numbers = array("q"), array("q")  # of the lines that are not blank
        with file.open("rb") as opened:
            offset, number, starts_line = 0, 1, True
            while (piece := opened.readline(1 << 20)) and len(self.offsets) != limit:
                if starts_line and piece.removeprefix(BOM_UTF8).strip():
                    self.offsets.append(offset)
                    self.numbers.append(number)
                starts_line = piece.endswith(b"\n")
                offset, number = offset + len(piece), number + starts_line

    @property
    def version(self) -> str:
        return file_digest(self.file)

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, row: int) -> Any:
        with self.file.open("rb") as file:
            file.seek(self.offsets[row])
            line = file.readline(MAX_ROW_BYTES + 1)
        _refuse_large(len(line))
        try:
            return json.loads(line.decode("utf-8-sig"), parse_constant=lambda name: None)  # pandas writes NaN for null
        except UnicodeDecodeError:
            raise BadRow("not UTF-8 text", "save the file as UTF-8") from None
        except (ValueError, RecursionError) as error:
            if b"}\r{" in line:
                raise BadRow("broken JSON", "its lines end in a bare CR; save it with LF or CRLF") from None
            raise BadRow("broken JSON", re.sub(r"line \d+ (column \d+).*", r"\1", str(error))) from None

    def place(self, row: int) -> str:
        return f"{self.name} {self.unit} {self.numbers[row]}"


class ArrowTable:
    """Memory-mapped by `datasets`. Images stay the bytes of their files, for `load_image` to check and decode."""

    def __init__(self, table: datasets.table.Table, name: str, version: str) -> None:
        self.table, self.name, self.version = table, name, version

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, row: int) -> Any:
        one = self.table.fast_slice(row, 1)
        _refuse_large(one.nbytes)
        return _as_written(one.to_pylist()[0], pa.struct(one.schema))

    def place(self, row: int) -> str:
        return f"{self.name} row {row + 1}"


Reader = JsonLines | ArrowTable


def open_file(file: Path, name: str, limit: int | None) -> Reader:
    if file.suffix.lower() == ".parquet":
        return _parquet(file, name, limit)
    if name.lower().endswith(".gz"):
        file = _gunzipped(file, name)
    with file.open("rb") as opened:
        start = opened.read(1 << 20)
    if start.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        raise UserError(f"{name} is UTF-16 text. Save it as UTF-8.")
    # One JSON document: an array with no second array on the next line, or an object that spans lines.
    if re.match(rb"\s*(\[(?![^\n]*\]\s*\n\s*\[)|\{\s*\n)", start.removeprefix(BOM_UTF8)):
        return JsonLines(_one_row_a_line(file, name), name, limit, unit="row")
    return JsonLines(file, name, limit)


def _parquet(file: Path, name: str, limit: int | None) -> ArrowTable:
    """Unpack it here, because `datasets` would key its copy by the file's date, and read the name as a glob."""
    version, batches = file_digest(file), limit and math.ceil(limit / PARQUET_BATCH)
    if not (arrow := cache_folder() / "unpacked" / f"{version}{f'-{batches}' if batches else ''}.arrow").exists():
        try:
            parquet = pq.ParquetFile(file)
            with replacing(arrow) as partial, pa.ipc.new_stream(str(partial), parquet.schema_arrow) as out:
                for batch in islice(parquet.iter_batches(PARQUET_BATCH), batches):
                    out.write(batch)
        except pa.ArrowException as error:
            raise UserError(f"Cannot read '{name}' as a parquet file: {first_line(error)}") from None
    return ArrowTable(datasets.table.MemoryMappedTable.from_file(str(arrow)), name, version)


def _gunzipped(file: Path, name: str) -> Path:
    if not (plain := cache_folder() / "unpacked" / file_digest(file)).exists():
        try:
            with replacing(plain) as partial, gzip.open(file) as packed, partial.open("wb") as out:
                shutil.copyfileobj(packed, out)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UserError(f"Cannot unpack {name}: {first_line(error)}") from None
    return plain


def _one_row_a_line(file: Path, name: str) -> Path:
    """Rewrite a JSON document as JSONL, once, so that no rank or worker has to hold all of it."""
    if file.stat().st_size > MAX_DOCUMENT_BYTES:
        raise UserError(f"{name} is one JSON document of over {MAX_DOCUMENT_BYTES >> 30} GiB. Save it as JSONL.")
    if (lines := cache_folder() / "unpacked" / f"{file_digest(file)}.jsonl").exists():
        return lines
    try:
        text, values, position = file.read_text(encoding="utf-8-sig"), [], 0
        while start := re.compile(r"\S").search(text, position):
            value, position = json.JSONDecoder().raw_decode(text, start.start())
            values.append(value)
    except UnicodeDecodeError:
        raise UserError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{name} is not valid JSON: {error}.") from None
    rows = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    with replacing(lines) as partial, partial.open("w") as out:
        out.writelines(json.dumps(row) + "\n" for row in rows)
    return lines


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
