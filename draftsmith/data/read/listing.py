"""Which files a folder or a glob stands for."""

import glob
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from huggingface_hub.repocard import metadata_load
from yaml import YAMLError

from draftsmith.data.read.rows import IMAGE_SUFFIXES, UNDECODED_PICTURE_SUFFIXES, VIDEO_SUFFIXES
from draftsmith.data.read.unpacking import kind_of
from draftsmith.files import read_json_or_empty

FAILED_SUFFIX = ".failed.jsonl"  # the file in which `regenerate` lists the rows that it could not rewrite
# The formats that rows are usually kept in. A sheet or a namesake beside such a file may be an export, or hold labels.
MAIN_SUFFIXES = (".jsonl", ".ndjson", ".json", ".jsonl.gz", ".ndjson.gz", ".json.gz", ".parquet")
# Nobody expects rows in these, so they are left out without a warning.
NOT_DATA = (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES, ".md", ".py", "license")


def files_in(folder: Path) -> list[Path]:
    """The files in and below the folder, without the hidden ones, and each only once."""
    return each_once(file for file in _walk(folder) if not file.name.lower().endswith((*NOT_DATA, FAILED_SUFFIX)))


def pictures_in(path: Path) -> tuple[list[Path], list[Path]]:
    """The pictures in and below a folder, or those that a glob matches, and the other files there."""
    files = each_once(_walk(path) if path.is_dir() else files_matching(str(path)))
    return [file for file in files if is_picture(file)], [file for file in files if not is_picture(file)]


def is_picture(file: Path) -> bool:
    """A PDF counts too, so that its pages are never left out in silence."""
    return file.name.lower().endswith((*IMAGE_SUFFIXES, *UNDECODED_PICTURE_SUFFIXES))


def in_reading_order(files: list[Path]) -> list[Path]:
    """Exports, such as rows.csv beside rows.jsonl, and rotated logs come last, so that they renumber no other rows."""
    main_stems = {stem(file) for file in files if file.name.lower().endswith(MAIN_SUFFIXES)}

    def comes_last(file: Path) -> bool:
        is_rotated = not file.name.lower().endswith("".join(kind_of(file.name)))
        is_export = stem(file) in main_stems and not file.name.lower().endswith(MAIN_SUFFIXES)
        return is_rotated or is_export

    return sorted(files, key=comes_last)


def stem(file: Path) -> str:
    """What a file's path has in common with those of its copies in other formats."""
    suffix, compression = kind_of(file.name)
    name = file.name.lower().removesuffix(compression).removesuffix(suffix)
    return f"{file.parent}/{name}"


def files_matching(pattern: str) -> list[Path]:
    names = glob.glob(pattern, recursive=True)  # noqa: PTH207 (the pattern may be absolute)
    return sorted(Path(name) for name in names if Path(name).is_file() and not name.endswith(FAILED_SUFFIX))


def each_once(files: Iterable[Path]) -> list[Path]:
    """Drop the paths that lead to the same file as another. The one with the fewest symbolic links stays."""

    def link_count(file: Path) -> int:
        return sum(part.is_symlink() for part in (file, *file.parents))

    by_inode: dict[tuple[int, int], Path] = {}
    for file in sorted(files, key=lambda file: (link_count(file), file)):
        status = file.stat()
        by_inode.setdefault((status.st_dev, status.st_ino), file)
    return sorted(by_inode.values())


def _walk(folder: Path) -> Iterator[Path]:
    root = folder.resolve()
    followed: set[Path] = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        followed.add(Path(parent).resolve())
        visible = sorted(name for name in folders if not name.startswith("."))
        # A link to a folder above, or to one that has been walked, would lead in a circle.
        folders[:] = [name for name in visible if not _is_circle(Path(parent, name), root, followed)]
        for name in names:
            file = Path(parent, name)
            if not name.startswith(".") and file.is_file():
                yield file


def _is_circle(folder: Path, root: Path, followed: set[Path]) -> bool:
    return folder.is_symlink() and (folder.resolve() in followed or root.is_relative_to(folder.resolve()))


def is_saved_data_set(folder: Path) -> bool:
    """Whether `datasets` has saved it. Another program's state.json does not count."""
    if not folder.is_dir():
        return False
    state = read_json_or_empty(folder / "state.json")
    splits = read_json_or_empty(folder / "dataset_dict.json")
    return "_data_files" in state or "splits" in splits


def read_card(folder: Path) -> dict | None:
    """The settings at the top of README.md, which make the folder a clone of a Hub data set."""
    card = folder / "README.md"
    if not card.is_file() or not card.read_bytes().startswith(b"---"):
        return None
    try:
        return metadata_load(card)
    except (ValueError, YAMLError):
        return None
