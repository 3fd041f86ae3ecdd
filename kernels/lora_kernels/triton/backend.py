"""The Triton backend. Dense linears go to cuBLAS, and rows are grouped by expert in plain torch."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lora_kernels.interface import Activation, Backend, Gate, LinearWeights, NormWeights
from lora_kernels.metadata import (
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
from lora_kernels.quantized import Weight, fuse
from lora_kernels.triton import delta_net, elementwise, experts, norms, sampling
from lora_kernels.triton.adapters import lora, variants
from lora_kernels.triton.attention import kv_cache
from lora_kernels.triton.attention.paged import PagedAttention
from lora_kernels.triton.chip import Chip
from lora_kernels.triton.experts import grouped_linear
from lora_kernels.triton.jit import INTERPRETED, require_toolchain
from lora_kernels.triton.quantized.layout import TiledWeight, tile
from lora_kernels.triton.quantized.linear import QuantizedProduct


class TritonBackend(Backend):
    """Launches its kernels on the calling thread's current device and stream."""

    max_segment_len = lora.MAX_SEGMENT_LEN

    def __init__(
        self, device: torch.device, activation_dtype: torch.dtype, chip: Chip | None = None
    ) -> None:
        """`chip` sizes the launches for another GPU than the device's own."""
        if device.type == "cpu" and not INTERPRETED:
            raise RuntimeError(
                "the triton backend needs a GPU; to run it in Triton's interpreter, which is slow, "
                "start the process with TRITON_INTERPRET=1"
            )
        if device.type == "cuda":
            _require_supported_gpu(device)
            require_toolchain()
        super().__init__(device, activation_dtype)
        self.chip = chip or Chip.of(device)
        self._attention = PagedAttention(self.chip)
        self._quantized = QuantizedProduct(self.chip)

    def simplify(self, operation: str) -> str | None:
        if operation == "attend" and not self._attention.is_simple:
            self._attention.is_simple = True
            return "attention splits no context and pipelines no load"
        if operation in ("linear", "grouped_linear") and not self._quantized.is_simple:
            self._quantized.is_simple = True
            return "quantised weights are written out in floating point before each product"
        return None

    def pack(self, parts: Sequence[Weight], bias: Tensor | None = None) -> LinearWeights:
        if all(isinstance(part, Tensor) for part in parts):
            return super().pack(parts, bias)
        device = self.device
        dtype = self.activation_dtype
        fused = fuse(parts)
        packed = [
            part.to(device, dtype, copy=True).contiguous()
            if isinstance(part, Tensor)
            else tile(part, device, dtype)
            for part in fused
        ]
        if bias is not None:
            bias = bias.to(device, dtype, copy=True)
        return LinearWeights(tuple(packed), bias, sum(part.shape[-2] for part in fused))

    def first_outputs(self, linear: LinearWeights, out_features: int) -> LinearWeights:
        (weight,) = linear.parts
        if isinstance(weight, Tensor):
            return super().first_outputs(linear, out_features)
        return LinearWeights((replace(weight, out_features=out_features),), None, out_features)

    def linear(self, x: Tensor, linear: LinearWeights) -> Tensor:
        results = []
        first = 0
        for part in linear.parts:
            end = first + (len(part) if isinstance(part, Tensor) else part.out_features)
            bias = None if linear.bias is None else linear.bias[first:end]
            if isinstance(part, TiledWeight):
                results.append(self._quantized.linear(_contiguous(x), part, bias))
            else:
                results.append(torch.nn.functional.linear(x, part.to(x.dtype), bias))
            first = end
        return _side_by_side(results)

    def add_lora(self, y: Tensor, x: Tensor, projection: Projection, mapping: LoRAMapping) -> None:
        lora.add_lora(_contiguous(y), _contiguous(x), projection, mapping)

    def affine(self, y: Tensor, x: Tensor, projection: Projection, mapping: LoRAMapping) -> None:
        variants.affine(_contiguous(y), _contiguous(x), projection, mapping)

    def paged_linear(self, x: Tensor, pool: Pool, descriptor: int, matrix: PagedMatrix) -> Tensor:
        return variants.paged_linear(_contiguous(x), pool, descriptor, matrix)

    def norm(self, x: Tensor, norm: NormWeights, add: Tensor | None = None) -> Tensor:
        return norms.norm(_contiguous(x), norm, None if add is None else _contiguous(add))

    def norm_heads(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return norms.norm_heads(_contiguous(x), _contiguous(weight), eps)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return elementwise.activate(_contiguous(x), activation)

    def gate(self, x: Tensor, gates: Tensor, function: Gate) -> Tensor:
        return elementwise.gate(_contiguous(x), _contiguous(gates), function)

    def scale(self, x: Tensor, factor: float) -> None:
        elementwise.update(_contiguous(x), "scale", number=factor)

    def softcap(self, x: Tensor, cap: float) -> None:
        elementwise.update(_contiguous(x), "softcap", number=cap)

    def add(self, x: Tensor, other: Tensor) -> None:
        elementwise.update(_contiguous(x), "add", other=_contiguous(other))

    def store_kv(
        self, qkv: Tensor, cos_sin: Tensor | None, layer: AttentionLayer, batch: AttentionMetadata
    ) -> None:
        kv_cache.store_kv(_contiguous(qkv), cos_sin, layer, batch)

    def attend(self, qkv: Tensor, layer: AttentionLayer, batch: AttentionMetadata) -> Tensor:
        return self._attention(_contiguous(qkv), layer, batch)

    def delta_net(
        self, qkv: Tensor, zba: Tensor, layer: DeltaNetLayer, batch: AttentionMetadata
    ) -> Tensor:
        _contiguous(layer.conv_weight)
        return delta_net.delta_net(_contiguous(qkv), _contiguous(zba), layer, batch)

    def route(
        self,
        router_logits: Tensor,
        top_k: int,
        renormalise: bool,
        expert_scales: Tensor | None = None,
    ) -> Routing:
        return experts.route(_contiguous(router_logits), top_k, renormalise, expert_scales)

    def grouped_linear(self, x: Tensor, linear: LinearWeights, experts: Segments) -> Tensor:
        results = []
        for part in linear.parts:
            is_tiled = isinstance(part, TiledWeight)
            product = self._quantized.grouped_linear if is_tiled else grouped_linear
            results.append(product(_contiguous(x), part, experts))
        return _side_by_side(results)

    def combine(self, x: Tensor, weights: Tensor) -> Tensor:
        return experts.combine(_contiguous(x), _contiguous(weights))

    def apply_penalties(self, logits: Tensor, penalties: PenaltyMetadata) -> None:
        sampling.apply_penalties(_contiguous(logits), penalties)

    def truncate(self, probs: Tensor, filters: Filters) -> None:
        sampling.truncate(_contiguous(probs), filters)


def _require_supported_gpu(device: torch.device) -> None:
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        name = torch.cuda.get_device_name(device)
        raise RuntimeError(
            f"{name} is not an NVIDIA GPU of compute capability 8.0 or later; use portable"
        )


def _side_by_side(results: list[Tensor]) -> Tensor:
    return results[0] if len(results) == 1 else torch.cat(results, dim=1)


def _contiguous(x: Tensor) -> Tensor:
    """Return `x`, or refuse it: the kernels take no strides, and would misread it in silence."""
    if not x.is_contiguous():
        raise ValueError(
            f"activations must be contiguous, but {list(x.shape)} has strides {x.stride()}"
        )
    return x
