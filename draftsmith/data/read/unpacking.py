"""A data file of any kind -> plain JSONL or Arrow in the cache, made once, in which a row can be found by number."""

import csv
import json
import math
import re
import shutil
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path, PurePath
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.compression import compr

from draftsmith.errors import UserError, counted, first_line
from draftsmith.files import cache_folder, cached_file, file_digest

MAX_ROW_BYTES = 64 << 20
MAX_DOCUMENT_BYTES = 4 << 30
PARQUET_BATCH = 256
UNREADABLE = "draftsmith: unreadable"  # the only key of a line that stands for a bad row of a CSV file

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SHEET_SUFFIXES = (".csv", ".tsv")
TABLE_SUFFIXES = (".parquet", ".arrow", ".feather")
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4"}
PLAIN_SUFFIXES = JSON_SUFFIXES + SHEET_SUFFIXES + TABLE_SUFFIXES
DATA_SUFFIXES = tuple(kind + end for kind in PLAIN_SUFFIXES for end in ("", *COMPRESSIONS))
# How a file begins -> what it is, and what to do with it.
OTHER_FORMATS = {
    rb"version https://git-lfs": "a git-LFS pointer, and not the file itself. Run `git lfs pull`",
    rb"PK\x03\x04.*(\[Content_Types\]|xl/)": "an Excel workbook (XLSX). Save the sheet as CSV UTF-8",
    rb"PK\x03\x04.*opendocument": "an OpenDocument spreadsheet (ODS). Save the sheet as CSV UTF-8",
    rb"PK\x03\x04": "a zip archive. Unpack it, and give the folder",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook (XLS). Save the sheet as CSV UTF-8",
    rb".{257}ustar[\0 ]": "a tar archive. Unpack it, and give the folder",
    rb"7z\xbc\xaf|Rar!\x1a": "a 7z or RAR archive. Unpack it, and give the folder",
    rb"SQLite format 3\0": "an SQLite database. Export its rows as JSONL or CSV",
    rb"%PDF-": "a PDF document, and holds no rows",
    rb"\x80[\x02-\x05]": "a Python pickle. Save its rows as JSONL or parquet",
    rb"(?i:\s*<(!doctype html|html))": "a web page, perhaps from a download that has failed",
    b"|".join(map(re.escape, (BOM_UTF16_LE, BOM_UTF16_BE))): "UTF-16 text. Save it as UTF-8",
}
SIGNATURES = {
    b"\x1f\x8b": (".gz",),
    b"BZh9": (".bz2",),
    b"\xfd7zXZ": (".xz",),
    b"\x28\xb5\x2f\xfd": (".zst",),
    b"PAR1": (".parquet",),
    b"ARROW1": (".arrow", ".feather"),
    b"\xff\xff\xff\xff": (".arrow", ".feather"),
}


def changed(name: str) -> UserError:
    mend = "Run the command again once it is complete, or give a copy of it."
    return UserError(f"{name} has changed while the job was reading it. Nothing wrong has been stored.\n{mend}")


def kind_of(name: str) -> tuple[str, str]:
    """The suffix of the format, and that of the compression or ""."""
    path = PurePath(name.lower())
    return (PurePath(path.stem).suffix, path.suffix) if path.suffix in COMPRESSIONS else (path.suffix, "")


def first_bytes(file: Path, name: str, compression: str) -> bytes:
    with file.open("rb") as opened:
        start = opened.read(1 << 20)
    if not compression or start.startswith(b"version https://git-lfs"):
        return start
    with _unpacked(file, name, compression) as packed:
        return packed.read(1 << 20)


def refuse_other_formats(start: bytes, name: str, suffix: str) -> None:
    for pattern, what in OTHER_FORMATS.items():
        if re.match(pattern, start, re.DOTALL):
            raise UserError(f"{name} is {what}.")
    for signature, suffixes in SIGNATURES.items():
        if start.startswith(signature) and suffix not in suffixes:
            raise UserError(f"{name} is a {suffixes[0]} file under another name. End its name in {suffixes[0]}.")
    if start.strip() and not (suffix in PLAIN_SUFFIXES or re.search(rb"(?m)^\s*[\[{]", start.removeprefix(BOM_UTF8))):
        raise UserError(f"{name} holds no JSON. If it is a table with a header, end its name in .csv or .tsv.")


def decompressed(file: Path, name: str, compression: str) -> Path:
    def write(out: IO[bytes]) -> None:
        with _unpacked(file, name, compression) as packed:
            shutil.copyfileobj(packed, out)

    return _converted(file, name, "", write)


def as_arrow(file: Path, name: str, suffix: str, limit: int | None) -> Path:
    """Unpacked here, because `datasets` would key its copy by the file's date, and read the name as a glob."""
    count = math.ceil(limit / PARQUET_BATCH) if limit and suffix == ".parquet" else None

    def write(out: IO[bytes]) -> None:
        with _explained(f"Cannot read '{name}' as {'a parquet' if suffix == '.parquet' else 'an Arrow'} file"):
            schema, batches = _batches(file, suffix)
            with pa.ipc.new_stream(out, schema) as writer:
                for batch in islice(batches, count):
                    batch.validate(full=True)
                    writer.write(batch)

    return _converted(file, name, f"-{count}.arrow" if count else ".arrow", write)


