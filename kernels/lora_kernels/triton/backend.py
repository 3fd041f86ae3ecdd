import torch
from torch import Tensor
from torch.nn import functional

from lora_kernels.interface import Activation, Backend, Linear, Norm
from lora_kernels.metadata import (
    AttentionLayer,
    AttentionMetadata,
    LoRAMapping,
    Projection,
    Segments,
)
from lora_kernels.pool import PagedMatrix, Pool
from lora_kernels.triton import affine, attention, kv, lora, pointwise
from lora_kernels.triton.experts import grouped_linear
from lora_kernels.triton.jit import INTERPRETED, require_toolchain
from lora_kernels.triton.paged_linear import paged_linear


class TritonBackend(Backend):
    """Kernels go to the calling thread's current device and stream."""

    segment_rows = lora.SEGMENT_ROWS

    def __init__(self, device: torch.device, weight_dtype: torch.dtype) -> None:
        if device.type == "cpu" and not INTERPRETED:
            raise RuntimeError(
                "the triton backend needs a GPU; to run it in Triton's interpreter, which is slow, "
                "start the process with TRITON_INTERPRET=1"
            )
        if device.type == "cuda" and (
            torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0)
        ):
            name = torch.cuda.get_device_name(device)
            raise RuntimeError(
                f"{name} is not an NVIDIA GPU of compute capability 8.0 or later; use portable"
            )
        if device.type == "cuda":
            require_toolchain()
        super().__init__(device, weight_dtype)

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        return functional.linear(x, linear.weight.to(x.dtype), linear.bias)

    def grouped_linear(self, x: Tensor, linear: Linear, experts: Segments) -> Tensor:
        return grouped_linear(_dense(x), linear, experts)

    def add_lora(self, y: Tensor, x: Tensor, projection: Projection, table: LoRAMapping) -> None:
        lora.add_lora(_dense(y), _dense(x), projection, table)

    def affine(self, y: Tensor, x: Tensor, projection: Projection, table: LoRAMapping) -> None:
        affine.affine(_dense(y), _dense(x), projection, table)

    def paged_linear(self, x: Tensor, pool: Pool, descriptor: int, matrix: PagedMatrix) -> Tensor:
        return paged_linear(_dense(x), pool, descriptor, matrix)

    def norm(self, x: Tensor, norm: Norm, add: Tensor | None = None) -> Tensor:
        return pointwise.norm(_dense(x), norm, None if add is None else _dense(add))

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return pointwise.activate(_dense(x), activation)

    def store_kv(
        self, qkv: Tensor, rotary: Tensor | None, layer: AttentionLayer, batch: AttentionMetadata
    ) -> None:
        kv.store_kv(_dense(qkv), rotary, layer, batch)

    def attend(self, qkv: Tensor, layer: AttentionLayer, batch: AttentionMetadata) -> Tensor:
        return attention.attend(_dense(qkv), layer, batch)


def _dense(x: Tensor) -> Tensor:
    """The kernels take no strides, and would misread a view in silence."""
    if not x.is_contiguous():
        raise ValueError(
            f"activations must be contiguous, but {list(x.shape)} has strides {x.stride()}"
        )
    return x
