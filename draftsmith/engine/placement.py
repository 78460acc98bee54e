"""How a node's GPUs, or its cores, are divided among independent vLLM servers.

vLLM's own data parallelism is not used. Its copies must start within one deadline, those of a mixture of experts wait
for each other, and the turns of a conversation land on different copies and miss the prefix cache.
"""

import argparse
import math
import os
from collections.abc import Sequence
from typing import NamedTuple

from draftsmith.errors import UserError

WEIGHTS_SHARE = 0.75  # of a GPU's memory. The rest is for the KV cache and the activations.
CACHE_BYTES = 8e9  # what a server gets beside its weights, on a GPU that it shares with a trainer
# The product of these is the number of GPUs that one server takes.
SIZE_FLAGS = {
    "--tensor-parallel-size": "-tp",
    "--pipeline-parallel-size": "-pp",
    "--data-parallel-size": "-dp",
    "--prefill-context-parallel-size": "-pcp",
}


class Placement(NamedTuple):
    """One server's own arguments and environment variables, which are added to those that all servers get."""

    arguments: list[str]
    variables: dict[str, str]
    taken_from_trainers: float = 0  # the share of its GPUs' memory that it takes, if ranks train on them too


ANYWHERE = Placement([], {})


class UserChoices(NamedTuple):
    gpus_per_server: int | None
    memory_share: float | None
    sets_devices: bool  # or may do so, in a config file


def place_on_gpus(
    *, weight_bytes: float, gpus: int, gpu_bytes: float, user_arguments: Sequence[str], trainers: int = 0
) -> list[Placement]:
    """Each server gets as few GPUs as the verifier fits, and there are as many servers as there is room for.

    The first `trainers` GPUs train at the same time. The servers take the other GPUs if those are enough for one
    server, and otherwise they share all GPUs with the trainers.
    """
    choices = _user_choices(user_arguments)
    all_devices = ",".join(map(str, range(gpus)))
    devices = os.environ.get("CUDA_VISIBLE_DEVICES", all_devices).split(",")[:gpus]
    size = choices.gpus_per_server or _fewest_gpus(weight_bytes, WEIGHTS_SHARE * gpu_bytes, gpus)
    arguments = []
    share = 0.0
    if gpus - trainers >= size:
        devices = devices[trainers:]
    elif trainers and choices.memory_share:
        share = choices.memory_share
    elif trainers:
        size = choices.gpus_per_server or _fewest_gpus(weight_bytes, WEIGHTS_SHARE / 2 * gpu_bytes, gpus)
        share = min((weight_bytes / size + CACHE_BYTES) / gpu_bytes, 0.9)
        arguments += ["--gpu-memory-utilization", f"{share:.2f}"]
    if size > 1 and not choices.gpus_per_server:
        arguments += ["--tensor-parallel-size", str(size)]

    if choices.sets_devices or size > len(devices):
        groups = [devices]
    else:
        groups = [devices[first : first + size] for first in range(0, len(devices) - size + 1, size)]
    return [Placement(arguments, {"CUDA_VISIBLE_DEVICES": ",".join(group)}, share) for group in groups]


def place_on_cores(cores: Sequence[int], servers: int) -> list[Placement]:
    """Left alone, each of vLLM's CPU servers would take every core, and their threads would spin for each other."""
    servers = min(servers, len(cores))
    if servers == 1:
        return [ANYWHERE]
    count = len(cores) // servers
    placements = []
    for number in range(servers):
        bound = ",".join(map(str, cores[number * count : (number + 1) * count]))
        placements.append(Placement([], {"VLLM_CPU_OMP_THREADS_BIND": bound, "OMP_NUM_THREADS": str(count)}))
    return placements


def _fewest_gpus(weight_bytes: float, room_per_gpu: float, gpus: int) -> int:
    """A power of two, which divides the attention heads of nearly every verifier."""
    size = 1
    while weight_bytes / size > room_per_gpu and 2 * size <= gpus:
        size *= 2
    return size


def _user_choices(arguments: Sequence[str]) -> UserChoices:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for flag, short in SIZE_FLAGS.items():
        parser.add_argument(flag, short, type=int, dest=short)
    parser.add_argument("--gpu-memory-utilization", type=float)
    for flag in ("--device-ids", "--config"):
        parser.add_argument(flag)
    try:
        # vLLM takes underscores in place of a flag's hyphens.
        chosen = parser.parse_known_args([word.replace("_", "-") for word in arguments])[0]
    except argparse.ArgumentError as error:
        raise UserError(f"vLLM would refuse its {error}. Fix engine.args or --vllm-args.") from None
    sizes = [getattr(chosen, short) for short in SIZE_FLAGS.values() if getattr(chosen, short)]
    return UserChoices(
        gpus_per_server=math.prod(sizes) if sizes else None,
        memory_share=chosen.gpu_memory_utilization,
        sets_devices=bool(chosen.device_ids or chosen.config),
    )
