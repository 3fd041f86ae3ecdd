"""Rounds floating-point weights to the codes of `--quantization`."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from lora_kernels.quantized import QuantizedWeight, fuse, pack_nibbles

INT_GROUP_SIZE = 32
NF4_BLOCK_SIZE = 64
NF4_TABLE = torch.tensor(
    [
        *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ]
)
"""The quantiles of a normal distribution that QLoRA (Dettmers et al., 2023) defines."""

_STRETCHES = (0.0, -0.6, 0.5)
"""How many steps beyond the lowest code a group's largest weight is tried at."""
_CHUNK_ELEMENTS = 2**18
"""So many weights are rounded at once, and stay in the cache through all the passes."""

Rounder = Callable[[Tensor], QuantizedWeight]


def quantize(weight: Tensor, rounder: Rounder) -> QuantizedWeight:
    """Round [out_features, in_features], a few rows at a time, each chunk of whole NF4 blocks."""
    blocks_of_rows = max(1, _CHUNK_ELEMENTS // (NF4_BLOCK_SIZE * weight.shape[1]))
    chunks = weight.split(blocks_of_rows * NF4_BLOCK_SIZE)
    (whole,) = fuse([rounder(chunk) for chunk in chunks])
    assert isinstance(whole, QuantizedWeight)
    return whole


def _round_to_integers(weight: Tensor, bits: int) -> QuantizedWeight:
    """Round each group to multiples of a float16 scale, the best of a few by squared error.

    The scale's sign puts the largest weight on the negative side, which has one code more.
    """
    out_features, in_features = weight.shape
    padded = pad(weight.float(), (0, -in_features % INT_GROUP_SIZE))
    groups = padded.reshape(-1, INT_GROUP_SIZE)
    lowest = -(2 ** (bits - 1))
    least, most = groups.amin(dim=1), groups.amax(dim=1)
    largest = torch.where(most > -least, most, least)

    def codes_at(scales: Tensor) -> Tensor:
        inverses = scales.reciprocal().nan_to_num(nan=torch.nan, posinf=0, neginf=0)
        return (groups * inverses[:, None]).round_().clamp_(lowest, -lowest - 1)

    best_scales = best_errors = torch.full_like(largest, torch.inf)
    for stretch in _STRETCHES:
        codes = codes_at(largest / (lowest - stretch))
        fitted = (codes * groups).sum(dim=1) / codes.square().sum(dim=1).clamp(min=1)
        scales = fitted.half().float()
        errors = codes.mul_(scales[:, None]).sub_(groups).square_().sum(dim=1)
        best_scales = torch.where(errors < best_errors, scales, best_scales)
        best_errors = torch.minimum(errors, best_errors)

    codes = codes_at(best_scales).to(torch.int8).view(out_features, -1)[:, :in_features]
    scales = best_scales.half().view(out_features, -1)
    if bits == 8:
        return QuantizedWeight(codes, 8, scales, INT_GROUP_SIZE)
    nibbles = pack_nibbles((codes - lowest).view(torch.uint8))
    return QuantizedWeight(nibbles, 4, scales, INT_GROUP_SIZE, zeros=-lowest)


round_to_int8 = partial(_round_to_integers, bits=8)
round_to_int4 = partial(_round_to_integers, bits=4)


def round_to_nf4(weight: Tensor) -> QuantizedWeight:
    """Give the codes and scales that bitsandbytes does, whose blocks run on from row to row."""
    out_features, in_features = weight.shape
    flat = weight.float().flatten()
    blocks = pad(flat, (0, -len(flat) % NF4_BLOCK_SIZE)).view(-1, NF4_BLOCK_SIZE)
    absmax = blocks.abs().amax(dim=1)
    scaled = blocks * absmax.clamp(min=1e-38).reciprocal()[:, None]
    codes = torch.zeros(blocks.shape, dtype=torch.uint8)
    # Fifteen vectorised comparisons are faster than `bucketize`'s search.
    for midpoint in (NF4_TABLE[:-1] + NF4_TABLE[1:]) / 2:
        codes += (scaled > midpoint).view(torch.uint8)
    nibbles = pack_nibbles(codes.flatten()[: len(flat)].view(weight.shape))

    group_size = math.gcd(in_features, NF4_BLOCK_SIZE)
    per_group = absmax.repeat_interleave(NF4_BLOCK_SIZE // group_size)[: len(flat) // group_size]
    scales = per_group.view(out_features, -1).to(weight.dtype)  # Each is one of the weights.
    return QuantizedWeight(nibbles, 4, scales, group_size, table=NF4_TABLE)
