"""Small random verifiers of every family, made from transformers' own classes and saved as real checkpoints."""

import string
import sys
from contextlib import redirect_stdout
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TEMPLATES = {path.stem: path.read_text() for path in (Path(__file__).parent / "templates").iterdir()}
SPECIAL = [
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>"),
    *("<|image_pad|>", "<|video_pad|>", "<image>"),
]
ID = {token: 256 + index for index, token in enumerate(SPECIAL)}

# The vocabulary is larger than the tokenizer, as the real ones are. vLLM's CPU attention needs a head size of 32.
TEXT = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 8,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 2048,
    "initializer_range": 0.05,
    "bos_token_id": ID["<|endoftext|>"],
    "eos_token_id": ID["<|im_end|>"],
    "pad_token_id": None,
}
WIDE_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}  # heads x head_dim != hidden
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
VISION = {"depth": 3, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
QWEN3_VISION = VISION | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1, 2], "initializer_range": 0.1}
TOWER = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION_IDS = {
    "image_token_id": ID["<|image_pad|>"],
    "video_token_id": ID["<|video_pad|>"],
    "vision_start_token_id": ID["<|vision_start|>"],
    "vision_end_token_id": ID["<|vision_end|>"],
}


def rope(**parameters):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0} | parameters}


def qwen3_vl_text(**more):
    return TEXT | WIDE_HEADS | rope(mrope_section=[6, 5, 5], mrope_interleaved=True) | more


def gemma4_with_images(**more):
    text = TEXT | WIDE_HEADS | {"pad_token_id": ID["<|endoftext|>"]} | more
    return hf.Gemma4Config(
        text_config=hf.Gemma4TextConfig(**text, global_head_dim=64, sliding_window=96, hidden_size_per_layer_input=0),
        vision_config=hf.Gemma4VisionConfig(
            **TOWER, num_key_value_heads=2, head_dim=32, position_embedding_size=128, default_output_length=70
        ),
        image_token_id=ID["<|image_pad|>"],
        video_token_id=ID["<|video_pad|>"],
        audio_token_id=ID["<image>"],
        boi_token_id=ID["<|vision_start|>"],
        eoi_token_id=ID["<|vision_end|>"],
    )


