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

from lora_kernels.metadata import AttentionLayer, AttentionMetadata
from lora_kernels.pool import ceil_div
from lora_kernels.triton.jit import kernel, power_of_two
from lora_kernels.triton.kv import layer_constants
from lora_kernels.triton.paging import BLOCK_SIZE

_DECODE_ROWS = 8
"""A sequence that checks drafts has a few rows, and is still decoding."""
_STEP_BYTES = 16384
_BUSY_PROGRAMS = 512
_MAX_SPLITS = tl.constexpr(32)
_SPLIT_TOKENS = tl.constexpr(128)
"""A split takes a multiple of this, and so a whole number of steps."""
_FLOOR = tl.constexpr(-1e30)
"""Below every score, but finite: a lane that has seen nothing yet must not compute inf - inf."""


def attend(qkv: Tensor, layer: AttentionLayer, batch: AttentionMetadata) -> Tensor:
    y = qkv.new_empty(len(qkv), layer.num_heads * layer.head_dim)
    group = layer.num_heads // layer.num_kv_heads
    narrow = max(16, power_of_two(group))
    if batch.max_query_len <= _DECODE_ROWS:
        _launch(y, qkv, layer, batch, narrow, range(1, batch.max_query_len + 1), may_split=True)
        return y
    # The wide blocks that suit prefill would waste most of their lanes on the batch's decoding sequences.
    short = narrow // group if len(batch.block_table_starts) > 1 else 0
    if short:
        _launch(y, qkv, layer, batch, narrow, range(1, short + 1))
    _launch(
        y,
        qkv,
        layer,
        batch,
        max(narrow, 2 * _step_tokens(qkv, layer)),
        range(short + 1, len(qkv) + 1),
    )
    return y


def _launch(
    y: Tensor,
    qkv: Tensor,
    layer: AttentionLayer,
    batch: AttentionMetadata,
    lanes: int,
    row_counts: range,
    may_split: bool = False,
) -> None:
    """Attend for the sequences whose number of rows is in `row_counts`."""
    sequences, rows = (
        len(batch.block_table_starts),
        lanes // (layer.num_heads // layer.num_kv_heads),
    )
    blocks = sequences + (ceil_div(len(qkv), rows) if row_counts.stop > rows + 1 else 0)
    context = min(batch.max_seq_len, layer.window or batch.max_seq_len)
    wanted = ceil_div(_BUSY_PROGRAMS, blocks * layer.num_kv_heads) if may_split else 1
    splits = min(wanted, ceil_div(context, _SPLIT_TOKENS.value), _MAX_SPLITS.value)

    results = len(qkv) * layer.num_heads * splits if splits > 1 else 1
    partials = qkv.new_empty((results, layer.head_dim), dtype=torch.float32)
    log_totals = qkv.new_empty(results, dtype=torch.float32)
    tables = (
        batch.positions,
        batch.token_seq_indices,
        batch.query_start_loc,
        batch.block_tables,
        batch.block_table_starts,
    )
    counts = (sequences, row_counts.start, row_counts.stop, layer.number)
    attend_to_pages[blocks, layer.num_kv_heads, splits](
        *(y, partials, log_totals, qkv, batch.pool.kv, *tables, *counts),
        WINDOW=layer.window,
        SCALE=math.log2(math.e) / math.sqrt(layer.head_dim),
        LANES=lanes,
        TOKENS=_step_tokens(qkv, layer),
        COLUMNS=_columns(layer),
        num_warps=4 if lanes < 64 else 8,
        num_stages=3,
        **layer_constants(layer, batch),
    )
    if splits > 1:
        merge_splits[len(qkv) * layer.num_heads,](
            y, partials, log_totals, splits, HEAD_DIM=layer.head_dim, COLUMNS=_columns(layer)
        )


def _columns(layer: AttentionLayer) -> int:
    return max(16, power_of_two(layer.head_dim))


