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
from lora_serve.checkpoint.spec import Module

from .cache import cached

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
PROJECTIONS = (*ATTENTION, "gate_proj", "up_proj", "down_proj")


@cache
def base_model(model: str = MODEL) -> ModelLocation:
    return ModelLocation.find(model)


def targeted_modules(targets: Collection[str], model: str = MODEL) -> dict[str, Module]:
    """Return the base model's modules whose last name is among `targets`, by path."""
    modules = base_model(model).spec.modules
    return {path: module for path, module in modules.items() if path.split(".")[-1] in targets}


def write_lora(
    folder: Path, rank: int, targets: Collection[str], model: str = MODEL, **options: bool
) -> None:
    """Write a random LoRA, with weights large enough to change the model's tokens.

    `options` are PEFT's `use_dora` and `lora_bias`.
    """
    rng = np.random.default_rng(zlib.crc32(folder.name.encode()))
    tensors = {}
    for path, module in targeted_modules(targets, model).items():
        key = f"base_model.model.{path}"
        a = rng.standard_normal((rank, module.in_features), np.float32) * module.in_features**-0.5
        b = rng.standard_normal((module.out_features, rank), np.float32) * 0.2 * rank**-0.5
        if module.site.role.is_lookup:
            tensors |= {f"{key}.lora_embedding_A": a, f"{key}.lora_embedding_B": b}
        else:
            tensors |= {f"{key}.lora_A.weight": a, f"{key}.lora_B.weight": b}
        if options.get("use_dora"):
            tensors[f"{key}.lora_magnitude_vector"] = rng.uniform(3, 5, module.out_features)
        if options.get("lora_bias"):
            tensors[f"{key}.lora_B.bias"] = rng.normal(0, 0.01, module.out_features)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model,
        "r": rank,
        "lora_alpha": rank,
        "target_modules": list(targets),
        **options,
    }
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config))
    halves = {key: tensor.astype(np.float16) for key, tensor in tensors.items()}
    save_file(halves, folder / "adapter_model.safetensors")


@dataclass(frozen=True)
class AdapterSet:
    """A folder of adapters, written on first use."""

    title: str
    ranks: Mapping[str, int]
    targets: Collection[str] = PROJECTIONS
    model: str = MODEL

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
            write_lora(folder / name, rank, self.targets, self.model)


def standard_adapters(num_adapters: int) -> AdapterSet:
    return AdapterSet("standard", {f"standard-{i}": 16 for i in range(num_adapters)})


def all_linear_adapters(model: str, num_adapters: int) -> AdapterSet:
    """Name the standard adapters for another model, whose layers may have other linears."""
    targets = {
        path.rpartition(".")[2]
        for path, module in base_model(model).spec.modules.items()
        if module.site.layer is not None and not module.site.role.is_norm
    }
    ranks = standard_adapters(num_adapters).ranks
    return AdapterSet(Path(model).name, ranks, sorted(targets), model)


def small_adapters(num_adapters: int) -> AdapterSet:
    return AdapterSet("small", {f"small-{i}": 8 for i in range(num_adapters)}, ATTENTION)


def ranked_adapters(num_adapters: int) -> AdapterSet:
    """Name `num_adapters` adapters of mixed ranks, and then as many of their mean rank.

    At 16 each, the two halves have the same bytes.
    """
    ranks = [8, 16, 32, 64] * 3 + [8, 16, 64, 64]
    mixed = {f"mixed-{i}": rank for i, rank in enumerate(ranks[:num_adapters])}
    even = {f"even-{i}": sum(ranks) // len(ranks) for i in range(num_adapters)}
    return AdapterSet("ranked", mixed | even)


def write_medusa(folder: Path, num_heads: int) -> None:
    """Write untrained version 2 heads."""
    hidden_size = base_model().spec.hidden_size
    tensors = {}
    for head in range(num_heads):
        tensors[f"{head}.0.linear.weight"] = np.zeros((hidden_size, hidden_size), np.float16)
        tensors[f"{head}.0.linear.bias"] = np.zeros(hidden_size, np.float16)
    config = {"medusa_num_heads": num_heads, "medusa_num_layers": 1, "version": 2}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "medusa_lm_head.safetensors")


def variant_adapters() -> list[Path]:
    """Write one adapter of each kind that needs more than the plain low-rank product."""

    def write(folder: Path) -> None:
        write_lora(folder / "dora", 16, PROJECTIONS, use_dora=True)
        write_lora(folder / "bias", 16, PROJECTIONS, lora_bias=True)
        write_lora(folder / "vocabulary", 16, ("embed_tokens", "lm_head"))
        write_medusa(folder / "medusa", num_heads=2)

    return sorted(cached("adapters/variants", write).iterdir())