CONFIGS = {
    "llama": lambda: hf.LlamaConfig(
        **TEXT, **rope(**LLAMA3, original_max_position_embeddings=64), tie_word_embeddings=True
    ),
    "qwen2": lambda: hf.Qwen2Config(**TEXT, **rope(**YARN)),
    "qwen2_sliding": lambda: hf.Qwen2Config(
        **TEXT, **rope(), use_sliding_window=True, sliding_window=7, max_window_layers=3
    ),
    # Every layer slides, so in vLLM the head does too.
    "mistral": lambda: hf.MistralConfig(**TEXT, **rope(), sliding_window=24),
    # Its full-attention layers have heads of another size.
    "gemma4": lambda: hf.Gemma4TextConfig(
        **TEXT | WIDE_HEADS,
        global_head_dim=64,
        sliding_window=9,
        hidden_size_per_layer_input=8,
        vocab_size_per_layer_input=320,
    ),
    "qwen3": lambda: hf.Qwen3Config(**TEXT | WIDE_HEADS, **rope()),
    "qwen3_moe": lambda: hf.Qwen3MoeConfig(**TEXT | WIDE_HEADS | EXPERTS, **rope()),
    # Norms scale by 1 + w, embeddings are scaled, and logits are capped.
    "gemma2": lambda: hf.Gemma2Config(**TEXT | WIDE_HEADS, **rope(), sliding_window=9, final_logit_softcapping=0.5),
    "granite": lambda: hf.GraniteConfig(**TEXT, **rope(), logits_scaling=4.0, tie_word_embeddings=True),
    # Convolution layers, which our packing does not know.
    "lfm2": lambda: hf.Lfm2Config(**TEXT, **rope(), layer_types=["conv", "full_attention"] * 4),
    "qwen2_5_vl": lambda: hf.Qwen2_5_VLConfig(
        text_config=TEXT | rope(mrope_section=[4, 6, 6]),
        vision_config=VISION | {"fullatt_block_indexes": [2], "window_size": 56, "initializer_range": 0.1},
        **VISION_IDS,
    ),
    "qwen3_vl": lambda: hf.Qwen3VLConfig(text_config=qwen3_vl_text(), vision_config=QWEN3_VISION, **VISION_IDS),
    # No expert's matrix is square, so that a transposed one cannot be mistaken for the other layout.
    "qwen3_vl_moe": lambda: hf.Qwen3VLMoeConfig(
        text_config=qwen3_vl_text(**EXPERTS | {"moe_intermediate_size": 128}), vision_config=QWEN3_VISION, **VISION_IDS
    ),
    "qwen3_5": lambda: hf.Qwen3_5Config(
        text_config=qwen3_vl_text(
            **rope(mrope_section=[3, 3, 2], mrope_interleaved=True, partial_rotary_factor=0.5),
            **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
            **{"linear_num_key_heads": 2, "linear_num_value_heads": 2},
        ),
        vision_config=VISION | {"num_position_embeddings": 16, "initializer_range": 0.1},
        **VISION_IDS,
    ),
    # Attention sinks, a window in every second layer, and YaRN without truncation.
    "gpt_oss": lambda: hf.GptOssConfig(
        **TEXT | WIDE_HEADS,
        **rope(**YARN, beta_fast=32.0, beta_slow=1.0, truncate=False),
        num_local_experts=4,
        num_experts_per_tok=2,
        sliding_window=9,
    ),
    "deepseek_v3": lambda: hf.DeepseekV3Config(
        **TEXT | {"num_key_value_heads": 2},
        **rope(),
        **{"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_group": 1, "topk_group": 1},
        **{"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16},
        **{"topk_method": "noaux_tc", "scoring_func": "sigmoid"},  # transformers assumes these, and vLLM reads them
    ),
    # In its sliding layers, an image's tokens see each other in both directions.
    "gemma4_vl": lambda: gemma4_with_images(use_bidirectional_attention="vision"),
    # As in the small Gemma 4 models. vLLM's CPU build has no attention for the kind above.
    "gemma4_causal": lambda: gemma4_with_images(),
    # Attention in chunks, layers without RoPE, and a number of tiles that depends on the image.
    "llama4": lambda: hf.Llama4Config(
        text_config=hf.Llama4TextConfig(
            **TEXT | WIDE_HEADS, **rope(), num_local_experts=2, intermediate_size_mlp=96, attention_chunk_size=128
        ),
        vision_config=hf.Llama4VisionConfig(
            **TOWER | {"intermediate_size": 256},
            **{"image_size": 56, "vision_output_dim": 64, "projector_input_dim": 64, "projector_output_dim": 64},
        ),
        image_token_index=256 + len(SPECIAL),  # <|patch|>
    ),
    "mistral3": lambda: hf.Mistral3Config(
        text_config=hf.MistralConfig(**TEXT, **rope(), head_dim=32, sliding_window=None),
        vision_config=hf.PixtralVisionConfig(**TOWER, image_size=112, patch_size=14),
        image_token_index=ID["<|image_pad|>"],
        tie_word_embeddings=False,
    ),
    "llava": lambda: hf.LlavaConfig(
        text_config=hf.LlamaConfig(**TEXT, **rope()),
        vision_config=hf.CLIPVisionConfig(
            hidden_size=64,
            intermediate_size=64,
            num_hidden_layers=2,
            num_attention_heads=2,
            image_size=42,
            patch_size=14,
        ),
        image_token_index=ID["<image>"],
        image_seq_length=9,
    ),
}
FAMILIES = list(CONFIGS)
# What the template writes for an image, where that is not Qwen's three tokens.
PLACEHOLDERS = dict.fromkeys(("gemma4_vl", "gemma4_causal", "mistral3"), "<|image_pad|>") | {"llama4": "<|image|>"}
VISION_FAMILIES = ["qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", *PLACEHOLDERS, "llava"]


def byte_tokenizer(template, **more):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=template, **more
    )


def processor(family, template=None):
    if family not in VISION_FAMILIES:
        return byte_tokenizer(template or TEMPLATES["chat"])
    if family in PLACEHOLDERS:
        qwens = "<|vision_start|><|image_pad|><|vision_end|>"
        return other_processor(family, template or TEMPLATES["vision"].replace(qwens, PLACEHOLDERS[family]))
    template = template or TEMPLATES["plain" if family == "llava" else "vision"]
    shared = {"tokenizer": byte_tokenizer(template), "chat_template": template}
    if family == "llava":
        images = hf.CLIPImageProcessor(size={"shortest_edge": 42}, crop_size=42)
        return hf.LlavaProcessor(
            images, patch_size=14, vision_feature_select_strategy="default", num_additional_image_tokens=1, **shared
        )
    patch = 14 if family == "qwen2_5_vl" else 16
    size = {"shortest_edge": 64 * 64, "longest_edge": 160 * 160}
    images = hf.Qwen2VLImageProcessor(patch_size=patch, size=size)
    if family == "qwen2_5_vl":
        return hf.Qwen2_5_VLProcessor(images, video_processor=hf.Qwen2VLVideoProcessor(size=size), **shared)
    # The published checkpoints normalise videos as they do images, and vLLM relies on that.
    videos = hf.Qwen3VLVideoProcessor(size=size, image_mean=images.image_mean, image_std=images.image_std)
    return hf.Qwen3VLProcessor(images, video_processor=videos, **shared)


