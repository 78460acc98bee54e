"""A data set on the Hub, its clone, or one that `datasets` has saved -> the readers of one split."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets

from draftsmith.data.read.files import ArrowTable, Reader
from draftsmith.data.read.listing import is_saved_data_set
from draftsmith.data.read.unpacking import JSON_SUFFIXES, SHEET_SUFFIXES, kind_of
from draftsmith.downloads import UNLOADABLE
from draftsmith.errors import UserError, first_line
from draftsmith.files import cache_folder, digest, read_json_or_empty, write_json
from draftsmith.recipe.schema import SourceSettings

UNREADABLE_DATA_SET = (*UNLOADABLE, datasets.exceptions.DatasetsError)
READER_OPTIONS = ("field", "columns", "filters", "names", "column_names", "skiprows")  # only `datasets` obeys these
NamedFile = tuple[Path, str]  # a file on this machine, and what the user knows it as


@dataclass(frozen=True)
class DataSet:
    settings: SourceSettings
    path: Path
    files: list[Path]  # the data files in that folder, or none if the data set is on the Hub
    card: dict | None  # the settings in a clone's README.md
    open_files: Callable[[Iterable[NamedFile], int | None], list[Reader]]  # takes files until it has that many rows

    @property
    def name(self) -> str:
        return self.settings.path

    def open(self, limit: int | None) -> list[Reader]:
        try:
            return self._open_saved() if is_saved_data_set(self.path) else self._open_published(limit)
        except UNREADABLE_DATA_SET as error:
            kind = "a data set" if self.files else "a file or a Hub data set"
            raise UserError(f"Cannot read '{self.name}' as {kind}: {first_line(error.__cause__ or error)}") from None

    def _open_saved(self) -> list[Reader]:
        saved = datasets.load_from_disk(self.path)
        table = self._chosen_split(saved) if isinstance(saved, dict) else saved
        files = tuple(Path(file["filename"]) for file in table.cache_files)
        return [ArrowTable(table.data, self.name, table._fingerprint, files)]

    def _open_published(self, limit: int | None) -> list[Reader]:
        """A Hub data set or its clone. Without a network, the files of the last download are read."""
        memo = cache_folder() / "hub" / f"{digest(self.name, self.settings.config, self.settings.split, limit)}.json"
        last_download = [(Path(file), name) for file, name in read_json_or_empty(memo).get("files", [])]
        can_work_offline = last_download and all(file.exists() for file, _ in last_download)
        try:
            builder = datasets.load_dataset_builder(str(self.path) if self.files else self.name, self.settings.config)
        except UNREADABLE_DATA_SET:
            if can_work_offline:
                return self.open_files(last_download, limit)
            raise
        splits = builder.config.data_files  # offline, a builder knows its cached tables and no files
        if can_work_offline and not splits:
            return self.open_files(last_download, limit)
        urls = list(self._chosen_split(splits)) if splits else []
        if not (urls and self._can_read_alone(urls, builder.config)):
            builder.download_and_prepare()
            table = builder.as_dataset(self.settings.split)
            return [ArrowTable(table.data, self.name, table._fingerprint)]
        if self.files:
            return self.open_files(((file, str(file)) for file in self._files_of_clone(urls, splits)), limit)

        downloaded: list[NamedFile] = []
        readers = self.open_files(self._download(urls, limit, downloaded), limit)
        with suppress(OSError):  # the cache may be read-only
            write_json(memo, {"files": [(str(file), name) for file, name in downloaded]})
        return readers

    def _can_read_alone(self, urls: list[str], config: Any) -> bool:
        """Whether our readers can do without `datasets`, which downloads every split and turns "42" into a number."""
        suffixes = [*JSON_SUFFIXES, ".parquet"]
        if getattr(config, "sep", ",") in ",\t":
            suffixes += SHEET_SUFFIXES
        has_options = any(getattr(config, option, None) for option in READER_OPTIONS)
        return not has_options and all(kind_of(url)[0] in suffixes for url in urls)

    def _download(self, urls: list[str], limit: int | None, downloaded: list[NamedFile]) -> Iterator[NamedFile]:
        """With a limit, a file is downloaded only when its rows are needed."""
        groups = [[url] for url in urls] if limit else [urls]
        for group in groups:
            for url, file in zip(group, datasets.DownloadManager().download(group), strict=True):
                downloaded.append((Path(file), f"{self.name} {Path(url).name}"))
                yield downloaded[-1]

    def _files_of_clone(self, urls: list[str], splits: dict[str, list[str]]) -> list[Path]:
        """If only the files' names say what the splits are, a file that names no split is for training."""
        by_real_path = {file.resolve(): file for file in self.files}
        files = [by_real_path.get(Path(url).resolve(), Path(url)) for url in urls]
        if self.settings.split == "train" and "configs" not in (self.card or {}):
            in_a_split = {Path(url).resolve() for split_urls in splits.values() for url in split_urls}
            files += [file for real, file in by_real_path.items() if real not in in_a_split]
        return list(dict.fromkeys(files))

    def _chosen_split(self, splits: dict[str, Any]) -> Any:
        if self.settings.split not in splits:
            raise ValueError(f"it has no split '{self.settings.split}', but {', '.join(map(str, splits))}")
        return splits[self.settings.split]
