"""`torch.compile` for the parts of a step that treat every row alike. Attention lies between them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """All its arguments are tensors [rows, ...], and one graph serves any number of rows."""
    graph = torch.compile(function, fullgraph=True)

    def call(*tensors: Tensor) -> Any:
        if len(tensors[0]) < 2:  # these would each get a graph of their own
            return function(*tensors)
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        # DDP would have each graph cut at its buckets, which cannot help where a weight is used at every step.
        with torch._dynamo.config.patch(optimize_ddp=False):
            return graph(*tensors)

    return call