def other_processor(family, template):
    tokenizer = byte_tokenizer(template)
    if family == "mistral3":
        images = hf.PixtralImageProcessor(size={"longest_edge": 112}, patch_size=14)
        names = {"image_token": "<|image_pad|>", "image_break_token": "<image>", "image_end_token": "<|vision_end|>"}
        return hf.PixtralProcessor(images, tokenizer, 14, 2, template, **names)
    if family == "llama4":
        tags = ("patch", "image", "image_start", "image_end", "tile_x_separator", "tile_y_separator")
        tokenizer.add_tokens([f"<|{tag}|>" for tag in tags], special_tokens=True)
        images = hf.Llama4ImageProcessor(size={"height": 56, "width": 56}, max_patches=4)
        return hf.Llama4Processor(images, tokenizer, chat_template=template)
    names = {"image_token": "<|image_pad|>", "boi_token": "<|vision_start|>", "eoi_token": "<|vision_end|>"}
    names |= {"video_token": "<|video_pad|>", "audio_token": "<image>", "boa_token": "<image>", "eoa_token": "<image>"}
    tokenizer = byte_tokenizer(template, extra_special_tokens=names)
    parts = hf.Gemma4AudioFeatureExtractor(), hf.Gemma4ImageProcessor(max_soft_tokens=70), tokenizer
    return hf.Gemma4Processor(*parts, hf.Gemma4VideoProcessor(), template, image_seq_length=70)


def build_model(family, config=None):
    torch.manual_seed(0)
    auto = hf.AutoModelForImageTextToText if family in VISION_FAMILIES else hf.AutoModelForCausalLM
    model = auto.from_config(config or CONFIGS[family]())
    with torch.no_grad():
        # Norm weights at their initial value would hide a norm that is left out or rebuilt wrongly.
        for name, weight in model.named_parameters():
            if "norm" in name:
                weight += 0.2 * torch.randn_like(weight)
            if family.startswith("gemma4") and "q_norm" in name:
                weight *= len(weight) ** -0.5  # its attention does not scale the scores, and would be chaotic
            if name.endswith("sinks"):
                weight.normal_(2, 1)  # so that they take a good share of the attention
        if model.config.tie_word_embeddings:
            # Otherwise a tied random model only ever repeats its last token.
            [weight for name, weight in model.get_decoder().named_parameters() if "norm" in name][-1].normal_()
        # It writes only letters, digits and the end of a turn, so that its answers can be kept as text.
        written = byte_tokenizer(None).encode(string.ascii_letters + string.digits + "<|im_end|>")
        unwritten = [token for token in range(TEXT["vocab_size"]) if token not in written]
        model.get_output_embeddings().weight[unwritten] *= 0.1
    if family == "qwen2":
        model.generation_config.repetition_penalty = 1.1  # as Qwen2.5 has one, which vLLM applies
    if family == "mistral":
        model.generation_config._from_model_config = False  # or transformers drops the keys that it does not know
        model.generation_config.presence_penalty, model.generation_config.frequency_penalty = 0.1, 0.05
    return model.eval()


def save_verifier(family, folder, template=None):
    with redirect_stdout(sys.__stderr__):  # the first save imports DeepSpeed, which prints into a test's output
        build_model(family).save_pretrained(folder)
    # transformers 5 saves these two otherwise than the published checkpoints are, and vLLM reads only those.
    tensors = {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}
    if family == "llava":
        tensors = {name.replace("vision_tower.", "vision_tower.vision_model."): w for name, w in tensors.items()}
    if family == "qwen3_vl_moe":
        tensors |= {name: w.mT.contiguous() for name, w in tensors.items() if ".experts." in name}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    processor(family, template).save_pretrained(folder)
    return folder
