"""The base model, and random adapters for it in PEFT's format."""

import json
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from lora_serve.checkpoint.locate import ModelLocation

from .cache import cached

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
PROJECTIONS = (*ATTENTION, "gate_proj", "up_proj", "down_proj")


@cache
def base_model() -> ModelLocation:
    return ModelLocation.find(MODEL)


def linear_shapes(targets: Collection[str]) -> dict[str, tuple[int, int]]:
    """Inputs and outputs of the targeted modules, by path."""
    modules = base_model().spec.modules
    return {
        path: (m.in_features, m.out_features)
        for path, m in modules.items()
        if path.split(".")[-1] in targets
    }


def write_lora(folder: Path, rank: int, targets: Collection[str], **options: bool) -> None:
    """Weights large enough to change the model's tokens. `options` are PEFT's `use_dora` and `lora_bias`."""
    rng = np.random.default_rng(zlib.crc32(folder.name.encode()))
    tensors = {}
    for path, (inputs, outputs) in linear_shapes(targets).items():
        key = f"base_model.model.{path}"
        factor = (
            f"{key}.lora_embedding_{{}}"
            if path.endswith("embed_tokens")
            else f"{key}.lora_{{}}.weight"
        )
        tensors[factor.format("A")] = rng.standard_normal((rank, inputs), np.float32) * inputs**-0.5
        tensors[factor.format("B")] = (
            rng.standard_normal((outputs, rank), np.float32) * 0.2 * rank**-0.5
        )
        if options.get("use_dora"):
            tensors[f"{key}.lora_magnitude_vector"] = rng.uniform(3, 5, outputs)
        if options.get("lora_bias"):
            tensors[f"{key}.lora_B.bias"] = rng.normal(0, 0.01, outputs)
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": MODEL}
    settings = {**config, "r": rank, "lora_alpha": rank, "target_modules": list(targets), **options}
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    save_file(
        {k: t.astype(np.float16) for k, t in tensors.items()}, folder / "adapter_model.safetensors"
    )


@dataclass(frozen=True)
class AdapterSet:
    """A folder of adapters, written on first use."""

    title: str
    ranks: Mapping[str, int]
    targets: Collection[str] = PROJECTIONS

    @property
    def names(self) -> list[str]:
        return list(self.ranks)

    @property
    def key(self) -> str:
        return f"{self.title}-{len(self.ranks)}"

    @property
    def folder(self) -> Path:
        return cached(f"adapters/{self.key}", self._write)

    def _write(self, folder: Path) -> None:
        for name, rank in self.ranks.items():
            write_lora(folder / name, rank, self.targets)


def standard_adapters(count: int) -> AdapterSet:
    return AdapterSet("standard", {f"standard-{i}": 16 for i in range(count)})


def small_adapters(count: int) -> AdapterSet:
    return AdapterSet("small", {f"small-{i}": 8 for i in range(count)}, ATTENTION)


def ranked_adapters(count: int) -> AdapterSet:
    """`count` named mixed-*, and `count` named even-*. At 16 each, the two halves have the same bytes."""
    ranks = [8, 16, 32, 64] * 3 + [8, 16, 64, 64]
    mixed = {f"mixed-{i}": rank for i, rank in enumerate(ranks[:count])}
    return AdapterSet(
        "ranked", mixed | {f"even-{i}": sum(ranks) // len(ranks) for i in range(count)}
    )


def write_medusa(folder: Path, heads: int) -> None:
    """Untrained version 2 heads."""
    size = base_model().spec.hidden_size
    shapes = {"weight": (size, size), "bias": (size,)}
    tensors = {
        f"{i}.0.linear.{n}": np.zeros(s, np.float16)
        for i in range(heads)
        for n, s in shapes.items()
    }
    folder.mkdir()
    (folder / "config.json").write_text(
        json.dumps({"medusa_num_heads": heads, "medusa_num_layers": 1, "version": 2})
    )
    save_file(tensors, folder / "medusa_lm_head.safetensors")


def variant_adapters() -> list[Path]:
    """One of each kind that needs more than the plain low-rank product."""

    def write(folder: Path) -> None:
        write_lora(folder / "dora", 16, PROJECTIONS, use_dora=True)
        write_lora(folder / "bias", 16, PROJECTIONS, lora_bias=True)
        write_lora(folder / "vocabulary", 16, ("embed_tokens", "lm_head"))
        write_medusa(folder / "medusa", heads=2)

    return sorted(cached("adapters/variants", write).iterdir())
