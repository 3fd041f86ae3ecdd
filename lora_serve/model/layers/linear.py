"""Linears and norms that apply each row's own adapter."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lora_kernels.interface import Backend, Norm
from lora_kernels.metadata import Projection, Segments
from lora_serve.checkpoint.spec import Role, Site
from lora_serve.checkpoint.weights import Weights
from lora_serve.model.distributed import TPGroup
from lora_serve.model.forward_batch import LoRAMetadata
from lora_serve.model.sharding import ShardMap


@dataclass(frozen=True)
class BuildContext:
    """What layers are made from. They keep only their own slice of the weights."""

    weights: Weights
    shard: ShardMap
    backend: Backend
    tp_group: TPGroup

    def sliced(self, sites: list[Site]) -> Tensor:
        cuts = self.shard.slices
        slices = [
            self.weights.stored(site)[cuts[site].outputs, cuts[site].inputs] for site in sites
        ]
        return torch.cat(slices) if len(slices) > 1 else slices[0]

    def sliced_bias(self, sites: list[Site]) -> Tensor | None:
        cuts = self.shard.slices
        biases = [
            bias[cuts[site].outputs]
            for site in sites
            if (bias := self.weights.bias(site)) is not None
        ]
        return torch.cat(biases) if biases and cuts[sites[0]].adds_bias else None


class AdaptedLinear:
    """The shard's part of one site, or of several that share an input."""

    def __init__(
        self, parts: BuildContext, roles: list[Role], layer: int | None, experts: int = 0
    ) -> None:
        self._backend = parts.backend
        sites = [Site(role, layer, 0 if experts else None) for role in roles]
        if experts:
            stack = [
                parts.sliced([Site(role, layer, expert) for role in roles])
                for expert in range(experts)
            ]
            self.base = parts.backend.pack(torch.stack(stack))
        else:
            self.base = parts.backend.pack(parts.sliced(sites), parts.sliced_bias(sites))
        outputs = [parts.shard.slices[site].outputs for site in sites]
        self._projection = Projection(
            parts.shard.site_indices[sites[0]], tuple(o.stop - o.start for o in outputs)
        )
        self.sites = (1 << len(sites)) - 1 << self._projection.first_site

    def __call__(self, x: Tensor, adapters: LoRAMetadata) -> Tensor:
        return self.adapt(self._backend.linear(x, self.base), x, adapters)

    def grouped(self, x: Tensor, experts: Segments, adapters: LoRAMetadata) -> Tensor:
        return self.adapt(self._backend.grouped_linear(x, self.base, experts), x, adapters)

    def adapt(self, y: Tensor, x: Tensor, adapters: LoRAMetadata) -> Tensor:
        if adapters.table and adapters.low_rank_sites & self.sites:
            self._backend.add_lora(y, x, self._projection, adapters.table)
        if adapters.table and adapters.affine_sites & self.sites:
            self._backend.affine(y, y, self._projection, adapters.table)
        return y


class AdaptedNorm:
    """With `heads`, it normalises each of so many parts of a row on its own."""

    def __init__(self, parts: BuildContext, site: Site, heads: int = 1) -> None:
        backend, spec, bias = parts.backend, parts.weights.spec, parts.weights.bias(site)
        weight = parts.weights.stored(site).to(backend.device, backend.dtype, copy=True)
        bias = None if bias is None else bias.to(backend.device, backend.dtype, copy=True)
        self._backend = backend
        self._base = Norm(weight, bias, spec.norm_eps, spec.centred_norm)
        self._bare = replace(self._base, weight=torch.ones_like(weight), bias=None)
        self._heads = heads
        self._projection = Projection(parts.shard.site_indices[site], (heads * len(weight),))
        self._site = 1 << self._projection.first_site

    def __call__(self, x: Tensor, adapters: LoRAMetadata, add: Tensor | None = None) -> Tensor:
        y = self._normalise(x, self._base, add)
        if adapters.table and adapters.affine_sites & self._site:
            self._backend.affine(
                y, self._normalise(x, self._bare, None), self._projection, adapters.table
            )
        return y

    def _normalise(self, x: Tensor, norm: Norm, add: Tensor | None) -> Tensor:
        if self._heads == 1:
            return self._backend.norm(x, norm, add)
        return self._backend.norm(x.view(len(x) * self._heads, -1), norm).view_as(x)
