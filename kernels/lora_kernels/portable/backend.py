import torch
from torch import Tensor
from torch.nn import functional

from lora_kernels.interface import Activation, Backend, Linear, Norm
from lora_kernels.metadata import (
    COUNT,
    KEY,
    START,
    AttentionLayer,
    AttentionMetadata,
    LoRAMapping,
    Projection,
    Segments,
)
from lora_kernels.pool import TILE_ROWS, PagedMatrix, Pool, ceil_div
from lora_kernels.portable import attention, lora


class PortableBackend(Backend):
    segment_rows = 64

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        return functional.linear(x, linear.weight.to(x.dtype), linear.bias)

    def grouped_linear(self, x: Tensor, linear: Linear, experts: Segments) -> Tensor:
        spans, places = experts.spans, torch.arange(len(x), device=x.device)[:, None]
        inside = (places >= spans[:, START]) & (places < spans[:, START] + spans[:, COUNT])
        row_experts = torch.empty_like(experts.rows)
        row_experts[experts.rows] = (inside * spans[:, KEY]).sum(dim=1).int()
        y = x.new_zeros(len(x), linear.outputs)
        for expert, weight in enumerate(linear.weight):
            y = torch.where(row_experts[:, None] == expert, x @ weight.to(x.dtype).T, y)
        return y

    def add_lora(self, y: Tensor, x: Tensor, projection: Projection, table: LoRAMapping) -> None:
        for site, part in enumerate(y.split(list(projection.widths), dim=1), projection.first_site):
            part += lora.masked_product(x, site, part.shape[1], table)

    def affine(self, y: Tensor, x: Tensor, projection: Projection, table: LoRAMapping) -> None:
        parts = zip(*(t.split(list(projection.widths), dim=1) for t in (y, x)), strict=True)
        for site, (target, source) in enumerate(parts, projection.first_site):
            target.copy_(lora.masked_affine(target, source, site, table))

    def paged_linear(self, x: Tensor, pool: Pool, descriptor: int, matrix: PagedMatrix) -> Tensor:
        page, first, rows = (
            torch.full((1,), n, device=x.device) for n in (descriptor, *matrix[:2])
        )
        weight = lora.read_matrices(
            pool, page, first, rows, ceil_div(matrix.num_rows, TILE_ROWS), matrix.num_columns
        )
        return x @ weight[0, : matrix.num_rows].to(x.dtype).T

    def norm(self, x: Tensor, norm: Norm, add: Tensor | None = None) -> Tensor:
        if add is not None:
            x += add
        if norm.centred:
            return functional.layer_norm(x, x.shape[1:], norm.weight, norm.bias, norm.epsilon)
        y = functional.rms_norm(x, x.shape[1:], norm.weight, norm.epsilon)
        return y if norm.bias is None else y + norm.bias

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        if activation == "gelu_tanh":
            return functional.gelu(x, approximate="tanh")
        gate, up = x.chunk(2, dim=1)
        return functional.silu(gate) * up

    def store_kv(
        self, qkv: Tensor, rotary: Tensor | None, layer: AttentionLayer, batch: AttentionMetadata
    ) -> None:
        attention.store_kv(qkv, rotary, layer, batch)

    def attend(self, qkv: Tensor, layer: AttentionLayer, batch: AttentionMetadata) -> Tensor:
        return attention.attend(qkv, layer, batch)
