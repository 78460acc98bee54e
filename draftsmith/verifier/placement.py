"""Where a node runs the vLLM servers of its verifier."""

from contextlib import suppress

import torch
from transformers import PreTrainedConfig

from draftsmith.devices import device_bytes, usable_cores
from draftsmith.engine.placement import ANYWHERE, Placement, place_on_cores, place_on_gpus
from draftsmith.errors import UserError
from draftsmith.recipe.schema import Recipe
from draftsmith.verifier.loading import weight_bytes


def place_servers(
    recipe: Recipe, config: PreTrainedConfig, device: torch.device, *, ranks: int = 1, while_training: bool = False
) -> list[Placement]:
    """On every GPU that this process sees. Without a GPU, there is a server for each of the node's `ranks`."""
    if device.type == "cpu" and not while_training:
        return place_on_cores(usable_cores(), ranks)
    if device.type != "cuda":
        return [ANYWHERE]
    size = 0
    with suppress(UserError):  # a verifier that only vLLM can build is taken to fit one GPU
        size = weight_bytes(recipe.verifier, config)
    return place_on_gpus(
        weight_bytes=size,
        gpus=torch.cuda.device_count(),
        gpu_bytes=device_bytes(device),
        user_arguments=recipe.engine.args,
        trainers=ranks if while_training else 0,
    )
