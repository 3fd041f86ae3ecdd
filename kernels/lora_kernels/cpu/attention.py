"""Paged attention. A head's share of a page holds k as [head_dim, BLOCK_SIZE], then v transposed."""

import numpy as np

from lora_kernels.cpu.jit import Part, claim, routine, share
from lora_kernels.cpu.memory import Pointer, pointer, stack
from lora_kernels.cpu.product import (
    BLOCK_COLUMNS,
    MAX_ROWS,
    adjacent_rows,
    listed_rows,
    multiply,
    multiply_16,
    shifted,
)
from lora_kernels.cpu.vector import LANES, exp, larger, largest, load, splat, store, total
from lora_kernels.pool import BLOCK_SIZE

LayerView = tuple[int, int, int, int, int]
"""The address of the layer's share of page 0, floats per page, heads, KV heads and head size."""
BatchView = tuple[int, int, int, int, int, int]
"""The number of rows, then the addresses of positions, row_sequences, row_starts, pages and page_starts."""

_PACE = 4 * BLOCK_COLUMNS


def store_kv(
    part: Part, qkv_address: int, rotary_address: int, layer: LayerView, batch: BatchView
) -> None:
    _, _, heads, kv_heads, size = layer
    for row in share(part, batch[0]):
        qkv = pointer(qkv_address, np.float32) + row * (heads + 2 * kv_heads) * size
        position = pointer(batch[1], np.int32)[row]
        if rotary_address:
            for head in range(heads + kv_heads):
                _rotate(
                    qkv + head * size,
                    pointer(rotary_address, np.float32) + position * size,
                    size // 2,
                )
        page, slot = _page_table(batch, row)[position // BLOCK_SIZE], position % BLOCK_SIZE
        for head in range(kv_heads):
            key, value = qkv + (heads + head) * size, qkv + (heads + kv_heads + head) * size
            keys = _keys(layer, page, head)
            for i in range(size):
                keys[i * BLOCK_SIZE + slot] = key[i]
            for i in range(0, size, LANES):
                store(keys + (BLOCK_SIZE + slot) * size, i, size, load(value, i, size, 0))


@routine
def _rotate(head: Pointer, angles: Pointer, half: int) -> None:
    for i in range(0, half, LANES):
        cos, sin = load(angles, i, half, 0), load(angles + half, i, half, 0)
        first, second = load(head, i, half, 0), load(head + half, i, half, 0)
        store(head, i, half, first * cos - second * sin)
        store(head + half, i, half, second * cos + first * sin)


def attend(
    part: Part,
    out_address: int,
    qkv_address: int,
    scores_address: int,
    capacity: int,
    window: int,
    layer: LayerView,
    batch: BatchView,
) -> None:
    """The queries that share a KV head are taken MAX_ROWS at a time, across a sequence's rows."""
    _, _, heads, kv_heads, size = layer
    rows, group = batch[0], heads // kv_heads
    scores = pointer(scores_address, np.float32) + part[0] * MAX_ROWS * capacity
    queries, outputs, ends = (
        stack(MAX_ROWS, np.int64),
        stack(MAX_ROWS, np.int64),
        stack(MAX_ROWS, np.int64),
    )
    while True:
        item = claim(part)
        if item >= kv_heads * rows:
            return
        kv_head, row = divmod(item, rows)
        starts = pointer(batch[3], np.int32) + pointer(batch[2], np.int32)[row]
        for first in range(
            row * group + (starts[0] - row) * group % MAX_ROWS, (row + 1) * group, MAX_ROWS
        ):
            count = min(MAX_ROWS, starts[1] * group - first)
            for i in range(count):
                own_row, member = divmod(first + i, group)
                queries[i] = own_row * (heads + 2 * kv_heads) + kv_head * group + member
                outputs[i] = own_row * heads + kv_head * group + member
                ends[i] = pointer(batch[1], np.int32)[own_row] + 1
            q = listed_rows(pointer(qkv_address, np.float32), size, queries, count)
            out = listed_rows(pointer(out_address, np.float32), size, outputs, count)
            weights, pages = adjacent_rows(scores, capacity, count), _page_table(batch, row)
            start, end = max(0, ends[0] - window) // BLOCK_SIZE * BLOCK_SIZE, ends[count - 1]

            for at in range(start, end, BLOCK_SIZE):
                keys = _keys(layer, pages[at // BLOCK_SIZE], kv_head)
                ahead = _keys(layer, pages[min(at + BLOCK_SIZE, end - 1) // BLOCK_SIZE], kv_head)
                multiply_16(shifted(weights, at), q, count, keys, size, ahead)
            for i in range(count):
                _softmax(weights[i], start, max(0, ends[i] - window), ends[i], end, size**-0.5)
            for at in range(start, end, BLOCK_SIZE):
                values = _keys(layer, pages[at // BLOCK_SIZE], kv_head) + BLOCK_SIZE * size
                ahead = _keys(layer, pages[min(at + BLOCK_SIZE, end - 1) // BLOCK_SIZE], kv_head)
                depth, ahead = min(BLOCK_SIZE, end - at), ahead + BLOCK_SIZE * size
                own = shifted(weights, at)
                multiply(out, own, count, values, size, depth, size, at > start, ahead, _PACE)


@routine
def _softmax(
    scores: Pointer, start: int, first_seen: int, last_seen: int, end: int, scale: float
) -> None:
    """Softmax over what the query sees. The rest of start:end becomes 0, which changes no later sum."""
    peaks = splat(-np.inf)
    for i in range(first_seen, last_seen, LANES):
        peaks = larger(peaks, load(scores, i, last_seen, -np.inf))
    peak, sums = largest(peaks), splat(0.0)
    for i in range(first_seen, last_seen, LANES):
        weights = exp((load(scores, i, last_seen, -np.inf) - peak) * scale)
        store(scores, i, i + LANES, weights)
        sums = sums + weights
    inverse = 1 / total(sums)
    for i in range(first_seen, last_seen, LANES):
        store(scores, i, i + LANES, load(scores, i, i + LANES, 0) * inverse)
    for i in range(start, first_seen):
        scores[i] = 0
    for i in range(last_seen, end):
        scores[i] = 0


@routine
def _page_table(batch: BatchView, row: int) -> Pointer:
    return (
        pointer(batch[4], np.int32) + pointer(batch[5], np.int32)[pointer(batch[2], np.int32)[row]]
    )


@routine
def _keys(layer: LayerView, page: int, head: int) -> Pointer:
    return pointer(layer[0], np.float32) + (page * layer[1] + head * 2 * BLOCK_SIZE * layer[4])
