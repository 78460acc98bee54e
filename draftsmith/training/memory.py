"""An estimate of the memory that a run needs on each GPU, from the verifier's config alone."""

from collections.abc import Sequence

from transformers import PreTrainedConfig

from draftsmith.heads.block.model import BlockSpec
from draftsmith.heads.kinds import Spec, meta_head
from draftsmith.recipe.schema import Recipe
from draftsmith.verifier.loading import decoder_layers, find_decoder, skeleton, stays_quantized, verifier_dtype

# The CUDA context, a chunk of logits, the verifier's layer in flight, and the allocator's slack.
WORKSPACE_BYTES = 5e9


def estimate_memory(recipe: Recipe, config: PreTrainedConfig, spec: Spec, shards: int = 1) -> dict[str, float]:
    """The bytes on one GPU in bfloat16, without ZeRO, for a full pack in which every token belongs to an answer."""
    verifier = skeleton(recipe.verifier, config)
    size = verifier_dtype(recipe.verifier, config, bfloat16=True).itemsize
    layers = decoder_layers(find_decoder(verifier))
    in_layers, in_all = (sum(weight.numel() for weight in module.parameters()) for module in (layers, verifier))
    # Beside its shards, a rank holds the layer at work, the next one, and the buffer in which that arrives.
    held = min(1, 1 / shards + 3 / len(layers))
    weights = (in_all - in_layers) * size + in_layers * held * (1 if stays_quantized(recipe.verifier, config) else size)
    if recipe.verifier.states == "vllm":
        weights = 2 * spec.vocab_size * spec.hidden_size * size  # the embeddings and the output head

    # A weight takes 4 bytes and 2 for its bfloat16 copy. Training adds a gradient, DDP's copy of it, and two moments.
    head = 0
    for name, weight in meta_head(spec).named_parameters():
        head += weight.numel() * (6 if name == "lm_head.weight" and recipe.train.freeze_output_head else 22)
    activations = activation_bytes(spec, recipe.pack_tokens, recipe.train.ttt_steps)
    return {"verifier": weights, "head and optimizer": head, "activations": activations, "workspace": WORKSPACE_BYTES}


def memory_for_heads(recipe: Recipe, config: PreTrainedConfig, specs: Sequence[Spec]) -> float:
    """Heads that train together take turns, so only one of them has activations at a time."""
    estimates = [estimate_memory(recipe, config, spec) for spec in specs]
    heads = sum(estimate.pop("head and optimizer") for estimate in estimates)
    return heads + max(sum(estimate.values()) for estimate in estimates)


def activation_bytes(spec: Spec, tokens: int, steps: int) -> int:
    """What a step keeps for its backward pass under bfloat16 autocast."""
    attention = spec.head_dim * (spec.num_heads + spec.num_kv_heads)
    if isinstance(spec, BlockSpec):  # a layer computes one row of a block for each token, and its key and value
        per_layer = 8 * spec.hidden_size + 4 * spec.intermediate_size + 8 * attention
        per_layer += 18 * spec.head_dim * spec.num_kv_heads
        return tokens * ((2 * len(spec.aux_layers) + 18) * spec.hidden_size + spec.layers * per_layer)
    per_step = 36 * spec.hidden_size + 8 * spec.intermediate_size + (8 if spec.qk_norm else 4) * attention
    return tokens * (4 * len(spec.aux_layers) * spec.hidden_size + steps * per_step)
