"""The number format in which a verifier runs: a float type, or the quantization that it came in."""

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import is_compressed_tensors_available

from draftsmith.downloads import loading
from draftsmith.errors import UserError
from draftsmith.recipe.schema import VerifierSettings
from draftsmith.spec import checkpoint_dtype

OLDEST_DEQUANTIZER = "0.17"


def verifier_dtype(settings: VerifierSettings, config: PreTrainedConfig, bfloat16: bool) -> torch.dtype:
    if settings.dtype != "auto":
        return getattr(torch, settings.dtype)
    if not bfloat16:
        return torch.float32
    # vLLM, too, serves a float32 checkpoint in half precision.
    return torch.float16 if checkpoint_dtype(config) == torch.float16 else torch.bfloat16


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


def require_dequantizer(config: PreTrainedConfig) -> None:
    """transformers would ask for it late, in a command whose `>=` a shell takes for a redirection."""
    if quantization(config) == "compressed-tensors" and not is_compressed_tensors_available(OLDEST_DEQUANTIZER):
        raise UserError(f"This verifier is quantized. Run `pip install 'compressed-tensors>={OLDEST_DEQUANTIZER}'`.")


def require_fp8_kernel(device: torch.device) -> None:
    """transformers would dequantize on an older GPU after all, and look for its kernel only at the first pass."""
    if torch.cuda.get_device_capability(device) < (8, 9):
        raise UserError("This GPU cannot multiply FP8 weights. Pass verifier.dequantize=true, or use the float model.")
    with loading("the FP8 kernel (pip install 'transformers[kernels]', or pass verifier.dequantize=true)"):
        from transformers.integrations.finegrained_fp8 import load_finegrained_fp8_kernel

        load_finegrained_fp8_kernel()
