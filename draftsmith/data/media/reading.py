"""A row's images and videos: read as vLLM reads them, and written into a request for a server."""

import errno
import hashlib
import warnings
from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageFile, ImageOps

from draftsmith.data.media.locations import Location, MediaAccess, is_remote
from draftsmith.data.read.rows import BadRow
from draftsmith.errors import first_line
from draftsmith.files import digest, pages_folder

MAX_IMAGE_PIXELS = 178_956_970  # vLLM's own limit
MAX_ASPECT_RATIO = 200  # as in Qwen's processors. Others scale the short side up, however long that makes the other.
DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)  # from fetching into the cache, and no fault of the row
FRAMES_URL = "data:video/jpeg;base64,"  # vLLM's URL for a list of frames, which follow with commas between them


@dataclass(frozen=True)
class Media:
    """An image or a video that has not been read yet."""

    kind: str  # "image" or "video"
    location: Location | tuple[Location, ...]  # a tuple holds a video's frames
    access: MediaAccess = field(default_factory=MediaAccess)
    sampling: dict[str, Any] = field(default_factory=dict)  # a logged request's own options for taking frames
    # Caches its `data_url`. It is a list because the dataclass is frozen.
    _encoded: list[str] = field(default_factory=list, init=False, repr=False, compare=False)

    @property
    def locations(self) -> tuple[Location, ...]:
        return self.location if isinstance(self.location, tuple) else (self.location,)

    @property
    def name(self) -> str:
        return self.access.describe(self.locations[0], self.kind)

    @property
    def frames(self) -> list["Media"] | None:
        """The images of a video that is given as a list of them."""
        if self.kind == "video" and isinstance(self.location, str) and self.location.startswith(FRAMES_URL):
            encoded_frames = self.location.removeprefix(FRAMES_URL).split(",")
            return [Media("image", f"data:,{frame}") for frame in encoded_frames]
        if isinstance(self.location, tuple):
            return [Media("image", frame, self.access) for frame in self.location]
        return None

    @property
    def files(self) -> list[Path]:
        """The files on this machine that hold it, or that will once it is fetched."""
        return [
            self.access.file(location)
            for location in self.locations
            if isinstance(location, str) and not location.startswith("data:")
        ]

    @cached_property
    def content_digest(self) -> str:
        """A hash of its bytes, wherever they lie."""
        frames = self.frames
        if frames:
            return digest([frame.content_digest for frame in frames])
        return hashlib.sha256(self.read()).hexdigest()

    def read(self) -> bytes:
        opened = self.open()
        try:
            return opened.getvalue() if isinstance(opened, BytesIO) else opened.read_bytes()
        except OSError as error:
            raise BadRow(f"unreadable {self.kind}", f"{self.name}: {error.strerror}") from None

    def open(self) -> Path | BytesIO:
        try:
            opened = self.access.open(self.locations[0], self.kind)
            if isinstance(opened, Path) and not opened.exists():
                advice = "data.image_root sets where relative paths start"
                raise BadRow(f"missing {self.kind}", f"{self.name} ({advice})")
            if isinstance(opened, Path) and not (opened.is_file() or opened.is_dir()):
                raise ValueError("it is a device or a pipe, which could be read for ever")
        except ValueError as error:
            raise BadRow(f"unreadable {self.kind}", f"{self.name}: {first_line(error)}") from None
        return opened


class Timing(NamedTuple):
    """Which frames of a video the verifier sees."""

    indices: tuple[int, ...]
    total_frames: int
    fps: float  # of the whole video
    is_list: bool  # it was given as a list of frames


class Shape(NamedTuple):
    """All of an image or a video that decides its tokens."""

    size: tuple[int, int]  # width and height
    timing: Timing | None = None  # None for an image


class Video(NamedTuple):
    frames: np.ndarray  # [frames, height, width, 3], uint8
    timing: Timing


Decoded = Image.Image | Video


