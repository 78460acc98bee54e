"""First weights with which a head copies from earlier text.

One query head for each KV head finds the current token earlier in the text, and drafts what followed it there. A small
data set is too little for gradient descent to discover this mechanism.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from draftsmith.batch.states import VerifierIO
from draftsmith.heads.base import Head
from draftsmith.heads.block.model import BlockHead
from draftsmith.heads.eagle3.model import Eagle3Head

MATCH_SCORE = 10.0  # the attention score between equal tokens; any other pair scores about 0
MATCH_DIRECTIONS = 256  # the principal directions of the embeddings in which tokens are compared
COPY_GAIN = 2.0
RIDGE = 1e-3
ROWS_PER_DIMENSION = 14  # the fit should get this many states for each hidden dimension


class TokenSpace(NamedTuple):
    """The draft vocabulary's embeddings, in their principal directions. The largest variance comes first."""

    table: Tensor  # [draft vocabulary, H]
    directions: Tensor  # [H, H], one in each row
    whiten: Tensor  # [MATCH_DIRECTIONS, H]
    to_output: Tensor  # [H, H], from a token's coordinates to its row of the output head, by least squares
    variances: Tensor


def copy_with_eagle3(head: Eagle3Head, verifier_io: VerifierIO, input_ids: Tensor, aux: Tensor) -> None:
    """A row's lowest aux state still identifies the row's token, and the head also reads the next token there."""
    spec, attention, width, size = head.spec, head.layer.self_attn, head.spec.hidden_size, head.spec.head_dim
    table, directions, whiten, to_output, _ = _token_space(head, verifier_io)
    own_tokens = _centred(verifier_io.embed(input_ids).cpu(), table)
    head.fc.weight[:, :width] = _fit(head.normed_aux(aux)[:, :width], own_tokens, 1 / input_ids.bincount()[input_ids])
    projections = attention.q_proj, attention.k_proj, attention.v_proj
    queries, keys, values = (layer.weight.unflatten(0, (-1, size)) for layer in projections)
    slow = _slow_dimensions(size)[: len(whiten)]
    for group in range(spec.num_kv_heads):
        query_head = group * spec.num_heads // spec.num_kv_heads
        mix = torch.linalg.qr(torch.randn(len(whiten), len(slow)))[0].T
        match = mix @ whiten * (MATCH_SCORE * size**0.5 / len(slow)) ** 0.5
        copied = torch.arange(width)[group :: spec.num_kv_heads][:size]
        queries[query_head], keys[group, slow], values[group] = 0, 0, 0
        queries[query_head, slow, :width], keys[group, slow, width:] = match, match
        values[group, : len(copied), :width] = directions[copied]
        first = query_head * size
        attention.o_proj.weight[:, first : first + len(copied)] = COPY_GAIN * to_output[:, copied]


def copy_with_block_head(head: BlockHead, verifier_io: VerifierIO, input_ids: Tensor, aux: Tensor) -> None:
    """A context row has no token, so both its own token and the one before it are read from its aux states.

    Only a block's first row knows the anchor, so this copies the first draft.
    """
    spec, attention, width, size = head.spec, head.block_layers[0].self_attn, head.spec.hidden_size, head.spec.head_dim
    table, directions, whiten, to_output, variances = _token_space(head, verifier_io)
    tokens, slow, aux = _centred(verifier_io.embed(input_ids).cpu(), table), _slow_dimensions(size), aux.float()
    rarity = 1 / input_ids.bincount()[input_ids]
    low = aux[:, : 2 * width]
    scale = low.abs().median(0).values.view(2, -1).mean(1).repeat_interleave(width)
    usual = (low / scale).norm(dim=1) < 5 * (low / scale).norm(dim=1).median()
    matched, copied_count = len(slow) * spec.num_kv_heads, size * spec.num_kv_heads
    match = torch.linalg.qr(torch.randn(len(whiten), matched))[0].T @ whiten
    before = _fit((low / scale)[usual], (tokens.roll(1, 0) @ match.T)[usual], rarity.roll(1)[usual]) / scale
    own = _fit((low / scale)[usual], (tokens @ directions[:copied_count].T)[usual], rarity[usual]) / scale
    fc = head.fc.weight
    fc /= (aux[usual] @ fc.T).square().mean().sqrt()
    fc[: matched + copied_count] = 0
    fc[: matched + copied_count, : 2 * width] = torch.cat([before, own])
    projections = attention.q_proj, attention.k_proj, attention.v_proj
    queries, keys, values = (layer.weight.unflatten(0, (-1, size)) for layer in projections)
    attention.q_norm.weight[slow] = attention.k_norm.weight[slow] = (1.5 * MATCH_SCORE / size**0.5) ** 0.5
    for group in range(spec.num_kv_heads):
        query_head = group * spec.num_heads // spec.num_kv_heads
        rows, copied = (
            torch.arange(matched)[group :: spec.num_kv_heads],
            torch.arange(copied_count)[group :: spec.num_kv_heads],
        )
        queries[query_head], keys[group], values[group] = 0, 0, 0
        queries[query_head, slow], keys[group, slow, rows] = match[rows], 1
        values[group, torch.arange(size), matched + copied] = 1
        first = query_head * size
        attention.o_proj.weight[:, first : first + size] = (
            COPY_GAIN * to_output[:, copied] * variances[:copied_count].mean().sqrt()
        )


def _token_space(head: Head, verifier_io: VerifierIO) -> TokenSpace:
    table = verifier_io.embed(head.draft_ids).cpu()
    tokens, outputs = _centred(table, table), _centred(head.lm_head.weight, head.lm_head.weight)
    variances, directions = torch.linalg.eigh(tokens.T @ tokens / len(tokens))
    variances, directions = variances.flip(0).clamp(min=1e-2), directions.flip(1).T
    whiten = (directions * variances.rsqrt()[:, None])[:MATCH_DIRECTIONS]
    to_output = outputs.T @ tokens @ directions.T / (len(tokens) * variances)
    return TokenSpace(table, directions, whiten, to_output, variances)


def _slow_dimensions(head_dim: int) -> Tensor:
    """RoPE hardly turns its low-frequency dimensions, so a match in them holds at any distance."""
    return torch.arange(head_dim).view(2, -1)[:, head_dim // 4 :].flatten()


def _fit(states: Tensor, tokens: Tensor, weights: Tensor) -> Tensor:
    """The weighted ridge regression from states to token embeddings, scaled so that its results have an RMS of 1."""
    weighted = states * (weights / weights.sum())[:, None]
    gram = states.T @ weighted
    matrix = torch.linalg.solve(gram + RIDGE * gram.diag().mean() * torch.eye(len(gram)), weighted.T @ tokens).T
    return matrix / (states @ matrix.T).square().mean().sqrt()


def _centred(rows: Tensor, among: Tensor) -> Tensor:
    """RMS-normalise `rows`, and project out the mean direction of the rows of `among`."""
    rows, among = (F.rms_norm(tensor.float(), tensor.shape[1:]) for tensor in (rows, among))
    shared = F.normalize(among.mean(0), dim=0)
    return rows - (rows @ shared)[:, None] * shared
