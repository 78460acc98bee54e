"""The token cache. A source is tokenized once, into a memory-mapped Arrow file."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile

import numpy as np
import pyarrow as pa
from datasets.table import MemoryMappedTable
from datasets.utils import tqdm

from draftsmith.data.chat.template import read_template_file
from draftsmith.data.entries import SCHEMA, RowTokenizer
from draftsmith.data.media.video import can_decode
from draftsmith.data.prompts import fetch_media
from draftsmith.data.sources import Source
from draftsmith.data.workers import map_in_workers
from draftsmith.devices import usable_cores
from draftsmith.errors import UserError
from draftsmith.files import (
    PRIVATE,
    cache_folder,
    cached_file,
    digest,
    file_digest,
    is_whole,
    read_json_or_empty,
    replacing,
    stamp,
    write_json,
)
from draftsmith.recipe.schema import DataSettings, VerifierSettings

READER_VERSION = 14  # raise it whenever a change of the code changes a row's entries
ROWS_PER_WORKER = 1000
MAX_DEFAULT_WORKERS = 64  # one rank tokenizes for its whole node, so its workers may take all the cores
ROWS_PER_BATCH = 64


@dataclass(frozen=True)
class CachedSource:
    file: Path
    table: MemoryMappedTable  # with the columns of `SCHEMA`
    # The source's number of `files`, the files `left_out`, its `unpacked_bytes`, and a stamp of its `media` files.
    notes: dict[str, Any]

    @classmethod
    def read(cls, file: Path) -> "CachedSource":
        return cls(file, MemoryMappedTable.from_file(str(file)), read_json_or_empty(file.with_suffix(".json")))

    def column(self, name: str) -> np.ndarray:
        return self.table[name].to_numpy()


def tokenized(
    tokenizer: RowTokenizer,
    settings: DataSettings,
    verifier: VerifierSettings,
    is_final: Callable[[CachedSource], bool],
) -> CachedSource:
    """The source's entries, built if need be. They are also built again if `is_final` refuses the cached ones."""
    source = tokenizer.source
    answers = source.answers and source.answers.name
    purpose = tokenizer.takes_prompts, tokenizer.uses_given_answers
    name = digest(source.version, tokenizer.writer.template.fingerprint, answers, purpose, can_decode())
    file = _folder(source, settings, verifier) / f"{name}.arrow"

    def is_current() -> bool:
        # Image files are not part of the name, so their sizes and dates are compared too.
        cached = CachedSource.read(file)
        return cached.notes.get("media") == _media_stamp(source, _media_files(cached.table.table)) and is_final(cached)

    def write(out: IO[bytes]) -> None:
        if not len(source):
            raise UserError(f"{source.name} has no rows.")
        fetch_media(source)
        names = set[str]()
        with pa.ipc.new_stream(out, SCHEMA) as writer:
            for batch in _batches(tokenizer, settings.workers):
                writer.write(batch)
                names |= _media_files(pa.Table.from_batches([batch]))
        source.require_unchanged()
        file.unlink(missing_ok=True)  # or a kill could leave the old entries beside the new notes
        notes = {"files": source.file_count, "left_out": source.left_out, "media": _media_stamp(source, names)}
        write_json(file.with_suffix(".json"), notes | {"unpacked_bytes": source.unpacked_bytes})

    return CachedSource.read(cached_file(file, write, is_current))


def first_read(settings: DataSettings) -> datetime:
    """When this data was first read. A template that prints the date keeps that one, so its tokens stay the same."""
    versions = [Source.of(source, settings).local_digest for source in settings.train]
    file = cache_folder() / "first-read" / digest(versions, [source.path for source in settings.train])
    cached_file(file, lambda out: out.writelines([datetime.now().isoformat().encode()]))
    return datetime.fromisoformat(file.read_text())


def last_tokenized(source: Source, settings: DataSettings, verifier: VerifierSettings) -> CachedSource | None:
    """The newest entries for these settings, found without a tokenizer or a download."""
    files = sorted(_folder(source, settings, verifier).glob("*.arrow"), key=lambda file: file.stat().st_mtime)
    return CachedSource.read(files[-1]) if files and is_whole(files[-1]) else None


