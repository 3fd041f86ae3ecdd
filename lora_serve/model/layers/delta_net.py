"""The gated delta net, which keeps each sequence's recurrent state in the pool."""

import torch
from torch import Tensor

from lora_kernels import metadata
from lora_serve.checkpoint.layer_spec import DeltaNetSpec
from lora_serve.checkpoint.spec import Role, Site
from lora_serve.engine.cache.spec import CellsPlace
from lora_serve.model.build_context import BuildContext
from lora_serve.model.forward_batch import ForwardBatch
from lora_serve.model.layers.linear import AdaptedLinear
from lora_serve.model.layers.norm import HeadNorms

_QKV = (Role.DELTA_Q, Role.DELTA_K, Role.DELTA_V)
_ZBA = (Role.DELTA_Z, Role.DELTA_B, Role.DELTA_A)


class DeltaNet:
    """One layer's delta net, for the shard's own heads. The caller sums the shards' results.

    Adapters act on the linears and the norm, all of which lie outside the recurrence.
    """

    def __init__(self, context: BuildContext, layer: int, spec: DeltaNetSpec) -> None:
        self.qkv_proj = AdaptedLinear(context, _QKV, layer)
        self.zba_proj = AdaptedLinear(context, _ZBA, layer)
        self.norm = HeadNorms(context, [Site(Role.DELTA_NORM, layer)])
        self.out_proj = AdaptedLinear(context, [Role.DELTA_O], layer)

        heads = context.shard.heads[layer]
        own_heads = slice(heads.query.start, heads.query.stop)
        a_log = context.weights.constant(Site(Role.DELTA_A_LOG, layer))
        dt_bias = context.weights.constant(Site(Role.DELTA_DT_BIAS, layer))
        place = context.cache_spec.places[layer]
        assert isinstance(place, CellsPlace)
        group = context.cache_spec.groups[place.group]
        self._layer = metadata.DeltaNetLayer(
            num_key_heads=len(heads.kv),
            num_value_heads=len(heads.query),
            key_dim=spec.key_dim,
            value_dim=spec.value_dim,
            conv_weight=context.to_device(_own_conv_weight(context, layer)),
            decay_rate=context.to_device(a_log.double().exp()[own_heads]),
            dt_bias=context.to_device(dt_bias[own_heads]),
            place=metadata.StatePlace(
                place.group, group.pages_per_block, place.first_cell, place.cells_per_page
            ),
        )

    def __call__(self, hidden_states: Tensor, batch: ForwardBatch) -> Tensor:
        backend = batch.backend
        qkv = self.qkv_proj(hidden_states, batch)
        zba = self.zba_proj(hidden_states, batch)
        output = backend.delta_net(qkv, zba, self._layer, batch.attn_metadata)
        output = self.norm(output, batch.lora, backend)
        return self.out_proj(backend.gate(output, zba, "silu"), batch)


def _own_conv_weight(context: BuildContext, layer: int) -> Tensor:
    """Return [conv_width, the shard's channels of q, k and v]."""
    sites = [Site(role, layer) for role in _QKV]
    filters = context.weights.constant(Site(Role.DELTA_CONV, layer))[:, 0]
    parts = filters.split([context.spec.sites[site].out_features for site in sites])
    own_parts = [
        part[context.shard.slices[site].outputs] for site, part in zip(sites, parts, strict=True)
    ]
    return torch.cat(own_parts).T
