"""Images: loaded as vLLM loads them, and turned into tokens and pixels by the verifier's own processor."""

import warnings
from base64 import b64decode, b64encode
from io import BytesIO
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

import torch
from PIL import Image, ImageOps

from draftsmith.batch.packs import without_tokens
from draftsmith.data.read.rows import BadRow
from draftsmith.errors import UserError, first_line, nearest
from draftsmith.files import digest, user_path

ImageRef = str | bytes  # a path, a file or data URL, or the bytes of an image file
MAX_IMAGE_PIXELS = 178_956_970  # vLLM's own limit
SIZE_ALIASES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}


def load_image(ref: ImageRef, root: Path) -> Image.Image:
    """The image in RGB, turned upright, and on white where it is transparent. A relative path starts at `root`."""
    name = describe(ref, root)
    try:
        # The limit below replaces Pillow's own warning.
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
    if not image.has_transparency_data:
        return image.convert("RGB")
    white, transparent = Image.new("RGB", image.size, "white"), image.convert("RGBA")
    white.paste(transparent, mask=transparent)
    return white


def data_url(ref: ImageRef, root: Path) -> str:
    """The image's file as a data URL, for a request to a server."""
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


class Vision:
    """The verifier's image processor, with the overrides that vLLM calls `mm_processor_kwargs`."""

    def __init__(self, processor: Any, overrides: dict[str, Any]) -> None:
        self.processor = processor
        self.placeholder: str = processor.image_token
        self.placeholder_id: int = processor.tokenizer.convert_tokens_to_ids(self.placeholder)
        self._token_ids: dict[tuple[int, int], list[int]] = {}
        self._distinct: dict[tuple[int, ...], list[int]] = {}  # most sizes share their tokens with many others
        try:
            self.arguments = _image_arguments(overrides, processor.image_processor)
            if overrides:
                self.example()
        except (ValueError, TypeError) as error:
            raise UserError(f"The image processor refuses verifier.mm_processor_kwargs: {first_line(error)}") from None

    def token_ids(self, size: tuple[int, int]) -> list[int]:
        """The tokens that replace one placeholder. They depend on the image's size alone."""
        if size not in self._token_ids:
            try:
                inputs = self._process(self.placeholder, [Image.new("RGB", size)])
            except ValueError as error:
                raise BadRow("the image processor refuses it", f"{size[0]} x {size[1]}: {first_line(error)}") from None
            ids = inputs["input_ids"][0].tolist()
            self._token_ids[size] = self._distinct.setdefault(tuple(ids), ids)
        return self._token_ids[size]

    def pixel_inputs(self, images: list[Image.Image]) -> dict[str, torch.Tensor]:
        """What the verifier needs, beside the tokens, to see these images in one sequence."""
        return without_tokens(self._process(self.placeholder * len(images), images))

    @property
    def fingerprint(self) -> str:
        return digest(self.processor.to_json_string(), self.arguments)

    def example(self, count: int = 1) -> dict[str, torch.Tensor]:
        """All that the processor gives the verifier for a short text around one image, or two that differ."""
        images = [Image.radial_gradient("L").resize((128, 96)), Image.linear_gradient("L").resize((96, 160))][:count]
        text = " ".join([f"Here is {self.placeholder} a small grey picture."] * count)
        return self._process(text, [image.convert("RGB") for image in images])

    def _process(self, text: str, images: list[Image.Image]) -> dict[str, torch.Tensor]:
        options = {"add_special_tokens": False, "return_tensors": "pt", **self.arguments}
        return dict(self.processor(text=[text], images=[images], **options))


def _image_arguments(overrides: dict[str, Any], image_processor: Any) -> dict[str, Any]:
    arguments = {key: value for key, value in overrides.items() if key != "images_kwargs"}
    arguments |= overrides.get("images_kwargs", {})
    # transformers would ignore an unknown name, and train on images of another size than was asked for.
    known = set(image_processor.valid_kwargs.__annotations__)
    if unknown := sorted(set(arguments) - known):
        raise ValueError(f"it has no option '{unknown[0]}'. Did you mean '{nearest(unknown[0], known)}'?")
    if "max_pixels" in known and arguments.keys() & {"size", *SIZE_ALIASES}:
        # vLLM takes the edge that is not given from the checkpoint. transformers would lose it.
        edges = {edge: arguments.pop(alias) for alias, edge in SIZE_ALIASES.items() if alias in arguments}
        arguments["size"] = dict(image_processor.size) | arguments.get("size", {}) | edges
    return arguments
