"""Compiles the launches of one layer for a GPU that is not there, and prints the results as JSON.

python -m tests.kernels.compile_layer MODEL DTYPE ARCHITECTURE
"""

import json
import sys

import torch

from lora_kernels import load_backend
from tests.gpu.compiler import compiling, describe, on_chip
from tests.kernels.layer import Layer, LayerSizes

MODELS = {
    "qwen3-30b-a3b": LayerSizes(
        hidden_size=2048,
        num_heads=32,
        num_kv_heads=4,
        head_dim=128,
        window=None,
        num_experts=128,
        top_k=8,
        expert_size=768,
        rotary_dim=128,
        num_key_heads=16,
        num_value_heads=32,
        key_dim=128,
        value_dim=128,
    ),
    "wide-heads-and-a-window": LayerSizes(
        hidden_size=2560,
        num_heads=8,
        num_kv_heads=4,
        head_dim=256,
        window=1024,
        num_experts=8,
        top_k=2,
        expert_size=1024,
        rotary_dim=64,
        num_key_heads=16,
        num_value_heads=16,
        key_dim=128,
        value_dim=128,
    ),
}


def compile_layer(model, dtype, architecture):
    with on_chip(int(architecture)):
        backend = load_backend("triton", torch.device("meta"), getattr(torch, dtype))
    layer = Layer(backend, MODELS[model])
    with compiling(int(architecture)) as kernels:
        # So long a context is split. Nothing runs, so its block table may be too short.
        step = layer.step([range(900, 901), range(5, 6)], [0, 1])
        layer(layer.random(2, layer.sizes.hidden_size), *step)
    return [describe(*kernel) for kernel in kernels.values()]


if __name__ == "__main__":
    print(json.dumps(compile_layer(*sys.argv[1:]), default=str))
