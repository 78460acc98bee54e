"""Counts what PyTorch code would ask of a GPU, without one and without doing the arithmetic.

Float tensors are allocated on the CPU and never touched, so they take no memory. Integer tensors keep their values,
because indices and picture sizes decide the shapes that follow.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten

FLOPS_PER_SECOND, BYTES_PER_SECOND = 700e12, 3e12  # about what an H100 reaches in bfloat16
MATRIX_PRODUCTS = {aten.mm, aten.addmm, aten.bmm}
PRODUCTS_AND_ATTENTION = MATRIX_PRODUCTS | {
    aten.convolution,
    aten._flash_attention_forward,
    aten._flash_attention_backward,
    aten._scaled_dot_product_flash_attention_for_cpu,  # stands for transformers' own call on a GPU
}
NO_KERNEL = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view, aten.lift_fresh}
# The host cannot go on before it has the value, or the size of the result.
WAITS = {aten._local_scalar_dense, aten.nonzero, aten.repeat_interleave, aten.unique_consecutive}
GATHERS = {aten.embedding, aten.index, aten.index_select}
SCATTERS = {aten.index_put_, aten.index_copy_}


@dataclass
class Cost:
    flops: float = 0
    bytes: float = 0
    launches: int = 0
    waits: int = 0
    ms: float = 0
    other_ms: float = 0  # of `ms`, what is neither a product nor attention

    def add_kernel(self, moved_bytes: float, flops: float = 0) -> None:
        """It takes the longer of its arithmetic and its memory traffic. Only products and attention have FLOPs."""
        ms = 1e3 * max(flops / FLOPS_PER_SECOND, moved_bytes / BYTES_PER_SECOND)
        self.flops, self.bytes, self.launches = self.flops + flops, self.bytes + moved_bytes, self.launches + 1
        self.ms, self.other_ms = self.ms + ms, self.other_ms + (0 if flops else ms)


class Ledger(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.costs: dict[str | None, Cost] = defaultdict(Cost)
        self.part: str | None = None  # None is the host's work, and whatever else is not of interest
        self.in_compiled_graph = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @contextmanager
    def counting(self) -> Iterator[None]:
        to_list = Tensor.tolist

        def waits_for_list(tensor: Tensor) -> Any:  # `tolist` does not pass through the dispatcher
            self.costs[self.part].waits += 1
            return to_list(tensor)

        with self, patch.object(Tensor, "tolist", waits_for_list):
            yield

    @contextmanager
    def charged_to(self, part: str | None) -> Iterator[None]:
        with patch.object(self, "part", part):
            yield

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, packet, cost = kwargs or {}, op.overloadpacket, self.costs[self.part]
        if op.namespace == "draftsmith":  # count what our operator calls, which the compiler has not fused
            with self, patch.object(self, "in_compiled_graph", False):
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        if op.is_view or packet in NO_KERNEL or op.namespace not in ("aten", "prims"):
            return op(*args, **kwargs)
        if packet is aten.logsumexp:  # uncompiled, CUDA makes it of these kernels
            with self:
                largest = args[0].amax(args[1], keepdim=True)
                return (args[0] - largest).exp_().sum(*args[1:], **kwargs).log_()
        if packet in (aten.index, aten.index_put_) and any(_is_mask(index) for index in args[1]):
            cost.waits += 1
            indices = [
                part for index in args[1] for part in (index.nonzero().unbind(1) if _is_mask(index) else [index])
            ]
            args = (args[0], indices, *args[2:])
        cost.waits += packet in WAITS

        result = _without_arithmetic(op, args, kwargs)
        if packet in PRODUCTS_AND_ATTENTION:
            cost.add_kernel(_moved_bytes(op, args, result), _flops(packet, args, result))
        elif not self.in_compiled_graph and _tensors(result):
            cost.add_kernel(_moved_bytes(op, args, result))
        return result


def _without_arithmetic(op: Any, args: tuple, kwargs: dict) -> Any:
    inputs = _tensors((args, kwargs))
    if inputs and not any(tensor.is_floating_point() for tensor in inputs):
        return op(*args, **kwargs)
    metas = {id(tensor): _like(tensor, "meta") for tensor in inputs}
    meta_args, meta_kwargs = tree_map_only(Tensor, lambda tensor: metas[id(tensor)], (args, kwargs))
    shapes = op(*meta_args, **meta_kwargs | ({"device": "meta"} if "device" in kwargs else {}))
    if not inputs and not shapes.is_floating_point():
        return op(*args, **kwargs)
    changed_in_place = {id(metas[id(tensor)]): tensor for tensor in inputs}

    def allocate(meta: Tensor) -> Tensor:
        if id(meta) in changed_in_place:
            return changed_in_place[id(meta)]
        # An argmax of nothing must still be a valid index.
        return _like(meta, "cpu") if meta.is_floating_point() else _like(meta, "cpu").zero_()

    return tree_map_only(Tensor, allocate, shapes)


def _flops(packet: Any, args: tuple, result: Any) -> float:
    if packet in MATRIX_PRODUCTS:
        return 2 * result.numel() * args[-1].shape[-2]
    if packet is aten.convolution:
        return 2 * result.numel() * args[1].shape[1:].numel()
    if packet is aten._scaled_dot_product_flash_attention_for_cpu:
        return 4 * args[0].numel() * args[1].shape[2]
    # Two products in the forward pass, and five in the backward pass, for each query and key that see each other.
    products, query, layout = (
        (2, args[0], args[3:]) if packet is aten._flash_attention_forward else (5, args[1], args[6:])
    )
    queries, keys, causal = layout[0].diff().long(), layout[1].diff().long(), layout[5]
    pairs = int((queries * keys - causal * (queries * (queries - 1) // 2)).sum())
    return 2 * products * pairs * query.shape[1:].numel()


def _moved_bytes(op: Any, args: tuple, result: Any) -> int:
    """Each tensor is read or written once."""
    packet, name = op.overloadpacket, op.overloadpacket.__name__
    if packet in GATHERS:
        return 2 * _bytes(result)
    if packet in SCATTERS:
        return 2 * _bytes([tensor for tensor in _tensors(args[1:]) if tensor.is_floating_point()])
    reads_only_a_shape = name.startswith("new_") or name.endswith("_like") or name in ("copy_", "fill_", "zero_")
    return _bytes(args[1:] if reads_only_a_shape else args) + _bytes(result)


def _bytes(values: Any) -> int:
    """A dimension that is only broadcast takes no memory."""
    distinct = {id(tensor): tensor for tensor in _tensors(values)}.values()
    return sum(
        torch.Size(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride).numel()
        * tensor.element_size()
        for tensor in distinct
    )


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _like(tensor: Tensor, device: str) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype == torch.bool
