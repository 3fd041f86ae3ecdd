"""Norms in which an adapter may put a weight and a bias of its own in place of the base's."""

from dataclasses import replace

import torch
from torch import Tensor

from lora_kernels.interface import NormWeights
from lora_serve.checkpoint.spec import Role, Site
from lora_serve.model.build_context import BuildContext
from lora_serve.model.forward_batch import ForwardBatch
from lora_serve.model.lora.fused_sites import FusedSites


class AdaptedNorm:
    """An RMSNorm or a LayerNorm, fused with the residual add before it."""

    def __init__(self, context: BuildContext, site: Site) -> None:
        weight = context.to_device(context.weights.dense(site))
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


class QKNorm:
    """The RMSNorms of each query head and each key head, as in Qwen3."""

    def __init__(self, context: BuildContext, layer: int) -> None:
        sites = [Site(Role.Q_NORM, layer), Site(Role.K_NORM, layer)]
        weights = [
            context.weights.dense(site).expand(context.shard.num_repeats(site), -1)
            for site in sites
        ]
        self._weight = context.to_device(torch.cat(weights))
        self._ones = torch.ones_like(self._weight)
        self._eps = context.spec.norm_eps
        self._sites = FusedSites(context.shard, sites)

    def __call__(self, qkv: Tensor, batch: ForwardBatch) -> Tensor:
        y = batch.backend.norm_heads(qkv, self._weight, self._eps)
        if batch.lora and batch.lora.sites.affine & self._sites.mask:
            unweighted = batch.backend.norm_heads(qkv, self._ones, self._eps)
            batch.backend.affine(y, unweighted, self._sites.projection, batch.lora.mapping)
        return y
