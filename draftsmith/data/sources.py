"""A recipe's source -> its files or its table, as one numbered run of rows."""

import json
import math
import shlex
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Any

from draftsmith.data.answers import AnswerFile
from draftsmith.data.copies import find_copies
from draftsmith.data.media.locations import MediaAccess
from draftsmith.data.read import listing
from draftsmith.data.read.data_sets import DataSet, NamedFile
from draftsmith.data.read.files import ArrowTable, JsonLines, Reader, open_file
from draftsmith.data.read.pictures import PictureRows
from draftsmith.data.read.rows import COPY, UNKNOWN_SHAPE, BadRow, Numbering
from draftsmith.data.read.unpacking import SHEET_SUFFIXES, changed, is_data_file, kind_of
from draftsmith.data.shapes.links import Links
from draftsmith.data.shapes.messages import require_meant_for_training
from draftsmith.data.shapes.parsing import is_request, parse_conversation
from draftsmith.data.shapes.standard import standard_row
from draftsmith.data.shapes.unread import require_read
from draftsmith.errors import UserError
from draftsmith.files import (
    BUNDLED_DATA,
    digest,
    file_digest,
    given_rows_folder,
    is_hub_id,
    user_path,
)
from draftsmith.recipe.schema import DataSettings, SourceSettings


