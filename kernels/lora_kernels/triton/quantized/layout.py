"""How a quantised weight lies on the GPU.

An output's inputs are cut into *blocks* of 32 halfwords, and all the outputs' halfwords of one
block lie together. A block has a *plane* of 32 consecutive inputs for each code in a halfword:
input 32 * p + i of the block is field p of halfword i. So one shift and one mask turn a register
into two neighbouring weights, just as tensor cores take them, and no value moves between threads.

Scales and zeros keep their types. Consecutive groups of an output share a 32-bit word, since
that is the least which the GPU can copy ahead of its use.
"""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from lora_kernels.pool import ceil_div
from lora_kernels.quantized import QuantizedWeight, pack_nibbles
from lora_kernels.triton.quantized import ptx

PLANE_LEN = 32
OUTPUT_ALIGNMENT = 8
ONE_GROUP = 2**28
"""The group size of every weight with one scale for each output, so that all share a kernel."""
_WEIGHTS_AT_ONCE = 2**26
"""So many are rearranged at a time, which bounds the memory that loading needs."""


@dataclass(frozen=True)
class Kind:
    """What the codes mean, as the one constant for which the kernels are compiled."""

    bits: Literal[4, 8]
    group_size: int
    zero: int
    """Of every group, unless the weight has zeros of its own."""
    is_float8: bool
    table: tuple[float, ...] | None
    unpackers: tuple[str, ...] | None
    """The PTX that makes each plane's values, if there is any for this kind."""
    num_planes: int
    is_padded: bool
    """Whether the last block reaches past the inputs."""

    @property
    def has_whole_planes(self) -> bool:
        """Whether each plane lies in one group. If not, each weight's scale is loaded for it."""
        return self.group_size % PLANE_LEN == 0


@dataclass(frozen=True, eq=False)
class TiledWeight:
    """A quantised linear, or a stack of them. A lone one is a stack of one."""

    codes: Tensor
    """int16 [stack, blocks, padded outputs, 32]"""
    scales: Tensor
    """[stack, words, padded outputs, groups in a word]"""
    zeros: Tensor | None
    """uint8 [stack, words, padded outputs, 4]"""
    kind: Kind
    in_features: int
    out_features: int

    @property
    def nbytes(self) -> int:
        tensors = self.codes, self.scales, self.zeros
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)

    def without_ptx(self) -> "TiledWeight":
        return replace(self, kind=replace(self.kind, unpackers=None))

    def untile(self, outputs: slice) -> QuantizedWeight:
        """Return some outputs in the common form, as a stack."""
        kind = self.kind
        outputs = slice(*outputs.indices(self.out_features))
        shifts = torch.arange(0, 16, kind.bits, dtype=torch.int16, device=self.codes.device)
        fields = (self.codes[:, :, outputs, None] >> shifts[:, None]) & (2**kind.bits - 1)
        codes = fields.byte().transpose(1, 2).flatten(2)[..., : self.in_features]
        if kind.bits == 4:
            codes = pack_nibbles(codes)
        if kind.is_float8:
            codes = codes.view(torch.float8_e4m3fn)

        def by_output(words: Tensor) -> Tensor:
            num_groups = ceil_div(self.in_features, kind.group_size)
            return words[:, :, outputs].transpose(1, 2).flatten(2)[..., :num_groups]

        zeros = kind.zero if self.zeros is None else by_output(self.zeros)
        table = None if kind.table is None else torch.tensor(kind.table, device=codes.device)
        scales = by_output(self.scales)
        return QuantizedWeight(codes, kind.bits, scales, kind.group_size, zeros, table)


def tile(weight: QuantizedWeight, device: torch.device, dtype: torch.dtype) -> TiledWeight:
    """Copy a weight to the device, for products with activations of `dtype`."""
    kind = _kind_of(weight, dtype)
    *stack, out_features, in_features = weight.shape
    stack_len = stack[0] if stack else 1
    block_len = kind.num_planes * PLANE_LEN
    num_blocks = ceil_div(in_features, block_len)
    num_groups = ceil_div(num_blocks * block_len, kind.group_size)
    num_padded = ceil_div(out_features, OUTPUT_ALIGNMENT) * OUTPUT_ALIGNMENT

    shape = stack_len, num_blocks, num_padded, PLANE_LEN
    codes = torch.zeros(shape, dtype=torch.int16, device=device)
    outputs_at_once = ceil_div(_WEIGHTS_AT_ONCE, stack_len * in_features)
    for first in range(0, out_features, outputs_at_once):
        outputs = slice(first, min(first + outputs_at_once, out_features))
        codes[:, :, outputs] = _halfwords(weight.rows(outputs).to(device), num_blocks)

    def in_words(per_group: Tensor) -> Tensor:
        groups_per_word = 4 // per_group.element_size()
        num_words = ceil_div(num_groups, groups_per_word)
        extra_groups = num_words * groups_per_word - per_group.shape[-1]
        padded = pad(per_group.to(device), (0, extra_groups, 0, num_padded - out_features))
        words = padded.reshape(stack_len, num_padded, num_words, groups_per_word)
        return words.transpose(1, 2).contiguous()

    zeros = in_words(weight.zeros) if isinstance(weight.zeros, Tensor) else None
    return TiledWeight(codes, in_words(weight.scales), zeros, kind, in_features, out_features)


def _kind_of(weight: QuantizedWeight, dtype: torch.dtype) -> Kind:
    zero = 0 if isinstance(weight.zeros, Tensor) else weight.zeros
    table = None if weight.table is None else tuple(weight.table.tolist())
    num_planes = 16 // weight.bits
    has_ptx = weight.bits == 4 and dtype.itemsize == 2
    return Kind(
        bits=weight.bits,
        group_size=weight.group_size if weight.group_size < weight.in_features else ONE_GROUP,
        zero=128 if weight.codes.dtype == torch.int8 else zero,
        is_float8=weight.codes.dtype == torch.float8_e4m3fn,
        table=table,
        unpackers=ptx.unpackers(table, dtype) if has_ptx else None,
        num_planes=num_planes,
        is_padded=weight.in_features % (num_planes * PLANE_LEN) != 0,
    )


def _halfwords(weight: QuantizedWeight, num_blocks: int) -> Tensor:
    """Return a weight's codes as [stack, blocks, outputs, 32]. Signed ones get a zero of 128."""
    codes = weight.unpack().view(torch.uint8)
    if weight.codes.dtype == torch.int8:
        codes = codes ^ 128
    num_planes = 16 // weight.bits
    padded = pad(codes, (0, num_blocks * num_planes * PLANE_LEN - weight.in_features))
    planes = padded.reshape(-1, weight.shape[-2], num_blocks, num_planes, PLANE_LEN)
    fields = planes.permute(0, 2, 1, 4, 3)
    two_bytes = pack_nibbles(fields) if weight.bits == 4 else fields
    return two_bytes.contiguous().view(torch.int16)[..., 0]
