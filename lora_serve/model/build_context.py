"""What the layers of one shard are built from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from lora_kernels.interface import Backend
from lora_kernels.quantized import INPUT_ALIGNMENT, Weight
from lora_serve.checkpoint.layer_spec import RopeSpec
from lora_serve.checkpoint.spec import ModelSpec, Site
from lora_serve.checkpoint.weights import Weights
from lora_serve.engine.cache.spec import CacheSpec
from lora_serve.model.distributed import TPGroup
from lora_serve.model.layers.rotary import compute_cos_sin_cache
from lora_serve.model.sharding import ShardMap


class Dtypes(NamedTuple):
    """The types in which a worker keeps its tensors."""

    weights: torch.dtype
    """Of the base's embeddings and dense linears."""
    adapters: torch.dtype
    activations: torch.dtype
    """Also of KV and biases."""


@dataclass(frozen=True)
class BuildContext:
    """Layers copy their own slices out of this, and keep no reference to it or to `weights`."""

    weights: Weights
    shard: ShardMap
    backend: Backend
    tp_group: TPGroup
    dtypes: Dtypes
    cache_spec: CacheSpec
    max_model_len: int
    _cos_sin_caches: dict[tuple[RopeSpec, int], Tensor] = field(default_factory=dict)

    @property
    def spec(self) -> ModelSpec:
        return self.shard.spec

    def linear_weight(self, site: Site) -> Weight:
        """Return the shard's slice of a linear, for `Backend.pack`."""
        own = self.shard.slices[site]
        weight = self.weights.stored(site)
        if isinstance(weight, Tensor):
            return weight[own.outputs, own.inputs].to(self.dtypes.weights)
        if own.inputs.start % INPUT_ALIGNMENT or own.inputs.stop % INPUT_ALIGNMENT:
            return weight.rows(own.outputs).dequantize()[:, own.inputs].to(self.dtypes.weights)
        return weight.rows(own.outputs).columns(own.inputs)

    def linear_bias(self, sites: Sequence[Site]) -> Tensor | None:
        """Return the shard's slices of the biases of fused linears, side by side."""
        biases = []
        for site in sites:
            bias = self.weights.bias(site)
            own = self.shard.slices[site]
            if bias is not None and own.adds_bias:
                biases.append(bias[own.outputs])
        return torch.cat(biases) if biases else None

    def norm_weight(self, site: Site) -> Tensor:
        """Return what a norm multiplies by, in float32 and on the device."""
        return self.to_device(self.weights.dense(site)) + self.spec.sites[site].weight_offset

    def to_device(self, tensor: Tensor) -> Tensor:
        """Copy a small tensor, such as a norm's bias, to the device in float32."""
        return tensor.to(self.backend.device, torch.float32, copy=True).contiguous()

    def cos_sin_cache(self, rope: RopeSpec, head_dim: int) -> Tensor:
        """Return a rotary table on the device. Layers that rotate alike share one."""
        key = rope, head_dim
        if key not in self._cos_sin_caches:
            table = compute_cos_sin_cache(rope, head_dim, self.max_model_len)
            self._cos_sin_caches[key] = table.to(self.backend.device)
        return self._cos_sin_caches[key]
