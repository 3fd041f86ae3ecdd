"""Rounds floating-point weights to the codes of `--quantization`.

It is written in NumPy, with a thread for each chunk. torch would start and join its own threads for
every small operation, which takes many times as long when other processes want the cores.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lora_kernels.quantized import QuantizedWeight, pack_nibbles

INT_GROUP_SIZE = 32
NF4_BLOCK_SIZE = 64
NF4_TABLE = torch.tensor(
    [
        *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ]
)
"""The quantiles of a normal distribution that QLoRA (Dettmers et al., 2023) defines."""

_NF4_MIDPOINTS = ((NF4_TABLE[:-1] + NF4_TABLE[1:]) / 2).numpy()
_STRETCHES = (0.0, -0.6, 0.5)
"""How many steps beyond the lowest code a group's largest weight is tried at."""
_CHUNK_ELEMENTS = 2**16
"""So many weights are rounded at once, and stay in the cache through all the passes."""

Rounder = Callable[[np.ndarray], QuantizedWeight]
"""Rounds some rows, which it gets in float32."""


def quantize(weight: Tensor, rounder: Rounder) -> QuantizedWeight:
    """Round [out_features, in_features], in chunks of rows that split no block of NF4's.

    The host does the work, and the result goes to the weight's device.
    """
    in_features = weight.shape[1]
    unit = NF4_BLOCK_SIZE // math.gcd(in_features, NF4_BLOCK_SIZE)
    chunks = weight.cpu().split(unit * max(1, _CHUNK_ELEMENTS // (unit * in_features)))
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        rounded = list(threads.map(lambda chunk: rounder(_as_float32(chunk)), chunks))
    codes = torch.from_numpy(np.concatenate([chunk.codes.numpy() for chunk in rounded]))
    scales = torch.from_numpy(np.concatenate([chunk.scales.numpy() for chunk in rounded]))
    if rounder is round_to_nf4:  # Each scale is one of the weights, so this loses nothing.
        scales = scales.to(weight.dtype)
    return replace(rounded[0], codes=codes, scales=scales).to(weight.device)


def _as_float32(chunk: Tensor) -> np.ndarray:
    if chunk.dtype != torch.bfloat16:
        return chunk.numpy().astype(np.float32)
    bits = chunk.view(torch.uint16).numpy().astype(np.uint32)
    return (bits << 16).view(np.float32)


def _round_to_integers(weight: np.ndarray, bits: int) -> QuantizedWeight:
    """Round each group to multiples of a float16 scale, the best of a few by squared error.

    The scale's sign puts the largest weight on the negative side, which has one code more.
    """
    out_features, in_features = weight.shape
    groups = _as_columns(_padded(weight, INT_GROUP_SIZE), INT_GROUP_SIZE)
    lowest = -(2 ** (bits - 1))
    least = groups.min(axis=0)
    most = groups.max(axis=0)
    largest = np.where(most > -least, most, least)

    def codes_at(scales: np.ndarray) -> np.ndarray:
        steps = groups * _inverse(scales)
        return np.rint(steps, out=steps).clip(lowest, -lowest - 1, out=steps)

    best_scales = np.full_like(largest, np.nan)
    best_errors = np.full_like(largest, np.inf)
    for stretch in _STRETCHES:
        codes = codes_at(largest / (lowest - stretch))
        fitted = _dots(codes, groups) / _dots(codes, codes).clip(min=1)
        scales = fitted.astype(np.float16).astype(np.float32)
        misses = codes * scales - groups
        errors = _dots(misses, misses)
        best_scales = np.where(errors < best_errors, scales, best_scales)
        best_errors = np.minimum(errors, best_errors)

    with np.errstate(invalid="ignore"):  # A NaN shows in its group's scale.
        signed = codes_at(best_scales).astype(np.int8)
    signed = signed.T.reshape(out_features, -1)[:, :in_features]
    scales = torch.from_numpy(best_scales.astype(np.float16).reshape(out_features, -1))
    if bits == 8:
        return QuantizedWeight(torch.from_numpy(signed), 8, scales, INT_GROUP_SIZE)
    nibbles = pack_nibbles(torch.from_numpy((signed - lowest).view(np.uint8)))
    return QuantizedWeight(nibbles, 4, scales, INT_GROUP_SIZE, zeros=-lowest)


round_to_int8 = partial(_round_to_integers, bits=8)
round_to_int4 = partial(_round_to_integers, bits=4)


def round_to_nf4(weight: np.ndarray) -> QuantizedWeight:
    """Give the codes and scales that bitsandbytes does, whose blocks run on from row to row."""
    out_features, in_features = weight.shape
    blocks = _as_columns(_padded(weight.flatten(), NF4_BLOCK_SIZE), NF4_BLOCK_SIZE)
    absmax = np.abs(blocks).max(axis=0)
    scaled = blocks * _inverse(absmax)
    codes = np.zeros(blocks.shape, np.uint8)
    # Fifteen vectorised comparisons are faster than a binary search.
    for midpoint in _NF4_MIDPOINTS:
        codes += scaled > midpoint
    codes = codes.T.flatten()[: weight.size].reshape(weight.shape)

    group_size = math.gcd(in_features, NF4_BLOCK_SIZE)
    per_group = absmax.repeat(NF4_BLOCK_SIZE // group_size)[: weight.size // group_size]
    scales = torch.from_numpy(per_group.reshape(out_features, -1))
    return QuantizedWeight(
        pack_nibbles(torch.from_numpy(codes)), 4, scales, group_size, table=NF4_TABLE
    )


def _padded(values: np.ndarray, multiple: int) -> np.ndarray:
    """Add zeros to the last axis, up to a multiple."""
    num_missing = -values.shape[-1] % multiple
    zeros = np.zeros((*values.shape[:-1], num_missing), values.dtype)
    return np.concatenate([values, zeros], axis=-1) if num_missing else values


def _as_columns(values: np.ndarray, group_size: int) -> np.ndarray:
    """Make each group a column, since NumPy reduces long rows far faster than short ones."""
    return np.ascontiguousarray(values.reshape(-1, group_size).T)


def _dots(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return (left * right).sum(axis=0)


def _inverse(scales: np.ndarray) -> np.ndarray:
    """Return 1 / scales, and 0 where that would overflow."""
    return np.divide(1, scales, out=np.zeros_like(scales), where=np.abs(scales) >= 1e-38)
