"""Block heads for tests, and as speculators saves them."""

from dataclasses import fields

import torch
from transformers import AutoConfig, Qwen3Config

from draftsmith.heads.base import Shape
from draftsmith.heads.block.model import BlockSpec
from tests.support.heads import SMALL

SHAPE = {field.name: getattr(SMALL, field.name) for field in fields(Shape)} | {"mask_token_id": 3}
DSPARK = BlockSpec(
    **SHAPE,
    kind="dspark",
    block_size=4,
    sample_from_anchor=True,
    markov_rank=5,
    windows=(None, None),
    causal=(False, False),
)
DFLASH = BlockSpec(
    **SHAPE,
    kind="dflash",
    block_size=3,
    sample_from_anchor=False,
    markov_rank=0,
    windows=(6, None),
    causal=(True, False),
)


def speculators_block_head(kind, verifier, layer_types, draft_vocab_size=None, **options):
    """speculators' own model with its defaults, but for random weights and a window of 24."""
    from speculators.models.dflash import DFlashDraftModel
    from speculators.models.dspark import DSparkDraftModel

    config, t2d, d2t = AutoConfig.from_pretrained(verifier), None, None
    names = "vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim"
    layer = Qwen3Config(
        **{name: getattr(config, name) for name in (*names, "max_position_embeddings", "rope_parameters")},
        **{"num_hidden_layers": len(layer_types), "layer_types": layer_types},
        **{"sliding_window": 24, "use_sliding_window": True},
    )
    if draft_vocab_size:
        d2t = torch.arange(draft_vocab_size) + 1  # every second token
        t2d = torch.zeros(config.vocab_size, dtype=torch.bool).index_fill(0, 2 * d2t - 1, True)
    torch.manual_seed(0)
    options |= {"verifier_name_or_path": str(verifier), "draft_vocab_size": draft_vocab_size or config.vocab_size}
    options |= {"target_layer_ids": [1, 3, 6], "mask_token_id": 5, "block_size": 5, "draft_attn_impl": "sdpa"}
    model = {"dspark": DSparkDraftModel, "dflash": DFlashDraftModel}[kind].from_training_args(
        layer, t2d, d2t, **options
    )
    with torch.no_grad():
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight += torch.randn_like(weight) * (0.3 if weight.ndim == 1 else weight.shape[1] ** -0.5)
    return model.eval()
