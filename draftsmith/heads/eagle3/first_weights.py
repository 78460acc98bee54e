"""First weights with which an Eagle3 head copies from earlier text."""

import torch
import torch.nn.functional as F
from torch import Tensor

from draftsmith.batch.states import VerifierIO
from draftsmith.heads.eagle3.model import Eagle3Head
from draftsmith.heads.regression import ridge_fit

MATCH_SCORE = 10.0  # the attention score between equal tokens; any other pair scores about 0
MATCH_DIRECTIONS = 256  # the principal directions of the embeddings in which tokens are compared
COPY_GAIN = 2.0


@torch.no_grad()
def start_copying(head: Eagle3Head, verifier_io: VerifierIO, input_ids: Tensor, aux: Tensor) -> None:
    """Have one query head for each KV head find its token earlier in the text, and draft what followed it there.

    One layer can do this, because a row's lowest aux state still identifies the row's token, and the head also reads
    the next token there. A small data set is too little for gradient descent to discover this mechanism.
    `aux` holds the verifier's aux states for `input_ids`.
    """
    spec, attention, width, size = head.spec, head.layer.self_attn, head.spec.hidden_size, head.spec.head_dim
    table = verifier_io.embed(head.draft_ids).cpu()
    tokens, outputs = _centred(table, table), _centred(head.lm_head.weight, head.lm_head.weight)
    variances, directions = torch.linalg.eigh(tokens.T @ tokens / len(tokens))
    variances, directions = variances.flip(0).clamp(min=1e-2), directions.flip(1).T  # largest variance first
    whiten = (directions * variances.rsqrt()[:, None])[:MATCH_DIRECTIONS]
    to_output = outputs.T @ tokens @ directions.T / (len(tokens) * variances)  # by least squares

    own_tokens = _centred(verifier_io.embed(input_ids).cpu(), table)
    rarity = 1 / input_ids.bincount()[input_ids]
    head.fc.weight[:, :width] = ridge_fit(head.normed_aux(aux)[:, :width], own_tokens, rarity)
    projections = attention.q_proj, attention.k_proj, attention.v_proj
    queries, keys, values = (layer.weight.unflatten(0, (-1, size)) for layer in projections)
    # RoPE hardly turns its low-frequency dimensions, so a match in them holds at any distance.
    slow = torch.arange(size).view(2, -1)[:, size // 4 :].flatten()[: len(whiten)]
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


def _centred(rows: Tensor, among: Tensor) -> Tensor:
    """RMS-normalise `rows`, and project out the mean direction of the rows of `among`."""
    rows, among = (F.rms_norm(tensor.float(), tensor.shape[1:]) for tensor in (rows, among))
    shared = F.normalize(among.mean(0), dim=0)
    return rows - (rows @ shared)[:, None] * shared
