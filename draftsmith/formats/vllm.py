"""Which verifiers vLLM serves a head for, and since which release."""

from collections.abc import Iterator

from transformers import PreTrainedConfig

from draftsmith.formats.config import Format
from draftsmith.spec import HeadSpec, default_aux_layers

# The common architectures whose vLLM class implements `SupportsEagle3`. A test asks vLLM about each.
_TEXT_FAMILIES = (
    *("Llama", "Llama4", "Mistral", "Ministral3", "Qwen2", "Qwen3", "Qwen3Moe", "Qwen3Next", "Qwen3_5", "Qwen3_5Moe"),
    *("GptOss", "Gemma4", "Granite", "Phi3", "SmolLM3", "Olmo2", "Olmo3", "Apertus", "SeedOss", "NemotronH"),
    *("DeepseekV2", "DeepseekV3", "MiniCPM", "MiniMaxM2", "HunYuanDenseV1", "HunYuanMoEV1"),
)
_VISION_FAMILIES = (
    "Qwen2_5_VL",
    "Qwen3VL",
    "Qwen3VLMoe",
    "Qwen3_5",
    "Qwen3_5Moe",
    "Llava",
    "Llama4",
    "Mistral3",
    "Gemma4",
)
EAGLE3_ARCHITECTURES = {f"{family}ForCausalLM" for family in _TEXT_FAMILIES} | {
    f"{family}ForConditionalGeneration" for family in _VISION_FAMILIES
}
WITHOUT_EAGLE3 = {
    *("Gemma2ForCausalLM", "Gemma3ForCausalLM", "Gemma3ForConditionalGeneration", "Qwen2VLForConditionalGeneration"),
    *("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration"),
}
AUX_LAYER_0 = (
    "By vLLM's source, aux layer 0 is overwritten on a GPU with --enforce-eager, and stops the families that vLLM runs "
    "through transformers, such as SmolLM3 and OLMo."
)
# The oldest release in whose source each feature was seen to be read. Only 0.32 has been run.
_IN_BOTH_FORMATS = {"other aux layers": (0, 11, 1), "other than three aux layers": (0, 22, 0)}
FIRST_RELEASE = {
    "plain": _IN_BOTH_FORMATS | {"format": (0, 10, 0), "fc_norm": (0, 22, 0), "norm_output": (0, 22, 0)},
    "speculators": _IN_BOTH_FORMATS
    | {"format": (0, 10, 1), "norm_before_fc": (0, 19, 0), "qk_norm": (0, 24, 0)}
    | {"sliding_window": (0, 11, 0), "a sliding window with qk_norm": (0, 26, 0)}
    | {"fc_norm": (0, 25, 0), "norm_output": (0, 25, 0)},
}


def oldest_vllm(spec: HeadSpec, form: Format, config: PreTrainedConfig) -> str:
    """The oldest vLLM known to honour everything in the head's config. The verifier itself may need a newer one."""
    uses = vars(spec) | {
        "format": True,
        "a sliding window with qk_norm": spec.sliding_window and spec.qk_norm,
        "other aux layers": spec.aux_layers != default_aux_layers(config.get_text_config().num_hidden_layers),
        "other than three aux layers": len(spec.aux_layers) != 3,
    }
    return ".".join(map(str, max(release for feature, release in FIRST_RELEASE[form].items() if uses.get(feature))))


def serves_eagle3(config: PreTrainedConfig) -> bool:
    return bool(EAGLE3_ARCHITECTURES.intersection(config.architectures or []))


def serving_warnings(spec: HeadSpec, config: PreTrainedConfig) -> Iterator[str]:
    """For a run that is about to be paid for."""
    if not serves_eagle3(config):
        architecture = (config.architectures or [config.model_type])[0]
        yield (
            f"Warning: vLLM 0.32 is not known to serve an Eagle3 head for {architecture}. Before you pay for this run, "
            "train with train.max_steps=1 and see whether your vLLM starts."
        )
    if 0 in spec.aux_layers:
        yield f"Warning: {AUX_LAYER_0} Leave it out of head.aux_layers."
