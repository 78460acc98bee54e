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
    trainers = ranks if while_training else 0
    return _place_on_gpus(recipe, config, torch.cuda.device_count(), device_bytes(device), trainers)


def taken_by_servers(recipe: Recipe, config: PreTrainedConfig, *, gpus: int, gpu_bytes: float, ranks: int) -> float:
    """The bytes of each rank's GPU that the run's own servers of states take, on a node with so many `gpus`."""
    if recipe.verifier.states != "vllm" or recipe.engine.urls:
        return 0
    first, *_ = _place_on_gpus(recipe, config, gpus, gpu_bytes, ranks)
    return first.taken_from_trainers * gpu_bytes


def _place_on_gpus(
    recipe: Recipe, config: PreTrainedConfig, gpus: int, gpu_bytes: float, trainers: int
) -> list[Placement]:
    size = 0
    with suppress(UserError):  # a verifier that only vLLM can build is taken to fit one GPU
        size = weight_bytes(recipe.verifier, config)
    return place_on_gpus(
        weight_bytes=size, gpus=gpus, gpu_bytes=gpu_bytes, user_arguments=recipe.engine.args, trainers=trainers
    )
