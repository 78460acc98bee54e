"""A recipe's source -> its files or its table, as one numbered run of rows."""

import glob
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Any

import datasets

from draftsmith.data.read.files import ArrowTable, Reader, open_file
from draftsmith.data.read.rows import Numbering, standard_row
from draftsmith.downloads import UNLOADABLE
from draftsmith.errors import UserError, first_line
from draftsmith.files import BUNDLED_DATA, digest, file_digest, is_hub_id, user_path
from draftsmith.recipe.schema import SourceSettings

DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".jsonl.gz", ".ndjson.gz", ".json.gz", ".parquet")
FAILED_SUFFIX = ".failed.jsonl"  # the file in which `regenerate` lists the rows that it could not rewrite


class Source:
    """One entry of data.train or data.validation. Nothing is read or downloaded until a row is asked for."""

    def __init__(self, settings: SourceSettings, image_root: str | None = None) -> None:
        self.settings, self.name = settings, settings.path
        self.path = BUNDLED_DATA.get(settings.path, user_path(settings.path))
        self.given_image_root = user_path(image_root).resolve() if image_root else None
        self._is_saved = any((self.path / name).is_file() for name in ("state.json", "dataset_dict.json"))
        self._card = self.path / "README.md"
        self._has_card = self._card.is_file() and self._card.read_bytes().startswith(b"---")
        self.files = self._find_files()
        self.hub_id = None if self.files else settings.path
        has_splits = self.hub_id or self._is_saved or self._has_card
        if not has_splits and (settings.config or settings.split != "train"):
            raise UserError(f"{self.name} has no splits or configs. Name the files that you want, with a glob.")

    def __len__(self) -> int:
        return min(self._numbering.total, self.settings.rows or self._numbering.total)

    def __getitem__(self, row: int) -> dict[str, Any]:
        """The row in the standard shape."""
        part, within = self._numbering.locate(row)
        return standard_row(self._readers[part][within], self.settings.columns)

    def place(self, row: int) -> str:
        """Where a user finds the row."""
        part, within = self._numbering.locate(row)
        return self._readers[part].place(within)

    def image_root(self, row: int) -> Path:
        """Where the row's relative image paths start."""
        if self.given_image_root or self.hub_id:
            return self.given_image_root or Path.cwd()
        is_data_set = self._is_saved or self._has_card
        return (self.path if is_data_set else self.files[self._numbering.locate(row)[0]].parent).absolute()

    def would_hold(self, file: Path) -> bool:
        """Whether the file, once it is written, would be read as a part of this source."""
        file, own = file.resolve(), self.path.resolve()
        in_folder = own in file.parents and file.name.lower().endswith(DATA_SUFFIXES)
        at_any_depth = "**" in self.name and fnmatch(str(file), str(own).replace("**/", "*"))
        return in_folder or file == own or (not own.exists() and (file.match(str(own)) or at_any_depth))

    @cached_property
    def local_digest(self) -> str:
        """A digest of the content of its files on this machine."""
        return digest([file_digest(file) for file in self.files + [self._card] * self._has_card])

    @property
    def version(self) -> str:
        """A digest that changes whenever the content does."""
        return self.local_digest if self.files else digest([reader.version for reader in self._readers])

    def _find_files(self) -> list[Path]:
        if self.path.is_file():
            return [self.path]
        if self.path.is_dir():
            found = glob.glob(f"{glob.escape(str(self.path))}/**", recursive=True)  # noqa: PTH207 (skips hidden files)
            suffixes = (".arrow",) if self._is_saved else DATA_SUFFIXES
            found = [name for name in found if name.lower().endswith(suffixes)]
            problem = f"The folder {self.name} holds no JSONL, JSON or parquet file."
        elif is_hub_id(self.name) and not self.name.lower().endswith(DATA_SUFFIXES):
            return []
        else:
            found = glob.glob(str(self.path), recursive=True)  # noqa: PTH207 (the pattern may be absolute)
            problem = f"There is no data file {self.name}. Give a path, a glob, or a Hub id such as owner/name."
        if files := sorted(Path(name) for name in found if Path(name).is_file() and not name.endswith(FAILED_SUFFIX)):
            return files
        raise UserError(problem)

    @cached_property
    def _numbering(self) -> Numbering:
        return Numbering(self._readers)

    @cached_property
    def _readers(self) -> list[Reader]:
        if self._is_saved or self._has_card or self.hub_id:
            try:
                return self._saved() if self._is_saved else self._published()
            except (*UNLOADABLE, datasets.exceptions.DatasetsError) as error:
                kind = "a data set" if self.files else "a file or a Hub data set"
                raise UserError(
                    f"Cannot read '{self.name}' as {kind}: {first_line(error.__cause__ or error)}"
                ) from None
        return self._opened([(file, self.name if file == self.path else str(file)) for file in self.files])

    def _opened(self, files: list[tuple[Path, str]]) -> list[Reader]:
        readers, limit, rows = [], self.settings.rows, 0
        for file, name in files:
            readers.append(open_file(file, name, limit))
            if limit and (rows := rows + len(readers[-1])) >= limit:
                break
        return readers

    def _saved(self) -> list[Reader]:
        table = datasets.load_from_disk(self.path)
        return [self._whole(self._own_split(table) if isinstance(table, dict) else table)]

    def _published(self) -> list[Reader]:
        builder = datasets.load_dataset_builder(self.hub_id or str(self.path), self.settings.config)
        # Offline, a builder knows its cached tables and no files.
        urls = self._own_split(builder.config.data_files) if builder.config.data_files else []
        ours = DATA_SUFFIXES[:-1] if self.hub_id else DATA_SUFFIXES
        if urls and all(url.lower().endswith(ours) for url in urls) and not getattr(builder.config, "field", None):
            names = [f"{self.name} {Path(url).name}" for url in urls]
            return self._opened(list(zip(map(Path, datasets.DownloadManager().download([*urls])), names, strict=True)))
        builder.download_and_prepare()
        return [self._whole(builder.as_dataset(self.settings.split))]

    def _whole(self, dataset: datasets.Dataset) -> ArrowTable:
        return ArrowTable(dataset.data, self.name, dataset._fingerprint)

    def _own_split(self, splits: dict[str, Any]) -> Any:
        if self.settings.split not in splits:
            raise ValueError(f"it has no split '{self.settings.split}', but {', '.join(map(str, splits))}")
        return splits[self.settings.split]
