"""What FlashAttention 2 computes for packed sequences, by its documentation, for a machine without CUDA.

It shares no code with draftsmith. The kernels take tensors [rows, heads, d], and compute in float32.
"""

from contextlib import contextmanager
from itertools import pairwise

import torch


def for_each_query_head(key_or_value, query):
    """Of tensors [..., heads, rows, d]."""
    return key_or_value.float().repeat_interleave(query.shape[-3] // key_or_value.shape[-3], dim=-3)


def scores_of(query, key, causal, scale, window_size_left=None):
    """Of tensors [..., heads, rows, d]. A causal mask is aligned at the bottom right."""
    scores = query.float() @ for_each_query_head(key, query).mT * (scale or query.shape[-1] ** -0.5)
    queries, keys = scores.shape[-2:]
    distance = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    if causal:
        scores = scores.masked_fill(distance < 0, -torch.inf)
    if window_size_left is not None:
        scores = scores.masked_fill(distance > window_size_left, -torch.inf)
    return scores


def _sequences(query, key, query_bounds, key_bounds, longest_query, longest_key, dropout):
    """The rows of each sequence's queries, and those of its keys."""
    assert not dropout and query_bounds.dtype == key_bounds.dtype == torch.int32
    assert query_bounds.is_contiguous() and len(query_bounds) == len(key_bounds) > 1
    assert (query_bounds[-1], key_bounds[-1]) == (len(query), len(key))
    assert query_bounds.diff().max() <= longest_query and key_bounds.diff().max() <= longest_key
    for queries, keys in zip(pairwise(map(int, query_bounds)), pairwise(map(int, key_bounds)), strict=True):
        yield slice(*queries), slice(*keys)


def _heads_first(rows, *tensors):
    return [tensor[rows].transpose(0, 1).float() for tensor in tensors]


def forward(query, key, value, *layout, scale=None, window_size_left=None, window_size_right=None):
    out = torch.empty_like(query)
    lse = torch.empty(query.shape[1], len(query))
    for queries, keys in _sequences(query, key, *layout[:5]):
        (q,) = _heads_first(queries, query)
        k, v = _heads_first(keys, key, value)
        scores = scores_of(q, k, layout[5], scale, window_size_left)
        out[queries] = (scores.softmax(-1) @ for_each_query_head(v, q)).transpose(0, 1)
        lse[:, queries] = scores.logsumexp(-1)
    return out, lse, torch.empty(0), torch.empty(0), torch.empty(0)


def backward(grad, query, key, value, out, lse, *layout, scale=None, window_size_left=None, window_size_right=None):
    assert lse.is_contiguous()
    dquery, dkey, dvalue = map(torch.empty_like, (query, key, value))
    for queries, keys in _sequences(query, key, *layout[:5]):
        g, q, o = _heads_first(queries, grad, query, out)
        k, v = _heads_first(keys, key, value)
        weights = (scores_of(q, k, layout[5], scale, window_size_left) - lse[:, queries, None]).exp()
        gains = g @ for_each_query_head(v, q).mT - (g * o).sum(-1, keepdim=True)
        dscores = weights * gains * (scale or q.shape[-1] ** -0.5)
        dquery[queries] = (dscores @ for_each_query_head(k, q)).transpose(0, 1)
        dkey[keys] = (dscores.mT @ q).unflatten(0, (len(k), -1)).sum(1).transpose(0, 1)
        dvalue[keys] = (weights.mT @ g).unflatten(0, (len(k), -1)).sum(1).transpose(0, 1)
    return dquery, dkey, dvalue


@contextmanager
def flash_on_the_cpu():
    """For comparisons in float32, which CUDA's kernel refuses. torch's own operators check the arguments."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield
