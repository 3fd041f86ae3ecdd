"""Tiny quantised checkpoints that the formats' own libraries write, each with a dense twin.

The twin holds the library's own dequantised weights in float32. It is an ordinary checkpoint, so
`tests/tiny.py` makes adapters for it and runs them in PEFT.
"""

import json
import re
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from tests.tiny import make_model, make_tokenizer
from tests.tiny_configs import CONFIGS

DATA = Path(__file__).parent / "checkpoint/quantization/data"
FIXTURES = ("awq", "gptq", "gptq_int8", "gptq_v2")
WEIGHTS = "model.safetensors"
GROUP_SIZE = 16

# Multiples of the group size, but not all of bitsandbytes' 64, whose blocks then span rows.
_SIZES = {
    "hidden_size": 96,
    "intermediate_size": 160,
    "moe_intermediate_size": 64,
    "shared_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
    "head_dim": 32,
    "global_head_dim": 64,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "n_embd": 96,
    "n_inner": 160,
}
_TABLES = re.compile(r"embed_tokens|\bwte\b|\bwpe\b")


class Pair(NamedTuple):
    """A quantised checkpoint's folder, and its dense twin's."""

    folder: Path
    twin: Path


def make_aligned_model(folder, family, **overrides):
    """Save a tiny model whose widths can be cut into groups."""
    decoder = CONFIGS[family].get("text_config", CONFIGS[family])
    sizes = {name: size for name, size in _SIZES.items() if name in decoder}
    if "head_dim" not in decoder and "hidden_size" in decoder:
        sizes["hidden_size"] = 240 if "partial_rotary_factor" in decoder else 60
    elif "mrope_section" in decoder.get("rope_parameters", {}):  # it fixes the heads' width
        del sizes["head_dim"]
    return make_model(folder, family, **sizes | overrides)


def quantize(source, root, scheme, skip="lm_head") -> Pair:
    """Quantise the linears of a saved model, experts and routers too, but for those in `skip`."""
    tensors = load_file(source / WEIGHTS)
    config = json.loads((source / "config.json").read_text())
    weights = {
        key.removesuffix(".weight"): tensor
        for key, tensor in tensors.items()
        if tensor.dim() == 2 and key.endswith(".weight")
        if not _TABLES.search(key) and not re.search(skip, key)
    }
    is_transposed = config["model_type"] == "gpt2"
    weights = {path: w.t().contiguous() if is_transposed else w for path, w in weights.items()}
    settings, modules = SCHEMES[scheme](weights)
    assert modules, f"{scheme} fits no linear"

    quantized = dict(tensors)
    for path, (saved, dequantized) in modules.items():
        del quantized[f"{path}.weight"]
        quantized |= {f"{path}.{name}": tensor for name, tensor in saved.items()}
        tensors[f"{path}.weight"] = dequantized.t() if is_transposed else dequantized
    return Pair(
        save_like(source, root / "quantized", quantized, quantization_config=settings),
        save_like(source, root / "twin", tensors),
    )


def load_fixture(name, root) -> Pair:
    """Complete one of the checkpoints that `write_fixtures.py` had gptqmodel write."""
    folder = root / "quantized"
    shutil.copytree(DATA / name, folder, ignore=shutil.ignore_patterns("dequantized.*"))
    make_tokenizer().save_pretrained(folder)
    packed = (".qweight", ".qzeros", ".scales", ".g_idx")
    saved = load_file(folder / WEIGHTS)
    tensors = {key: tensor.float() for key, tensor in saved.items() if not key.endswith(packed)}
    tensors |= load_file(DATA / name / "dequantized.safetensors")
    if name == "gptq_v2":  # gptqmodel saves the two halves of Phi-3's fused MLP apart
        mlp = "model.layers.0.mlp"
        halves = [tensors.pop(f"{mlp}.{half}.weight") for half in ("gate_proj", "up_proj")]
        tensors[f"{mlp}.gate_up_proj.weight"] = torch.cat(halves)
    return Pair(folder, save_like(folder, root / "twin", tensors, quantization_config=None))


def save_like(source, folder, tensors=None, **settings):
    """Copy a model, with other tensors and settings. None removes a setting."""
    shutil.copytree(source, folder)
    if tensors:
        save_file({key: t.contiguous().clone() for key, t in tensors.items()}, folder / WEIGHTS)
    config = json.loads((source / "config.json").read_text()) | settings
    removed = [name for name, value in settings.items() if value is None]
    config = {name: value for name, value in config.items() if name not in removed}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _bnb_4bit(weights, quant_type, is_double, storage=torch.uint8):
    import bitsandbytes as bnb
    from transformers import BitsAndBytesConfig

    modules = {}
    for path, weight in weights.items():
        packed, state = bnb.functional.quantize_4bit(
            weight, compress_statistics=is_double, quant_type=quant_type, quant_storage=storage
        )
        saved = {f"weight.{name}": tensor for name, tensor in state.as_dict(packed=True).items()}
        dequantized = bnb.functional.dequantize_4bit(packed, state).reshape(weight.shape)
        modules[path] = saved | {"weight": packed}, dequantized
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=quant_type, bnb_4bit_use_double_quant=is_double
    )
    return config.to_dict(), modules


