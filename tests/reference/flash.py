"""What FlashAttention 2 computes for packed sequences, by its documentation, for a machine without CUDA.

It shares no code with draftsmith.
"""

from contextlib import contextmanager

import torch


def _scores(q, k, query_bounds, key_bounds, longest_query, longest_key, dropout, causal, scale, left):
    assert not dropout and query_bounds.dtype == key_bounds.dtype == torch.int32
    assert (query_bounds[-1], key_bounds[-1]) == (len(q), len(k))
    assert query_bounds.diff().max() <= longest_query and key_bounds.diff().max() <= longest_key
    visible = torch.zeros(len(q), len(k), dtype=torch.bool)
    for n in range(1, len(query_bounds)):
        for query in range(query_bounds[n - 1], query_bounds[n]):
            # A causal mask is aligned at the bottom right.
            last = query + key_bounds[n] - query_bounds[n] if causal else key_bounds[n] - 1
            visible[query, key_bounds[n - 1] if left is None else max(key_bounds[n - 1], last - left) : last + 1] = True
    scores = torch.einsum("qhd,khd->hqk", q, _shared(k, q)) * (scale or q.shape[-1] ** -0.5)
    return scores.masked_fill(~visible, -torch.inf)


def _shared(kv, q):
    return kv.repeat_interleave(q.shape[1] // kv.shape[1], dim=1)


def _forward(q, k, v, *layout, scale=None, window_size_left=None, window_size_right=None):
    scores = _scores(q, k, *layout[:6], scale, window_size_left)
    nothing = torch.empty(0)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), _shared(v, q)), scores.logsumexp(-1), *[nothing] * 3


def _backward(grad, q, k, v, out, lse, *layout, scale=None, window_size_left=None, window_size_right=None):
    assert lse.is_contiguous()
    weights = (_scores(q, k, *layout[:6], scale, window_size_left) - lse[..., None]).exp()
    gains = torch.einsum("qhd,khd->hqk", grad, _shared(v, q)) - (grad * out).sum(-1).T[..., None]
    dscores = weights * gains * (scale or q.shape[-1] ** -0.5)
    dk, dv = torch.einsum("hqk,qhd->khd", dscores, q), torch.einsum("hqk,qhd->khd", weights, grad)
    dq = torch.einsum("hqk,khd->qhd", dscores, _shared(k, q))
    return dq, *(d.unflatten(1, (k.shape[1], -1)).sum(2) for d in (dk, dv))


@contextmanager
def flash_on_the_cpu():
    """Behind torch's own operators, so that their schemas check the arguments."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", _forward, "CPU")
        library.impl("_flash_attention_backward", _backward, "CPU")
        yield
