"""What is known of a run before any weights load: the head that it starts from, and the memory that it needs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor
from transformers import PreTrainedConfig

from draftsmith.data.cache import last_tokenized
from draftsmith.data.read.sources import Source
from draftsmith.data.split import Split
from draftsmith.engine.architectures import UNTRAINABLE, served_architecture
from draftsmith.engine.support import Finding, engine_findings, has_latent_attention, kv_shape
from draftsmith.errors import UserError, counted
from draftsmith.formats.check import check_files
from draftsmith.formats.config import to_config
from draftsmith.formats.convert import import_head, with_output_head, without_shared_embeddings
from draftsmith.formats.folder import read_folder
from draftsmith.formats.tensors import draft_ids_of
from draftsmith.heads.block.model import BlockSpec
from draftsmith.heads.kinds import TITLES, Spec, first_markov_weights, meta_head
from draftsmith.recipe.arguments import MAX_DRAFT_TOKENS, Kind
from draftsmith.recipe.loading import validate_recipe
from draftsmith.recipe.schema import HeadSettings, Recipe, VerifierSettings
from draftsmith.verifier.config import MARKOV_RANK, derive_spec, read_config
from draftsmith.verifier.files import embedding_table
from draftsmith.verifier.loading import (
    decoder_layers,
    find_decoder,
    quantization,
    skeleton,
    stays_quantized,
    verifier_dtype,
)
from draftsmith.verifier.served import state_server_command

# The CUDA context, a chunk of logits, the verifier's layer in flight, and the allocator's slack.
WORKSPACE_BYTES = 5e9
WORTH_SHARDING_BYTES = 10e9


@dataclass(frozen=True)
class InitialHead:
    """What is known of the head before the verifier's weights load."""

    spec: Spec
    tensors: dict[str, Tensor] | None = None  # the weights of a warm start
    findings: tuple[Finding, ...] = ()  # what `check` says of the warm start's head

    def draft_ids(self, split: Split) -> Tensor:
        if self.tensors:  # a warm start keeps its vocabulary, or the rows of its output head would mean other tokens
            return draft_ids_of(self.spec, self.tensors)
        return split.most_frequent_tokens(self.spec.draft_vocab_size)

    def settle(self, recipe: Recipe) -> Recipe:
        """The recipe with the defaults that depend on the head. A block head is validated at its own draft length."""
        values = recipe.model_dump()
        values["head"]["kind"] = self.spec.kind
        if isinstance(self.spec, BlockSpec) and "draft_tokens" not in recipe.validation.model_fields_set:
            values["validation"]["draft_tokens"] = min(self.spec.draft_tokens, MAX_DRAFT_TOKENS)
        return validate_recipe(values)


def head_kind(settings: HeadSettings) -> Kind:
    """A warm start keeps its kind, unless the recipe names one."""
    return read_folder(str(settings.init_from)).kind if settings.inherits_kind else settings.kind


def plan_initial_head(settings: HeadSettings, verifier: VerifierSettings, config: PreTrainedConfig) -> InitialHead:
    if (architecture := served_architecture(config)) in UNTRAINABLE:
        raise UserError(f"A head cannot be trained for {architecture}: {UNTRAINABLE[architecture]}.")
    if not settings.init_from:
        return InitialHead(derive_spec(config, settings))
    files = read_folder(settings.init_from)
    kind = files.kind if settings.inherits_kind else settings.kind
    if kind != files.kind and (files.kind, kind) != ("dflash", "dspark"):
        raise UserError(f"A warm start keeps its kind, which is {TITLES[files.kind]}. Pass head.kind={files.kind}.")
    spec, tensors = import_head(files, config)
    if isinstance(spec, BlockSpec):
        # A run saves in the speculators format, where a DFlash head's layers are all causal or none.
        causal = spec.causal if kind == "dspark" else (all(spec.causal),) * spec.layers
        spec = replace(spec, block_size=settings.block_size or spec.block_size, causal=causal)
        tensors = with_output_head(tensors, verifier, config)
        if kind != files.kind:  # with a bias of 0 it drafts as it did
            spec = replace(spec, kind="dspark", markov_rank=MARKOV_RANK)
            tensors |= first_markov_weights(spec, embedding_table(verifier, config).float())
    to_config(spec, "speculators", "float32", files.pairing)  # refuses now what could not be saved later
    if settings.aux_layers and tuple(sorted(set(settings.aux_layers))) != spec.aux_layers:
        raise UserError(f"A warm start keeps its aux layers, {list(spec.aux_layers)}. Pass head.aux_layers=null.")
    if settings.classic and (isinstance(spec, BlockSpec) or not spec.is_classic):
        raise UserError("A warm start keeps its norms, and this head is not a classic one. Pass head.classic=false.")
    findings = tuple(check_files(files, verifier, config))
    return InitialHead(spec, without_shared_embeddings(tensors, verifier, config), findings)