def _folder(source: Source, settings: DataSettings, verifier: VerifierSettings) -> Path:
    return cache_folder() / digest(
        READER_VERSION,
        verifier.model_dump(exclude={"states", "dtype", "dequantize", "shard", "compile"}),
        settings.model_dump(include={"max_length", "chat_template_kwargs", "allowed_media_domains"}),
        read_template_file(settings),
        source.settings.model_dump(exclude={"weight", "regenerate"}),
        [str(path.absolute()) for path in (*source.files, source.given_image_root) if path],
        [str(path) for path in source.other_files],
        source.local_digest,
    )


def _media_files(table: pa.Table) -> set[str]:
    return {name for chunk in table["media_files"].chunks for name in chunk.flatten().to_pylist()}


def _media_stamp(source: Source, names: set[str]) -> str:
    # A Hub source's relative paths start at the working directory, so a change of that counts as well.
    root = [str(source.media_access(0).root)] if names and source.hub_id else []
    return digest(root + [stamp(Path(name)) for name in sorted(names)])


def _batches(tokenizer: RowTokenizer, workers: int | None) -> Iterator[pa.RecordBatch]:
    if workers is None:
        workers = min(len(usable_cores()), MAX_DEFAULT_WORKERS)
    rows = range(len(tokenizer.source))
    name = tokenizer.source.name
    pieces = [rows[start : start + ROWS_PER_BATCH] for start in rows[::ROWS_PER_BATCH]]
    progress = {"total": len(pieces), "desc": f"Tokenizing {name}", "unit_scale": ROWS_PER_BATCH, "unit": " rows"}
    workers = min(workers, len(rows) // ROWS_PER_WORKER)
    if workers <= 1:
        yield from tqdm(map(tokenizer.batch, pieces), **progress)
    else:
        yield from tqdm(map_in_workers(tokenizer.batch, pieces, workers), **progress)


def count_targets(file: Path, repeats: np.ndarray, vocab_size: int) -> np.ndarray:
    """How often each token is a draft's target in a source's cached requests, each taken `repeats` times.

    The count of the whole source is cached, so only the requests with an unusual number of repeats are read again.
    """
    usual = np.bincount(repeats).argmax()
    if not usual:
        return _count(file, repeats, vocab_size)
    memo = file.with_name(f"{file_digest(file)}.npz")  # a zip file, whose checksum shows any damage
    try:
        with np.load(memo) as stored:
            whole = stored["counts"]
    except (OSError, ValueError, EOFError, KeyError, BadZipFile, zlib.error):
        whole = _count(file, np.ones_like(repeats), vocab_size)
        with suppress(OSError), replacing(memo, PRIVATE) as partial, partial.open("wb") as out:  # it may be read-only
            np.savez_compressed(out, counts=whole)
    return usual * whole + _count(file, repeats - usual, vocab_size)


def _count(file: Path, repeats: np.ndarray, vocab_size: int) -> np.ndarray:
    counts = np.zeros(vocab_size, np.int64)
    if not repeats.any():
        return counts
    # Streamed, because the pages of a mapped file that have been read count as the process's memory.
    for batch in pa.ipc.open_stream(pa.OSFile(str(file))):
        requests = batch["requests"].flatten()
        batch_repeats, repeats = np.split(repeats, [len(requests)])
        if not batch_repeats.any():
            continue
        input_ids = batch["input_ids"].flatten().to_numpy()
        entry_of = batch["requests"].value_parent_indices().to_numpy()
        # For each request, what turns a position in its sample into an index into `input_ids`.
        shift = (batch["input_ids"].offsets.to_numpy()[1:] - batch["length"].to_numpy())[entry_of]
        ends = requests.field("end").to_numpy()
        starts = np.minimum(requests.field("start").to_numpy() + 1, ends)  # an answer's first token is never drafted
        edges = np.stack([starts + shift, ends + shift], axis=1).ravel()
        # The edges cut the tokens into runs that lie alternately outside an answer, with weight 0, and inside one.
        run_weights = np.insert(batch_repeats, np.arange(len(entry_of) + 1), 0)
        run_lengths = np.diff(edges, prepend=0, append=len(input_ids))
        np.add.at(counts, input_ids, run_weights.repeat(run_lengths))
    return counts