def shape_of(decoded: Decoded) -> Shape:
    if isinstance(decoded, Video):
        return Shape((decoded.frames.shape[2], decoded.frames.shape[1]), decoded.timing)
    return Shape(decoded.size)


def pixel_digest(decoded: Decoded) -> int:
    if isinstance(decoded, Video):
        return hash64(decoded.frames.data, repr(decoded.timing).encode())
    return hash64(decoded.tobytes())


def hash64(*parts: Any) -> int:
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(part)
    return int.from_bytes(hashed.digest()[:8], signed=True)


def load_image(media: Media) -> Image.Image:
    """The image in RGB, turned upright, and on white where it is transparent."""
    with opened_image(media) as file:
        image = ImageOps.exif_transpose(file)
        if not image.has_transparency_data:
            return image.convert("RGB")
        white = Image.new("RGB", image.size, "white")
        transparent = image.convert("RGBA")
        white.paste(transparent, mask=transparent)
        return white


@contextmanager
def opened_image(media: Media, content: BytesIO | None = None) -> Iterator[ImageFile.ImageFile]:
    """Only the header has been read. `content` is the file, if the caller has read it already."""
    try:
        opened = content or media.open()
        # The limit below replaces Pillow's own warning.
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(opened) as file,
        ):
            if file.width * file.height > MAX_IMAGE_PIXELS:
                raise Image.DecompressionBombError
            refuse_thin(file.size, media)
            yield file
    except Image.DecompressionBombError:
        raise BadRow("image too large", f"{media.name} has over {MAX_IMAGE_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        what = describe_undecodable(opened) or "not an image file"
        raise BadRow("unreadable image", f"{media.name} is {what}") from None
    except (BadRow, MemoryError):
        raise
    except Exception as error:  # each of Pillow's decoders has its own errors for a damaged file
        if isinstance(error, OSError) and error.errno in DISK_ERRORS:
            raise
        raise BadRow("unreadable image", f"{media.name}: {first_line(error)}") from None


def refuse_thin(size: tuple[int, int], media: Media) -> None:
    if max(size) > MAX_ASPECT_RATIO * min(size):
        problem = f"{media.name} has {size[0]:,} x {size[1]:,} pixels"
        raise BadRow(f"one side of the {media.kind} is over {MAX_ASPECT_RATIO} times the other", problem)


def describe_undecodable(opened: Path | BytesIO) -> str | None:
    """What a file that no decoder accepts really is, if its first bytes tell."""
    if isinstance(opened, Path):
        with opened.open("rb") as file:
            start = file.read(99)
    else:
        start = opened.getvalue()[:99]
    if start.startswith(b"version https://git-lfs"):
        return "a git-LFS pointer; run `git lfs pull`"
    return None


def data_url(media: Media) -> str:
    """The content as a URL, so that a server needs neither our files nor the network. It is encoded only once."""
    if not media._encoded:
        media._encoded.append(_encode(media))
    return media._encoded[0]


def _encode(media: Media) -> str:
    frames = media.frames
    if frames:
        return FRAMES_URL + ",".join(_encode(frame).partition(",")[2] for frame in frames)
    data = media.read()
    if media.kind == "video":
        return f"data:video/mp4;base64,{b64encode(data).decode()}"  # vLLM tells the format from the bytes
    with opened_image(media, BytesIO(data)) as image:
        media_type = image.get_format_mimetype() or "image/png"
    return f"data:{media_type};base64,{b64encode(data).decode()}"


def portable(media: Media) -> str | list[str]:
    """A reference that is valid wherever the row that holds it lies."""
    if isinstance(media.location, tuple):
        return [str(portable(frame)) for frame in media.frames or []]
    if isinstance(media.location, bytes):
        return data_url(media)
    if media.location.startswith("data:") or is_remote(media.location):
        return media.location
    if media.files[0].is_relative_to(pages_folder()):  # the cache may be deleted
        return data_url(media)
    return str(media.files[0])
