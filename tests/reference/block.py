"""A block head's pass for one anchor, in the plainest form. It shares no code with draftsmith."""

import torch


def _norm(x, weight, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight


def _turned(x, positions, theta):
    half = x.shape[-1] // 2
    angles = torch.outer(positions.double(), theta ** (-torch.arange(half).double() / half))[:, None]
    turned = torch.complex(x[..., :half], x[..., half:]) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], dim=-1)


def block_logits(weights, spec, table, tokens, aux, anchor, drafts):
    """The logits [drafts, draft vocabulary] for the tokens after `tokens[anchor]`, without the Markov bias."""
    eps, size, theta = spec.rms_norm_eps, spec.head_dim, spec.rope["rope_theta"]
    rows = drafts if spec.sample_from_anchor else drafts + 1
    context = _norm(aux[:anchor] @ weights["fc.weight"].T, weights["hidden_norm.weight"], eps)
    x, positions = table[[tokens[anchor]] + [spec.mask_token_id] * (rows - 1)], torch.arange(anchor + rows)
    for number, (window, causal) in enumerate(zip(spec.windows, spec.causal, strict=True)):
        w = {name.split(".")[-2]: value for name, value in weights.items() if name.startswith(f"layers.{number}.")}
        normed = _norm(x, w["input_layernorm"], eps)
        both = torch.cat([context, normed])
        q = _turned(_norm((normed @ w["q_proj"].T).view(rows, -1, size), w["q_norm"], eps), positions[anchor:], theta)
        k = _turned(_norm((both @ w["k_proj"].T).view(len(both), -1, size), w["k_norm"], eps), positions, theta)
        v = (both @ w["v_proj"].T).view(len(both), -1, size)
        distance = positions[anchor:, None] - positions
        hidden = (distance.abs() >= (window or len(both))) | ((distance < 0) & causal)
        heads = []
        for head in range(spec.num_heads):
            shared = head * spec.num_kv_heads // spec.num_heads
            scores = (q[:, head] @ k[:, shared].T / size**0.5).masked_fill(hidden, -torch.inf)
            heads.append(scores.softmax(-1) @ v[:, shared])
        x = x + torch.cat(heads, dim=-1) @ w["o_proj"].T
        normed = _norm(x, w["post_attention_layernorm"], eps)
        gate = normed @ w["gate_proj"].T
        x = x + (gate * gate.sigmoid() * (normed @ w["up_proj"].T)) @ w["down_proj"].T
    return _norm(x[-drafts:], weights["norm.weight"], eps) @ weights["lm_head.weight"].T


def markov_bias(weights, previous):
    if "markov_head.markov_w1.weight" not in weights:
        return 0
    return weights["markov_head.markov_w2.weight"] @ weights["markov_head.markov_w1.weight"][previous]


def block_drafts(weights, spec, draft_ids, table, tokens, aux, anchor, drafts):
    chosen = [tokens[anchor]]
    for logits in block_logits(weights, spec, table, tokens, aux, anchor, drafts):
        chosen.append(int(draft_ids[(logits + markov_bias(weights, chosen[-1])).argmax()]))
    return chosen[1:]


def block_loss(weights, spec, draft_ids, table, tokens, aux, teacher_logits, anchor, end, decay, temperature):
    """One block's weighted loss. Its answer ends before `tokens[end]`, and the drafts' weights have a sum of 1."""
    drafts, loss = spec.block_size - (not spec.sample_from_anchor), 0
    for j, logits in enumerate(block_logits(weights, spec, table, tokens, aux, anchor, drafts)[: end - anchor - 1]):
        mass = teacher_logits[anchor + j].softmax(-1)[draft_ids].sum()
        p = (teacher_logits[anchor + j, draft_ids] / temperature).softmax(-1)
        q = (logits + markov_bias(weights, tokens[anchor + j])).softmax(-1)
        loss = loss + decay**j * mass * (p * (p / q).log()).sum()
    return loss / sum(decay**j for j in range(drafts))
