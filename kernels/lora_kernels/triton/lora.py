"""The LoRA product of a fused projection in two launches: shrink, x @ A.T, and expand, @ B.T.

Both grids are sized to occupy the chip, whatever the adapters. Their programs are *workers* that each serve a
*chunk* of one segment: by BGMV if it is a single row, and by SGMV, on tensor cores, if it is longer.

A chunk's shrink workers share out the blocks of the site's true rank, and any that are left over split the
inputs. Each writes its own slot of `partials` [rows, sites, slots, RANKS]. The expand workers share out the
output columns, and sum each block's slots in a fixed order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lora_kernels.metadata import LoRAMapping, Projection
from lora_kernels.pool import ceil_div
from lora_kernels.triton.jit import kernel, power_of_two
from lora_kernels.triton.paging import (
    A_TILE,
    B_TILE,
    COUNT,
    RANK,
    SCALE,
    SITE_WORDS,
    START,
    Matrix,
    Paging,
    find_columns,
    find_site,
    read_span,
)
from lora_kernels.triton.products import RANKS, bgmv_expand, bgmv_shrink, sgmv_expand, sgmv_shrink

SEGMENT_ROWS = 64
_DECODE_ROWS = 512
_MAX_SHRINKERS = tl.constexpr(64)
_SEARCHED_SPANS = tl.constexpr(128)


class _Tiling(NamedTuple):
    rows: int
    columns: int
    max_splits: int
    programs: int
    shrink_warps: int
    expand_warps: int


# Decode waits on latency, so it is cut finely. Prefill reuses each weight for more rows.
_DECODE = _Tiling(
    rows=16, columns=256, max_splits=16, programs=1024, shrink_warps=4, expand_warps=4
)
# With 8 warps, a shrink on Hopper becomes wgmma of width 8, which Triton has miscompiled more than once.
_PREFILL = _Tiling(
    rows=SEGMENT_ROWS, columns=128, max_splits=4, programs=4096, shrink_warps=4, expand_warps=8
)


def add_lora(y: Tensor, x: Tensor, projection: Projection, table: LoRAMapping) -> None:
    (count, inputs), widths, (rows, spans) = x.shape, tuple(projection.widths), table.segments
    if not (len(rows) and len(spans) and table.max_rank):
        return
    decoding = count <= _DECODE_ROWS
    tiling, teams = (_DECODE, len(rows)) if decoding else (_PREFILL, len(spans))
    blocks = ceil_div(table.max_rank, RANKS.value)
    splits = min(tiling.max_splits, power_of_two(ceil_div(inputs, tiling.columns)))
    column_blocks = sum(ceil_div(width, tiling.columns) for width in widths)
    useful_shrinkers = min(blocks * splits, _MAX_SHRINKERS.value)
    shrinkers = min(ceil_div(tiling.programs, teams * len(widths)), useful_shrinkers)
    expanders = min(ceil_div(tiling.programs, teams), column_blocks)
    slots = max(useful_shrinkers, blocks)
    partials = x.new_empty((count, len(widths), slots, RANKS.value), dtype=torch.float32)

    pool = table.pool
    tables = (
        pool.weights,
        pool.words,
        table.entries,
        rows,
        spans,
        len(spans),
        projection.first_site,
    )
    constants = {"PAGING": Paging.of(pool), "ROWS": tiling.rows, "COLUMNS": tiling.columns}
    constants |= {"BY_ROW": decoding, "SITES": len(widths), "SPLITS": splits}
    # Loops are short, so latency is hidden by having many programs resident, and not by pipelining.
    constants |= {"num_stages": 1, "maxnreg": 128, "num_warps": tiling.shrink_warps}
    shrink[teams, shrinkers, len(widths)](x, partials, slots, *tables, INPUTS=inputs, **constants)
    constants |= {
        "OUTPUTS": y.shape[1],
        "COLUMN_BLOCKS": column_blocks,
        "num_warps": tiling.expand_warps,
    }
    expand[teams, expanders](y, partials, slots, shrinkers, *tables, WIDTHS=widths, **constants)


@kernel("x", "partials", "weights")
def shrink(
    x: tl.tensor,
    partials: tl.tensor,
    slots: tl.int32,
    weights: tl.tensor,
    words: tl.tensor,
    entries: tl.tensor,
    segment_rows: tl.tensor,
    spans: tl.tensor,
    segments: tl.int32,
    first_site: tl.int32,
    INPUTS: tl.constexpr,
    BY_ROW: tl.constexpr,
    SITES: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAGING: tl.constexpr,
) -> None:
    """partials[row, site, block * splits + split] = x[row, the split's inputs] @ A[the block's ranks].T"""
    entry, start, count, worker, teams = _find_chunk(spans, segments, BY_ROW, ROWS)
    if count == 0:
        return
    part, workers = tl.program_id(2), teams * tl.num_programs(1)
    site, page_list = find_site(words, entries, entry, first_site + part, PAGING)
    rank = tl.load(site + RANK)
    a = Matrix(weights, page_list, tl.load(site + A_TILE), rank, tl.full((), INPUTS, tl.int32))
    blocks, splits = _share_out(rank, workers, SPLITS)
    if count == 1:
        row = tl.load(segment_rows + start).to(tl.int64)
        for slot in range(worker, blocks * splits, workers):
            shrunk = bgmv_shrink(
                x + row * INPUTS, a, slot // splits, slot % splits, splits, COLUMNS, PAGING
            )
            tl.store(
                partials + ((row * SITES + part) * slots + slot) * RANKS + tl.arange(0, RANKS),
                shrunk,
            )
    else:
        rows, live = _read_rows(segment_rows + start, count, ROWS)
        for slot in range(worker, blocks * splits, workers):
            sources = x + rows * INPUTS
            block = sgmv_shrink(
                sources, live, a, slot // splits, slot % splits, splits, COLUMNS, PAGING
            )
            targets = partials + ((rows * SITES + part) * slots + slot) * RANKS
            tl.store(targets + tl.arange(0, RANKS)[None, :], block, mask=live)


@kernel("y", "partials", "weights")
def expand(
    y: tl.tensor,
    partials: tl.tensor,
    slots: tl.int32,
    shrinkers: tl.int32,
    weights: tl.tensor,
    words: tl.tensor,
    entries: tl.tensor,
    segment_rows: tl.tensor,
    spans: tl.tensor,
    segments: tl.int32,
    first_site: tl.int32,
    OUTPUTS: tl.constexpr,
    WIDTHS: tl.constexpr,
    COLUMN_BLOCKS: tl.constexpr,
    BY_ROW: tl.constexpr,
    SITES: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAGING: tl.constexpr,
) -> None:
    """y[row, site's columns] += scale * (partials[row, site], summed over splits) @ B.T"""
    entry, start, count, worker, teams = _find_chunk(spans, segments, BY_ROW, ROWS)
    if count == 0:
        return
    sites, page_list = find_site(words, entries, entry, first_site, PAGING)
    workers = teams * tl.num_programs(1)
    # A loop for each path: what the compiler hoists out of a shared one would fill the registers.
    if count == 1:
        row = tl.load(segment_rows + start).to(tl.int64)
        for task in range(worker, COLUMN_BLOCKS, workers):
            part, offset, column, b, scale = _find_b(
                task, weights, sites, page_list, WIDTHS, SITES, COLUMNS
            )
            _, splits = _share_out(b.height, teams * shrinkers, SPLITS)
            if b.height > 0:
                shrunk = partials + (row * SITES + part) * slots * RANKS
                target = y + row * OUTPUTS + offset
                bgmv_expand(target, shrunk, b, scale, column, splits, SPLITS, COLUMNS, PAGING)
    else:
        rows, live = _read_rows(segment_rows + start, count, ROWS)
        for task in range(worker, COLUMN_BLOCKS, workers):
            part, offset, column, b, scale = _find_b(
                task, weights, sites, page_list, WIDTHS, SITES, COLUMNS
            )
            _, splits = _share_out(b.height, teams * shrinkers, SPLITS)
            if b.height > 0:
                shrunks = partials + (rows * SITES + part) * slots * RANKS
                targets = y + rows * OUTPUTS + offset
                sgmv_expand(
                    targets, shrunks, live, b, scale, column, splits, SPLITS, COLUMNS, PAGING
                )


@triton.jit
def _find_b(
    block: tl.tensor,
    weights: tl.tensor,
    sites: tl.tensor,
    page_list: tl.tensor,
    WIDTHS: tl.constexpr,
    SITES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple:
    """What `find_columns` says of a block of output columns, with that site's B and scale."""
    part, offset, width, column = find_columns(block, WIDTHS, SITES, COLUMNS)
    site = sites + part * SITE_WORDS
    b = Matrix(weights, page_list, tl.load(site + B_TILE), tl.load(site + RANK), width)
    return part, offset, column, b, tl.load(site + SCALE).to(tl.float32, bitcast=True)


@triton.jit
def _find_chunk(
    spans: tl.tensor, segments: tl.tensor, BY_ROW: tl.constexpr, ROWS: tl.constexpr
) -> tuple:
    """This worker's entry, its chunk's start and count, its number there, and how many teams the chunk has.

    A *team* is the workers at one place on the grid's first axis. In prefill each segment has one. In decode
    each row has one, and a chunk pools those of its rows: a graph's grid must allow for a segment per row,
    and would otherwise idle when a few adapters have all the rows.
    """
    team = tl.program_id(0)
    if BY_ROW:
        segment = tl.full((), -1, tl.int32)
        for first in range(0, segments, _SEARCHED_SPANS):
            numbers = first + tl.arange(0, _SEARCHED_SPANS)
            starts = tl.load(spans + 3 * numbers + START, mask=numbers < segments, other=0)
            counts = tl.load(spans + 3 * numbers + COUNT, mask=numbers < segments, other=0)
            holds = (starts <= team) & (team < starts + counts)
            segment = tl.maximum(segment, tl.max(tl.where(holds, numbers, -1), axis=0))
        entry, start, count = read_span(spans, tl.maximum(segment, 0))
        chunk = start + (team - start) // ROWS * ROWS
        count = tl.where(segment < 0, 0, tl.minimum(start + count - chunk, ROWS))
        start, worker, teams = chunk, tl.program_id(1) * count + team - chunk, count
    else:
        entry, start, count = read_span(spans, team)
        worker, teams = tl.program_id(1), tl.full((), 1, tl.int32)
    return entry, start, count, worker, teams


@triton.jit
def _read_rows(first: tl.tensor, count: tl.tensor, ROWS: tl.constexpr) -> tuple:
    """A chunk's row numbers [ROWS, 1], and which of them are real."""
    live = tl.arange(0, ROWS) < count
    return tl.load(first + tl.arange(0, ROWS), mask=live, other=0).to(tl.int64)[:, None], live[
        :, None
    ]


@triton.jit
def _share_out(rank: tl.tensor, workers: tl.tensor, SPLITS: tl.constexpr) -> tuple:
    """How many blocks a rank has, and into how many splits the inputs of each are cut."""
    blocks = (rank + RANKS - 1) // RANKS
    each = tl.minimum(workers, _MAX_SHRINKERS) // tl.maximum(blocks, 1)
    return blocks, tl.minimum(tl.maximum(each, 1), SPLITS)
