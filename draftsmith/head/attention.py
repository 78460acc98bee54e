"""A chain's query attends to its conversation's step-0 keys up to its own row, and to its own later keys.

These are parts of one softmax, computed apart and merged by log-sum-exp, so no [rows x rows] matrix is kept.
The flash kernels give their log-sum-exp no gradient, which is why the merge has a backward pass of its own.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from draftsmith.data.packs import Pack
from draftsmith.head.kernels import ByAnswer, WholePack
from draftsmith.verifier import flash


def chain_attention(
    query: Tensor,  # [C, heads, d]
    keys: Sequence[Tensor],  # step 0's [T, kv_heads, d], then each later step's [C, kv_heads, d]
    values: Sequence[Tensor],
    pack: Pack,
    window: int | None,
) -> Tensor:
    reach = window and window - (len(keys) - 1)  # the chain's own later keys take up part of the window
    kernel = WholePack(pack.bounds, reach) if flash.is_available(query) else ByAnswer(pack.spans, reach)
    with torch.autocast(query.device.type, enabled=False):
        return _ChainAttention.apply(kernel, query, *keys, *values)


class _ChainAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: ByAnswer | WholePack, query: Tensor, *keys_and_values: Tensor) -> Tensor:
        (key, *own_keys), (value, *own_values) = _halves(keys_and_values)
        out, lse = kernel.forward(query, key, value)
        if own_keys:
            out, lse = _merge(query, out, lse, torch.stack(own_keys, 2), torch.stack(own_values, 2))
        ctx.kernel = kernel
        ctx.save_for_backward(query, out, lse, *keys_and_values)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, out, lse, *keys_and_values = ctx.saved_tensors
        (key, *own_keys), (value, *own_values) = _halves(keys_and_values)
        grad = grad.contiguous()
        dquery, dkey, dvalue = ctx.kernel.backward(grad, query, key, value, out, lse)
        if not own_keys:
            return None, dquery, dkey, dvalue
        more, dkeys, dvalues = _own_gradients(
            grad, query, out, lse, torch.stack(own_keys, 2), torch.stack(own_values, 2)
        )
        return None, dquery.add_(more), dkey, *dkeys.unbind(2), dvalue, *dvalues.unbind(2)


def _merge(query: Tensor, out: Tensor, lse: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Add the chain's own keys and values [C, kv_heads, steps, d] to the softmax over the step-0 keys."""
    scores, lse = _scores(query, keys), _grouped(lse, keys)[..., None]
    merged = torch.cat([lse, scores], dim=-1).logsumexp(-1, keepdim=True)
    own = (scores - merged).exp() @ values.float()
    return own.addcmul_(_grouped(out, keys), (lse - merged).exp()).flatten(1, 2).to(out.dtype), merged.flatten(1)


def _own_gradients(
    grad: Tensor, query: Tensor, out: Tensor, lse: Tensor, keys: Tensor, values: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    grad = _grouped(grad, keys).float()
    weights = (_scores(query, keys) - _grouped(lse, keys)[..., None]).exp()
    gain = grad @ values.float().mT - torch.linalg.vecdot(grad, _grouped(out, keys).float())[..., None]
    dscores = weights * gain * query.shape[-1] ** -0.5
    dkeys, dvalues = dscores.mT @ _grouped(query, keys).float(), weights.mT @ grad
    return (dscores @ keys.float()).flatten(1, 2), dkeys.to(keys.dtype), dvalues.to(keys.dtype)


def _scores(query: Tensor, keys: Tensor) -> Tensor:
    """[C, kv_heads, query heads for each, steps]"""
    return _grouped(query, keys).float() @ keys.float().mT * query.shape[-1] ** -0.5


def _grouped(per_head: Tensor, keys: Tensor) -> Tensor:
    return per_head.unflatten(1, (keys.shape[1], per_head.shape[1] // keys.shape[1]))


def _halves(tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    return tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :]
