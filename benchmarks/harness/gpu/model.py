"""A model and adapters of random weights, at real shapes. Every process draws the same ones."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from lora_serve.adapters.canonical import Adapter, Factors, Update
from lora_serve.checkpoint.families import FAMILIES
from lora_serve.checkpoint.spec import ModelSpec, Site
from lora_serve.checkpoint.weights import Weights
from lora_serve.identity import AdapterInfo, Digest

LLAMA_3_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500000.0},
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
TOY = LLAMA_3_8B | {
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
LORA_SCALE = 0.25
"""An adapter moves each projection's output by about this share of its size."""


def spec_of(config: dict[str, Any]) -> ModelSpec:
    return FAMILIES[config["model_type"]](SimpleNamespace(**config))


def projections(spec: ModelSpec) -> dict[Site, tuple[int, int]]:
    """The inputs and outputs of each linear in the decoder's layers."""
    return {
        site: (module.in_features, module.out_features)
        for module in spec.modules.values()
        for site in module.sites
        if site.layer is not None and not site.role.is_norm
    }


def _draw(
    name: str, shape: tuple[int, ...], std: float, device: torch.device, mean: float = 0
) -> Tensor:
    """Normal numbers that depend only on `name` and the kind of device."""
    tensor = torch.empty(shape, dtype=torch.bfloat16, device=device)
    if tensor.is_meta:
        return tensor
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    return tensor.normal_(mean, std, generator=generator)


class RandomWeights:
    """`Weights` that are drawn on the device when asked for."""

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        self.spec = spec
        self._device = device

    def stored(self, site: Site) -> Tensor:
        in_features = self.spec.sites[site].in_features
        out_features = self.spec.sites[site].out_features
        if site.role.is_norm:
            return _draw(str(site), (out_features,), 0.1, self._device, mean=1)
        if site.role.is_lookup:
            return _draw(str(site), (in_features, out_features), 1, self._device)
        return _draw(str(site), (out_features, in_features), in_features**-0.5, self._device)

    def dense(self, site: Site, rows: slice = slice(None)) -> Tensor:
        return self.stored(site)[rows]

    def bias(self, site: Site) -> None:
        return None

    def constant(self, site: Site) -> Tensor:
        """These are small, and the model reads some on the host."""
        return _draw(str(site), self.spec.constants[site], 0.1, torch.device("cpu"), mean=0.5)


def random_adapter(spec: ModelSpec, number: int, rank: int) -> AdapterInfo:
    """Name a LoRA on every projection, which `RandomAdapters` can then load."""
    num_parameters = rank * sum(inputs + outputs for inputs, outputs in projections(spec).values())
    return AdapterInfo(Digest(f"{number}-{rank}"), num_parameters, spec.vocab_size)


class RandomAdapters:
    """Stands in for the adapter store."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def load(self, info: AdapterInfo, base: Weights) -> Adapter:
        rank = int(info.digest.partition("-")[2])
        updates = {}
        for site, (inputs, outputs) in projections(base.spec).items():
            a = _draw(f"{info.digest} {site} a", (rank, inputs), inputs**-0.5, self._device)
            b = _draw(f"{info.digest} {site} b", (outputs, rank), rank**-0.5, self._device)
            updates[site] = Update(Factors(a.cpu(), b.cpu(), LORA_SCALE))
        return Adapter(updates, base.spec.vocab_size)


@dataclass(frozen=True)
class RandomModel:
    """What a shard's process needs to draw its weights and adapters."""

    config: dict[str, Any]

    def __call__(self, device: torch.device) -> tuple[Callable[[], Weights], RandomAdapters]:
        return partial(RandomWeights, spec_of(self.config), device), RandomAdapters(device)
