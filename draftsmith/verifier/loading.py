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

from draftsmith.devices import VERIFIER_TOO_LARGE, has_bfloat16, out_of_memory
from draftsmith.downloads import loading
from draftsmith.errors import UserError, first_line
from draftsmith.recipe.schema import VerifierSettings
from draftsmith.verifier.layers import sharded_class
from draftsmith.verifier.precision import (
    quantization,
    require_dequantizer,
    require_fp8_kernel,
    stays_quantized,
    verifier_dtype,
)


def model_class(config: PreTrainedConfig) -> Any:
    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


def skeleton(settings: VerifierSettings, config: PreTrainedConfig) -> PreTrainedModel:
    """The model's shapes, without memory."""
    with torch.device("meta"):
        return model_class(config).from_config(deepcopy(config), trust_remote_code=settings.trust_remote_code)


def load_model(
    settings: VerifierSettings, config: PreTrainedConfig, device: torch.device, mesh: DeviceMesh | None = None
) -> PreTrainedModel:
    """With a mesh, the decoder layers are sharded over it."""
    # cuDNN's attention builds a plan for every new shape, and every conversation and image has its own.
    torch.backends.cuda.enable_cudnn_sdp(False)
    require_dequantizer(config)
    config = deepcopy(config)
    if quantization(config) in ("fp8", "compressed-tensors"):
        # compressed-tensors would otherwise unpack its weights in a hook on the whole model, which capture never calls.
        config.quantization_config["dequantize"] = not stays_quantized(settings, config)
    if stays_quantized(settings, config) and device.type == "cuda":
        require_fp8_kernel(device)
    # compressed-tensors' progress bars obey no switch, and are noise in a log. transformers' logger still speaks.
    has_bars = quantization(config) == "compressed-tensors" and not sys.stderr.isatty()
    with (
        loading(f"the weights of '{settings.name}'"),
        out_of_memory("loading the verifier", VERIFIER_TOO_LARGE),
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
