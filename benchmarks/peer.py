"""speculators' own Eagle3 model and loss, fed from our packs."""

from typing import Any

import torch
from speculators import SpeculatorsConfig, VerifierConfig
from speculators.losses import resolve_loss_config
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig
from transformers import LlamaConfig

from draftsmith.batch.packs import Pack
from draftsmith.batch.states import States, VerifierIO
from draftsmith.heads.eagle3.model import HeadSpec

# Its defaults for Eagle3.
FLAGS = {"norm_before_residual": True, "norm_before_fc": True, "fc_norm": False, "norm_output": True, "qk_norm": False}
MUON_WEIGHT_DECAY = 0.1


def build_model(spec: HeadSpec, draft_ids: torch.Tensor, verifier_io: VerifierIO) -> Eagle3DraftModel:
    """With FlexAttention on a GPU, where it also compiles itself. FlexAttention has no backward pass on a CPU."""
    device = verifier_io.embeddings.device
    layer = LlamaConfig(
        **{name: getattr(spec, name) for name in ("vocab_size", "hidden_size", "intermediate_size", "head_dim")},
        num_hidden_layers=1,
        num_attention_heads=spec.num_heads,
        num_key_value_heads=spec.num_kv_heads,
        max_position_embeddings=spec.max_positions,
        rms_norm_eps=spec.rms_norm_eps,
        rope_parameters=dict(spec.rope),
        attn_implementation="simple_flex_attention" if device.type == "cuda" else "sdpa",
    )
    serving = SpeculatorsConfig(
        algorithm="eagle3",
        proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=3)],
        default_proposal_method="greedy",
        verifier=VerifierConfig(name_or_path=None, architectures=[]),
    )
    model = Eagle3DraftModel(
        Eagle3SpeculatorConfig(
            transformer_layer_config=layer,
            draft_vocab_size=spec.draft_vocab_size,
            eagle_aux_hidden_state_layer_ids=list(spec.aux_layers),
            speculators_config=serving,
            **{flag: on for flag, on in FLAGS.items() if flag != "qk_norm"},
        )
    )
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


def inputs(pack: Pack, states: States) -> dict[str, Any]:
    """Row t has the states at t, token t + 1 and the teacher at t + 1. It is trained on the same rows as our head."""
    tokens, device = len(pack.input_ids), pack.input_ids.device
    final = states.final.new_zeros(tokens, states.final.shape[1]).index_copy(0, pack.chain_rows, states.final)
    tensors = {
        "hidden_states": states.aux,
        "input_ids": pack.input_ids.roll(-1),
        "document_ids": (pack.positions == 0).cumsum(0) - 1,
        "loss_mask": torch.zeros(tokens, dtype=torch.bool, device=device).index_fill(0, pack.chain_rows, True),
        "position_ids": pack.positions + 1,
        "verifier_last_hidden_states": final,
    }
    return {name: tensor[None] for name, tensor in tensors.items()}


def loss(model: Eagle3DraftModel, given: dict[str, Any], steps: int) -> torch.Tensor:
    on_gpu = model.device.type == "cuda"
    with torch.autocast(model.device.type, torch.bfloat16, enabled=on_gpu):
        return model(
            **given, ttt_steps=steps, loss_config=resolve_loss_config("kl_div", "fused" if on_gpu else "eager")
        )[1]
