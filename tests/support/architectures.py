"""A small random model of any architecture that transformers has, made by shrinking its default config."""

import re

import torch
import transformers as hf

from draftsmith.engine.architectures import WITH_EAGLE3
from tests.support.verifiers import ID, TEMPLATES, byte_tokenizer

# vLLM's registry names only the thinker of Qwen3-Omni, and its checkpoints name the whole model.
ARCHITECTURES = sorted(name for name in {*WITH_EAGLE3, "Qwen3OmniMoeForConditionalGeneration"} if hasattr(hf, name))
REFUSED = {
    "Inkling2ForConditionalGeneration": "hands a head partial sums",
    "Inkling2LoopForConditionalGeneration": "hands a head partial sums",
    "Qwen4ExpForConditionalGeneration": "never captures its states",
    "Qwen4MoeForConditionalGeneration": "never captures its states",
    "ModernBertDecoderForCausalLM": "changes its logits in a way that draftsmith does not know",
}
LAYERS = 6
# A field whose whole name matches gets this value. The first match decides.
SMALL_FIELDS = {
    r"vocab_size|unpadded_vocab_size|vocab_size_per_layer_input": 320,
    r"(text_|out_|vision_|audio_|moe_)?hidden_size|d_model|n_embd|output_dim|projection_dim|ple_embed_dim": 64,
    r"projector_(input|output)_dim|vision_output_dim|projector_hidden_size|merged_hidden_size": 64,
    r"\w*intermediate_size\w*|encoder_ffn_dim|projection_hidden_dim": 96,
    r"num_hidden_layers|n_layer|max_window_layers": LAYERS,
    r"depth|encoder_layers": 2,
    r"(swa_)?num_attention_heads|n_head|num_heads|encoder_attention_heads|mamba_num_heads|index_n_heads": 4,
    r"(swa_)?num_key_value_heads|linear_num_\w*heads": 2,
    r"\w*head_dim|\w*lora_rank|rotary_dim|ssm_state_size|hc_lowrank|hidden_size_per_layer_input": 16,
    r"num_experts|num_local_experts|n_routed_experts": 4,
    r"num_experts_per_tok\w*|moe_topk": 2,
    r"n_groups?|topk_group|first_k_dense_replace": 1,
    r"ngram_vocab_size_base|codebook_size": 512,
    r"base_channels": 32,
    r"num_filters": 2,
    r"max_position_embeddings|n_positions": 2048,
    r"(bos|pad)_token_id": ID["<|endoftext|>"],
    r"eos_token_id": ID["<|im_end|>"],
    r"image_token_(id|index)": ID["<|image_pad|>"],
    r"\w+_token_(id|index)": ID["<|video_pad|>"],
}
# What those rules cannot know. A dot reaches into a nested config.
GEMMA4 = {"per_layer_config": {LAYERS - 1: {"head_dim": 32}}}
QWEN_VL_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
PARTICULAR = {
    "DeepseekV2ForCausalLM": {"num_experts_per_tok": 2},
    "Gemma4ForCausalLM": GEMMA4,
    "Gemma4ForConditionalGeneration": {f"text_config.{name}": value for name, value in GEMMA4.items()},
    "Gemma4UnifiedForConditionalGeneration": {f"text_config.{name}": value for name, value in GEMMA4.items()},
    "CohereCompassForConditionalGeneration": {"text_config.rope_parameters": {"full_attention": QWEN_VL_ROPE}},
    "MuseSparkForConditionalGeneration": {"audio_config.num_hidden_layers": 4, "audio_config.hidden_sizes": [8] * 4},
    "Qwen2_5_VLForConditionalGeneration": {"text_config.rope_parameters": QWEN_VL_ROPE},
    "Qwen4ExpForConditionalGeneration": {
        f"text_config.indexer_{name}": size
        for name, size in {"n_heads": 2, "kv_heads": 1, "head_dim": 16, "budget": 16, "compress_ratio": 4}.items()
    },
    "Qwen3OmniMoeThinkerForConditionalGeneration": {"vision_start_token_id": ID["<|vision_start|>"]},
    "Nemotron3_5TranscribeForConditionalGeneration": {
        f"{name}.num_key_value_heads": 4
        for name in ("audio_config.asr_config", "audio_config.diarization_config.audio_config", "word_timestamp_config")
    },
    "HunYuanDenseV1ForCausalLM": {"head_dim": 16},
    "HunYuanMoEV1ForCausalLM": {"head_dim": 16},
    "HunYuanVLForConditionalGeneration": {"text_config.head_dim": 16, "text_config.rope_parameters": QWEN_VL_ROPE},
    "Emu3ForConditionalGeneration": {
        "vocabulary_map": {"<image>": ID["<image>"], "<|extra_200|>": ID["<|video_pad|>"]}
    },
    "Qwen3OmniMoeForConditionalGeneration": {
        "enable_audio_output": False,
        "talker_config": None,
        "code2wav_config": None,
    },
}


def shrunk(fields):
    layers, small = fields.get("num_hidden_layers"), {}
    for name, value in fields.items():
        rule = next((size for pattern, size in SMALL_FIELDS.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, dict) and name.endswith("_config") and name != "per_layer_config":
            value = shrunk(value)
        elif rule is not None and (value or name.endswith("_token_id")):
            value = rule
        elif isinstance(value, list) and layers and len(value) == layers:
            value = value[:LAYERS]
        elif name == "mrope_section":
            value = [4, 2, 2]
        small[name] = value
    if "kv_lora_rank" in small:  # latent attention has a key for each query head
        small["num_key_value_heads"] = small["num_attention_heads"]
        small.pop("qk_head_dim", None)
    return small


def small_config(architecture):
    kind = getattr(hf, architecture).config_class
    fields = shrunk(kind().to_dict())
    for path, value in PARTICULAR.get(architecture, {}).items():
        *parents, name = path.split(".")
        inner = fields
        for parent in parents:
            inner = inner[parent]
        inner[name] = value
    return kind.from_dict(fields)


def save_architecture(architecture, folder):
    """With a tokenizer and no processor, so it takes only text."""
    torch.manual_seed(0)
    getattr(hf, architecture)(small_config(architecture)).save_pretrained(folder)
    byte_tokenizer(TEMPLATES["chat"]).save_pretrained(folder)
    return folder
