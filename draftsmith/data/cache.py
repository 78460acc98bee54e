"""Tokenizes a source once, into memory-mapped Arrow files."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import datasets
import torch
from filelock import FileLock

from draftsmith.data.records import FEATURES, row_records
from draftsmith.data.sources import Source
from draftsmith.data.template import Template, read_template_file
from draftsmith.errors import UserError
from draftsmith.files import cache_folder, digest, stamp
from draftsmith.recipe.schema import DataSettings, Recipe

CACHE_VERSION = 2  # raise it when a change gives a row other records
ROWS_PER_WORKER = 1000
ROWS_PER_BATCH = 64
IMAGE_STAMP = "images.txt"


def tokenized(source: Source, recipe: Recipe, template: Template) -> datasets.Dataset:
    """The source's records, built if need be."""
    parent = _folder(source, recipe)
    parent.mkdir(parents=True, exist_ok=True)
    # Other ranks wait on a lock, not in a collective, which would time out.
    with FileLock(parent / ".lock"):
        folder = parent / digest(source.version, template.fingerprint)
        # Image files are not part of the key, and can be mended or replaced.
        if folder.exists() and (folder / IMAGE_STAMP).read_text() == _image_stamp(source, table := _load(folder)):
            return table
        with TemporaryDirectory(dir=parent, prefix=".") as scratch:
            fresh = Path(scratch) / "fresh"
            _build(source, recipe.data, template, fresh)
            (fresh / IMAGE_STAMP).write_text(_image_stamp(source, _load(fresh)))
            if folder.exists():
                folder.rename(Path(scratch) / "outdated")
            fresh.rename(folder)
        return _load(folder)


def last_tokenized(source: Source, recipe: Recipe) -> datasets.Dataset | None:
    """The newest records for these settings, found without a tokenizer or a download."""
    stamps = list(_folder(source, recipe).glob(f"[!.]*/{IMAGE_STAMP}"))
    return _load(max(stamps, key=lambda path: path.stat().st_mtime).parent) if stamps else None


def worker_count(settings: DataSettings) -> int:
    return min(os.cpu_count() or 1, 8) if settings.workers is None else settings.workers


def _folder(source: Source, recipe: Recipe) -> Path:
    return cache_folder() / digest(
        CACHE_VERSION,
        recipe.verifier.model_dump(include={"name", "revision", "trust_remote_code", "mm_processor_kwargs"}),
        recipe.data.model_dump(include={"max_length", "chat_template_kwargs"}),
        read_template_file(recipe),
        source.settings.model_dump(exclude={"weight"}),
        [str(path.absolute()) for path in (*source.files, source.given_image_root) if path],
        source.local_digest,
    )


def _load(folder: Path) -> datasets.Dataset:
    return datasets.concatenate_datasets([datasets.Dataset.from_file(str(f)) for f in sorted(folder.glob("*.arrow"))])


def _image_stamp(source: Source, table: datasets.Dataset) -> str:
    names = {name for chunk in table.data["image_files"].chunks for name in chunk.flatten().to_pylist()}
    # A Hub source's relative paths start at the working directory, which is no part of the key either.
    root = [str(source.image_root(0))] if names and source.hub_id else []
    return digest(root + [stamp(Path(name)) for name in sorted(names)])


def _build(source: Source, settings: DataSettings, template: Template, folder: Path) -> None:
    if not len(source):
        raise UserError(f"{source.name} has no rows.")
    folder.mkdir()
    workers = min(worker_count(settings), len(source) // ROWS_PER_WORKER)
    datasets.Dataset.from_dict({"row": range(len(source))}).map(
        _records,
        input_columns="row",
        fn_kwargs={"source": source, "template": template, "max_length": settings.max_length, "parent": os.getpid()},
        batched=True,
        batch_size=ROWS_PER_BATCH,
        features=FEATURES,
        num_proc=workers if workers > 1 else None,
        cache_file_name=str(folder / "records.arrow"),
        new_fingerprint="records",
        desc=f"Tokenizing {source.name}",
    )


def _records(rows: list[int], source: Source, template: Template, max_length: int, parent: int) -> dict[str, list[Any]]:
    if os.getpid() != parent:
        torch.set_num_threads(1)  # a forked process hangs in the thread pool that it inherits
    records = [record for row in rows for record in row_records(source, row, template, max_length)]
    return {column: [record[column] for record in records] for column in FEATURES}