def _step_tokens(qkv: Tensor, layer: AttentionLayer) -> int:
    """As many as keep a step's keys and values within the smallest chip's shared memory."""
    return min(max(_STEP_BYTES // (_columns(layer) * qkv.element_size()), 16), 64)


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
    least_rows: tl.int32,
    too_many_rows: tl.int32,
    layer: tl.int32,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_ELEMENTS: tl.constexpr,
    WINDOW: tl.constexpr,
    SCALE: tl.constexpr,
    LANES: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """softmax(q @ k.T / sqrt(head_dim)) @ v into `y`, or over a split of the context into `partials`."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    sequence, length, first_row, count = _find_rows(
        row_sequences, row_starts, sequences, LANES // GROUP
    )
    if (count <= 0) | (length < least_rows) | (length >= too_many_rows):
        return
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    position = tl.load(positions + first_row)
    begin, end = _find_context(position, count, split, splits, WINDOW)

    lanes, columns = tl.arange(0, LANES), tl.arange(0, COLUMNS)[None, :]
    live = lanes // GROUP < count
    inside = live[:, None] & (columns < HEAD_DIM)
    rows, heads = (first_row + lanes // GROUP).to(tl.int64), kv_head * GROUP + lanes % GROUP
    sources = qkv + (rows * (HEADS + 2 * KV_HEADS) + heads)[:, None] * HEAD_DIM + columns
    queries = tl.load(sources, mask=inside, other=0.0)
    own_positions = (position + lanes // GROUP)[:, None]
    page_table = pages + tl.load(page_starts + sequence)
    head_keys = kv + (layer * 2 * KV_HEADS + kv_head) * (BLOCK_SIZE * HEAD_DIM)

    peak = tl.full((LANES,), _FLOOR, tl.float32)
    total = tl.zeros((LANES,), tl.float32)
    mixed = tl.zeros((LANES, COLUMNS), tl.float32)
    for start in range(begin, end, TOKENS):
        tokens = start + tl.arange(0, TOKENS)
        page = tl.load(page_table + tokens // BLOCK_SIZE, mask=tokens < end, other=0).to(tl.int64)
        slots = (
            head_keys + (page * PAGE_ELEMENTS + tokens % BLOCK_SIZE * HEAD_DIM)[:, None] + columns
        )
        stored = (tokens < end)[:, None] & (columns < HEAD_DIM)
        keys = tl.load(slots, mask=stored, other=0.0)
        values = tl.load(slots + KV_HEADS * BLOCK_SIZE * HEAD_DIM, mask=stored, other=0.0)

        visible = tokens[None, :] <= own_positions
        if WINDOW is not None:
            visible &= tokens[None, :] > own_positions - WINDOW
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * SCALE
        scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        shares, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(shares, axis=1)
        mixed = tl.dot(
            shares.to(values.dtype), values, mixed * decay[:, None], input_precision="ieee"
        )
        peak = new_peak

    total = tl.maximum(
        total, 1.0
    )  # The peak's own share is 1, so this changes only a lane that saw nothing.
    mixed /= total[:, None]
    results = (rows * HEADS + heads) * splits + split
    if splits == 1:
        tl.store(y + results[:, None] * HEAD_DIM + columns, mixed, mask=inside)
    else:
        tl.store(partials + results[:, None] * HEAD_DIM + columns, mixed, mask=inside)
        tl.store(log_totals + results, peak + tl.log2(total), mask=live)


@kernel("y", "partials")
def merge_splits(
    y: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    splits: tl.int32,
    HEAD_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """y[row, head] = the mean of its splits' partials, weighted by their softmax totals."""
    head = tl.program_id(0).to(tl.int64)
    split, columns = tl.arange(0, _MAX_SPLITS), tl.arange(0, COLUMNS)
    results = head * splits + split
    logs = tl.load(log_totals + results, mask=split < splits, other=_FLOOR)
    shares = tl.exp2(logs - tl.max(logs, axis=0))
    inside = (split < splits)[:, None] & (columns < HEAD_DIM)[None, :]
    parts = tl.load(
        partials + results[:, None] * HEAD_DIM + columns[None, :], mask=inside, other=0.0
    )
    mixed = tl.sum(parts * shares[:, None], axis=0) / tl.sum(shares, axis=0)
    tl.store(y + head * HEAD_DIM + columns, mixed, mask=columns < HEAD_DIM)


@triton.jit
def _find_rows(
    row_sequences: tl.tensor, row_starts: tl.tensor, sequences: tl.tensor, ROWS: tl.constexpr
) -> tuple:
    """This program's sequence and its number of rows, and the first and count of those that are its own.

    The first programs take the first block of each sequence. Each of the others looks at one multiple of ROWS
    among the batch's rows, and takes the next block of that row's sequence. So none has to search.
    """
    later = tl.program_id(0) >= sequences
    probe = (tl.program_id(0) - sequences) * ROWS
    sequence = tl.where(
        later, tl.load(row_sequences + probe, mask=later, other=0), tl.program_id(0)
    )
    start, end = tl.load(row_starts + sequence), tl.load(row_starts + sequence + 1)
    first = tl.where(later, start + ((probe - start) // ROWS + 1) * ROWS, start)
    return sequence, end - start, first, tl.minimum(end - first, ROWS)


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
