"""Which of a node's GPUs a vLLM server gets, and how the verifier is spread over them."""

import math
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

WEIGHTS_SHARE = 0.75  # of a GPU's memory. The rest is for the KV cache and the activations.
CACHE_BYTES = 8e9  # what a server gets beside its weights, on a GPU that it shares with a trainer


class Placement(NamedTuple):
    arguments: list[str]
    variables: dict[str, str]


def place_server(
    *, weight_bytes: float, gpus: int, gpu_bytes: float, given: Sequence[str], trainers: int = 0
) -> Placement:
    """One copy of the verifier on as few GPUs as it fits, and as many copies as there is room for.

    The first `trainers` GPUs train at the same time. The server takes the others if it fits them, and else shares all.
    A flag among the `given` arguments is left to the user.
    """

    def is_given(*flags: str) -> bool:
        return any(re.match(rf"({'|'.join(flags)})(=|$)", word.replace("_", "-")) for word in given)

    if not gpus:
        return Placement([], {})
    size = 1
    while weight_bytes / size > WEIGHTS_SHARE * gpu_bytes and 2 * size <= gpus:
        size *= 2
    stated = re.findall(
        r"(?:--(?:tensor|data|pipeline)-parallel-size|-[tdp]p)[= ](\d+)", " ".join(given).replace("_", "-")
    )
    arguments, variables = [], {}
    if trainers and gpus - trainers >= (math.prod(map(int, stated)) if stated else size):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
        gpus, variables = gpus - trainers, {"CUDA_VISIBLE_DEVICES": ",".join(visible[trainers:gpus])}
    elif trainers and not is_given("--gpu-memory-utilization"):
        while weight_bytes / size > WEIGHTS_SHARE / 2 * gpu_bytes and 2 * size <= gpus:
            size *= 2
        share = min((weight_bytes / size + CACHE_BYTES) / gpu_bytes, 0.9)
        arguments += ["--gpu-memory-utilization", f"{share:.2f}"]
    if not stated:
        arguments += ["--tensor-parallel-size", str(size)] * (size > 1)
        arguments += ["--data-parallel-size", str(gpus // size)] * (gpus // size > 1)
    return Placement(arguments, variables)
