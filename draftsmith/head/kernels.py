"""The chains' attention to the step-0 keys, with its log-sum-exp, by the best kernel that the device has.

Queries are [C, heads, d], keys and values [T, kv_heads, d], and a log-sum-exp is [C, heads]. `reach` is how many rows a
query sees, or None for all. The backward pass takes the output and the log-sum-exp of the whole softmax, of which these
keys are a part, and returns their share of the gradients.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from draftsmith.data.packs import Bounds, Pack, Span
from draftsmith.verifier import flash

aten = torch.ops.aten
PLAIN_QUERY_ROWS = 256
Mask = bool | Tensor  # False for none, True for a square causal block, or [queries, keys] for what is visible


class BestKernel:
    """The flash kernel where the device has it and it has not failed, and otherwise the plain one."""

    def __init__(self, pack: Pack, reach: int | None) -> None:
        self.fast, self.plain = WholePack(pack.bounds, reach), ByAnswer(pack.spans, reach)

    def forward(self, query: Tensor, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        return self._run(self.fast.forward, self.plain.forward, query, *tensors)

    def backward(self, grad: Tensor, *tensors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self._run(self.fast.backward, self.plain.backward, grad, *tensors)

    @staticmethod
    def _run(fast: Callable, plain: Callable, *tensors: Tensor) -> Any:
        if not flash.is_available(tensors[0]):
            return plain(*tensors)
        return flash.KERNEL.run(partial(fast, *tensors), partial(plain, *tensors))


@dataclass(frozen=True)
class WholePack:
    """One call of CUDA's flash kernel."""

    bounds: Bounds
    reach: int | None

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = flash.forward(self._spread(query), key, value, self._layout)
        return out[self.bounds.chain_slots], lse[self.bounds.chain_slots]

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        grad, query, out, lse = map(self._spread, (grad, query, out, lse))
        dquery, dkey, dvalue = flash.backward(grad, query, key, value, out, lse, self._layout)
        return dquery[self.bounds.chain_slots], dkey, dvalue

    @property
    def _layout(self) -> flash.Layout:
        return flash.Layout(self.bounds.queries, self.bounds.rows, self.bounds.longest, self.reach)

    def _spread(self, per_chain: Tensor) -> Tensor:
        """The filler is zero, so it adds nothing to a gradient."""
        spread = per_chain.new_zeros(self.bounds.query_count, *per_chain.shape[1:])
        return spread.index_copy_(0, self.bounds.chain_slots, per_chain)


@dataclass(frozen=True)
class ByAnswer:
    """A block of keys at a time, as [1, heads, rows, d]."""

    spans: Sequence[Span]
    reach: int | None

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        out = torch.zeros_like(query, dtype=torch.float32)
        lse = out.new_full(query.shape[:2], -torch.inf)
        for chains, rows, mask in self._blocks(query.device):
            part, part_lse = block_forward(mask, *_heads_first(query[chains], key[rows], value[rows]))
            merged = torch.logaddexp(lse[chains], part_lse[0].T)
            out[chains].lerp_(part[0].transpose(0, 1).float(), (part_lse[0].T - merged).exp()[..., None])
            lse[chains] = merged
        return out.to(query.dtype), lse

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        dquery, dkey, dvalue = (torch.zeros_like(tensor, dtype=torch.float32) for tensor in (query, key, value))
        for chains, rows, mask in self._blocks(query.device):
            block = _heads_first(grad[chains], query[chains], key[rows], value[rows], out[chains], lse[chains])
            for total, part in zip(
                (dquery[chains], dkey[rows], dvalue[rows]), block_backward(mask, *block), strict=True
            ):
                total += part[0].transpose(0, 1)
        return dquery.to(query.dtype), dkey.to(query.dtype), dvalue.to(query.dtype)

    def _blocks(self, device: torch.device) -> Iterator[tuple[slice, slice, Mask]]:
        """Chains, the rows that they attend to, and the mask between them."""
        reach = self.reach
        for start, first_row, first_chain, count in self.spans:
            if reach is None or first_row + count - start <= reach:
                # An answer's queries are a suffix of its keys: all of them see what comes before the first.
                chains = slice(first_chain, first_chain + count)
                yield chains, slice(first_row, first_row + count), True
                if first_row > start:
                    yield chains, slice(start, first_row), False
                continue
            for offset in range(0, count, PLAIN_QUERY_ROWS):
                size, row = min(PLAIN_QUERY_ROWS, count - offset), first_row + offset
                rows = slice(max(start, row - reach + 1), row + size)
                queries, keys = (torch.arange(first, rows.stop, device=device) for first in (row, rows.start))
                behind = queries[:, None] - keys
                yield slice(first_chain + offset, first_chain + offset + size), rows, (behind >= 0) & (behind < reach)


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [tensor.transpose(0, 1)[None] for tensor in tensors]


