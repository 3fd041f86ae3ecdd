"""The portable backend. It is slow, and is the reference against which Triton's is checked."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from lora_kernels.interface import (
    Activation,
    Backend,
    Gate,
    LinearWeights,
    NormWeights,
    dense_weight,
)
from lora_kernels.metadata import (
    COUNT,
    KEY,
    START,
    AttentionLayer,
    AttentionMetadata,
    DeltaNetLayer,
    Filters,
    LoRAMapping,
    PenaltyMetadata,
    Projection,
    Routing,
    Segments,
)
from lora_kernels.pool import PagedMatrix, Pool
from lora_kernels.portable import attention, delta_net, lora, sampling

_GATES: dict[Gate, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


class PortableBackend(Backend):
    """Runs on any device that torch supports."""

    max_segment_len = 64

    def add_lora(self, y: Tensor, x: Tensor, projection: Projection, mapping: LoRAMapping) -> None:
        for site, columns in _site_columns(projection):
            y[:, columns] += lora.masked_product(x, site, columns.stop - columns.start, mapping)

    def affine(self, y: Tensor, x: Tensor, projection: Projection, mapping: LoRAMapping) -> None:
        for site, columns in _site_columns(projection):
            y[:, columns] = lora.masked_affine(y[:, columns], x[:, columns], site, mapping)

    def paged_linear(self, x: Tensor, pool: Pool, descriptor: int, matrix: PagedMatrix) -> Tensor:
        return x @ lora.read_matrix(pool, descriptor, matrix).to(x.dtype).T

    def norm(self, x: Tensor, norm: NormWeights, add: Tensor | None = None) -> Tensor:
        if add is not None:
            x += add
        if norm.subtracts_mean:
            y = functional.layer_norm(x.float(), x.shape[1:], norm.weight, norm.bias, norm.eps)
            return y.to(x.dtype)
        y = functional.rms_norm(x.float(), x.shape[1:], norm.weight, norm.eps)
        return (y if norm.bias is None else y + norm.bias).to(x.dtype)

    def norm_heads(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        num_heads, head_dim = weight.shape
        y = x.clone()
        heads = y.view(len(y), -1, head_dim)[:, :num_heads]
        heads.copy_(functional.rms_norm(heads.float(), (head_dim,), eps=eps) * weight)
        return y

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        if activation == "gelu_tanh":
            return _GATES["gelu_tanh"](x)
        gates, up = x.chunk(2, dim=1)
        return _GATES["silu" if activation == "swiglu" else "gelu_tanh"](gates) * up

    def gate(self, x: Tensor, gates: Tensor, function: Gate) -> Tensor:
        return (x * _GATES[function](gates[:, : x.shape[1]].float())).to(x.dtype)

    def scale(self, x: Tensor, factor: float) -> None:
        x *= factor

    def softcap(self, x: Tensor, cap: float) -> None:
        x.div_(cap).tanh_().mul_(cap)

    def add(self, x: Tensor, other: Tensor) -> None:
        x += other

    def store_kv(
        self, qkv: Tensor, cos_sin: Tensor | None, layer: AttentionLayer, batch: AttentionMetadata
    ) -> None:
        attention.store_kv(qkv, cos_sin, layer, batch)

    def attend(self, qkv: Tensor, layer: AttentionLayer, batch: AttentionMetadata) -> Tensor:
        return attention.attend(qkv, layer, batch)

    def delta_net(
        self, qkv: Tensor, zba: Tensor, layer: DeltaNetLayer, batch: AttentionMetadata
    ) -> Tensor:
        return delta_net.delta_net(qkv, zba, layer, batch)

    def route(
        self,
        router_logits: Tensor,
        top_k: int,
        renormalise: bool,
        expert_scales: Tensor | None = None,
    ) -> Routing:
        logits = router_logits.float()
        # `topk` would leave the order of equal logits open.
        expert_ids = logits.argsort(dim=1, descending=True, stable=True)[:, :top_k]
        if renormalise:
            weights = logits.gather(1, expert_ids).softmax(dim=1)
        else:
            weights = logits.softmax(dim=1).gather(1, expert_ids)
        if expert_scales is not None:
            weights = weights * expert_scales[expert_ids]
        return Routing(expert_ids.int().contiguous(), weights)

    def grouped_linear(self, x: Tensor, linear: LinearWeights, experts: Segments) -> Tensor:
        spans = experts.spans
        places = torch.arange(len(x), device=x.device)[:, None]
        is_inside = (places >= spans[:, START]) & (places < spans[:, START] + spans[:, COUNT])
        row_experts = torch.empty_like(experts.rows)
        row_experts[experts.rows] = (is_inside * spans[:, KEY]).sum(dim=1).int()

        y = x.new_zeros(len(x), linear.out_features)
        for expert, weight in enumerate(dense_weight(linear, x.dtype)):
            y = torch.where(row_experts[:, None] == expert, x @ weight.T, y)
        return y

    def combine(self, x: Tensor, weights: Tensor) -> Tensor:
        terms = x.unflatten(0, weights.shape) * weights[:, :, None]
        # One addition after another, since the order of `Tensor.sum` depends on the batch.
        first, *others = terms.unbind(1)
        return sum(others, first).to(x.dtype).contiguous()

    def apply_penalties(self, logits: Tensor, penalties: PenaltyMetadata) -> None:
        sampling.apply_penalties(logits, penalties)

    def truncate(self, probs: Tensor, filters: Filters) -> None:
        sampling.truncate(probs, filters)


def _site_columns(projection: Projection) -> list[tuple[int, slice]]:
    """List each of a projection's sites with its columns of the output."""
    sites = []
    start = 0
    for site, width in enumerate(projection.widths, projection.first_site):
        sites.append((site, slice(start, start + width)))
        start += width
    return sites
