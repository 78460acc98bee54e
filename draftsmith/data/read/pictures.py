"""A folder of pictures as rows, with one for every pair of a page and a prompt."""

from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageOps

from draftsmith.data.read.rows import UNDECODED_PICTURE_SUFFIXES, BadRow, Row
from draftsmith.errors import first_line


class Page(NamedTuple):
    file: Path
    number: int | None  # from 1, in a file that has several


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
        return f"{page.file} page {page.number}" if page.number else str(page.file)


def _pages_of(file: Path) -> list[Page]:
    """Only a TIFF has pages. The further frames of other formats are an animation or a thumbnail."""
    count = 1
    if file.suffix.lower() in (".tif", ".tiff"):
        with suppress(Exception), Image.open(file) as image:  # a damaged file is reported when its row is read
            count = getattr(image, "n_frames", 1)
    if count == 1:
        return [Page(file, None)]
    return [Page(file, number) for number in range(1, count + 1)]


def _image_of(page: Page) -> str | bytes:
    """The file's path, or a page of it as a PNG file, because a server reads only the first page of a TIFF."""
    if page.file.name.lower().endswith(UNDECODED_PICTURE_SUFFIXES):
        raise BadRow(f"vLLM takes no {page.file.suffix.lower()} file", "convert it to the pictures that you serve with")
    if not page.number:
        return str(page.file.absolute())
    png = BytesIO()
    try:
        with Image.open(page.file) as image:
            image.seek(page.number - 1)
            upright = ImageOps.exif_transpose(image)
            upright.convert("RGBA" if upright.has_transparency_data else "RGB").save(png, "PNG")
    except Exception as error:  # each of Pillow's decoders has its own errors for a damaged file
        raise BadRow("unreadable image", first_line(error)) from None
    return png.getvalue()
