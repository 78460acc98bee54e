"""Prompts, in batches that the verifier can answer at once."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from draftsmith.data.conversation import Conversation
from draftsmith.data.images import load_image
from draftsmith.data.prompts import Script
from draftsmith.data.rows import BadRow
from draftsmith.data.sample import Sample
from draftsmith.data.template import Template
from draftsmith.data.tokens import prompt_sample

# A batch holds at most this many tokens, padding and answers included, unless one prompt is longer.
BATCH_TOKENS = 16384


class PromptBatch(NamedTuple):
    keys: list[int]
    prompts: list[Sample]
    pixel_inputs: dict[str, torch.Tensor]


def by_length(prompts: dict[int, Sample], max_tokens: int) -> Iterator[list[int]]:
    """The keys of `prompts`, in groups of like length."""
    batch: list[int] = []
    for key in sorted(prompts, key=lambda key: len(prompts[key].input_ids)):
        if batch and (len(batch) + 1) * (len(prompts[key].input_ids) + max_tokens) > BATCH_TOKENS:
            yield batch
            batch = []
        batch.append(key)
    if batch:
        yield batch


def request_batches(
    requests: dict[int, tuple[Script, Conversation]],
    template: Template,
    max_tokens: int,
    refuse: Callable[[int, BadRow], None],
) -> Iterator[PromptBatch]:
    """Images are decoded a batch at a time. A request that the template cannot take goes to `refuse`."""
    prompts = {}
    for key, (script, request) in requests.items():
        try:
            prompts[key] = prompt_sample(request, script.image_sizes, template)
        except BadRow as problem:
            refuse(key, problem)
    for keys in by_length(prompts, max_tokens):
        chosen = (requests[key] for key in keys)
        images = [load_image(image, script.image_root) for script, request in chosen for image in request.images]
        yield PromptBatch(keys, [prompts[key] for key in keys], template.pixel_inputs(images))