def _bnb_8bit(weights):
    import bitsandbytes as bnb
    from transformers import BitsAndBytesConfig

    modules = {}
    for path, weight in weights.items():
        linear = bnb.nn.Linear8bitLt(*weight.t().shape, bias=False, has_fp16_weights=False)
        linear.load_state_dict({"weight": weight})
        saved = linear.to("cpu").state_dict()
        modules[path] = saved, bnb.functional.int8_vectorwise_dequant(saved["weight"], saved["SCB"])
    return BitsAndBytesConfig(load_in_8bit=True).to_dict(), modules


def _block_fp8(weights, block_size, scale_fmt="float"):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=block_size, scale_fmt=scale_fmt)
    operation = Fp8Quantize(SimpleNamespace(quantization_config=config))
    modules = {}
    for path, weight in weights.items():
        saved = operation.convert({"weight": weight})
        if len(saved) > 1:  # it leaves a weight alone unless its blocks are whole
            widened = saved | {"weight_scale_inv": saved["weight_scale_inv"].float()}
            modules[path] = saved, operation.reverse_op.convert(widened)["weight"]
    return config.to_dict(), modules


def compress(model, preset, **weight_settings):
    """Quantise a model's linears in place, as llm-compressor does with no calibration data."""
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = args = scheme.weights.model_copy(update=weight_settings)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for module in model.modules():
        if not hasattr(module, "weight_scale"):
            continue
        height, width = args.block_structure or (1, args.group_size or module.in_features)
        if args.strategy == "tensor":
            height = module.out_features
        blocks = [row.split(width, dim=1) for row in module.weight.data.split(height)]
        extremes = torch.tensor([[block.aminmax() for block in row] for row in blocks])
        scales, zeros = calculate_qparams(extremes[..., 0], extremes[..., 1], args)
        module.weight_scale.data = scales.view_as(module.weight_scale)
        module.weight_zero_point.data = zeros.view_as(module.weight_zero_point)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return compressor


def _compressed(weights, preset, **weight_settings):
    group_size = weight_settings.get("group_size", 1)
    weights = {path: w for path, w in weights.items() if w.shape[1] % group_size == 0}
    linears = torch.nn.Sequential()
    for weight in weights.values():
        linears.append(torch.nn.Linear(*weight.t().shape, bias=False))
        linears[-1].weight.data = weight.clone()
    compressor = compress(linears, preset, **weight_settings)
    config = compressor.quantization_config.model_dump(mode="json")
    saved = [linear.state_dict() for linear in linears]
    compressor.decompress_model(linears)
    dequantized = [linear.weight.data for linear in linears]
    return config, dict(zip(weights, zip(saved, dequantized, strict=True), strict=True))


SCHEMES = {
    "nf4": partial(_bnb_4bit, quant_type="nf4", is_double=False),
    "nf4_double": partial(_bnb_4bit, quant_type="nf4", is_double=True),
    "fp4_as_bfloat16": partial(_bnb_4bit, quant_type="fp4", is_double=True, storage=torch.bfloat16),
    "bnb_int8": _bnb_8bit,
    "w4a16": partial(_compressed, preset="W4A16", group_size=GROUP_SIZE),
    "w4a16_asym": partial(_compressed, preset="W4A16_ASYM", group_size=GROUP_SIZE),
    "w8a16": partial(_compressed, preset="W8A16", group_size=2 * GROUP_SIZE),
    "w8a16_asym": partial(_compressed, preset="W8A16", group_size=GROUP_SIZE, symmetric=False),
    "w8a8": partial(_compressed, preset="W8A8"),
    "w8a8_asym": partial(_compressed, preset="W8A8", symmetric=False),
    "fp8_tensor": partial(_compressed, preset="FP8"),
    "fp8_channel": partial(_compressed, preset="FP8_DYNAMIC"),
    "fp8_short_blocks": partial(_compressed, preset="FP8_BLOCK", block_structure=[24, 48]),
    "block_fp8": partial(_block_fp8, block_size=(32, 16)),
    "block_fp8_ue8m0": partial(_block_fp8, block_size=(16, 32), scale_fmt="ue8m0"),
}
"""Each takes weights by path. It returns its config, and each module's tensors and values."""
