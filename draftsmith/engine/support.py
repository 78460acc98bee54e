"""What vLLM serves, since which release, and the command line that serves it."""

from __future__ import annotations

import json
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

from transformers import PreTrainedConfig

from draftsmith.heads.eagle3.model import HeadSpec

if TYPE_CHECKING:  # benchmarks/step.py imports this module on machines without pydantic
    from draftsmith.recipe.schema import VerifierSettings

Format = Literal["speculators", "plain"]
TEMPLATE_FILE = "chat_template.jinja"
EXPORT_MENDS = "`draftsmith export` writes a mended copy."
# The common architectures whose vLLM class implements `SupportsEagle3`. A test asks vLLM about each.
_TEXT_FAMILIES = (
    *("Llama", "Llama4", "Mistral", "Ministral3", "Qwen2", "Qwen3", "Qwen3Moe", "Qwen3Next", "Qwen3_5", "Qwen3_5Moe"),
    *("GptOss", "Gemma4", "Granite", "Phi3", "SmolLM3", "Olmo2", "Olmo3", "Apertus", "SeedOss", "NemotronH"),
    *("DeepseekV2", "DeepseekV3", "MiniCPM", "MiniMaxM2", "HunYuanDenseV1", "HunYuanMoEV1"),
)
_QWEN_VISION_FAMILIES = ("Qwen2_5_VL", "Qwen3VL", "Qwen3VLMoe", "Qwen3_5", "Qwen3_5Moe")
_VISION_FAMILIES = (*_QWEN_VISION_FAMILIES, "Llava", "Llama4", "Mistral3", "Gemma4")
EAGLE3_ARCHITECTURES = {f"{family}ForCausalLM" for family in _TEXT_FAMILIES} | {
    f"{family}ForConditionalGeneration" for family in _VISION_FAMILIES
}
WITHOUT_EAGLE3 = {
    *("Gemma2ForCausalLM", "Gemma3ForCausalLM", "Gemma3ForConditionalGeneration", "Qwen2VLForConditionalGeneration"),
    *("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration"),
}
# The oldest release in whose source each feature was seen to be read. Only 0.32 has been run.
_IN_BOTH_FORMATS = {"other aux layers": (0, 11, 1), "other than three aux layers": (0, 22, 0)}
FIRST_RELEASE = {
    "plain": _IN_BOTH_FORMATS | {"format": (0, 10, 0), "fc_norm": (0, 22, 0), "norm_output": (0, 22, 0)},
    "speculators": _IN_BOTH_FORMATS
    | {"format": (0, 10, 1), "norm_before_fc": (0, 19, 0), "qk_norm": (0, 24, 0)}
    | {"sliding_window": (0, 11, 0), "a sliding window with qk_norm": (0, 26, 0)}
    | {"fc_norm": (0, 25, 0), "norm_output": (0, 25, 0)},
}
# Without this flag, vLLM refuses to start if the verifier's whole context does not fit the device.
CONTEXT_THAT_FITS = "--max-model-len=-1"


@dataclass(frozen=True)
class Finding:
    """Something that is wrong, or may be wrong, with a head."""

    level: Literal["error", "warning"]  # with an error, vLLM will not serve the head well
    topic: str
    text: str  # what will happen, and how to mend it
    blocks_import: bool = False  # draftsmith cannot know, or cannot run, what the head computes
    still_drafts: bool = False  # even so, newer vLLM gives the acceptance that `check` predicts

    def __str__(self) -> str:
        return f"{self.level}: {self.topic}: {self.text}"


def fatal(topic: str, text: str) -> Finding:
    """An error that no export can mend."""
    return Finding("error", topic, text, blocks_import=True)


def mendable(topic: str, text: str) -> Finding:
    return Finding("error", topic, f"{text} {EXPORT_MENDS}")


def warning(topic: str, text: str, *, blocks_import: bool = False) -> Finding:
    return Finding("warning", topic, text, blocks_import)


def oldest_vllm(spec: HeadSpec, form: Format, config: PreTrainedConfig) -> str:
    """The oldest vLLM known to honour everything in the head's config. The verifier itself may need a newer one."""
    uses = vars(spec) | {
        "format": True,
        "a sliding window with qk_norm": spec.sliding_window and spec.qk_norm,
        "other aux layers": spec.aux_layers != default_aux_layers(config.get_text_config().num_hidden_layers),
        "other than three aux layers": len(spec.aux_layers) != 3,
    }
    return ".".join(map(str, max(release for feature, release in FIRST_RELEASE[form].items() if uses.get(feature))))


