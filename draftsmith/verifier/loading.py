"""A verifier's name -> a frozen transformers model on one device, or sharded over several."""

import sys
from contextlib import redirect_stderr
from copy import deepcopy
from io import StringIO
from typing import Any

import torch
from safetensors import SafetensorError
from torch.distributed.device_mesh import DeviceMesh
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel

from draftsmith.devices import has_bfloat16, out_of_memory
from draftsmith.downloads import loading
from draftsmith.errors import UserError, first_line
from draftsmith.recipe.schema import VerifierSettings
from draftsmith.spec import checkpoint_dtype
from draftsmith.verifier.layers import sharded_class

MEMORY_MEND = "Use a larger device. To train, launch on more GPUs of one node, with verifier.shard=true."


def verifier_dtype(settings: VerifierSettings, config: PreTrainedConfig, bfloat16: bool) -> torch.dtype:
    if settings.dtype != "auto":
        return getattr(torch, settings.dtype)
    if not bfloat16:
        return torch.float32
    # vLLM, too, serves a float32 checkpoint in half precision.
    return torch.float16 if checkpoint_dtype(config) == torch.float16 else torch.bfloat16


def model_class(config: PreTrainedConfig) -> Any:
    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


def skeleton(settings: VerifierSettings, config: PreTrainedConfig) -> PreTrainedModel:
    """The model's shapes, without memory."""
    with torch.device("meta"):
        return model_class(config).from_config(deepcopy(config), trust_remote_code=settings.trust_remote_code)


def quantization(config: PreTrainedConfig) -> str | None:
    return (getattr(config, "quantization_config", None) or {}).get("quant_method")


def stays_quantized(settings: VerifierSettings, config: PreTrainedConfig) -> bool:
    """Whether block FP8 weights stay as they are, on a device that can multiply them."""
    return quantization(config) == "fp8" and not settings.dequantize


def describe_precision(model: PreTrainedModel, config: PreTrainedConfig) -> str:
    precision, method = str(model.dtype).removeprefix("torch."), quantization(config)
    if not method:
        return f"The verifier runs in {precision}"
    matrices = [weight for name, weight in model.state_dict().items() if weight.ndim > 1 and "zero_point" not in name]
    if all(weight.is_floating_point() and weight.element_size() > 1 for weight in matrices):
        return f"The verifier's {method} weights were dequantized to {precision}"
    return f"The verifier's {method} weights stay quantized"


def load_model(
    settings: VerifierSettings, config: PreTrainedConfig, device: torch.device, mesh: DeviceMesh | None = None
) -> PreTrainedModel:
    """With a mesh, the decoder layers are sharded over it."""
    # cuDNN's attention builds a plan for every new shape, and every conversation and image has its own.
    torch.backends.cuda.enable_cudnn_sdp(False)
    config = deepcopy(config)
    if quantization(config) in ("fp8", "compressed-tensors"):
        # compressed-tensors would otherwise unpack its weights in a hook on the whole model, which capture never calls.
        config.quantization_config["dequantize"] = not stays_quantized(settings, config)
    if stays_quantized(settings, config) and device.type == "cuda":
        _require_fp8_kernel(device)
    # compressed-tensors' progress bars obey no switch, and are noise in a log. transformers' logger still speaks.
    has_bars = quantization(config) == "compressed-tensors" and not sys.stderr.isatty()
    with (
        loading(f"the weights of '{settings.name}'"),
        out_of_memory("loading the verifier", MEMORY_MEND),
        redirect_stderr(StringIO() if has_bars else sys.stderr),
    ):
        kind = sharded_class(skeleton(settings, config), mesh) if mesh else model_class(config)
        try:
            model, report = kind.from_pretrained(
                settings.name,
                config=config,
                dtype=verifier_dtype(settings, config, has_bfloat16(device)),
                device_map={"": device},
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **settings.hub_arguments,
            )
        except SafetensorError as error:
            mend = "Download it again; in a git clone, run `git lfs pull`."
            raise UserError(f"A weights file of '{settings.name}' is damaged: {first_line(error)}\n{mend}") from None
        except RuntimeError as error:
            # transformers hides whatever goes wrong while it merges the experts, and that is memory as a rule.
            if "automatic conversion" in str(error) and device.type == "cuda":
                raise torch.OutOfMemoryError from None
            raise
    # transformers fills a missing or misshapen tensor with random numbers and carries on.
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"'{settings.name}' lacks {len(missing)} of its tensors, such as {missing[0]}. Save it again.")
    if misshapen := sorted(name for name, *shapes in report["mismatched_keys"]):
        raise UserError(
            f"{len(misshapen)} tensors of '{settings.name}', such as {misshapen[0]}, are not of its config's shapes."
            + "\nExperts that transformers 5 has saved again can have this fault only when sharded." * bool(mesh)
        )
    return model.eval().requires_grad_(False)


def _require_fp8_kernel(device: torch.device) -> None:
    """transformers would dequantize on an older GPU after all, and look for its kernel only at the first pass."""
    if torch.cuda.get_device_capability(device) < (8, 9):
        raise UserError("This GPU cannot multiply FP8 weights. Pass verifier.dequantize=true, or use the float model.")
    with loading("the FP8 kernel (pip install 'transformers[kernels]', or pass verifier.dequantize=true)"):
        from transformers.integrations.finegrained_fp8 import load_finegrained_fp8_kernel

        load_finegrained_fp8_kernel()
