"""The decoder layers of every supported family."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from lora_kernels.metadata import AttentionLayer, AttentionMetadata, Segments
from lora_serve.checkpoint.spec import MoESpec, Role, RopeSpec, Site
from lora_serve.model.forward_batch import LoRAMetadata
from lora_serve.model.layers.linear import AdaptedLinear, AdaptedNorm, BuildContext


class Decoder:
    """From embeddings to the last hidden state, after the final norm."""

    def __init__(self, parts: BuildContext, max_length: int) -> None:
        spec = parts.shard.spec
        rotary = rotary_table(spec.rope, spec.head_dim, max_length) if spec.rope else None
        rotary = None if rotary is None else rotary.to(parts.backend.device)
        self._collective = parts.tp_group
        self._layers = [
            (
                AdaptedNorm(parts, Site(Role.ATTENTION_NORM, layer)),
                Attention(parts, layer, rotary),
                AdaptedNorm(parts, Site(Role.MLP_NORM, layer)),
                MoE(parts, layer, spec.moe)
                if spec.moe and Site(Role.ROUTER, layer) in parts.shard.site_indices
                else MLP(parts, layer),
            )
            for layer in range(spec.num_layers)
        ]
        self._final_norm = AdaptedNorm(parts, Site(Role.FINAL_NORM))
        has_head_norms = Site(Role.Q_NORM, 0) in parts.shard.site_indices
        self.is_only_kernels = parts.tp_group.tp_size == 1 and not spec.moe and not has_head_norms
        """Whether no torch operation comes between the backend's."""

    def __call__(
        self, residual: Tensor, sequences: AttentionMetadata, adapters: LoRAMetadata
    ) -> Tensor:
        """Each norm first adds the last block's update to `residual`, in place."""
        update = None
        for attention_norm, attention, mlp_norm, mlp in self._layers:
            x = attention_norm(residual, adapters, update)
            update = self._collective.all_reduce(attention(x, sequences, adapters))
            x = mlp_norm(residual, adapters, update)
            update = self._collective.all_reduce(mlp(x, adapters))
        return self._final_norm(residual, adapters, update)


class Attention:
    def __init__(self, parts: BuildContext, layer: int, rotary: Tensor | None) -> None:
        spec, heads, kv_heads = parts.shard.spec, len(parts.shard.heads), len(parts.shard.kv_heads)
        self._backend = parts.backend
        self._rotary = rotary
        self._layer = AttentionLayer(layer, heads, kv_heads, spec.head_dim, spec.windows[layer])
        self._qkv = AdaptedLinear(parts, [Role.Q, Role.K, Role.V], layer)
        self._out = AdaptedLinear(parts, [Role.O], layer)
        self._head_norms = [
            (
                AdaptedNorm(parts, Site(role, layer), count),
                first * spec.head_dim,
                count * spec.head_dim,
            )
            for role, first, count in ((Role.Q_NORM, 0, heads), (Role.K_NORM, heads, kv_heads))
            if Site(role, layer) in parts.shard.site_indices
        ]

    def __call__(self, x: Tensor, sequences: AttentionMetadata, adapters: LoRAMetadata) -> Tensor:
        qkv = self._qkv(x, adapters)
        for norm, start, width in self._head_norms:
            part = qkv[:, start : start + width]
            part.copy_(norm(part.contiguous(), adapters))
        self._backend.store_kv(qkv, self._rotary, self._layer, sequences)
        return self._out(self._backend.attend(qkv, self._layer, sequences), adapters)


class MLP:
    def __init__(self, parts: BuildContext, layer: int) -> None:
        self._backend = parts.backend
        self._activation = parts.shard.spec.activation
        is_gated = self._activation == "swiglu"
        self._up = AdaptedLinear(parts, [Role.GATE, Role.UP] if is_gated else [Role.UP], layer)
        self._down = AdaptedLinear(parts, [Role.DOWN], layer)

    def __call__(self, x: Tensor, adapters: LoRAMetadata) -> Tensor:
        return self._down(self._backend.activate(self._up(x, adapters), self._activation), adapters)


class MoE:
    """Every shard holds a slice of every expert."""

    _SITES_PER_EXPERT = 3

    def __init__(self, parts: BuildContext, layer: int, experts: MoESpec) -> None:
        self._backend = parts.backend
        self._experts = experts
        self._router = AdaptedLinear(parts, [Role.ROUTER], layer)
        self._up = AdaptedLinear(parts, [Role.GATE, Role.UP], layer, experts.num_experts)
        self._down = AdaptedLinear(parts, [Role.DOWN], layer, experts.num_experts)

    def __call__(self, x: Tensor, adapters: LoRAMetadata) -> Tensor:
        backend, count, per_token = self._backend, self._experts.num_experts, self._experts.top_k
        scores = self._router(x, adapters).float()
        best, chosen = scores.topk(per_token)
        shares = (
            best.softmax(-1) if self._experts.renormalise else scores.softmax(-1).gather(1, chosen)
        )

        groups = Segments.group(chosen.flatten(), count, backend.segment_rows)
        expert_sites = self._up.sites | self._down.sites
        if adapters.table and (adapters.low_rank_sites | adapters.affine_sites) & expert_sites:
            table = adapters.table.for_experts(
                chosen, count, self._SITES_PER_EXPERT, backend.segment_rows
            )
            adapters = replace(adapters, table=table)
        copies = x[:, None].expand(-1, per_token, -1).flatten(0, 1).contiguous()
        inner = backend.activate(self._up.grouped(copies, groups, adapters), "swiglu")
        outputs = (
            self._down.grouped(inner, groups, adapters).unflatten(0, chosen.shape)
            * shares[:, :, None]
        )
        # One addition after another, since the order of `Tensor.sum` depends on the batch.
        first, *others = outputs.unbind(1)
        return sum(others, first).to(x.dtype).contiguous()


def rotary_table(rotary: RopeSpec, head_dim: int, length: int) -> Tensor:
    frequencies = 1 / rotary.theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
    if rotary.kind == "linear":
        frequencies = frequencies / rotary.factor
    elif (
        rotary.kind == "llama3"
    ):  # slow waves are stretched, fast ones kept, and those between blended
        turns = rotary.original_length * frequencies / (2 * math.pi)
        band = rotary.high_frequency_factor - rotary.low_frequency_factor
        kept = ((turns - rotary.low_frequency_factor) / band).clamp(0, 1)
        frequencies = (1 - kept) * frequencies / rotary.factor + kept * frequencies
    # In float64, so that a value's bits do not depend on where in the table a vector loop meets it.
    angles = torch.outer(torch.arange(length).float(), frequencies).double()
    return torch.cat([angles.cos(), angles.sin()], dim=1).float()
