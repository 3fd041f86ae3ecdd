"""Paged attention with a running softmax, for prefill and decode alike.

A program takes one KV head and a *chunk*: a few tokens of one sequence. Its *lanes* are those
tokens times the query heads that share the KV head, so each key and value is read once for all of
them. When there are too few programs to occupy the chip, each context is split among several, and
a second launch merges their results.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from lora_kernels.metadata import AttentionLayer, AttentionMetadata
from lora_kernels.pool import ceil_div
from lora_kernels.triton.jit import kernel, power_of_two
from lora_kernels.triton.attention.kv_cache import cache_arguments
from lora_kernels.triton.paging import BLOCK_SIZE
from lora_kernels.triton.pointwise import tanh

_LOG2_E = math.log2(math.e)
_MAX_DECODE_LEN = 8
"""A sequence that checks drafts has a few tokens in the step, and is still decoding."""
_STEP_BYTES = 16384
"""The keys of one step take so much shared memory, and a wide program's queries twice as much."""
_MAX_LANES = 128
_FOUR_WARPS_OUTPUTS = 8192
_BUSY_PROGRAMS = 512
_MAX_SPLITS = tl.constexpr(32)
_SPLIT_POSITIONS = tl.constexpr(128)
"""A split takes a multiple of this, and so a whole number of the kernel's steps."""
_FLOOR = tl.constexpr(-1e30)
"""Below every score, but finite: a lane that has seen nothing yet must not compute inf - inf."""