def _batches(file: Path, suffix: str) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    if suffix == ".parquet":
        parquet = pq.ParquetFile(file, page_checksum_verification=True)
        return parquet.schema_arrow, parquet.iter_batches(PARQUET_BATCH)
    if pa.OSFile(str(file)).read(6) == b"ARROW1":
        reader = pa.ipc.open_file(pa.OSFile(str(file)))
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    stream = pa.ipc.open_stream(pa.OSFile(str(file)))
    return stream.schema, iter(stream)


def document_as_lines(file: Path, name: str) -> Path:
    """One JSON document as JSONL, so that no rank or worker has to hold all of it."""
    if file.stat().st_size > MAX_DOCUMENT_BYTES:
        raise UserError(f"{name} is one JSON document of over {MAX_DOCUMENT_BYTES >> 30} GiB. Save it as JSONL.")

    def write(out: IO[bytes]) -> None:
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
        out.writelines(json.dumps(row).encode() + b"\n" for row in rows)

    return _converted(file, name, ".jsonl", write)


def sheet_as_lines(file: Path, name: str, suffix: str) -> Path:
    """A CSV or TSV file as JSONL, whose line numbers are the row numbers that a spreadsheet shows."""

    def write(out: IO[bytes]) -> None:
        number = 0
        try:
            with file.open(encoding="utf-8-sig") as text:  # line breaks in a cell become LF too
                for number, row in enumerate(_sheet_rows(text, name, suffix), start=1):  # noqa: B007
                    out.write(json.dumps(row).encode() + b"\n" if row else b"\n")
        except UnicodeDecodeError:
            raise UserError(f"{name} is not UTF-8 text. Save it as CSV UTF-8.") from None
        except csv.Error as error:
            mend = "A cell that begins with a quote must end with one, and a quote within it must be doubled."
            raise UserError(f"{name} row {number + 1} cannot be read: {error}.\n{mend}") from None

    return _converted(file, name, f"{suffix}.jsonl", write)


def _sheet_rows(text: IO[str], name: str, suffix: str) -> Iterator[dict[str, str]]:
    """Every cell stays text, so that the answer 007 is not turned into 7. The header and blank rows are empty."""
    csv.field_size_limit(MAX_ROW_BYTES)
    while (line := text.readline(MAX_ROW_BYTES)) and not line.strip("\n\t ,;"):
        yield {}
    if stated := re.fullmatch(r"sep=(.)\s*", line):  # Excel's own hint
        line = text.readline(MAX_ROW_BYTES)
    unquoted = re.sub(r'"[^"]*"', '""', line)
    # Where the comma is the decimal mark, spreadsheets separate the cells of a CSV file with semicolons.
    separator = stated[1] if stated else max("\t,;" if suffix == ".tsv" else ",;\t", key=unquoted.count)
    is_spaced = f"{separator} " in unquoted
    rows = csv.reader(chain([line], text), delimiter=separator, strict=True, skipinitialspace=is_spaced)
    header = [cell.strip() for cell in next(rows, [])]
    if repeated := [column for column, count in Counter(header).items() if column and count > 1]:
        raise UserError(f"{name} has two columns called '{repeated[0][:60]}'. Rename one of them.")
    yield {}
    named = max((number for number, column in enumerate(header, start=1) if column), default=0)
    for cells in rows:
        if not any(cell.strip() for cell in cells):
            yield {}
        elif len(cells) < named or any(cells[len(header) :]):
            mend = f"put quotes around a cell that holds {separator!r} or a line break"
            yield {UNREADABLE: f"it has {counted(len(cells), 'cell')}, and the header {len(header)}; {mend}"}
        else:
            yield {column: cell for column, cell in zip(header, cells, strict=False) if column and cell}


def _converted(file: Path, name: str, ending: str, write: Callable[[IO[bytes]], None]) -> Path:
    version = file_digest(file)

    def write_unless_changed(out: IO[bytes]) -> None:
        write(out)
        if file_digest(file) != version:
            raise changed(name)

    return cached_file(cache_folder() / "unpacked" / f"{version}{ending}", write_unless_changed)


@contextmanager
def _unpacked(file: Path, name: str, compression: str) -> Iterator[IO[bytes]]:
    with _explained(f"Cannot unpack {name}"), file.open("rb") as packed:
        yield compr[COMPRESSIONS[compression]](packed, mode="rb")


@contextmanager
def _explained(failure: str) -> Iterator[None]:
    """Each library has errors of its own for damaged content. An error of the disk has a number, and passes."""
    try:
        yield
    except Exception as error:
        if getattr(error, "errno", None):
            raise
        raise UserError(f"{failure}: {first_line(error)}") from None