class Source:
    """One entry of data.train or data.validation. Nothing is read or downloaded until a row is asked for."""

    def __init__(
        self,
        settings: SourceSettings,
        image_root: str | None = None,
        allowed_domains: Sequence[str] = (),
        *,
        for_training: bool = False,
        text_only: bool = False,
        uses_harmony: bool = False,
        max_length: float = math.inf,
    ) -> None:
        self.settings = settings
        self.name = settings.path
        self.for_training = for_training  # rows that are only scored may be marked as not for training
        self.text_only = text_only  # whether the verifier takes no images
        self.path = BUNDLED_DATA.get(settings.path, user_path(settings.path))
        self.given_image_root = user_path(image_root).resolve() if image_root else None
        self.allowed_domains = tuple(allowed_domains)
        self._failed_downloads: dict[str, str] = {}
        self._is_saved = listing.is_saved_data_set(self.path)
        self._card = listing.read_card(self.path)
        self.files, self.other_files = self._find_files()
        self.hub_id = None if self.files else settings.path
        self._is_data_set = bool(self.hub_id or self._is_saved or self._card is not None)
        if not self._is_data_set and (settings.config or settings.split != "train"):
            raise UserError(f"{self.name} has no splits or configs. Name the files that you want, with a glob.")
        self.answers: AnswerFile | None = None  # the verifier's own, which take the place of the given ones
        self._logs: dict[Reader, bool] = {}
        self._links = Links(self._whole_originals, max_length, uses_harmony=uses_harmony)

    @classmethod
    def of(cls, settings: SourceSettings, data: DataSettings, *, for_training: bool = True, **options: Any) -> "Source":
        return cls(settings, data.image_root, data.allowed_media_domains, for_training=for_training, **options)

    def __len__(self) -> int:
        return min(self._numbering.total, self.settings.rows or self._numbering.total)

    def __getitem__(self, row: int) -> dict[str, Any]:
        """The row in the standard shape."""
        part, within = self._numbering.locate(row)
        reader = self._readers[part]
        original = self._copies.get(reader)
        if original:
            raise BadRow(COPY, original.name)
        raw = self._links.completed(reader[within], reader)
        fields = standard_row(raw, self.settings.columns, text_only=self.text_only)
        return self.answers.applied_to(fields, row) if self.answers else fields

    def checked(self, row: int, *, with_answers: bool) -> dict[str, Any]:
        """The row, or `BadRow` if part of its prompts was left unread. `with_answers` checks its answers too."""
        fields = self[row]
        is_answered = self.answers and self.answers.has(row)
        if is_answered:  # it was checked before the verifier answered it
            return fields
        ignored = [*self.settings.ignore, *self.settings.columns.values()]
        if self.for_training:
            require_meant_for_training(fields, ignored)
        require_read(fields, ignored, with_answers=with_answers)
        return fields

    def place(self, row: int) -> str:
        """Where a user finds the row."""
        part, within = self._numbering.locate(row)
        return self._readers[part].place(within)

    def media_access(self, row: int) -> MediaAccess:
        part, _ = self._numbering.locate(row)
        return self._media_access(self._readers[part])

    def _media_access(self, reader: Reader) -> MediaAccess:
        if self.given_image_root or self.hub_id or self.path.parent == given_rows_folder():
            root = self.given_image_root or Path.cwd()
        elif self._is_data_set:
            root = self.path
        elif self.path.is_file():
            root = self.path.parent
        else:
            root = Path(reader.name).parent
        is_confined = bool(self.hub_id) or self._is_a_log(reader)
        return MediaAccess(root.absolute(), self.allowed_domains, self._failed_downloads, is_confined)

    def _is_a_log(self, reader: Reader) -> bool:
        """Whether the file is a server's log. A client can disguise its own request, so three rows are looked at."""
        if reader not in self._logs:
            self._logs[reader] = False
            for row in {0, len(reader) // 2, len(reader) - 1}:
                with suppress(BadRow):
                    raw = reader[row]
                    if isinstance(raw, dict) and is_request(raw):
                        self._logs[reader] = True
        return self._logs[reader]

    def would_hold(self, file: Path) -> bool:
        """Whether the file, once it is written, would be read as a part of this source."""
        file = file.resolve()
        path = self.path.resolve()
        if file == path or (path in file.parents and is_data_file(file.name)):
            return True
        if path.exists():  # so it is no glob
            return False
        matches_at_any_depth = "**" in self.name and fnmatch(str(file), str(path).replace("**/", "*"))
        return file.match(str(path)) or matches_at_any_depth

    @property
    def file_count(self) -> int:
        return len(self.files if self.settings.prompts else self._readers)

    @property
    def unpacked_bytes(self) -> int:
        """The size of the copies that are read in place of parquet files, compressed files and the like."""
        size = 0
        for reader in self._readers:
            if isinstance(reader, ArrowTable):
                if not reader.stamps:  # only the user's own files have stamps
                    size += reader.table.nbytes
            elif isinstance(reader, JsonLines) and reader.file not in self.files:
                size += reader.file.stat().st_size
        return size

    @property
    def left_out(self) -> list[str]:
        """The files of a folder that are not read, though they might hold rows."""
        if self.settings.prompts:
            return [file.name for file in self.other_files]
        if self._is_saved or not self.path.is_dir():
            return []
        read = {reader.name for reader in self._readers}
        was_cut_short = self.settings.rows and self._numbering.total >= self.settings.rows
        unread = [] if was_cut_short or self.name in read else [file for file in self.files if str(file) not in read]
        return [str(file.relative_to(self.path)) for file in sorted(unread + self.other_files)]

    @cached_property
    def local_digest(self) -> str:
        """A digest of the content of its files on this machine."""
        return self._digest_now()

    @property
    def version(self) -> str:
        """A digest that changes whenever the content does."""
        return self.local_digest if self.files else digest([reader.version for reader in self._readers])

    def require_unchanged(self) -> None:
        if not all(file.exists() for file in self.files) or self._digest_now() != self.local_digest:
            raise changed(self.name)

    def _digest_now(self) -> str:
        files = list(self.files)
        if self._card is not None:
            files.append(self.path / "README.md")
        return digest([*map(file_digest, files), *self.settings.prompts])

    def _find_files(self) -> tuple[list[Path], list[Path]]:
        """The data files, and a folder's other files."""
        if self.settings.prompts:
            pictures, others = listing.pictures_in(self.path)
            if not pictures:
                raise UserError(f"{self.name} has `prompts`, which are for pictures, but holds none.")
            return pictures, others
        if self.path.is_file():
            return [self.path], []
        if self.path.is_dir():
            found = listing.files_in(self.path)
            if self._is_saved:
                files = [file for file in found if file.suffix == ".arrow"]
            else:
                files = listing.in_reading_order([file for file in found if is_data_file(file.name)])
            others = sorted({*found} - {*files})
            if not files:
                pictures, _ = listing.pictures_in(self.path)
                examples = pictures or others
                only = f", only such files as {examples[0].name}" if examples else ""
                problem = f"The folder {self.name} holds no JSONL, JSON, CSV, parquet or Arrow file{only}."
                if pictures:
                    problem += f"\n{_ask_for_prompts(self.name)}"
                elif others:
                    problem += f"\nIf those hold rows, name them with a glob: {shlex.quote(str(Path(self.name, '*')))}"
                raise UserError(problem)
            return files, others
        if is_hub_id(self.name) and not is_data_file(self.name):
            return [], []
        files = listing.files_matching(str(self.path))
        if not files:
            raise UserError(f"There is no data file {self.name}. Give a path, a glob, or a Hub id such as owner/name.")
        if all(map(listing.is_picture, files)):
            raise UserError(f"{self.name} names only pictures. {_ask_for_prompts(self.name)}")
        return listing.each_once(files), []

    @cached_property
    def _numbering(self) -> Numbering:
        _ = self._copies  # found now, before any worker is forked
        return Numbering(self._readers)

    @cached_property
    def _readers(self) -> list[Reader]:
        if not self._is_data_set and not self.settings.prompts:
            for file in self.other_files:
                if self._holds_rows(file):
                    advice = "End its name in .jsonl, or name the files that you want with a glob."
                    raise UserError(f"{file} holds rows, but its name does not say that it is data. {advice}")
        readers = self._open(self.settings.rows)
        if self.settings.rows and find_copies(readers, self._row_digest):
            return self._whole_originals()  # or the copies would use up the limit
        return readers

    @cached_property
    def _copies(self) -> dict[Reader, Reader]:
        return find_copies(self._readers, self._row_digest)

    def _whole_originals(self) -> list[Reader]:
        readers = self._open(None)
        copies = find_copies(readers, self._row_digest)
        return [reader for reader in readers if reader not in copies]

    def _row_digest(self, reader: Reader, row: int) -> str:
        """A digest that is equal for one conversation in any file format. Any other row is hashed as it stands."""
        raw = None
        with suppress(BadRow):
            raw = reader[row]
            conversation = parse_conversation(standard_row(raw, self.settings.columns), self._media_access(reader))
            media = [(item.location, item.files) for item in conversation.media]
            if "custom_id" not in raw:  # the reply to a batch's request lies in another file of its folder
                return digest(ascii((replace(conversation, media=[]), media)))
        return digest(ascii(raw), str(Path(reader.name).parent))

    def _holds_rows(self, file: Path) -> bool:
        with suppress(UserError, BadRow, OSError):
            reader = open_file(file, str(file), limit=1)
            return len(reader) > 0 and bool(standard_row(reader[0], self.settings.columns))
        return False

    def _open(self, limit: int | None) -> list[Reader]:
        if self.settings.prompts:
            return [PictureRows(self.files, self.settings.prompts, self.name)]
        if not self._is_data_set:
            named_files = [(file, self.name if file == self.path else str(file)) for file in self.files]
            return self._open_files(named_files, limit)
        return DataSet(self.settings, self.path, self.files, self._card, self._open_files).open(limit)

    def _open_files(self, files: Iterable[NamedFile], limit: int | None) -> list[Reader]:
        readers: list[Reader] = []
        side_files: list[Reader] = []
        rows = 0
        has_json = any(file.name.lower().endswith(listing.MAIN_SUFFIXES) for file in self.files)
        for file, name in files:
            try:
                reader = open_file(file, name, limit)
            except UserError:
                if self.path.is_dir() and has_json and kind_of(name)[0] in SHEET_SUFFIXES:
                    continue  # a sheet of labels beside the rows, which the report names as left out
                raise
            if self.path.is_dir() and self._is_side_file(reader):
                side_files.append(reader)
                continue
            readers.append(reader)
            rows += len(reader)
            if limit and rows >= limit:
                break
        return readers or side_files

    def _is_side_file(self, reader: Reader) -> bool:
        """A folder may hold a program's state as one JSON object, or a sheet of labels, beside its rows."""
        suffix = kind_of(reader.name)[0]
        if len(reader) and (suffix in SHEET_SUFFIXES or (suffix == ".json" and len(reader) == 1)):
            try:
                standard_row(reader[0], self.settings.columns)
            except BadRow as problem:
                return problem.reason == UNKNOWN_SHAPE or problem.reason.startswith("no column")
        return False


def _ask_for_prompts(path: str) -> str:
    source = f'{{path: {json.dumps(path, ensure_ascii=False)}, prompts: "Transcribe this page."}}'
    return f"Say what to ask of each picture, with this in place of the path: {shlex.quote(source)}"
