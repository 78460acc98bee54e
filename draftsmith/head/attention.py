"""A chain's query attends to its conversation's step-0 keys up to its own row, and to its own later keys.

These are parts of one softmax, computed apart and merged by log-sum-exp, so no [rows x rows] matrix is kept.
The flash kernels give their log-sum-exp no gradient, which is why the merge has a backward pass of its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from draftsmith.data.packs import Pack
from draftsmith.head.kernels import BestKernel


@dataclass
class ChainAttention:
    """A chain has one key of its own for each later step, so its scores are sums of products and not matrix products.

    Those keys are merged one at a time, so that one compiled graph serves any number of steps.
    """

    window: int | None

    def __call__(
        self,
        query: Tensor,  # [C, heads, d]
        keys: Sequence[Tensor],  # step 0's [T, kv_heads, d], then each later step's [C, kv_heads, d]
        values: Sequence[Tensor],
        pack: Pack,
    ) -> Tensor:
        reach = self.window and self.window - (len(keys) - 1)  # the chain's own later keys take up part of the window
        with torch.autocast(query.device.type, enabled=False):
            return _MergedSoftmax.apply(self, BestKernel(pack, reach), query, *keys, *values)

    @staticmethod
    def merge_key(query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        """Add one key and value [C, kv_heads, d] to a softmax with output `out` and log-sum-exp `lse`."""
        query, key, value, before, lse = _grouped(key.shape[1], query, key, value, out, lse[..., None])
        score = _dot(query, key) * query.shape[-1] ** -0.5
        merged = torch.logaddexp(lse, score)
        after = before.lerp(value, (score - merged).exp())
        return after.flatten(1, 2).to(out.dtype), merged.flatten(1)

    @staticmethod
    def key_gradients(
        grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, dquery: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`dquery` with one key's share added, and the gradients of that key and its value.

        `out` and `lse` are those of the whole softmax.
        """
        dtype, scale = query.dtype, query.shape[-1] ** -0.5
        grad, query, key, value, out, lse, dquery = _grouped(
            key.shape[1], grad, query, key, value, out, lse[..., None], dquery
        )
        weight = (_dot(query, key) * scale - lse).exp()
        dscore = weight * _dot(grad, value - out) * scale
        dquery, dkey, dvalue = dquery.addcmul(dscore, key), (dscore * query).sum(2), (weight * grad).sum(2)
        return dquery.flatten(1, 2).to(dtype), dkey.to(dtype), dvalue.to(dtype)


class _MergedSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: ChainAttention, kernel: BestKernel, query: Tensor, *keys_and_values: Tensor) -> Tensor:
        (key, value), *own_pairs = _pairs(keys_and_values)
        out, lse = kernel.forward(query, key, value)
        for own_key, own_value in own_pairs:
            out, lse = own.merge_key(*_alike(query, own_key, own_value, out, lse))
        ctx.own, ctx.kernel = own, kernel
        ctx.save_for_backward(query, out, lse, *keys_and_values)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, out, lse, *keys_and_values = ctx.saved_tensors
        (key, value), *own_pairs = _pairs(keys_and_values)
        grad = grad.contiguous()
        dquery, dkey, dvalue = ctx.kernel.backward(grad, query, key, value, out, lse)
        dkeys, dvalues = [dkey], [dvalue]
        for own_key, own_value in own_pairs:
            dquery, dkey, dvalue = ctx.own.key_gradients(*_alike(grad, query, own_key, own_value, out, lse, dquery))
            dkeys.append(dkey)
            dvalues.append(dvalue)
        return None, None, dquery, *dkeys, *dvalues


def _alike(*tensors: Tensor) -> list[Tensor]:
    """The compiler makes a graph for each layout and each `requires_grad`, which depend on the kernel and the step."""
    return [tensor.detach().contiguous() for tensor in tensors]


def _grouped(kv_heads: int, *tensors: Tensor) -> list[Tensor]:
    """[C, heads, d] -> [C, kv_heads, heads / kv_heads, d] in float32, so that keys broadcast over their query heads."""
    return [tensor.float().unflatten(1, (kv_heads, tensor.shape[1] // kv_heads)) for tensor in tensors]


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(-1, keepdim=True)


def _pairs(keys_and_values: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    steps = len(keys_and_values) // 2
    return list(zip(keys_and_values[:steps], keys_and_values[steps:], strict=True))