def attend(qkv: Tensor, layer: AttentionLayer, batch: AttentionMetadata) -> Tensor:
    """Attend with narrow programs for the sequences that decode, and wide ones for the others."""
    y = qkv.new_empty(len(qkv), layer.num_heads * layer.head_dim)
    group_size = layer.num_heads // layer.num_kv_heads
    narrow = max(16, power_of_two(group_size))
    if batch.max_query_len <= _MAX_DECODE_LEN:
        _launch(y, qkv, layer, batch, narrow, range(1, batch.max_query_len + 1), may_split=True)
        return y
    # The wide programs that suit prefill would waste most of their lanes on a decoding sequence.
    max_short_len = narrow // group_size if batch.num_seqs > 1 else 0
    if max_short_len:
        _launch(y, qkv, layer, batch, narrow, range(1, max_short_len + 1))
    wide = max(narrow, min(2 * _STEP_BYTES // _head_bytes(qkv, layer), _MAX_LANES))
    _launch(y, qkv, layer, batch, wide, range(max_short_len + 1, len(qkv) + 1))
    return y


def _launch(
    y: Tensor,
    qkv: Tensor,
    layer: AttentionLayer,
    batch: AttentionMetadata,
    num_lanes: int,
    query_lens: range,
    may_split: bool = False,
) -> None:
    """Attend for the sequences whose number of tokens in the step is in `query_lens`."""
    chunk_len = num_lanes // (layer.num_heads // layer.num_kv_heads)
    num_chunks = batch.num_seqs
    if query_lens.stop - 1 > chunk_len:
        num_chunks += ceil_div(len(qkv), chunk_len)
    max_context = min(batch.max_seq_len, layer.window or batch.max_seq_len)
    useful_splits = ceil_div(_BUSY_PROGRAMS, num_chunks * layer.num_kv_heads) if may_split else 1
    num_splits = min(
        useful_splits, ceil_div(max_context, _SPLIT_POSITIONS.value), _MAX_SPLITS.value
    )

    num_partials = len(qkv) * layer.num_heads * num_splits if num_splits > 1 else 1
    partials = qkv.new_empty((num_partials, layer.head_dim), dtype=torch.float32)
    log_totals = qkv.new_empty(num_partials, dtype=torch.float32)
    attend_to_pages[num_chunks, layer.num_kv_heads, num_splits](
        y,
        partials,
        log_totals,
        qkv,
        batch.query_start_loc,
        batch.num_seqs,
        min_query_len=query_lens.start,
        max_query_len=query_lens.stop - 1,
        WINDOW=layer.window,
        SCALE=layer.scale * _LOG2_E,
        SOFTCAP=None if layer.softcap is None else layer.softcap * _LOG2_E,
        LANES=num_lanes,
        STEP=_positions_per_step(qkv, layer),
        COLUMNS=_padded_head_dim(layer),
        num_warps=_num_warps(num_lanes, layer),
        num_stages=3,
        **cache_arguments(layer, batch),
    )
    if num_splits > 1:
        merge_splits[len(qkv) * layer.num_heads,](
            y,
            partials,
            log_totals,
            num_splits,
            HEAD_DIM=layer.head_dim,
            COLUMNS=_padded_head_dim(layer),
        )


def _padded_head_dim(layer: AttentionLayer) -> int:
    return max(16, power_of_two(layer.head_dim))


def _head_bytes(qkv: Tensor, layer: AttentionLayer) -> int:
    return _padded_head_dim(layer) * qkv.element_size()


def _num_warps(num_lanes: int, layer: AttentionLayer) -> int:
    """Use twice the warps for many lanes, or where four could not keep the output in registers."""
    is_small = num_lanes < 64 and num_lanes * _padded_head_dim(layer) <= _FOUR_WARPS_OUTPUTS
    return 4 if is_small else 8


def _positions_per_step(qkv: Tensor, layer: AttentionLayer) -> int:
    """Count the keys and values that fit the smallest chip's shared memory at once."""
    return min(max(_STEP_BYTES // _head_bytes(qkv, layer), 16), 64)


@kernel("y", "partials", "qkv", "kv")
def attend_to_pages(
    y: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    qkv: tl.tensor,
    query_start_loc: tl.tensor,
    num_seqs: tl.int32,
    min_query_len: tl.int32,
    max_query_len: tl.int32,
    kv: tl.tensor,
    positions: tl.tensor,
    token_seq_indices: tl.tensor,
    block_tables: tl.tensor,
    block_table_starts: tl.tensor,
    page_in_block: tl.int32,
    layer_offset: tl.int32,
    PAGES_PER_BLOCK: tl.constexpr,
    PAGE_ELEMENTS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    NUM_QKV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    LANES: tl.constexpr,
    STEP: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write softmax(scale * q @ k.T) @ v to `y`, or to `partials` for a split of the context.

    SCALE and SOFTCAP include log2(e), since the exponentials are powers of two.
    """
    GROUP_SIZE: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    seq, query_len, first_token, num_tokens = _find_chunk(
        token_seq_indices, query_start_loc, num_seqs, LANES // GROUP_SIZE
    )
    if (num_tokens <= 0) | (query_len < min_query_len) | (query_len > max_query_len):
        return
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    num_splits = tl.num_programs(2)
    first_position = tl.load(positions + first_token)
    start, end = _find_context(first_position, num_tokens, split, num_splits, WINDOW)

    lanes = tl.arange(0, LANES)
    columns = tl.arange(0, COLUMNS)[None, :]
    is_live = lanes // GROUP_SIZE < num_tokens
    is_inside = is_live[:, None] & (columns < HEAD_DIM)
    tokens = (first_token + lanes // GROUP_SIZE).to(tl.int64)
    heads = kv_head * GROUP_SIZE + lanes % GROUP_SIZE
    heads_in_qkv = tokens * NUM_QKV_HEADS + heads
    queries = tl.load(qkv + heads_in_qkv[:, None] * HEAD_DIM + columns, mask=is_inside, other=0.0)
    query_positions = (first_position + lanes // GROUP_SIZE)[:, None]
    block_table = block_tables + tl.load(block_table_starts + seq) + page_in_block
    head_keys = kv + (layer_offset + kv_head * HEAD_DIM) * BLOCK_SIZE

    peak = tl.full((LANES,), _FLOOR, tl.float32)
    total = tl.zeros((LANES,), tl.float32)
    output = tl.zeros((LANES, COLUMNS), tl.float32)
    for step_start in range(start, end, STEP):
        key_positions = step_start + tl.arange(0, STEP)
        is_stored = key_positions < end
        table_indices = key_positions // BLOCK_SIZE * PAGES_PER_BLOCK
        pages = tl.load(block_table + table_indices, mask=is_stored, other=0).to(tl.int64)
        slots = pages * PAGE_ELEMENTS + key_positions % BLOCK_SIZE * HEAD_DIM
        sources = head_keys + slots[:, None] + columns
        is_loaded = is_stored[:, None] & (columns < HEAD_DIM)
        keys = tl.load(sources, mask=is_loaded, other=0.0)
        values = tl.load(sources + NUM_KV_HEADS * BLOCK_SIZE * HEAD_DIM, mask=is_loaded, other=0.0)

        is_visible = key_positions[None, :] <= query_positions
        if WINDOW is not None:
            is_visible &= key_positions[None, :] > query_positions - WINDOW
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * SCALE
        if SOFTCAP is not None:
            scores = SOFTCAP * tanh(scores * (1 / SOFTCAP))
        scores = tl.where(is_visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, axis=1)
        output *= decay[:, None]
        output = tl.dot(weights.to(values.dtype), values, output, input_precision="ieee")
        peak = new_peak

    # The peak's own weight is 1, so this changes only a lane that saw nothing.
    total = tl.maximum(total, 1.0)
    output /= total[:, None]
    results = (tokens * NUM_HEADS + heads) * num_splits + split
    if num_splits == 1:
        tl.store(y + results[:, None] * HEAD_DIM + columns, output, mask=is_inside)
    else:
        tl.store(partials + results[:, None] * HEAD_DIM + columns, output, mask=is_inside)
        tl.store(log_totals + results, peak + tl.log2(total), mask=is_live)


@kernel("y", "partials")
def merge_splits(
    y: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    num_splits: tl.int32,
    HEAD_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """y[token, head] = the mean of its splits' partials, weighted by their softmax totals."""
    head = tl.program_id(0).to(tl.int64)
    splits = tl.arange(0, _MAX_SPLITS)
    columns = tl.arange(0, COLUMNS)
    results = head * num_splits + splits
    logs = tl.load(log_totals + results, mask=splits < num_splits, other=_FLOOR)
    weights = tl.exp2(logs - tl.max(logs, axis=0))

    sources = partials + results[:, None] * HEAD_DIM + columns[None, :]
    is_inside = (splits < num_splits)[:, None] & (columns < HEAD_DIM)[None, :]
    outputs = tl.load(sources, mask=is_inside, other=0.0)
    merged = tl.sum(outputs * weights[:, None], axis=0) / tl.sum(weights, axis=0)
    tl.store(y + head * HEAD_DIM + columns, merged, mask=columns < HEAD_DIM)


@triton.jit
def _find_chunk(
    token_seq_indices: tl.tensor,
    query_start_loc: tl.tensor,
    num_seqs: tl.tensor,
    CHUNK_LEN: tl.constexpr,
) -> tuple:
    """Return this program's sequence and its query length, and its chunk's first token and length.

    The first programs take the first chunk of each sequence. Each of the others looks at one
    multiple of CHUNK_LEN among the batch's tokens, and takes the next chunk of that token's
    sequence. So none has to search.
    """
    is_later = tl.program_id(0) >= num_seqs
    probe = (tl.program_id(0) - num_seqs) * CHUNK_LEN
    probed_seq = tl.load(token_seq_indices + probe, mask=is_later, other=0)
    seq = tl.where(is_later, probed_seq, tl.program_id(0))
    start = tl.load(query_start_loc + seq)
    end = tl.load(query_start_loc + seq + 1)
    first_token = tl.where(is_later, start + ((probe - start) // CHUNK_LEN + 1) * CHUNK_LEN, start)
    return seq, end - start, first_token, tl.minimum(end - first_token, CHUNK_LEN)


@triton.jit
def _find_context(
    first_position: tl.tensor,
    num_tokens: tl.tensor,
    split: tl.tensor,
    num_splits: tl.tensor,
    WINDOW: tl.constexpr,
) -> tuple:
    """Return the start and end of one split's share of the positions that a chunk can see.

    The share may be empty.
    """
    start = first_position * 0
    if WINDOW is not None:
        start = tl.maximum(first_position - WINDOW + 1, 0)
    end = first_position + num_tokens
    granule = num_splits * _SPLIT_POSITIONS
    share = (end - start + granule - 1) // granule * _SPLIT_POSITIONS
    return start + split * share, tl.minimum(start + (split + 1) * share, end)
