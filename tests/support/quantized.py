"""Quantized checkpoints of small verifiers, and the float model that each one stands for."""

import json
from functools import partial

import torch
import transformers as hf
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from safetensors.torch import load_file, save_file

from tests.support.verifiers import TEXT, WIDE_HEADS, build_model, processor, rope

BLOCK = 128


def save_quantized(method, folder, largest_int8=127):
    """Write `folder`/quantized, and `folder`/plain with the same values as floats."""
    if method == "mxfp4":
        return save_mxfp4(folder)
    widths = {"hidden_size": BLOCK, "intermediate_size": 2 * BLOCK, "num_key_value_heads": 4}
    model = build_model("qwen3", hf.Qwen3Config(**TEXT | WIDE_HEADS | widths, **rope()))
    layers = {name: module for name, module in model.named_modules() if name.endswith("_proj")}
    quantized, plain = folder / "quantized", folder / "plain"
    for target in (quantized, plain):
        processor("qwen3").save_pretrained(target)
    with torch.no_grad():
        {"w4a16": partial(_integers, "W4A16", 7), "w8a8": partial(_integers, "W8A8", largest_int8), "fp8": _fp8}[
            method
        ](model, layers, quantized, plain)
    return quantized, plain


def _integers(scheme, largest, model, layers, quantized, plain):
    group, layout = (BLOCK, "pack-quantized") if scheme == "W4A16" else (-1, "int-quantized")
    scales = {}
    for name, layer in layers.items():
        groups = layer.weight.unflatten(1, (-1, group)) if group > 0 else layer.weight[:, None]
        scales[name] = groups.abs().amax(-1) / largest
        groups.copy_((groups / scales[name][..., None]).round() * scales[name][..., None])
    model.save_pretrained(plain)

    apply_quantization_config(model, QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"]))
    for name, layer in layers.items():
        layer.weight_scale.copy_(scales[name])
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=layout)
    compressor.compress_model(model)
    model.save_pretrained(quantized)
    compressor.update_config(quantized)


def _fp8(model, layers, quantized, plain):
    replaced = {}
    for name, layer in layers.items():
        blocks = layer.weight.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
        scale = blocks.abs().amax((1, 3), keepdim=True) / 448
        stored = (blocks / scale).to(torch.float8_e4m3fn)
        blocks.copy_(stored.float() * scale)
        replaced |= {f"{name}.weight": stored.view(layer.weight.shape), f"{name}.weight_scale_inv": scale[:, 0, :, 0]}
    model.save_pretrained(plain)

    save_file(load_file(plain / "model.safetensors") | replaced, quantized / "model.safetensors", {"format": "pt"})
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
    config = json.loads((plain / "config.json").read_text()) | {"quantization_config": scheme}
    (quantized / "config.json").write_text(json.dumps(config))


def save_mxfp4(folder):
    """A small gpt-oss, whose experts have two 4-bit floats in each byte and a power of two for every 32 of them."""
    model, stored = build_model("gpt_oss"), {}
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name, weight in model.named_parameters():
        if name.endswith(("gate_up_proj", "down_proj")):
            experts, inputs, outputs = weight.shape
            codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
            exponents = torch.randint(-7, -5, codes.shape[:3])
            values = torch.cat([magnitudes, -magnitudes])[codes.long()] * 2.0 ** exponents[..., None]
            weight.data.copy_(values.flatten(2).mT)
            stored[f"{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
            stored[f"{name}_scales"] = (exponents + 127).to(torch.uint8)
    quantized, plain = folder / "quantized", folder / "plain"
    for target in (quantized, plain):
        model.save_pretrained(target)
        processor("gpt_oss").save_pretrained(target)
    floats = {name: t for name, t in load_file(plain / "model.safetensors").items() if f"{name}_blocks" not in stored}
    save_file(floats | stored, quantized / "model.safetensors", {"format": "pt"})
    config = json.loads((plain / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (quantized / "config.json").write_text(json.dumps(config))
    return quantized, plain
