"""Has gptqmodel write the GPTQ and AWQ checkpoints in `data/`, each with its dequantised weights.

With gptqmodel installed, PEFT refuses every LoRA, so it needs an environment of its own:

    pip install gptqmodel==7.7.0
    pip install --no-deps autoawq==0.2.9
    GPTQMODEL_CPU_WORKERS=2 python -m tests.checkpoint.quantization.write_fixtures [NAME ...]
"""

import contextlib
import importlib.util
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from gptqmodel import GPTQModel, QuantizeConfig
from gptqmodel.nn_modules.qlinear import BaseQuantLinear
from safetensors.torch import load_file, save_file

from tests.tiny import make_model

DATA = Path(__file__).parent / "data"
SIZES = {"num_hidden_layers": 1, "num_attention_heads": 2, "tie_word_embeddings": True}
LLAMA = SIZES | {"hidden_size": 32, "intermediate_size": 64, "num_key_value_heads": 2}
MODELS = {
    "llama": LLAMA | {"head_dim": 16},
    "qwen2": LLAMA | {"hidden_size": 64, "head_dim": 32},  # its AWQ needs 64 outputs
    "phi3": LLAMA | {"partial_rotary_factor": 0.5},
    "gpt2": {"n_embd": 32, "n_inner": 64, "n_layer": 1, "n_head": 2, "n_positions": 64},
}
CHECKPOINTS = {
    # Asymmetric, in the first format, with one module in 8 bits and one left out.
    "gptq": (
        "llama",
        {
            "bits": 4,
            "group_size": 16,
            "sym": False,
            "dynamic": {r".*up_proj": {"bits": 8, "group_size": 32}, r"-:.*k_proj": {}},
        },
    ),
    "gptq_int8": ("gpt2", {"bits": 8, "group_size": -1, "act_group_aware": False}),
    "gptq_v2": ("phi3", {"bits": 4, "group_size": 32, "format": "gptq_v2"}),
    "awq": (
        "qwen2",
        {"bits": 4, "group_size": 16, "sym": False, "method": "awq", "format": "gemm"},
    ),
}


def write(name, family, settings, scratch):
    source = make_model(scratch / "source", family, dtype=torch.float16, **MODELS[family])
    config = QuantizeConfig(desc_act=False, offload_to_disk=False, **settings)
    model = GPTQModel.load(str(source), config, device="cpu", dtype=torch.float16)
    samples = torch.randint(256, (16, 48), generator=torch.Generator().manual_seed(0)).tolist()
    model.quantize([{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in samples])
    saved = scratch / "saved"
    model.save(str(saved))

    folder = DATA / name
    folder.mkdir(parents=True, exist_ok=True)
    for file in ("config.json", "model.safetensors"):
        shutil.copy(saved / file, folder)
    weights = dequantize_awq(saved, settings) if name == "awq" else dequantize_gptq(saved)
    transposed = family == "gpt2"
    save_file(
        {
            f"{path}.weight": (w if transposed else w.t()).contiguous()
            for path, w in weights.items()
        },
        folder / "dequantized.safetensors",
    )


def dequantize_gptq(folder):
    """Return each linear's [in_features, out_features], as gptqmodel reads it in float32."""
    model = GPTQModel.load(
        str(folder), device="cpu", backend="gptq_torch", dtype=torch.float16
    ).model
    return {
        path: module.float().dequantize_weight()
        for path, module in model.named_modules()
        if isinstance(module, BaseQuantLinear)
    }


def dequantize_awq(folder, settings):
    """Likewise as AutoAWQ reads it. Only this one of its files runs with transformers 5."""
    package = Path(importlib.util.find_spec("awq").origin).parent
    spec = importlib.util.spec_from_file_location("packing", package / "utils/packing_utils.py")
    packing = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(packing)
    tensors = load_file(folder / "model.safetensors")
    paths = [key.removesuffix(".qweight") for key in tensors if key.endswith(".qweight")]
    return {
        path: packing.dequantize_gemm(
            tensors[f"{path}.qweight"],
            tensors[f"{path}.qzeros"],
            tensors[f"{path}.scales"].float(),
            settings["bits"],
            settings["group_size"],
        )
        for path in paths
    }


if __name__ == "__main__":
    for name in sys.argv[1:] or CHECKPOINTS:
        # gptqmodel leaves its logs in the working folder.
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            write(name, *CHECKPOINTS[name], Path(scratch))