def block_forward(mask: Mask, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    if isinstance(mask, bool) and q.device.type == "cpu":
        return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, mask)
    return plain_forward(mask, q, k, v)


def block_backward(
    mask: Mask, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    if not (isinstance(mask, bool) and q.device.type == "cpu"):
        return plain_backward(mask, grad, q, k, v, out, lse)
    # The kernel gives each KV head one thread, and a head may have fewer of them than there are cores.
    wide = (_per_query_head(tensor, q).to(q.dtype) for tensor in (k, v))
    dq, dk, dv = aten._scaled_dot_product_flash_attention_for_cpu_backward(grad, q, *wide, out, lse, 0.0, mask)
    return dq, _per_kv_head(dk, k.shape[1]), _per_kv_head(dv, k.shape[1])


def plain_forward(mask: Mask, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    k, v = _per_query_head(k, q), _per_query_head(v, q)
    out, lse = torch.empty_like(q), q.new_empty(q.shape[:-1], dtype=k.dtype)
    for rows, scores in _scores(q, k, mask):
        out[:, :, rows], lse[:, :, rows] = scores.softmax(-1) @ v, scores.logsumexp(-1)
    return out, lse


def plain_backward(
    mask: Mask, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    kv_heads = k.shape[1]
    k, v = _per_query_head(k, q), _per_query_head(v, q)
    grad, q = grad.to(k.dtype), q.to(k.dtype)
    dq, dk, dv = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
    mean = (grad * out).sum(-1, keepdim=True)
    for rows, scores in _scores(q, k, mask):
        weights = (scores - lse[:, :, rows, None]).exp()
        dscores = weights * (grad[:, :, rows] @ v.mT - mean[:, :, rows]) * q.shape[-1] ** -0.5
        dq[:, :, rows] = dscores @ k
        dk += dscores.mT @ q[:, :, rows]
        dv += weights.mT @ grad[:, :, rows]
    return dq, _per_kv_head(dk, kv_heads), _per_kv_head(dv, kv_heads)


def _per_query_head(keys: Tensor, q: Tensor) -> Tensor:
    return keys.float().repeat_interleave(q.shape[1] // keys.shape[1], dim=1)


def _per_kv_head(gradient: Tensor, kv_heads: int) -> Tensor:
    return gradient.unflatten(1, (kv_heads, -1)).sum(2)


def _scores(q: Tensor, k: Tensor, mask: Mask) -> Iterator[tuple[slice, Tensor]]:
    for start in range(0, q.shape[2], PLAIN_QUERY_ROWS):
        rows = slice(start, start + PLAIN_QUERY_ROWS)
        scores = q[:, :, rows].float() @ k.mT * q.shape[-1] ** -0.5
        if isinstance(mask, Tensor):
            scores.masked_fill_(~mask[rows], -torch.inf)
        elif mask:
            scores += torch.full_like(scores[0, 0], -torch.inf).triu(start + 1)
        yield rows, scores
