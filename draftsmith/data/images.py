"""An image reference -> RGB pixels, as vLLM would load them."""

import warnings
from base64 import b64decode, b64encode
from io import BytesIO
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

from PIL import Image, ImageOps

from draftsmith.data.conversation import ImageRef
from draftsmith.data.rows import BadRow
from draftsmith.errors import first_line
from draftsmith.files import user_path

MAX_IMAGE_PIXELS = 178_956_970  # vLLM's own limit


def load_image(ref: ImageRef, root: Path) -> Image.Image:
    """Upright, and on white where it is transparent. A relative path starts at `root`."""
    name = describe(ref, root)
    try:
        # Our limit stands in for Pillow's warning.
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(locate(ref, root)) as file,
        ):
            if file.width * file.height > MAX_IMAGE_PIXELS:
                raise Image.DecompressionBombError
            image = ImageOps.exif_transpose(file)
    except Image.DecompressionBombError:
        raise BadRow("image too large", f"{name} has over {MAX_IMAGE_PIXELS:,} pixels") from None
    except FileNotFoundError:
        raise BadRow("missing image", f"{name} (data.image_root sets where relative paths start)") from None
    except Image.UnidentifiedImageError:
        raise BadRow("unreadable image", f"{name} is not an image file") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise BadRow("unreadable image", f"{name}: {first_line(error)}") from None
    if image.mode == "RGB" or not image.has_transparency_data:
        return image.convert("RGB")
    white, transparent = Image.new("RGB", image.size, "white"), image.convert("RGBA")
    white.paste(transparent, mask=transparent)
    return white


def data_url(ref: ImageRef, root: Path) -> str:
    """The image's own file, for a request to a server."""
    located = locate(ref, root)
    data = located.getvalue() if isinstance(located, BytesIO) else located.read_bytes()
    with Image.open(BytesIO(data)) as image:
        return f"data:{image.get_format_mimetype() or 'image/png'};base64,{b64encode(data).decode()}"


def describe(ref: ImageRef, root: Path) -> str:
    if isinstance(ref, bytes) or ref.startswith("data:"):
        return "an embedded image"
    return ref[:200] if "://" in ref else str(root / ref[:200])


def locate(ref: ImageRef, root: Path) -> Path | BytesIO:
    if isinstance(ref, bytes):
        return BytesIO(ref)
    if ref.startswith("data:"):
        return BytesIO(b64decode(ref.partition(",")[2]))
    if ref.startswith("file://"):
        return Path(url2pathname(urlparse(ref).path))
    if "://" in ref:
        raise BadRow("remote image URLs are not supported", f"download {ref[:200]} and give its path")
    return root / user_path(ref)
