"""Norms in which an adapter may put a weight and a bias of its own in place of the base's."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lora_kernels.interface import Backend, NormWeights
from lora_serve.checkpoint.spec import Site
from lora_serve.model.build_context import BuildContext
from lora_serve.model.forward_batch import ForwardBatch
from lora_serve.model.lora.fused_sites import FusedSites
from lora_serve.model.lora.mapping import LoRAMetadata


class AdaptedNorm:
    """An RMSNorm or a LayerNorm, fused with the residual add before it."""

    def __init__(self, context: BuildContext, site: Site) -> None:
        weight = context.norm_weight(site)
        bias = context.weights.bias(site)
        self._base = NormWeights(
            weight=weight,
            bias=None if bias is None else context.to_device(bias),
            eps=context.spec.norm_eps,
            subtracts_mean=context.spec.norm_type == "layer_norm",
        )
        self._unweighted = replace(self._base, weight=torch.ones_like(weight), bias=None)
        self._sites = FusedSites(context.shard, [site])

    def __call__(self, residual: Tensor, update: Tensor | None, batch: ForwardBatch) -> Tensor:
        """Add `update` to `residual` in place, and return the sum, normalised."""
        y = batch.backend.norm(residual, self._base, update)
        if batch.lora and batch.lora.sites.affine & self._sites.mask:
            unweighted = batch.backend.norm(residual, self._unweighted, None)
            batch.backend.affine(y, unweighted, self._sites.projection, batch.lora.mapping)
        return y


class HeadNorms:
    """The RMSNorms of each head in a row, such as Qwen3's of the queries and then of the keys."""

    def __init__(
        self, context: BuildContext, sites: Sequence[Site], num_unweighted_heads: int = 0
    ) -> None:
        """The `num_unweighted_heads` that follow the sites' heads are normalised with no weight."""
        weights = [
            context.norm_weight(site).expand(context.shard.num_repeats(site), -1) for site in sites
        ]
        weights.append(weights[0].new_ones(num_unweighted_heads, weights[0].shape[1]))
        self._weight = torch.cat(weights)
        self._ones = torch.ones_like(self._weight)
        self._eps = context.spec.norm_eps
        self._sites = FusedSites(context.shard, sites)

    def __call__(self, x: Tensor, lora: LoRAMetadata | None, backend: Backend) -> Tensor:
        y = backend.norm_heads(x, self._weight, self._eps)
        if lora and lora.sites.affine & self._sites.mask:
            unweighted = backend.norm_heads(x, self._ones, self._eps)
            backend.affine(y, unweighted, self._sites.projection, lora.mapping)
        return y
