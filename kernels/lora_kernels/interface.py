"""The operations that a decoder needs. Each docstring is its formula."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from lora_kernels.metadata import (
    AttentionLayer,
    AttentionMetadata,
    LoRAMapping,
    Projection,
    Segments,
)
from lora_kernels.pool import PagedMatrix, Pool

Activation = Literal["swiglu", "gelu_tanh"]


@dataclass(frozen=True)
class Linear:
    """A base weight, or a stack of experts' weights, in the layout of the backend that packed it."""

    weight: Tensor
    bias: Tensor | None
    outputs: int


@dataclass(frozen=True)
class Norm:
    """Weight and bias are in the backend's `dtype`."""

    weight: Tensor
    bias: Tensor | None
    epsilon: float
    centred: bool


class Backend(ABC):
    """Activations are contiguous [rows, features] tensors in `dtype`. No operation waits for the device."""

    segment_rows: ClassVar[int]
    """The most rows in a segment."""

    def __init__(self, device: torch.device, weight_dtype: torch.dtype) -> None:
        self.device = device
        self.weight_dtype = weight_dtype
        self.dtype = torch.float32 if device.type == "cpu" else weight_dtype
        """Of activations and KV."""

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        """Copy `weight` [outputs, inputs] or [experts, outputs, inputs] to the device."""
        data = weight.to(
            self.device, self.weight_dtype, memory_format=torch.contiguous_format, copy=True
        )
        return Linear(
            data, None if bias is None else bias.to(self.device, self.dtype), weight.shape[-2]
        )

    def first_outputs(self, linear: Linear, count: int) -> Linear:
        """A view of a linear that has no bias."""
        return Linear(linear.weight[:count], None, count)

    @abstractmethod
    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        """x @ weight.T + bias"""

    @abstractmethod
    def grouped_linear(self, x: Tensor, linear: Linear, experts: Segments) -> Tensor:
        """y[row] = x[row] @ weight[key].T, for segments that cover every row."""

    @abstractmethod
    def add_lora(self, y: Tensor, x: Tensor, projection: Projection, table: LoRAMapping) -> None:
        """y[row, site's columns] += scale * x[row] @ A.T @ B.T, wherever the row's entry has factors."""

    @abstractmethod
    def affine(self, y: Tensor, x: Tensor, projection: Projection, table: LoRAMapping) -> None:
        """y[row, site's columns] = gain * x[row, the same] + bias, wherever the row's entry has them.

        `x` may be `y`.
        """

    @abstractmethod
    def paged_linear(self, x: Tensor, pool: Pool, descriptor: int, matrix: PagedMatrix) -> Tensor:
        """x @ matrix.T, for a matrix of one adapter."""

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm, add: Tensor | None = None) -> Tensor:
        """First x += add, in place. Then c / sqrt(mean(c * c) + epsilon) * weight + bias.

        c is x - mean(x) if the norm is centred, and otherwise x.
        """

    @abstractmethod
    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        """swiglu: silu(left half) * right half. gelu_tanh: GELU, in its tanh approximation."""

    @abstractmethod
    def store_kv(
        self, qkv: Tensor, rotary: Tensor | None, layer: AttentionLayer, batch: AttentionMetadata
    ) -> None:
        """Rotate q in place, and write v and the rotated k to their pages.

        `qkv` is [rows, (heads + 2 * kv_heads) * head_dim]. `rotary` is float32 [positions, head_dim]:
        cosines, then sines, of the angles between a head's first half and its second.
        """

    @abstractmethod
    def attend(self, qkv: Tensor, layer: AttentionLayer, batch: AttentionMetadata) -> Tensor:
        """softmax(q @ k.T / sqrt(head_dim)) @ v over the stored positions p - window < i <= p.

        Returns [rows, heads * head_dim]. Slots past a sequence's last position may hold anything.
        """

    def argmax(self, x: Tensor) -> Tensor:
        """The first largest column of each row, or the first NaN."""
        return x.argmax(dim=-1)

    def sort_descending(self, x: Tensor) -> Tensor:
        """Each row's values, largest first."""
        return x.sort(dim=-1, descending=True).values


class Recording(ABC):
    """A backend that can replay its own launches."""

    @abstractmethod
    def capture(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Record the kernels that `work` launches, which must be all that it does to tensors.

        Recordings share memory, so a result lasts until the next replay.
        """
