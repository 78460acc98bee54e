"""The attention kernels that only CUDA has, with the checks that the real ones make of their arguments."""

import torch

from tests.reference import flash

aten = torch.ops.aten


def require_flash_layout(query, key, value):
    assert query.dtype == key.dtype == value.dtype, "flash attention takes one dtype"
    assert query.dtype in (torch.bfloat16, torch.float16), "flash attention takes half precision"
    assert query.shape[-1] % 8 == 0 and query.shape[-1] <= 256, "flash attention cannot take this head size"
    assert key.shape == value.shape and query.shape[1] % key.shape[1] == 0
    for tensor in (query, key, value):
        is_aligned = tensor.data_ptr() % 16 == 0 and tensor.stride(0) % 8 == 0
        assert tensor.stride(-1) == 1 and is_aligned, "flash attention cannot take this layout"


def flash_forward(query, key, value, *layout, **options):
    require_flash_layout(query, key, value)
    return flash.forward(query, key, value, *layout, **options)


def flash_backward(grad, query, key, value, out, lse, *layout, **options):
    require_flash_layout(query, key, value)
    assert grad.dtype == out.dtype == query.dtype and out.stride(-1) == 1 and lse.dtype == torch.float32
    return flash.backward(grad, query, key, value, out, lse, *layout, **options)


def attend(query, key, value, bias, causal, scale):
    """The output and the log-sum-exp, for tensors [batch, heads, rows, d]."""
    scores = flash.scores_of(query, key, causal, scale)
    if bias is not None:
        scores = scores + bias
    out = scores.softmax(-1).nan_to_num() @ flash.for_each_query_head(value, query)
    return out.to(query.dtype), scores.logsumexp(-1)


def unused(count):
    """The kernels also return the state of a dropout, and a mask for debugging."""
    return [torch.empty(0) for _ in range(count)]


def batched_flash(query, key, value, dropout=0, causal=False, debug=False, scale=None):
    return *attend(query, key, value, None, causal, scale), *unused(2), query.shape[2], key.shape[2], *unused(3)


def batched_efficient(query, key, value, bias, wants_lse, dropout=0, causal=False, scale=None):
    return *attend(query, key, value, bias, causal, scale), *unused(2)


def batched_cudnn(query, key, value, bias, wants_lse, dropout=0, causal=False, debug=False, scale=None):
    return *attend(query, key, value, bias, causal, scale), *unused(2), query.shape[2], key.shape[2], *unused(3)


KERNELS = {
    aten._flash_attention_forward.default: flash_forward,
    aten._flash_attention_backward.default: flash_backward,
    aten._scaled_dot_product_flash_attention.default: batched_flash,
    aten._scaled_dot_product_efficient_attention.default: batched_efficient,
    aten._scaled_dot_product_cudnn_attention.default: batched_cudnn,
}
