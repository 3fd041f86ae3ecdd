"""The one form that every quantised weight takes, whichever file format it came from."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from lora_kernels.pool import ceil_div

INPUT_ALIGNMENT = 8
"""The products need the number of inputs, and the group size, to be a multiple of this."""


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """w[output, input] = (value of its code - zeros[output, group]) * scales[output, group]

    The group is `input // group_size`, and the last one may be short. The tensors of a stack of
    experts have one more axis in front, and share the table.
    """

    codes: Tensor
    """With 8 bits, [out_features, in_features] of int8, uint8 or float8_e4m3fn, each its own value.

    With 4 bits, uint8 [out_features, in_features / 2]. The even input is in the low nibble.
    """
    bits: Literal[4, 8]
    scales: Tensor
    """[out_features, num_groups] of float32, float16 or bfloat16."""
    group_size: int
    zeros: Tensor | int = 0
    """uint8 in the shape of `scales`, or one number for all. Only unsigned codes have any."""
    table: Tensor | None = None
    """The float32 values of the 4-bit codes, if those are not 0 to 15. It rules out zeros."""

    def __post_init__(self) -> None:
        shape = (*self.codes.shape[:-1], ceil_div(self.in_features, self.group_size))
        for name, tensor in (("scales", self.scales), ("zeros", self.zeros)):
            if isinstance(tensor, Tensor) and tensor.shape != shape:
                raise ValueError(f"{name} have shape {list(tensor.shape)}, not {list(shape)}")

    @property
    def in_features(self) -> int:
        return self.codes.shape[-1] * 8 // self.bits

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.codes.shape[:-1], self.in_features))

    @property
    def nbytes(self) -> int:
        zero_bytes = self.zeros.nbytes if isinstance(self.zeros, Tensor) else 0
        return self.codes.nbytes + self.scales.nbytes + zero_bytes

    def unpack(self) -> Tensor:
        """Return the codes, with an element for each weight."""
        if self.bits == 8:
            return self.codes
        return torch.stack([self.codes & 15, self.codes >> 4], dim=-1).flatten(-2)

    def dequantize(self) -> Tensor:
        """Return the weights in float32."""
        codes = self.unpack()
        values = codes.float() if self.table is None else self.table[codes.int()]
        values -= self._per_input(self.zeros) if isinstance(self.zeros, Tensor) else self.zeros
        return values.mul_(self._per_input(self.scales))

    def rows(self, outputs: slice | Tensor) -> "QuantizedWeight":
        """Return some outputs, given as a slice or by their indices."""
        return self._map(lambda tensor: tensor[..., outputs, :])

    def columns(self, inputs: slice) -> "QuantizedWeight":
        """Return a range of inputs. If it starts inside a group, the groups get smaller."""
        start, stop, _ = inputs.indices(self.in_features)
        if start * self.bits % 8 or stop * self.bits % 8:
            raise ValueError(f"the inputs {start} to {stop} split a byte")
        codes = self.codes[..., start * self.bits // 8 : stop * self.bits // 8]
        is_one_group = start // self.group_size == (stop - 1) // self.group_size
        group_size = stop - start if is_one_group else math.gcd(self.group_size, start)
        return self._with_groups(codes, range(start, stop, group_size))

    def to(self, device: torch.device, copy: bool = False) -> "QuantizedWeight":
        table = None if self.table is None else self.table.to(device, copy=copy)
        return replace(self._map(lambda tensor: tensor.to(device, copy=copy)), table=table)

    def contiguous(self) -> "QuantizedWeight":
        return self._map(Tensor.contiguous)

    def is_like(self, other: "Weight") -> bool:
        """Say whether one tensor of codes and one of scales could hold both weights."""
        if not isinstance(other, QuantizedWeight) or self._kind() != other._kind():
            return False
        return self.table is None or other.table is None or torch.equal(self.table, other.table)

    def _kind(self) -> tuple[object, ...]:
        zeros = None if isinstance(self.zeros, Tensor) else self.zeros
        dtypes = self.codes.dtype, self.scales.dtype
        return self.bits, self.group_size, zeros, self.table is None, dtypes

    def _per_input(self, per_group: Tensor) -> Tensor:
        group_size = min(self.group_size, self.in_features)
        return per_group.repeat_interleave(group_size, dim=-1)[..., : self.in_features]

    def _with_groups(self, codes: Tensor, first_inputs: range) -> "QuantizedWeight":
        """Give `codes` the scales and zeros that the present weight has at `first_inputs`."""
        if first_inputs.step == self.group_size and first_inputs.start % self.group_size == 0:
            first = first_inputs.start // self.group_size
            groups: slice | list[int] = slice(first, first + len(first_inputs))
        else:
            groups = [first_input // self.group_size for first_input in first_inputs]
        scales = self.scales[..., groups]
        zeros = self.zeros[..., groups] if isinstance(self.zeros, Tensor) else self.zeros
        return replace(self, codes=codes, scales=scales, zeros=zeros, group_size=first_inputs.step)

    def _map(self, function: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        zeros = function(self.zeros) if isinstance(self.zeros, Tensor) else self.zeros
        return replace(self, codes=function(self.codes), scales=function(self.scales), zeros=zeros)


Weight = Tensor | QuantizedWeight


def pack_nibbles(codes: Tensor) -> Tensor:
    """Put 4-bit codes two to a byte, as `QuantizedWeight.codes` has them."""
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def dense(weight: Weight) -> Tensor:
    """Return a weight as floating-point numbers."""
    return weight if isinstance(weight, Tensor) else weight.dequantize()


def take_rows(weight: Weight, outputs: slice | Tensor) -> Weight:
    """Return some outputs of a weight."""
    return weight[..., outputs, :] if isinstance(weight, Tensor) else weight.rows(outputs)


def stack_experts(experts: Sequence[Weight]) -> Weight:
    """Stack the weights of a layer's experts. If they differ in kind, the stack is dense."""
    if all(_are_alike(experts[0], expert) for expert in experts):
        return _join(experts, torch.stack)
    return torch.stack([dense(expert).float() for expert in experts])