def describe_plan(recipe: Recipe) -> Iterator[str]:
    config = read_config(recipe.verifier)
    initial = plan_initial_head(recipe.head, recipe.verifier, config)
    spec, recipe = initial.spec, initial.settle(recipe)
    text, (kv_heads, head_dim) = config.get_text_config(), kv_shape(config)
    memory = estimate_memory(recipe, config, spec)
    parameters = sum(weight.numel() for weight in meta_head(spec).parameters())

    yield f"Verifier     {recipe.verifier.name} ({config.model_type}, {text.num_hidden_layers} layers)"
    yield f"Aux layers   {', '.join(map(str, spec.aux_layers))}"
    yield (
        f"Head         {parameters:,} parameters: width {spec.hidden_size}, MLP {spec.intermediate_size}, "
        f"{spec.num_heads} query heads, {spec.draft_vocab_size:,} of {spec.vocab_size:,} tokens"
    )
    if isinstance(spec, BlockSpec):
        layers, drafts = counted(spec.layers, "layer"), counted(spec.draft_tokens, "draft")
        yield f"Block        {TITLES[spec.kind]}, {layers}, {drafts}"
    theirs = "latent attention" if has_latent_attention(config) else f"{kv_heads} x {head_dim}"
    yield f"KV shape     head {spec.num_kv_heads} x {spec.head_dim}, verifier {theirs}"
    yield f"Update       {counted(recipe.packs_per_update, 'pack')} of up to {recipe.pack_tokens:,} tokens"
    parts = ", ".join(f"{name} {size / 1e9:.1f}" for name, size in memory.items())
    yield f"Memory       an estimated {sum(memory.values()) / 1e9:.1f} GB on each GPU: {parts}"
    if recipe.verifier.states == "vllm":
        yield f"Server       {state_server_command(recipe, config, spec.aux_layers, 'SHARED_FOLDER')}"
    elif memory["verifier"] > WORTH_SHARDING_BYTES and not quantization(config):
        sizes = {shards: sum(estimate_memory(recipe, config, spec, shards).values()) / 1e9 for shards in (2, 4, 8)}
        yield "Sharded      " + ", ".join(f"{size:.1f} GB on each of {shards} GPUs" for shards, size in sizes.items())
    for settings in recipe.data.train:
        cached = last_tokenized(Source.of(settings, recipe.data), recipe.data, recipe.verifier)
        tokens = None if cached is None else cached.column("length").sum()
        size = "not prepared; `draftsmith prepare` counts its tokens" if tokens is None else f"{tokens:,} tokens"
        rewritten = "; the verifier rewrites its answers first" if settings.regenerate is True else ""
        yield f"Data         {settings.path}: {size}{rewritten}"
    yield from (f"Warning: {finding.text}" for finding in engine_findings(spec, config))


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


def activation_bytes(spec: Spec, tokens: int, steps: int) -> int:
    """What a step keeps for its backward pass under bfloat16 autocast."""
    attention = spec.head_dim * (spec.num_heads + spec.num_kv_heads)
    if isinstance(spec, BlockSpec):  # a layer computes one row of a block for each token, and its key and value
        per_layer = 24 * spec.hidden_size + 8 * spec.intermediate_size + 8 * attention
        per_layer += 18 * spec.head_dim * spec.num_kv_heads
        return tokens * ((2 * len(spec.aux_layers) + 18) * spec.hidden_size + spec.layers * per_layer)
    per_step = 36 * spec.hidden_size + 8 * spec.intermediate_size + (8 if spec.qk_norm else 4) * attention
    return tokens * (4 * len(spec.aux_layers) * spec.hidden_size + steps * per_step)
