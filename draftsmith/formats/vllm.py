"""Which verifiers vLLM serves a head for, and how it is told to."""

import json
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from draftsmith.formats.config import Format
from draftsmith.formats.folder import TEMPLATE
from draftsmith.recipe.schema import VerifierSettings
from draftsmith.spec import HeadSpec, default_aux_layers
from draftsmith.verifier.decoding import read_generation_config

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


def serving_record(
    spec: HeadSpec, form: Format, verifier: VerifierSettings, config: PreTrainedConfig
) -> dict[str, Any]:
    """The part of draftsmith.json that says how this pair is served."""
    return {
        "oldest_vllm": oldest_vllm(spec, form, config),
        "verifier_revision": verifier.revision,
        "verifier_has_code": verifier.trust_remote_code,
        "verifier_has_min_p": bool(read_generation_config(verifier, config).min_p),
    }


def verifier_reference(verifier: VerifierSettings) -> str:
    """A name for the verifier that holds in any working directory."""
    return str(Path(verifier.name).resolve()) if verifier.is_local else verifier.name


def serve_arguments(verifier: VerifierSettings, head: str | None, draft_tokens: int) -> list[str]:
    """What follows `vllm serve`, in the form that works for every verifier and format."""
    words = [verifier_reference(verifier)]
    if head:
        speculative = {"model": head, "method": "eagle3", "num_speculative_tokens": draft_tokens}
        words += ["--speculative-config", json.dumps(speculative)]
    if verifier.revision and not verifier.is_local:
        words += ["--revision", verifier.revision]
    return words + _verifier_options(verifier)


def serve_command(
    head: str, form: Format, verifier: VerifierSettings, record: dict[str, Any], draft_tokens: int
) -> str:
    """`record` is the head's draftsmith.json."""
    if record.get("verifier_has_code"):  # this is only printed: a head's files never make us run code
        verifier = verifier.model_copy(update={"trust_remote_code": True})
    # `vllm serve HEAD` finds the verifier by itself, but only a Hub id, and only at its main revision.
    if form == "speculators" and not (verifier.is_local or verifier.revision):
        words = [head, *_verifier_options(verifier)]
    else:
        words = serve_arguments(verifier, head, draft_tokens)
    if record.get("chat_template"):
        words += ["--chat-template", f"{head}/{TEMPLATE}"]
    if record.get("chat_template_kwargs"):
        words += ["--default-chat-template-kwargs", json.dumps(record["chat_template_kwargs"])]
    if record.get("verifier_has_min_p"):  # with a head, vLLM would refuse every sampled request
        words += ["--override-generation-config", json.dumps({"min_p": 0})]
    return shlex.join(["vllm", "serve", *words])


def image_options_note(options: dict[str, Any]) -> str:
    """For a server that we did not start. vLLM refuses these options in a request."""
    return f"Note: your servers must have been started with --mm-processor-kwargs {shlex.quote(json.dumps(options))}"


def _verifier_options(verifier: VerifierSettings) -> list[str]:
    images = ["--mm-processor-kwargs", json.dumps(verifier.mm_processor_kwargs)] if verifier.mm_processor_kwargs else []
    return ["--trust-remote-code"] * verifier.trust_remote_code + images
