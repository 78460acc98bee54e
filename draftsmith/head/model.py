"""The Eagle3 head, as vLLM runs it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftsmith.data.packs import Pack
from draftsmith.fast_paths import FastPath, compiled
from draftsmith.head.attention import ChainAttention
from draftsmith.spec import HeadSpec
from draftsmith.verifier.teacher import chunk_rows


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        # In float32 like the weight, whatever the precision of the matrix products around it.
        return super().forward(x.float())

    def unweighted(self, x: Tensor) -> Tensor:
        """For a frozen input. With the weight folded into the next matrix, no gradient has to reach the rows."""
        return F.rms_norm(x.float(), self.normalized_shape, eps=self.eps)


class Attention(nn.Module):
    def __init__(self, spec: HeadSpec) -> None:
        super().__init__()
        self.head_dim = spec.head_dim
        self.q_proj = nn.Linear(2 * spec.hidden_size, spec.num_heads * spec.head_dim, bias=False)
        self.k_proj = nn.Linear(2 * spec.hidden_size, spec.num_kv_heads * spec.head_dim, bias=False)
        self.v_proj = nn.Linear(2 * spec.hidden_size, spec.num_kv_heads * spec.head_dim, bias=False)
        self.o_proj = nn.Linear(spec.num_heads * spec.head_dim, spec.hidden_size, bias=False)
        self.q_norm = RMSNorm(spec.head_dim, spec.rms_norm_eps) if spec.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(spec.head_dim, spec.rms_norm_eps) if spec.qk_norm else nn.Identity()
        frequencies, self.rope_factor = spec.rope_frequencies()
        self.frequencies: Tensor
        self.register_buffer("frequencies", frequencies, persistent=False)

    def queries(self, projected: Tensor, positions: Tensor) -> Tensor:
        query = projected.unflatten(-1, (-1, self.head_dim))
        return self._rotate(self.q_norm(query), positions).to(query.dtype)

    def keys_and_values(self, projected: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        key, value = projected.unflatten(-1, (-1, self.head_dim)).chunk(2, dim=1)
        return self._rotate(self.k_norm(key), positions).to(key.dtype), value.contiguous()

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        angles = positions[:, None, None] * self.frequencies  # [rows, 1, d / 2]
        cos, sin = angles.cos() * self.rope_factor, angles.sin() * self.rope_factor
        first, second = x.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class MLP(nn.Module):
    def __init__(self, spec: HeadSpec) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(spec.hidden_size, spec.intermediate_size, bias=False)
        self.up_proj = nn.Linear(spec.hidden_size, spec.intermediate_size, bias=False)
        self.down_proj = nn.Linear(spec.intermediate_size, spec.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    """Attention projects concat(token, state), which is the sum of a token's part and a state's part."""

    def __init__(self, spec: HeadSpec) -> None:
        super().__init__()
        self.width, self.norm_before_residual = spec.hidden_size, spec.norm_before_residual
        self.input_layernorm = RMSNorm(spec.hidden_size, spec.rms_norm_eps)
        self.hidden_norm = RMSNorm(spec.hidden_size, spec.rms_norm_eps)
        self.self_attn = Attention(spec)
        self.post_attention_layernorm = RMSNorm(spec.hidden_size, spec.rms_norm_eps)
        self.mlp = MLP(spec)

    def token_query(self, embeddings: Tensor) -> Tensor:
        return self._token_part(embeddings, self.self_attn.q_proj.weight)

    def token_key_value(self, embeddings: Tensor) -> Tensor:
        return self._token_part(embeddings, self._key_value_weight())

    def query(self, token_part: Tensor, normed: Tensor, positions: Tensor) -> Tensor:
        state_part = F.linear(normed, self.self_attn.q_proj.weight[:, self.width :])
        return self.self_attn.queries(token_part + state_part, positions)

    def key_value(self, token_part: Tensor, normed: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        state_part = F.linear(normed, self._key_value_weight()[:, self.width :])
        return self.self_attn.keys_and_values(token_part + state_part, positions)

    def read(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The state as attention reads it, and the residual."""
        normed = self.hidden_norm(hidden)
        return normed, normed if self.norm_before_residual else hidden.float()

    def write(self, residual: Tensor, attended: Tensor) -> Tensor:
        hidden = residual + self.self_attn.o_proj(attended.flatten(1))
        return hidden + self.mlp(self.post_attention_layernorm(hidden))

    def _token_part(self, embeddings: Tensor, weight: Tensor) -> Tensor:
        norm = self.input_layernorm
        return F.linear(norm.unweighted(embeddings), weight[:, : self.width] * norm.weight)

    def _key_value_weight(self) -> Tensor:
        return torch.cat([self.self_attn.k_proj.weight, self.self_attn.v_proj.weight])


