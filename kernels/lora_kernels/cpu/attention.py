"""Paged attention.

A KV head's part of a page holds k as [head_dim, BLOCK_SIZE], and then v as [BLOCK_SIZE, head_dim].
"""

from typing import NamedTuple

import numpy as np

from lora_kernels.cpu.runtime.jit import Part, routine
from lora_kernels.cpu.runtime.parts import claim, share
from lora_kernels.cpu.simd.memory import Pointer, is_null, stack
from lora_kernels.cpu.simd.product import (
    BLOCK_COLUMNS,
    MAX_ROWS,
    Prefetch,
    adjacent_rows,
    listed_rows,
    multiply,
    multiply_16,
    shifted,
)
from lora_kernels.cpu.simd.vector import (
    LANES,
    copy,
    exp,
    larger,
    largest,
    load,
    splat,
    store,
    tanh,
    total,
)
from lora_kernels.cpu.views import BatchView, LayerView
from lora_kernels.pool import BLOCK_SIZE

_PREFETCH_PACE = 4 * BLOCK_COLUMNS


class _SequenceKV(NamedTuple):
    """Where one sequence keeps one layer's KV."""

    start: Pointer
    """The layer's place in page 0."""
    page_elements: int
    pages: Pointer
    """Block b is in the page `pages[b * pages_per_block]`."""
    pages_per_block: int
    head_dim: int