def fuse(parts: Sequence[Weight]) -> list[Weight]:
    """Join the neighbours that are of one kind into one weight each, outputs side by side.

    A part whose inputs or groups are not aligned for the products becomes dense.
    """
    runs: list[list[Weight]] = []
    for part in map(_aligned_or_dense, parts):
        if runs and _are_alike(runs[-1][0], part):
            runs[-1].append(part)
        else:
            runs.append([part])
    return [run[0] if len(run) == 1 else _join(run, partial(torch.cat, dim=-2)) for run in runs]


def _aligned_or_dense(weight: Weight) -> Weight:
    if isinstance(weight, Tensor):
        return weight
    if weight.in_features % INPUT_ALIGNMENT or weight.group_size % INPUT_ALIGNMENT:
        return weight.dequantize()
    return weight


def _are_alike(first: Weight, second: Weight) -> bool:
    return isinstance(second, Tensor) if isinstance(first, Tensor) else first.is_like(second)


def _join(alike: Sequence[Weight], join: Callable[[list[Tensor]], Tensor]) -> Weight:
    """Apply `join` to dense weights, or to the codes, scales and zeros of quantised ones."""
    quantized = [weight for weight in alike if isinstance(weight, QuantizedWeight)]
    if not quantized:
        return join([dense(weight) for weight in alike])
    zeros = [weight.zeros for weight in quantized if isinstance(weight.zeros, Tensor)]
    return replace(
        quantized[0],
        codes=join([weight.codes for weight in quantized]),
        scales=join([weight.scales for weight in quantized]),
        zeros=join(zeros) if zeros else quantized[0].zeros,
    )
