"""The verifier's image processor, with the overrides that vLLM calls `mm_processor_kwargs`."""

from typing import Any

import torch
from PIL import Image

from draftsmith.data.packs import without_tokens
from draftsmith.data.rows import BadRow
from draftsmith.errors import UserError, first_line, nearest
from draftsmith.files import digest

SIZE_ALIASES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}


class Vision:
    def __init__(self, processor: Any, overrides: dict[str, Any]) -> None:
        self.processor = processor
        self.placeholder: str = processor.image_token
        self.placeholder_id: int = processor.tokenizer.convert_tokens_to_ids(self.placeholder)
        self._token_ids: dict[tuple[int, int], list[int]] = {}
        self._distinct: dict[tuple[int, ...], list[int]] = {}  # most sizes share their tokens with many others
        try:
            self.arguments = _image_arguments(overrides, processor.image_processor)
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
