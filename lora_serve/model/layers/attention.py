"""Causal self-attention over the paged KV cache."""

from torch import Tensor

from lora_kernels.metadata import AttentionLayer, KVPlace
from lora_serve.checkpoint.spec import Role
from lora_serve.model.build_context import BuildContext
from lora_serve.model.forward_batch import ForwardBatch
from lora_serve.model.layers.linear import AdaptedLinear
from lora_serve.model.layers.norm import QKNorm


class Attention:
    """One layer's attention, for the shard's own heads. The caller sums the shards' results."""

    def __init__(self, context: BuildContext, layer: int) -> None:
        spec = context.spec.layers[layer].mixer
        self.qkv_proj = AdaptedLinear(context, [Role.Q, Role.K, Role.V], layer)
        self.qk_norm = QKNorm(context, layer) if spec.has_qk_norm else None
        self.o_proj = AdaptedLinear(context, [Role.O], layer)
        self._cos_sin = context.cos_sin_cache(spec.rope, spec.head_dim) if spec.rope else None

        heads = context.shard.heads[layer]
        place = context.cache_spec.places[layer]
        group = context.cache_spec.groups[place.group]
        self._layer = AttentionLayer(
            num_heads=len(heads.query),
            num_kv_heads=len(heads.kv),
            head_dim=spec.head_dim,
            scale=spec.scale,
            window=spec.window,
            place=KVPlace(place.group, group.pages_per_block, place.page, place.offset),
        )

    def __call__(self, hidden_states: Tensor, batch: ForwardBatch) -> Tensor:
        qkv = self.qkv_proj(hidden_states, batch)
        if self.qk_norm:
            qkv = self.qk_norm(qkv, batch)
        batch.backend.store_kv(qkv, self._cos_sin, self._layer, batch.attn_metadata)
        attn_output = batch.backend.attend(qkv, self._layer, batch.attn_metadata)
        return self.o_proj(attn_output, batch)