class Head(nn.Module):
    def __init__(self, spec: HeadSpec, draft_ids: Tensor) -> None:
        super().__init__()
        self.spec = spec
        hidden, states, eps = spec.hidden_size, len(spec.aux_layers), spec.rms_norm_eps
        self.input_norm = RMSNorm(states * hidden, eps) if spec.norm_before_fc else nn.Identity()
        self.fc_norm = nn.ModuleList(RMSNorm(hidden, eps) for _ in range(states if spec.fc_norm else 0))
        self.fc = nn.Linear(states * hidden, hidden, bias=False)
        self.layer = Layer(spec)
        self.attend = ChainAttention(spec.sliding_window)
        self.norm = RMSNorm(hidden, eps)
        self.lm_head = nn.Linear(hidden, spec.draft_vocab_size, bias=False)
        self.draft_ids: Tensor  # [draft vocabulary], the verifier's id of each output
        self.register_buffer("draft_ids", draft_ids, persistent=False)
        self.own_embeddings: Tensor | None  # some other trainers' heads have a table that is not the verifier's
        self.register_buffer("own_embeddings", None, persistent=False)

    def unroll(self, pack: Pack, aux: Tensor, embeddings: Tensor, steps: int) -> list[Tensor]:
        """For each step, the state [C, H] that the output head reads. `embeddings` [T, H] are those of the pack's ids.

        Step j of the chain at row t reads token t + 1 + j at position t + j, and drafts token t + 2 + j. It is fed
        the true token, which is its own draft wherever vLLM would go on. The last j chains of an answer have run
        past its end by step j: their states mean nothing, and nothing else reads them.
        """
        layer, rows, positions = self.layer, pack.chain_rows, pack.positions
        if self.own_embeddings is not None:
            embeddings = self.own_embeddings[pack.input_ids]
        # Step 0's keys and values are made for every row, and all else only for the rows that start a chain.
        tokens = embeddings.roll(-1, dims=0)
        token_query, token_key_value = layer.token_query(tokens[rows]), layer.token_key_value(tokens)
        normed, residual = self.fuse(aux)
        keys, values, outputs = [], [], []
        for step in range(steps):
            key, value = layer.key_value(token_key_value, normed, positions)
            keys.append(key)
            values.append(value)
            if step == 0:
                token_key_value, normed, residual, positions = (
                    tensor[rows] for tensor in (token_key_value, normed, residual, positions)
                )
            query = layer.query(token_query, normed, positions)
            output, normed, residual = self.feed(residual, self.attend(query, keys, values, pack))
            outputs.append(output)
            # A chain's next token is the one that the next chain has just read, so its part is made only once.
            token_query, token_key_value = token_query.roll(-1, dims=0), token_key_value.roll(-1, dims=0)
            positions = positions + 1
        return outputs

    def fuse(self, aux: Tensor) -> tuple[Tensor, Tensor]:
        """The aux states [T, n H] -> what `Layer.read` makes of the first state."""
        weight = (
            self.fc.weight * torch.cat([norm.weight for norm in self._aux_norms]) if self._aux_norms else self.fc.weight
        )
        return self.layer.read(F.linear(self.normed_aux(aux), weight))

    def normed_aux(self, aux: Tensor) -> Tensor:
        """Without the norms' weights."""
        norms = self._aux_norms
        return norms[0].unweighted(aux.unflatten(1, (len(norms), -1))).flatten(1) if norms else aux.float()

    @property
    def _aux_norms(self) -> list[Any]:
        return [self.input_norm] if self.spec.norm_before_fc else list(self.fc_norm)

    def feed(self, residual: Tensor, attended: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The rest of a step: its output, and what `Layer.read` makes of the next step's state."""
        hidden = self.layer.write(residual, attended)
        output = self.norm(hidden)
        return output, *self.layer.read(output if self.spec.norm_output else hidden)

    def compile_rows(self, path: FastPath) -> None:
        """Compile the parts of a step that treat every row alike. The attention kernel runs between them."""
        for owner, names in (
            (self, ("fuse", "feed")),
            (self.layer, ("token_query", "token_key_value", "query", "key_value")),
            (self.attend, ("merge_key", "key_gradients")),
        ):
            for name in names:
                setattr(owner, name, compiled(getattr(owner, name), path))

    def draft(self, pack: Pack, aux: Tensor, embeddings: Tensor, steps: int) -> Tensor:
        """Each chain's greedy drafts [C, steps], as ids of the verifier."""
        states = torch.stack(self.unroll(pack, aux, embeddings, steps), dim=1).flatten(0, 1)
        best = [self.lm_head(chunk).argmax(-1) for chunk in states.split(chunk_rows(self.lm_head.weight))]
        return self.draft_ids[torch.cat(best)].view(-1, steps)


def meta_head(spec: HeadSpec) -> Head:
    """The head's shapes, without memory."""
    with torch.device("meta"):
        return Head(spec, torch.arange(spec.draft_vocab_size))