def store_kv(
    part: Part, qkv: Pointer, cos_sin: Pointer, rotary_dim: int, layer: LayerView, batch: BatchView
) -> None:
    """Rotate q and k in place, unless `cos_sin` is null, and write k and v to their pages."""
    head_dim = layer.head_dim
    num_rotated_heads = layer.num_heads + layer.num_stored_heads
    for token in share(part, batch.num_tokens):
        heads = qkv + token * (num_rotated_heads + layer.num_stored_heads) * head_dim
        position = batch.positions[token]
        if not is_null(cos_sin):
            turns = cos_sin + batch.rope_positions[token] * rotary_dim
            for head in range(num_rotated_heads):
                _rotate(heads + head * head_dim, turns, rotary_dim // 2)

        kv = _find_kv(layer, batch, batch.token_seq_indices[token])
        slot = position % BLOCK_SIZE
        for kv_head in range(layer.num_stored_heads):
            key = heads + (layer.num_heads + kv_head) * head_dim
            keys = _keys(kv, position, kv_head)
            for i in range(head_dim):
                keys[i * BLOCK_SIZE + slot] = key[i]
            value = heads + (num_rotated_heads + kv_head) * head_dim
            values = keys + BLOCK_SIZE * head_dim
            copy(values + slot * head_dim, value, head_dim)


def attend(
    part: Part,
    y: Pointer,
    qkv: Pointer,
    scratch: Pointer,
    max_scores: int,
    scale: float,
    softcap: float,
    window: int,
    layer: LayerView,
    batch: BatchView,
) -> None:
    """y = softmax(scale * q @ k.T) @ v, with the scores capped unless `softcap` is 0.

    A *query* is one head of one token. Those that share a KV head are numbered token by token, and
    are taken MAX_ROWS at a time from the start of their sequence, to read its KV together.
    An item of work is one token and KV head, with the runs of queries that begin there.
    `scratch` is [num_parts, MAX_ROWS, max_scores].
    """
    group_size = layer.num_heads // layer.num_kv_heads
    num_qkv_heads = layer.num_heads + 2 * layer.num_stored_heads
    own_scratch = scratch + part.number * MAX_ROWS * max_scores
    heads_in_qkv = stack(MAX_ROWS, np.int64)
    heads_in_y = stack(MAX_ROWS, np.int64)
    context_lens = stack(MAX_ROWS, np.int64)
    while True:
        item = claim(part)
        if item >= layer.num_kv_heads * batch.num_tokens:
            return
        kv_head, token = divmod(item, batch.num_tokens)
        seq = batch.token_seq_indices[token]
        seq_first_query = batch.query_start_loc[seq] * group_size
        seq_end_query = batch.query_start_loc[seq + 1] * group_size
        token_first_query = token * group_size
        first_run = token_first_query + (seq_first_query - token_first_query) % MAX_ROWS
        kv = _find_kv(layer, batch, seq)

        for first_query in range(first_run, token_first_query + group_size, MAX_ROWS):
            num_queries = min(MAX_ROWS, seq_end_query - first_query)
            for i in range(num_queries):
                own_token, member = divmod(first_query + i, group_size)
                head = kv_head * group_size + member
                heads_in_qkv[i] = own_token * num_qkv_heads + head
                heads_in_y[i] = own_token * layer.num_heads + head
                context_lens[i] = batch.positions[own_token] + 1
            queries = listed_rows(qkv, layer.head_dim, heads_in_qkv, num_queries)
            outputs = listed_rows(y, layer.head_dim, heads_in_y, num_queries)
            scores = adjacent_rows(own_scratch, max_scores, num_queries)
            start = max(0, context_lens[0] - window) // BLOCK_SIZE * BLOCK_SIZE
            end = context_lens[num_queries - 1]

            for position in range(start, end, BLOCK_SIZE):
                keys = _keys(kv, position, kv_head)
                if position + BLOCK_SIZE < end:
                    needed_next = _keys(kv, position + BLOCK_SIZE, kv_head)
                else:
                    needed_next = _values(kv, start, kv_head)
                block_scores = shifted(scores, position)
                multiply_16(block_scores, queries, num_queries, keys, layer.head_dim, needed_next)

            for i in range(num_queries):
                first_seen = max(0, context_lens[i] - window)
                if softcap:
                    _squash(scores[i], first_seen, context_lens[i], scale / softcap)
                _softmax(scores[i], start, first_seen, context_lens[i], end, softcap or scale)

            for position in range(start, end, BLOCK_SIZE):
                next_position = min(position + BLOCK_SIZE, end - 1)
                next_values = _values(kv, next_position, kv_head)
                multiply(
                    out=outputs,
                    left=shifted(scores, position),
                    num_rows=num_queries,
                    right=_values(kv, position, kv_head),
                    stride=layer.head_dim,
                    depth=min(BLOCK_SIZE, end - position),
                    num_columns=layer.head_dim,
                    accumulate=position > start,
                    ahead=Prefetch(next_values, _PREFETCH_PACE),
                )


@routine
def _rotate(head: Pointer, cos_sin: Pointer, half: int) -> None:
    for i in range(0, half, LANES):
        cos = load(cos_sin, i, half, 0)
        sin = load(cos_sin + half, i, half, 0)
        first = load(head, i, half, 0)
        second = load(head + half, i, half, 0)
        store(head, i, half, first * cos - second * sin)
        store(head + half, i, half, second * cos + first * sin)


@routine
def _squash(scores: Pointer, start: int, end: int, scale: float) -> None:
    """scores[start:end] = tanh(scale * scores[start:end])"""
    for i in range(start, end, LANES):
        store(scores, i, i + LANES, tanh(load(scores, i, end, 0) * scale))


@routine
def _softmax(
    scores: Pointer, start: int, first_seen: int, end_seen: int, end: int, scale: float
) -> None:
    """Take the softmax of scale * scores[first_seen:end_seen], in place.

    The rest of scores[start:end] becomes 0, which changes no later sum.
    """
    peaks = splat(-np.inf)
    for i in range(first_seen, end_seen, LANES):
        peaks = larger(peaks, load(scores, i, end_seen, -np.inf))
    peak = largest(peaks)

    sums = splat(0.0)
    for i in range(first_seen, end_seen, LANES):
        weights = exp((load(scores, i, end_seen, -np.inf) - peak) * scale)
        store(scores, i, i + LANES, weights)
        sums = sums + weights
    inverse = 1 / total(sums)
    for i in range(first_seen, end_seen, LANES):
        store(scores, i, i + LANES, load(scores, i, i + LANES, 0) * inverse)

    for i in range(start, first_seen):
        scores[i] = 0
    for i in range(end_seen, end):
        scores[i] = 0


@routine
def _find_kv(layer: LayerView, batch: BatchView, seq: int) -> _SequenceKV:
    table_start = batch.block_table_starts[layer.group * batch.num_seqs + seq]
    return _SequenceKV(
        start=batch.kv + layer.first_element,
        page_elements=batch.page_elements,
        pages=batch.block_tables + (table_start + layer.page_in_block),
        pages_per_block=layer.pages_per_block,
        head_dim=layer.head_dim,
    )


@routine
def _keys(kv: _SequenceKV, position: int, kv_head: int) -> Pointer:
    """Find one head's keys for the block that holds `position`."""
    page = kv.pages[position // BLOCK_SIZE * kv.pages_per_block]
    return kv.start + (page * kv.page_elements + kv_head * 2 * BLOCK_SIZE * kv.head_dim)


@routine
def _values(kv: _SequenceKV, position: int, kv_head: int) -> Pointer:
    """Find one head's values for the block that holds `position`."""
    return _keys(kv, position, kv_head) + BLOCK_SIZE * kv.head_dim