def engine_findings(spec: HeadSpec, config: PreTrainedConfig, tensor_parallel_size: int = 1) -> Iterator[Finding]:
    """What keeps vLLM from serving any head of this shape with this verifier. Both `train` and `check` report it."""
    architecture = (config.architectures or [config.model_type])[0]
    if architecture in WITHOUT_EAGLE3:
        problem = f"vLLM 0.32 will not start: it has no Eagle3 support for {architecture}. Choose another verifier."
        yield Finding("error", "engine", problem)
    elif EAGLE3_ARCHITECTURES.isdisjoint(config.architectures or []):
        problem = f"vLLM 0.32 is not known to serve an Eagle3 head for {architecture}."
        yield warning("engine", f"{problem} See whether it starts; a head from train.max_steps=1 is enough for that.")
    if 0 in spec.aux_layers:
        problem = (
            "By vLLM's source, aux layer 0 is overwritten on a GPU with --enforce-eager, and stops the families that "
            "vLLM runs through transformers, such as SmolLM3 and OLMo."
        )
        yield warning("aux layers", f"{problem} Leave it out of head.aux_layers, or try `draftsmith evaluate`.")

    def splits(size: int) -> bool:
        # With fewer KV heads than ranks, vLLM copies them.
        kv_heads_split = spec.num_kv_heads % size == 0 or size % spec.num_kv_heads == 0
        return spec.num_heads % size == 0 and spec.intermediate_size % size == 0 and kv_heads_split

    if not splits(tensor_parallel_size):
        sizes = ", ".join(str(size) for size in range(1, spec.num_heads + 1) if splits(size))
        shape = f"{spec.num_heads} heads, {spec.num_kv_heads} KV heads and an MLP of {spec.intermediate_size}"
        problem = f"vLLM cannot split {shape} by {tensor_parallel_size}. Use one of {sizes}."
        yield Finding("error", "tensor parallelism", problem)


class ServeOptions(Protocol):
    """What the serve line has to know of a head. A head's record has these fields."""

    verifier_has_code: bool
    verifier_has_min_p: bool
    chat_template: str | None
    chat_template_kwargs: dict[str, Any]


def serve_arguments(
    verifier: VerifierSettings, head: str | None = None, draft_tokens: int = 0, template: str | Path | None = None
) -> list[str]:
    """What follows `vllm serve`, in the form that works for every verifier and format. `template` is a file."""
    words = [verifier.reference]
    if head:
        speculative = {"model": head, "method": "eagle3", "num_speculative_tokens": draft_tokens}
        words += ["--speculative-config", json.dumps(speculative)]
    if verifier.revision and not verifier.is_local:
        words += ["--revision", verifier.revision]
    if verifier.trust_remote_code:
        words += ["--trust-remote-code"]
    if verifier.mm_processor_kwargs:
        words += ["--mm-processor-kwargs", json.dumps(verifier.mm_processor_kwargs)]
    if template:
        words += ["--chat-template", str(template)]
    return words


def serve_command(head: str, form: Format, verifier: VerifierSettings, options: ServeOptions, draft_tokens: int) -> str:
    """The `vllm serve` line that a user is given."""
    if options.verifier_has_code:  # The line is only printed. A head's files never make draftsmith run code.
        verifier = verifier.model_copy(update={"trust_remote_code": True})
    template = f"{head}/{TEMPLATE_FILE}" if options.chat_template else None
    # `vllm serve HEAD` finds the verifier by itself, but only a Hub id, and only at its main revision.
    if form == "speculators" and not (verifier.is_local or verifier.revision):
        words = [head, *serve_arguments(verifier, template=template)[1:]]
    else:
        words = serve_arguments(verifier, head, draft_tokens, template)
    if options.chat_template_kwargs:
        words += ["--default-chat-template-kwargs", json.dumps(options.chat_template_kwargs)]
    if options.verifier_has_min_p:  # with a head, vLLM would refuse every sampled request
        words += ["--override-generation-config", json.dumps({"min_p": 0})]
    return shlex.join(["vllm", "serve", *words])


def image_options_note(options: dict[str, Any]) -> str:
    """vLLM refuses these options in a request, so a server that draftsmith did not start must already have them."""
    return f"Note: your servers must have been started with --mm-processor-kwargs {shlex.quote(json.dumps(options))}"


def default_aux_layers(layers: int) -> tuple[int, ...]:
    return tuple(sorted({min(2, layers), layers // 2, max(layers - 3, 0)}))


def inherited_window(config: PreTrainedConfig) -> int | None:
    """vLLM gives a head the window of a verifier whose layers all slide, whatever the head was trained with."""
    text = config.get_text_config()
    window, kinds = getattr(text, "sliding_window", None), set(getattr(text, "layer_types", None) or ())
    return window if window and window < text.max_position_embeddings and kinds <= {"sliding_attention"} else None


def kv_shape(config: PreTrainedConfig) -> tuple[int, int]:
    """The verifier's KV heads and head size. Where its layers differ, as Gemma 4's do, those of the first."""
    text = config.get_text_config().per_layer_config[0]
    kv_heads = getattr(text, "num_key_value_heads", None) or text.num_attention_heads
    return kv_heads, getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
