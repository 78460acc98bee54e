"""speculators' own Eagle3 and DSpark models and losses, fed from our packs."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from speculators import SpeculatorsConfig, VerifierConfig
from speculators.losses import resolve_loss_config
from speculators.models.dspark import DSparkDraftModel, DSparkSpeculatorConfig
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig
from transformers import LlamaConfig, Qwen3Config

from draftsmith.batch.packs import Pack
from draftsmith.batch.states import States, VerifierIO
from draftsmith.heads.block.model import BlockSpec
from draftsmith.heads.kinds import Spec

# Its defaults for Eagle3.
FLAGS = {"norm_before_residual": True, "norm_before_fc": True, "fc_norm": False, "norm_output": True, "qk_norm": False}
MUON_WEIGHT_DECAY = 0.1
DSPARK_STEP_DECAY = math.exp(-1 / 4)  # it has this as a `gamma` of 4


def build_model(spec: Spec, draft_ids: torch.Tensor, verifier_io: VerifierIO) -> Eagle3DraftModel | DSparkDraftModel:
    """With FlexAttention on a GPU, where it also compiles itself. FlexAttention has no backward pass on a CPU."""
    device = verifier_io.embeddings.device
    is_block = isinstance(spec, BlockSpec)
    layer = (Qwen3Config if is_block else LlamaConfig)(
        **{name: getattr(spec, name) for name in ("vocab_size", "hidden_size", "intermediate_size", "head_dim")},
        num_hidden_layers=spec.layers if is_block else 1,
        num_attention_heads=spec.num_heads,
        num_key_value_heads=spec.num_kv_heads,
        max_position_embeddings=spec.max_positions,
        rms_norm_eps=spec.rms_norm_eps,
        rope_parameters=dict(spec.rope),
        attn_implementation="simple_flex_attention" if device.type == "cuda" else "sdpa",
    )
    serving = SpeculatorsConfig(
        algorithm=spec.kind,
        proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=3)],
        default_proposal_method="greedy",
        verifier=VerifierConfig(name_or_path=None, architectures=[]),
    )
    shared = {
        "transformer_layer_config": layer,
        "draft_vocab_size": spec.draft_vocab_size,
        "speculators_config": serving,
    }
    if is_block:
        own = {name: getattr(spec, name) for name in ("block_size", "mask_token_id", "markov_rank")}
        own |= {"aux_hidden_state_layer_ids": list(spec.aux_layers), "enable_confidence_head": False}
        model = DSparkDraftModel(DSparkSpeculatorConfig(**shared, **own))
    else:
        own = {flag: on for flag, on in FLAGS.items() if flag != "qk_norm"}
        own |= {"eagle_aux_hidden_state_layer_ids": list(spec.aux_layers)}
        model = Eagle3DraftModel(Eagle3SpeculatorConfig(**shared, **own))
    model.verifier_norm = torch.nn.Identity()  # our final states have already passed the verifier's norm
    draft_ids = draft_ids.cpu()
    known = torch.zeros(spec.vocab_size, dtype=torch.bool).index_fill(0, draft_ids, True)
    model.load_vocab_mappings(known, draft_ids - torch.arange(len(draft_ids)))
    rows = verifier_io.output_head.weight[draft_ids]
    for module, weight in (
        (model.embed_tokens, verifier_io.embeddings),
        (model.lm_head, rows),
        (model.verifier_lm_head, rows),
    ):
        module.requires_grad_(False).weight.copy_(weight)
    return model.to(device)


def inputs(pack: Pack, states: States, teacher_temperature: float = 1) -> dict[str, Any]:
    """Row t has the states at t, token t + 1 and the teacher at t + 1. It is trained on the same rows as our head.

    For a block head nothing is shifted, and it draws as many anchors as the pack has blocks.
    """
    tokens, device, shift = len(pack.input_ids), pack.input_ids.device, int(pack.blocks is None)
    rows = pack.chain_rows + 1 - shift
    final = states.final.new_zeros(tokens, states.final.shape[1]).index_copy(
        0, rows, states.final / teacher_temperature
    )
    tensors = {
        "hidden_states": states.aux,
        "input_ids": pack.input_ids.roll(-shift),
        "document_ids": (pack.positions == 0).cumsum(0) - 1,
        "loss_mask": torch.zeros(tokens, dtype=torch.bool, device=device).index_fill(0, rows, True),
        "position_ids": pack.positions + shift,
        "verifier_last_hidden_states": final,
    }
    anchors = {} if pack.blocks is None else {"max_anchors": len(pack.blocks.chains)}
    return {name: tensor[None] for name, tensor in tensors.items()} | anchors


@contextmanager
def trained_as_ours(pack: Pack, step_decay: float) -> Iterator[dict[str, Any]]:
    """While this lasts, its DSpark takes the pack's anchors and draws none. The value is more inputs for `loss`."""
    if pack.blocks is None:
        yield {}
        return
    anchors = pack.blocks.last_rows + 1
    fits = anchors < len(pack.input_ids) - pack.blocks.size  # it allows no anchor among a pack's last rows
    with patch("speculators.models.dflash.core.select_anchors", return_value=(anchors * fits, fits)):
        yield {"gamma": -1 / math.log(step_decay)}


def loss(model: Eagle3DraftModel | DSparkDraftModel, given: dict[str, Any], steps: int) -> torch.Tensor:
    on_gpu = model.device.type == "cuda"
    kernels = "fused" if on_gpu else "eager"
    own = {"ttt_steps": steps}
    if isinstance(model, DSparkDraftModel):
        own = {"tv_loss_fn": resolve_loss_config("tv", kernels)["tv"][0]}  # for its metrics
    with torch.autocast(model.device.type, torch.bfloat16, enabled=on_gpu):
        return model(**given, **own, loss_config=resolve_loss_config("kl_div", kernels))[1]
