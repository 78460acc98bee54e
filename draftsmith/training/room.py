"""The memory that a run has on each device, real or planned, and whether the verifier is sharded to fit into it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from transformers import PreTrainedConfig

from draftsmith.devices import default_device, device_bytes, has_bfloat16, host_bytes
from draftsmith.heads.kinds import Spec
from draftsmith.recipe.schema import Recipe
from draftsmith.training.memory import USABLE_MEMORY, memory_for_heads
from draftsmith.training.ranks import Ranks
from draftsmith.verifier.loading import quantization
from draftsmith.verifier.placement import taken_by_servers

H100_BYTES = 85e9  # it is sold as 80 GB
PLANNED_GPUS_OF_A_NODE = 8


class Room(NamedTuple):
    memory: float  # the bytes that an estimate of a rank's memory is compared with
    ranks_on_node: int

    def most_shards(self, recipe: Recipe, config: PreTrainedConfig) -> int:
        """Over how many ranks the verifier would be sharded, if it had to be."""
        can_shard = recipe.verifier.shard and not quantization(config)
        return self.ranks_on_node if can_shard else 1


def room_of(ranks: Ranks, recipe: Recipe, config: PreTrainedConfig) -> Room:
    """The least memory of any rank, and the fewest ranks of any node, so that all ranks plan the same packs."""
    memory = host_bytes() / ranks.on_node if ranks.device.type == "cpu" else device_bytes(ranks.device)
    # Stored states may need no server, and their packs must be the same wherever they were captured.
    if ranks.device.type == "cuda" and not recipe.train.states_dir:
        gpus = torch.cuda.device_count()
        memory -= taken_by_servers(recipe, config, gpus=gpus, gpu_bytes=memory, ranks=ranks.on_node)
    if not has_bfloat16(ranks.device):
        memory /= 2  # the estimates are for half precision
    return Room(min(ranks.gather(memory)), min(ranks.gather(ranks.on_node)))


def planned_room(gpus: int) -> Room:
    _, memory = planned_gpu()
    return Room(memory, min(gpus, PLANNED_GPUS_OF_A_NODE))


def planned_gpu() -> tuple[str, float]:
    """The name and the bytes of the GPU that a dry run plans for."""
    device = default_device()
    if device.type == "cpu":
        return "an H100", H100_BYTES
    return f"this GPU of {device_bytes(device) / 1e9:.0f} GB", device_bytes(device)


def wants_sharding(recipe: Recipe, config: PreTrainedConfig, specs: Sequence[Spec], work: int, memory: float) -> bool:
    """Whether the recipe asks for it, or leaves it open and a pack of this `work` would not fit into `memory` bytes."""
    if recipe.verifier.shard != "auto":
        return recipe.verifier.shard
    if quantization(config):
        return False
    return memory_for_heads(recipe, config, specs, work=work) > USABLE_MEMORY * memory
