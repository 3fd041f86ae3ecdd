"""llama.cpp's Q8_0 and Q4_0, by its own `gguf` package. The embedding is in Q8_0 under both."""

import shutil
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file

from ..cache import cached
from ..inputs import base_model
from . import llama_build

_EMBEDDINGS = ("token_embd.weight", "model.embed_tokens.weight")


def _type_of(name: str, ggml_type: str) -> gguf.GGMLQuantizationType:
    return gguf.GGMLQuantizationType["Q8_0" if name in _EMBEDDINGS else ggml_type]


def quantized_gguf(model: str, ggml_type: str) -> Path:
    """Return the base model as a quantised GGUF file."""

    def write(folder: Path) -> None:
        reader = gguf.GGUFReader(llama_build.gguf_model(model))
        architecture = reader.fields[gguf.Keys.General.ARCHITECTURE]
        writer = gguf.GGUFWriter(folder / "model.gguf", architecture.contents())
        for field in reader.fields.values():
            if field is not architecture and not field.name.startswith("GGUF."):
                writer.add_key_value(field.name, field.contents(), *field.types)
        for tensor in reader.tensors:
            if tensor.data.ndim == 1:
                writer.add_tensor(tensor.name, tensor.data)
                continue
            own_type = _type_of(tensor.name, ggml_type)
            blocks = gguf.quantize(tensor.data.astype(np.float32), own_type)
            writer.add_tensor(tensor.name, blocks, raw_dtype=own_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    return (
        cached(f"llama-{llama_build.VERSION}/{Path(model).name}-{ggml_type}", write) / "model.gguf"
    )


def write_rounded_checkpoint(model: str, ggml_type: str, folder: Path) -> None:
    """Save the values that such a file stands for, as a float32 checkpoint."""
    source = base_model(model).folder(weights=True)
    for path in source.glob("*.json"):
        shutil.copyfile(path, folder / path.name)
    tensors = load_file(source / "model.safetensors")
    for name, tensor in tensors.items():
        if tensor.dim() == 2:
            own_type = _type_of(name, ggml_type)
            blocks = gguf.quantize(tensor.float().numpy(), own_type)
            tensors[name] = torch.from_numpy(gguf.dequantize(blocks, own_type))
    save_file(tensors, folder / "model.safetensors")
