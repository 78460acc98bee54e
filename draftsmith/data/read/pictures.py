"""A folder of pictures as rows, with one for every pair of a page and a prompt."""

import warnings
from functools import partial
from itertools import count
from pathlib import Path
from typing import IO, NamedTuple

from PIL import Image, ImageOps

from draftsmith.data.read.rows import UNDECODED_PICTURE_SUFFIXES, BadRow, Row
from draftsmith.errors import first_line
from draftsmith.files import cached_file, file_digest, pages_folder

SUBFILE_TYPE = 254  # the tag of a TIFF's frame that says what it is
THUMBNAIL_OR_MASK = 0b101


class Page(NamedTuple):
    file: Path
    frame: int | None = None  # from 0, in a TIFF that has several pages
    copy: Path | None = None  # where that frame is kept as a file of its own, because a server reads only the first


class PictureRows:
    def __init__(self, files: list[Path], prompts: list[str], name: str) -> None:
        self.pages = [page for file in files for page in _pages_of(file)]
        self.prompts = prompts
        self.name = name
        self.version = ""  # the source has a digest of the files

    def __len__(self) -> int:
        return len(self.pages) * len(self.prompts)

    def __getitem__(self, row: int) -> Row:
        page, prompt = divmod(row, len(self.prompts))
        return {"prompt": self.prompts[prompt], "image": _image_of(self.pages[page])}

    def place(self, row: int) -> str:
        page = self.pages[row // len(self.prompts)]
        return str(page.file) if page.frame is None else f"{page.file} page {page.frame + 1}"


def _pages_of(file: Path) -> list[Page]:
    """Only a TIFF has pages. The further frames of other formats are an animation or a thumbnail."""
    frames = _page_frames(file) if file.suffix.lower() in (".tif", ".tiff") else [0]
    if frames in ([], [0]):
        return [Page(file)]
    folder = pages_folder() / file_digest(file)
    return [Page(file, frame, folder / f"{frame}.png") for frame in frames]


def _page_frames(tiff: Path) -> list[int]:
    """The list ends with the first frame that cannot be read, so that its row reports the damage."""
    frames = []
    frame = 0
    try:
        # Pillow only warns of a file that is cut off.
        with warnings.catch_warnings(action="error", category=UserWarning), Image.open(tiff) as image:
            for frame in count():
                image.seek(frame)
                if not image.getexif().get(SUBFILE_TYPE, 0) & THUMBNAIL_OR_MASK:
                    frames.append(frame)
    except EOFError:
        pass
    except Exception:  # each of Pillow's decoders has its own errors for a damaged file
        frames.append(frame)
    return frames


def _image_of(page: Page) -> str:
    if page.file.name.lower().endswith(UNDECODED_PICTURE_SUFFIXES):
        raise BadRow(f"vLLM takes no {page.file.suffix.lower()} file", "convert it to the pictures that you serve with")
    if page.copy:
        return str(cached_file(page.copy, partial(_write_as_png, page)))
    return str(page.file.absolute())


def _write_as_png(page: Page, out: IO[bytes]) -> None:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(page.file) as image:
            image.seek(page.frame or 0)
            upright = ImageOps.exif_transpose(image)
            if upright.mode not in ("1", "L"):
                upright = upright.convert("RGBA" if upright.has_transparency_data else "RGB")
    except Exception as error:
        raise BadRow("unreadable image", first_line(error)) from None
    upright.save(out, "PNG", compress_level=1)
