"""The interface between the trainer and a head, and the layers that every kind of head can use."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftsmith.batch.fast_paths import FastPath
from draftsmith.batch.packs import Pack

# The RoPE scalings whose frequencies do not depend on the sequence's length, and the parameters that each one reads.
ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": (
        *("factor", "original_max_position_embeddings", "attention_factor"),
        *("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    ),
}


class DraftStates(NamedTuple):
    """What a head makes of a pack. The drafts in column i all learn from one teacher row, `teacher_rows[i]`."""

    states: Tensor  # [steps, N, H], which the head's `lm_head` reads
    teacher_rows: Tensor | slice  # [N], an index into the verifier's `States.final`
    live: Tensor  # [steps, N], false where a draft lies outside its answer and must not count


class Head(nn.Module):
    """A draft head. `aux` [T, n H] are the verifier's aux states, and `embeddings` [T, H] those of the pack's ids."""

    lm_head: nn.Linear
    draft_ids: Tensor  # [draft vocabulary], the verifier's token id for each output of `lm_head`

    def forward(self, pack: Pack, aux: Tensor, embeddings: Tensor, steps: int) -> DraftStates:
        raise NotImplementedError

    def draft(self, pack: Pack, aux: Tensor, embeddings: Tensor, steps: int) -> Tensor:
        """Each chain's greedy drafts [C, steps], as token ids of the verifier."""
        raise NotImplementedError

    def compile_parts(self, path: FastPath) -> None:
        """From now on, run compiled whatever can be, as long as `path` is on."""
        raise NotImplementedError


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        # In float32 like the weight, whatever the precision of the matrix products around it.
        return super().forward(x.float())

    def unweighted(self, x: Tensor) -> Tensor:
        """For a frozen input. The caller folds the weight into the next matrix, so `x` needs no gradient at all."""
        return F.rms_norm(x.float(), self.normalized_shape, eps=self.eps)


class MLP(nn.Module):
    def __init__(self, hidden_size: int, intermediate_size: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden_size, intermediate_size, bias=False)
        self.up_proj = nn.Linear(hidden_size, intermediate_size, bias=False)
        self.down_proj = nn.Linear(intermediate_size, hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


def rotate(x: Tensor, positions: Tensor, frequencies: Tensor, factor: float) -> Tensor:
    """Apply RoPE to queries or keys [rows, heads, d]."""
    angles = positions[:, None, None] * frequencies  # [rows, 1, d / 2]
    cos, sin = angles.cos() * factor, angles.sin() * factor
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def rope_frequencies(rope: dict[str, Any], head_dim: int, max_positions: int) -> tuple[Tensor, float]:
    """RoPE's inverse frequencies [head_dim / 2], and the factor on their cosines and sines.

    A scaling slows a frequency down by `factor` if it makes few turns within the original context, and leaves it
    alone if it makes many. Llama 3 and YaRN differ in how they blend between the two.
    """
    kind, theta, factor = rope["rope_type"], rope["rope_theta"], rope.get("factor", 1.0)
    frequencies = 1.0 / theta ** (torch.arange(0, head_dim, 2) / head_dim)
    if kind in ("default", "linear"):
        return frequencies / factor, 1.0
    fastest_turns = rope.get("original_max_position_embeddings", max_positions) / math.tau
    if kind == "llama3":
        few, many = rope["low_freq_factor"], rope["high_freq_factor"]
        slowed = (many - fastest_turns * frequencies) / max(many - few, 1e-6)
        return frequencies.lerp(frequencies / factor, slowed.clamp(0, 1)), 1.0

    # YaRN blends by a frequency's index, between the indices that make `beta_fast` and `beta_slow` turns.
    turns = rope.get("beta_fast") or 32, rope.get("beta_slow") or 1
    start, end = (head_dim / 2 * math.log(fastest_turns / count, theta) for count in turns)
    if rope.get("truncate", True):
        start, end = math.floor(start), math.ceil(end)
    start, end = max(start, 0), min(end, head_dim - 1)
    slowed = (torch.arange(head_dim // 2) - start) / (end - start or 1e-3)
    stated = rope.get("mscale", 0), rope.get("mscale_all_dim", 0)
    strengths = stated if all(stated) else (1, 0)
    gain, divisor = (0.1 * strength * math.log(max(factor, 1)) + 1 for strength in strengths)
    return frequencies.lerp(frequencies / factor, slowed.clamp(0, 1)), rope.get("attention_factor", gain / divisor)
