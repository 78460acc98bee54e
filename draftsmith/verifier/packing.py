"""Makes a transformers decoder treat one long sequence as several conversations that cannot see each other.

transformers' own packing builds a dense [tokens x tokens] mask, and misses the boundaries under M-RoPE.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from draftsmith.verifier import flash

ATTENTION = "draftsmith_packed"
KNOWN_LAYER_TYPES = {"full_attention", "sliding_attention", "linear_attention"}


def can_pack(decoder: PreTrainedModel) -> bool:
    layer_types = set(getattr(decoder.config, "layer_types", None) or ())
    replaceable = decoder._can_set_attn_implementation() and decoder.config._attn_implementation == "sdpa"
    return replaceable and layer_types <= KNOWN_LAYER_TYPES


@contextmanager
def packed(decoder: PreTrainedModel, lengths: Sequence[int], bounds: torch.Tensor) -> Iterator[None]:
    """`bounds` are the running sums of `lengths` from 0, as int32 on the device."""
    AttentionInterface.register(ATTENTION, partial(_attend_each, lengths, bounds, decoder.config))
    recurrent = [module for name, module in decoder.named_modules() if name.endswith(".linear_attn")]
    usual = decoder.config._attn_implementation
    decoder.config._attn_implementation = ATTENTION
    forwards = [module.forward for module in recurrent]
    for module in recurrent:
        module.forward = partial(_recur_each, lengths, module.forward)
    try:
        yield
    finally:
        decoder.config._attn_implementation = usual
        for module, forward in zip(recurrent, forwards, strict=True):
            module.forward = forward


def _recur_each(lengths: Sequence[int], forward: Callable, hidden_states: torch.Tensor, **kwargs: Any) -> torch.Tensor:
    """Linear attention carries a state and a convolution along the sequence, and its fallback ignores `cu_seqlens`."""
    return torch.cat([forward(part, **kwargs) for part in hidden_states.split(list(lengths), dim=1)], dim=1)


def _attend_each(
    lengths: Sequence[int],
    bounds: torch.Tensor,
    config: Any,
    module: nn.Module,
    query: torch.Tensor,  # [1, heads, T, d]
    key: torch.Tensor,  # [1, kv_heads, T, d]
    value: torch.Tensor,
    attention_mask: None = None,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    window = kwargs.get("sliding_window", _configured_window(config, module)) or max(lengths)
    if flash.is_available(query) and value.shape == key.shape:
        q, k, v = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
        return flash.forward(q, k, v, flash.Layout(bounds, bounds, max(lengths), window, scaling))[0][None], None
    outputs = []
    for q, k, v in zip(*(tensor.split(list(lengths), dim=2) for tensor in (query, key, value)), strict=True):
        length = q.shape[2]
        # One window of queries at a time, so that the mask does not grow with the conversation.
        for start in range(0, length, window):
            end, first_key, mask = min(start + window, length), 0, None
            if start:
                first_key = start - window + 1
                rows, columns = (torch.arange(first, end, device=q.device) for first in (start, first_key))
                mask = ((rows[:, None] >= columns) & (rows[:, None] - columns < window))[None, None]
            block = q[:, :, start:end], k[:, :, first_key:end], v[:, :, first_key:end]
            outputs.append(sdpa_attention_forward(module, *block, mask, scaling=scaling, is_causal=True)[0])
    return torch.cat(outputs, dim=1), None  # [1, T, heads, d]


def _configured_window(config: Any, module: nn.Module) -> int | None:
    """For the families that put their window into the mask, and do not tell the attention function."""
    layer_types = getattr(config, "layer_types", None)
    if layer_types and layer_types[module.layer_idx] != "sliding_attention":
        return None
    return getattr(config, "sliding_window", None)
