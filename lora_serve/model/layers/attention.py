"""Causal self-attention over the paged KV cache."""

from torch import Tensor

from lora_kernels.metadata import AttentionLayer, KVPlace
from lora_serve.checkpoint.layer_spec import AttentionSpec
from lora_serve.checkpoint.spec import Role, Site
from lora_serve.engine.cache.spec import Place
from lora_serve.model.build_context import BuildContext
from lora_serve.model.forward_batch import ForwardBatch
from lora_serve.model.layers.linear import AdaptedLinear
from lora_serve.model.layers.norm import HeadNorms


class Attention:
    """One layer's attention, for the shard's own heads. The caller sums the shards' results."""

    def __init__(self, context: BuildContext, layer: int, spec: AttentionSpec) -> None:
        heads = context.shard.heads[layer]
        shares_kv = spec.kv_source_layer is not None
        roles = [Role.Q] if shares_kv else [Role.Q, Role.K, Role.V]
        self.qkv_proj = AdaptedLinear(context, roles, layer)
        self.head_norms = _head_norms(context, layer, spec) if spec.has_qk_norm else None
        self.gate_proj = None
        if spec.has_output_gate:
            self.gate_proj = AdaptedLinear(context, [Role.ATTENTION_GATE], layer)
        self.o_proj = AdaptedLinear(context, [Role.O], layer)
        self._cos_sin = context.cos_sin_cache(spec.rope, spec.head_dim) if spec.rope else None

        place = context.cache_spec.places[layer]
        assert isinstance(place, Place)
        group = context.cache_spec.groups[place.group]
        self._layer = AttentionLayer(
            num_heads=len(heads.query),
            num_kv_heads=len(heads.kv),
            head_dim=spec.head_dim,
            scale=spec.scale,
            window=spec.window,
            place=KVPlace(place.group, group.pages_per_block, place.page, place.offset),
            softcap=spec.softcap,
            shares_kv=shares_kv,
        )

    def __call__(self, hidden_states: Tensor, batch: ForwardBatch) -> Tensor:
        backend = batch.backend
        qkv = self.qkv_proj(hidden_states, batch)
        if self.head_norms:
            qkv = self.head_norms(qkv, batch.lora, backend)
        backend.store_kv(qkv, self._cos_sin, self._layer, batch.attn_metadata)
        attn_output = backend.attend(qkv, self._layer, batch.attn_metadata)
        if self.gate_proj:
            attn_output = backend.gate(attn_output, self.gate_proj(hidden_states, batch), "sigmoid")
        return self.o_proj(attn_output, batch)


def _head_norms(context: BuildContext, layer: int, spec: AttentionSpec) -> HeadNorms:
    if spec.kv_source_layer is not None:
        return HeadNorms(context, [Site(Role.Q_NORM, layer)])
    num_v_heads = len(context.shard.heads[layer].kv) if spec.has_v_norm else 0
    return HeadNorms(context, [Site(Role.Q_NORM, layer), Site(Role.K_NORM, layer)], num_v_heads)
