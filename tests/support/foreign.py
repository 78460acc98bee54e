"""Heads laid out as other trainers leave them, for the small Qwen3 verifier. The weights are random."""

import json

import torch
from safetensors.torch import load_file, save_file

from draftsmith.recipe.schema import HeadSettings
from draftsmith.verifier.config import derive_spec
from tests.support.heads import export, random_head
from tests.support.verifiers import CONFIGS

TOOLS = ["specforge", "eagle", "angelslim"]
LAYER = {
    **{"model_type": "llama", "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "vocab_size": 320},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 2048},
    **{"rms_norm_eps": 1e-6, "hidden_act": "silu", "tie_word_embeddings": False, "torch_dtype": "float32"},
}


def classic_head(family="qwen3", **settings):
    return random_head(derive_spec(CONFIGS[family](), HeadSettings(classic=True, draft_vocab_size=100, **settings)))


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


def save_as(tool, head, folder, verifier, **fields):
    tensors = load_file(export(head, folder / "ours") / "model.safetensors")
    tensors = {name.replace("layers.0.", "midlayer."): tensor for name, tensor in tensors.items()}
    config = LAYER | {"draft_vocab_size": 100, "rope_theta": 500.0, "rope_scaling": None}
    folder = folder / tool
    folder.mkdir()
    if tool == "eagle":
        config["architectures"] = ["LlamaForCausalLM"]
        torch.save(tensors, folder / "pytorch_model.bin")
    elif tool == "specforge":
        config["architectures"] = ["LlamaForCausalLMEagle3"]
        save_file(tensors, folder / "model.safetensors")
    else:
        config["architectures"] = ["Eagle3LlamaForCausalLM"]
        tensors["embed_tokens.weight"] = load_file(verifier / "model.safetensors")["model.embed_tokens.weight"]
        shards = {name: f"model-0000{1 + ('midlayer' in name)}-of-00002.safetensors" for name in tensors}
        for shard in set(shards.values()):
            save_file({name: tensors[name] for name in tensors if shards[name] == shard}, folder / shard)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (folder / "config.json").write_text(json.dumps(config | fields))
    return folder


def save_with_speculators(head, folder, verifier):
    """Built and saved by speculators itself, with the weights of `head`."""
    # Imported here, so that the other tests also run on libraries too old for it.
    from speculators.models.eagle3 import Eagle3DraftModel
    from speculators.train.cli import create_transformer_layer_config

    spec, tensors = head.spec, load_file(export(head, folder / "ours") / "model.safetensors")
    layer = create_transformer_layer_config(
        str(verifier), 1, "llama", None, spec.sliding_window or 2048, [] if spec.sliding_window else [0]
    )
    flags = {flag: getattr(spec, flag) for flag in ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")}
    model = Eagle3DraftModel.from_training_args(
        layer,
        **{"t2d": tensors["t2d"], "d2t": tensors["d2t"], "draft_vocab_size": spec.draft_vocab_size, "ttt_steps": 3},
        **{"verifier_name_or_path": str(verifier), "target_layer_ids": list(spec.aux_layers), **flags},
    )
    assert not model.load_state_dict(tensors, strict=False).unexpected_keys
    model.save_pretrained(folder / "speculators")
    return folder / "speculators"
