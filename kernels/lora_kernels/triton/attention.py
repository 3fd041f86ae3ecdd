"""Paged attention with a running softmax, for prefill and decode alike.

A program takes one KV head and a few rows of one sequence. Its *lanes* are those rows times the query heads
that share the KV head, so each key and value is read once for all of them. When there are too few programs to
occupy the chip, each context is split among several and a second launch merges their results.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from lora_kernels.batch import AttentionLayer, Sequences
from lora_kernels.pool import ceil_div
from lora_kernels.triton.jit import kernel, power_of_two
from lora_kernels.triton.kv import layer_constants
from lora_kernels.triton.paging import BLOCK_TOKENS

_DECODE_ROWS = 8
"""A sequence that checks drafts has a few rows, and is still decoding."""
_BLOCK_BYTES = 16384
_BUSY_PROGRAMS = 512
_MAX_SPLITS = 32
_SPLIT_TOKENS = tl.constexpr(128)
"""A split takes a multiple of this."""
_FLOOR = tl.constexpr(-1e30)
"""Below every score, but finite: a lane that has seen nothing yet must not compute inf - inf."""


def attend(qkv: Tensor, layer: AttentionLayer, batch: Sequences) -> Tensor:
    count, sequences = len(qkv), len(batch.page_starts)
    group, columns = layer.heads // layer.kv_heads, max(16, power_of_two(layer.head_size))
    tokens = min(max(_BLOCK_BYTES // (columns * qkv.element_size()), 16), 64)
    decoding = batch.max_rows <= _DECODE_ROWS
    lanes = max(16 if decoding else tokens, power_of_two(group))
    rows = lanes // group
    blocks = sequences + (ceil_div(count, rows) if batch.max_rows > rows else 0)
    context = min(batch.max_length, layer.window or batch.max_length)
    wanted = _BUSY_PROGRAMS // (blocks * layer.kv_heads) if decoding else 1
    splits = max(1, min(wanted, ceil_div(context, _SPLIT_TOKENS.value), _MAX_SPLITS))

    y = qkv.new_empty(count, layer.heads * layer.head_size)
    results = count * layer.heads * splits if splits > 1 else 1
    partials = qkv.new_empty((results, layer.head_size), dtype=torch.float32)
    log_totals = qkv.new_empty(results, dtype=torch.float32)
    attend_to_pages[blocks, layer.kv_heads, splits](
        *(
            y,
            partials,
            log_totals,
            qkv,
            batch.pool.kv,
            batch.positions,
            batch.row_sequences,
            batch.row_starts,
        ),
        *(batch.pages, batch.page_starts, sequences, layer.number),
        WINDOW=layer.window,
        SCALE=math.log2(math.e) / math.sqrt(layer.head_size),
        LANES=lanes,
        TOKENS=tokens,
        COLUMNS=columns,
        num_stages=3,
        **layer_constants(layer, batch),
    )
    if splits > 1:
        merge_splits[count * layer.heads,](
            y, partials, log_totals, splits, HEAD_SIZE=layer.head_size, SPLITS=_MAX_SPLITS, COLUMNS=columns
        )
    return y


@kernel("y", "partials", "qkv", "kv")
def attend_to_pages(
    y: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    qkv: tl.tensor,
    kv: tl.tensor,
    positions: tl.tensor,
    row_sequences: tl.tensor,
    row_starts: tl.tensor,
    pages: tl.tensor,
    page_starts: tl.tensor,
    sequences: tl.int32,
    layer: tl.int32,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGE_ELEMENTS: tl.constexpr,
    WINDOW: tl.constexpr,
    SCALE: tl.constexpr,
    LANES: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """softmax(q @ k.T / sqrt(head_size)) @ v into `y`, or over a split of the context into `partials`."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    sequence, first_row, count = _find_rows(row_sequences, row_starts, sequences, LANES // GROUP)
    if count <= 0:
        return
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    position = tl.load(positions + first_row)
    begin, end = _find_context(position, count, split, splits, WINDOW)

    lanes, columns = tl.arange(0, LANES), tl.arange(0, COLUMNS)[None, :]
    live = lanes // GROUP < count
    inside = live[:, None] & (columns < HEAD_SIZE)
    rows, heads = (first_row + lanes // GROUP).to(tl.int64), kv_head * GROUP + lanes % GROUP
    sources = qkv + (rows * (HEADS + 2 * KV_HEADS) + heads)[:, None] * HEAD_SIZE + columns
    queries = tl.load(sources, mask=inside, other=0.0)
    page_table = pages + tl.load(page_starts + sequence)
    head_keys = kv + (layer * 2 * KV_HEADS + kv_head) * (BLOCK_TOKENS * HEAD_SIZE)

    peak = tl.full((LANES,), _FLOOR, tl.float32)
    total = tl.zeros((LANES,), tl.float32)
    mixed = tl.zeros((LANES, COLUMNS), tl.float32)
    for start in range(begin, end, TOKENS):
        tokens = start + tl.arange(0, TOKENS)
        page = tl.load(page_table + tokens // BLOCK_TOKENS, mask=tokens < end, other=0).to(tl.int64)
        slots = head_keys + (page * PAGE_ELEMENTS + tokens % BLOCK_TOKENS * HEAD_SIZE)[:, None] + columns
        stored = (tokens < end)[:, None] & (columns < HEAD_SIZE)
        keys = tl.load(slots, mask=stored, other=0.0)
        values = tl.load(slots + KV_HEADS * BLOCK_TOKENS * HEAD_SIZE, mask=stored, other=0.0)

        distance = (position + lanes // GROUP)[:, None] - tokens[None, :]
        visible = (distance >= 0) & (tokens < end)[None, :]
        if WINDOW is not None:
            visible &= distance < WINDOW
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * SCALE
        scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        shares, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(shares, axis=1)
        mixed = tl.dot(shares.to(values.dtype), values, mixed * decay[:, None], input_precision="ieee")
        peak = new_peak

    total = tl.maximum(total, 1.0)  # The peak's own share is 1, so this changes only a lane that saw nothing.
    mixed /= total[:, None]
    results = (rows * HEADS + heads) * splits + split
    if splits == 1:
        tl.store(y + results[:, None] * HEAD_SIZE + columns, mixed, mask=inside)
    else:
        tl.store(partials + results[:, None] * HEAD_SIZE + columns, mixed, mask=inside)
        tl.store(log_totals + results, peak + tl.log2(total), mask=live)


@kernel("y", "partials")
def merge_splits(
    y: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    splits: tl.int32,
    HEAD_SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """y[row, head] = the mean of its splits' partials, weighted by their softmax totals."""
    head = tl.program_id(0).to(tl.int64)
    split, columns = tl.arange(0, SPLITS), tl.arange(0, COLUMNS)
    results = head * splits + split
    logs = tl.load(log_totals + results, mask=split < splits, other=_FLOOR)
    shares = tl.exp2(logs - tl.max(logs, axis=0))
    inside = (split < splits)[:, None] & (columns < HEAD_SIZE)[None, :]
    parts = tl.load(partials + results[:, None] * HEAD_SIZE + columns[None, :], mask=inside, other=0.0)
    mixed = tl.sum(parts * shares[:, None], axis=0) / tl.sum(shares, axis=0)
    tl.store(y + head * HEAD_SIZE + columns, mixed, mask=columns < HEAD_SIZE)


@triton.jit
def _find_rows(
    row_sequences: tl.tensor, row_starts: tl.tensor, sequences: tl.tensor, ROWS: tl.constexpr
) -> tuple:
    """This program's sequence, first row and row count, without a search.

    The first programs take the first block of each sequence. Each of the others looks at one multiple of ROWS
    among the batch's rows, and takes the next block of that row's sequence, if there is one.
    """
    later = tl.program_id(0) >= sequences
    probe = (tl.program_id(0) - sequences) * ROWS
    sequence = tl.where(later, tl.load(row_sequences + probe, mask=later, other=0), tl.program_id(0))
    start, end = tl.load(row_starts + sequence), tl.load(row_starts + sequence + 1)
    first = tl.where(later, start + ((probe - start) // ROWS + 1) * ROWS, start)
    return sequence, first, tl.minimum(end - first, ROWS)


@triton.jit
def _find_context(
    position: tl.tensor, count: tl.tensor, split: tl.tensor, splits: tl.tensor, WINDOW: tl.constexpr
) -> tuple:
    """A split's share of the positions that `count` rows from `position` on can see. It may be empty."""
    begin, end = position * 0, position + count
    if WINDOW is not None:
        begin = tl.maximum(position - WINDOW + 1, 0)
    share = (end - begin + splits * _SPLIT_TOKENS - 1) // (splits * _SPLIT_TOKENS) * _SPLIT_TOKENS
    return begin + split * share, tl.minimum(begin + (split + 1) * share, end)
