"""The LoRA product of a fused projection in two launches: shrink, x @ A.T, and expand, @ B.T.

Each program looks at its segment and takes the BGMV path for a single row, or the SGMV path, on tensor cores,
for more. The grid gives every segment and site the same number of *workers*. They share out the blocks of the
site's true rank, and any that are left over split the inputs. Each writes its own slot of `partials`
[rows, sites, slots, RANKS], and expand sums a block's slots in a fixed order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lora_kernels.batch import IndexTable, Projection
from lora_kernels.pool import PagedMatrix, Pool, ceil_div
from lora_kernels.triton.jit import kernel, power_of_two
from lora_kernels.triton.paging import (
    A_TILE,
    B_TILE,
    RANK,
    SCALE,
    find_columns,
    find_site,
    load_block,
    pool_constants,
    read_span,
)

SEGMENT_ROWS = 64
RANKS = tl.constexpr(16)
"""In a block: the shortest sum that tensor cores take."""
_BUSY_PROGRAMS = 2048
"""About as many as the largest chips hold at once."""
_MAX_WORKERS = 64


class _Tiling(NamedTuple):
    rows: int
    columns: int
    max_splits: int


# Decode waits on latency, so it is cut finely. Prefill reuses each weight for more rows.
_DECODE, _PREFILL = _Tiling(16, 256, 16), _Tiling(SEGMENT_ROWS, 128, 4)
_DECODE_ROWS = 512


def add_lora(y: Tensor, x: Tensor, projection: Projection, table: IndexTable) -> None:
    (count, inputs), widths, (rows, spans) = x.shape, projection.widths, table.segments
    if not (count and len(spans) and table.max_rank):
        return
    tiling = _DECODE if count <= _DECODE_ROWS else _PREFILL
    blocks = ceil_div(table.max_rank, RANKS.value)
    splits = min(tiling.max_splits, power_of_two(ceil_div(inputs, tiling.columns)))
    workers = max(1, min(_BUSY_PROGRAMS // (len(spans) * len(widths)), blocks * splits, _MAX_WORKERS))
    slots = max(workers, blocks)
    partials = x.new_empty((count, len(widths), slots, RANKS.value), dtype=torch.float32)

    pool = table.pool
    shared = (partials, pool.weights, pool.words, table.entries, rows, spans, projection.first_site)
    constants = pool_constants(pool.layout) | {"ROWS": tiling.rows, "COLUMNS": tiling.columns}
    constants |= {"SITES": len(widths), "SPLITS": splits, "num_stages": 1}
    chunks = ceil_div(min(count, SEGMENT_ROWS), tiling.rows)
    column_blocks = sum(ceil_div(width, tiling.columns) for width in widths)
    shrink[len(spans), len(widths) * workers, chunks](x, *shared, workers, slots, INPUTS=inputs, **constants)
    expand[len(spans), column_blocks, chunks](
        y, *shared, workers, slots, OUTPUTS=y.shape[1], WIDTHS=tuple(widths), **constants
    )


def paged_linear(x: Tensor, pool: Pool, descriptor: int, matrix: PagedMatrix) -> Tensor:
    """A shrink whose A is the whole matrix."""
    y = x.new_empty(len(x), matrix.rows)
    paged_product[ceil_div(len(x), _DECODE.rows) * ceil_div(matrix.rows, RANKS.value),](
        *(y, x, pool.weights, pool.words, descriptor, matrix.first_tile, len(x), matrix.rows),
        INPUTS=matrix.columns,
        ROWS=_DECODE.rows,
        COLUMNS=_DECODE.columns,
        num_stages=1,
        **pool_constants(pool.layout),
    )
    return y


@kernel("x", "partials", "weights")
def shrink(
    x: tl.tensor,
    partials: tl.tensor,
    weights: tl.tensor,
    words: tl.tensor,
    entries: tl.tensor,
    segment_rows: tl.tensor,
    spans: tl.tensor,
    first_site: tl.int32,
    workers: tl.int32,
    slots: tl.int32,
    INPUTS: tl.constexpr,
    SITES: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAGE_TILES: tl.constexpr,
    PAGE_WORDS: tl.constexpr,
    LIST_WORD: tl.constexpr,
) -> None:
    """partials[row, site, block * splits + split] = x[row, the split's inputs] @ A[the block's ranks].T"""
    entry, start, count = read_span(spans, tl.program_id(0))
    part, worker = tl.program_id(1) % SITES, tl.program_id(1) // SITES
    skipped = tl.program_id(2) * ROWS
    if skipped >= count:
        return
    site, page_list = find_site(words, entries, entry, first_site + part, PAGE_WORDS, LIST_WORD)
    rank, tile = tl.load(site + RANK), tl.load(site + A_TILE)
    blocks, splits = _share_out(rank, workers, SPLITS)
    ranks = tl.arange(0, RANKS)
    if count == 1:
        row = tl.load(segment_rows + start).to(tl.int64)
        for slot in range(worker, blocks * splits, workers):
            shrunk = _bgmv_shrink(
                *(x + row * INPUTS, weights, page_list, tile, rank, slot // splits, slot % splits, splits),
                *(INPUTS, COLUMNS, PAGE_TILES),
            )
            tl.store(partials + ((row * SITES + part) * slots + slot) * RANKS + ranks, shrunk)
    else:
        places = skipped + tl.arange(0, ROWS)[:, None]
        live = places < count
        rows = tl.load(segment_rows + start + places, mask=live, other=0).to(tl.int64)
        for slot in range(worker, blocks * splits, workers):
            block = _sgmv_shrink(
                *(x + rows * INPUTS, live, weights, page_list, tile, rank, slot // splits, slot % splits),
                *(splits, INPUTS, ROWS, COLUMNS, PAGE_TILES),
            )
            targets = partials + ((rows * SITES + part) * slots + slot) * RANKS + ranks[None, :]
            tl.store(targets, block, mask=live)


@kernel("y", "partials", "weights")
def expand(
    y: tl.tensor,
    partials: tl.tensor,
    weights: tl.tensor,
    words: tl.tensor,
    entries: tl.tensor,
    segment_rows: tl.tensor,
    spans: tl.tensor,
    first_site: tl.int32,
    workers: tl.int32,
    slots: tl.int32,
    OUTPUTS: tl.constexpr,
    WIDTHS: tl.constexpr,
    SITES: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAGE_TILES: tl.constexpr,
    PAGE_WORDS: tl.constexpr,
    LIST_WORD: tl.constexpr,
) -> None:
    """y[row, site's columns] += scale * (partials[row, site], summed over splits) @ B.T"""
    entry, start, count = read_span(spans, tl.program_id(0))
    skipped = tl.program_id(2) * ROWS
    if skipped >= count:
        return
    part, offset, width, column = find_columns(tl.program_id(1), WIDTHS, SITES, COLUMNS)
    site, page_list = find_site(words, entries, entry, first_site + part, PAGE_WORDS, LIST_WORD)
    rank, tile = tl.load(site + RANK), tl.load(site + B_TILE)
    scale = tl.load(site + SCALE).to(tl.float32, bitcast=True)
    if rank == 0:
        return
    blocks, splits = _share_out(rank, workers, SPLITS)
    columns = column + tl.arange(0, COLUMNS)[None, :]
    if count == 1:
        row = tl.load(segment_rows + start + tl.arange(0, 1)[:, None]).to(tl.int64)
        target = y + row * OUTPUTS + offset + columns
        before = tl.load(target, mask=columns < width)
        terms = tl.zeros((RANKS, COLUMNS), tl.float32)
        for block in range(blocks):
            b = load_block(
                weights, page_list, tile, rank, width, block * RANKS, column, RANKS, COLUMNS, PAGE_TILES
            )
            first = partials + ((row * SITES + part) * slots + block * splits) * RANKS
            terms += tl.trans(_sum_splits(first, row >= 0, splits, SPLITS)) * b.to(tl.float32)
        after = before.to(tl.float32) + scale * tl.sum(terms, axis=0, keep_dims=True)
        tl.store(target, after, mask=columns < width)
    else:
        places = skipped + tl.arange(0, ROWS)[:, None]
        live = places < count
        rows = tl.load(segment_rows + start + places, mask=live, other=0).to(tl.int64)
        update = tl.zeros((ROWS, COLUMNS), tl.float32)
        for block in range(blocks):
            b = load_block(
                weights, page_list, tile, rank, width, block * RANKS, column, RANKS, COLUMNS, PAGE_TILES
            )
            firsts = partials + ((rows * SITES + part) * slots + block * splits) * RANKS
            shrunk = _sum_splits(firsts, live, splits, SPLITS).to(y.dtype.element_ty)
            update = tl.dot(shrunk, b.to(shrunk.dtype), update, input_precision="ieee")
        targets, inside = y + rows * OUTPUTS + offset + columns, live & (columns < width)
        tl.store(targets, tl.load(targets, mask=inside).to(tl.float32) + scale * update, mask=inside)


@kernel("y", "x", "weights")
def paged_product(
    y: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    words: tl.tensor,
    descriptor: tl.int32,
    tile: tl.int32,
    count: tl.int32,
    outputs: tl.int32,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAGE_TILES: tl.constexpr,
    PAGE_WORDS: tl.constexpr,
    LIST_WORD: tl.constexpr,
) -> None:
    """y = x @ matrix.T. Neighbouring programs share a block of the matrix, so that it leaves memory once."""
    chunks = (count + ROWS - 1) // ROWS
    block = tl.program_id(0) // chunks
    rows = (tl.program_id(0) % chunks * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    page_list = words + descriptor.to(tl.int64) * PAGE_WORDS + LIST_WORD
    product = _sgmv_shrink(
        *(x + rows * INPUTS, rows < count, weights, page_list, tile, outputs, block, 0, 1),
        *(INPUTS, ROWS, COLUMNS, PAGE_TILES),
    )
    columns = block * RANKS + tl.arange(0, RANKS)[None, :]
    tl.store(y + rows * outputs + columns, product, mask=(rows < count) & (columns < outputs))


@triton.jit
def _share_out(rank: tl.tensor, workers: tl.tensor, SPLITS: tl.constexpr) -> tuple:
    """How many blocks a rank has, and into how many splits the inputs of each are cut."""
    blocks = (rank + RANKS - 1) // RANKS
    return blocks, tl.minimum(tl.maximum(workers // tl.maximum(blocks, 1), 1), SPLITS)


@triton.jit
def _bgmv_shrink(
    x_row: tl.tensor,
    weights: tl.tensor,
    page_list: tl.tensor,
    tile: tl.tensor,
    rank: tl.tensor,
    block: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAGE_TILES: tl.constexpr,
) -> tl.tensor:
    terms = tl.zeros((RANKS, COLUMNS), tl.float32)
    for step in range(split, (INPUTS + COLUMNS - 1) // COLUMNS, splits):
        columns = step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        values = tl.load(x_row + columns, mask=columns < INPUTS, other=0.0)
        a = load_block(
            weights, page_list, tile, rank, INPUTS, block * RANKS, step * COLUMNS, RANKS, COLUMNS, PAGE_TILES
        )
        terms += a.to(tl.float32) * values.to(tl.float32)
    return tl.sum(terms, axis=1)


@triton.jit
def _sgmv_shrink(
    x_rows: tl.tensor,
    live: tl.tensor,
    weights: tl.tensor,
    page_list: tl.tensor,
    tile: tl.tensor,
    rank: tl.tensor,
    block: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAGE_TILES: tl.constexpr,
) -> tl.tensor:
    shrunk = tl.zeros((ROWS, RANKS), tl.float32)
    for step in range(split, (INPUTS + COLUMNS - 1) // COLUMNS, splits):
        columns = step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        values = tl.load(x_rows + columns, mask=live & (columns < INPUTS), other=0.0)
        a = load_block(
            weights, page_list, tile, rank, INPUTS, block * RANKS, step * COLUMNS, RANKS, COLUMNS, PAGE_TILES
        )
        shrunk = tl.dot(values, tl.trans(a.to(values.dtype)), shrunk, input_precision="ieee")
    return shrunk


@triton.jit
def _sum_splits(firsts: tl.tensor, live: tl.tensor, splits: tl.tensor, SPLITS: tl.constexpr) -> tl.tensor:
    """[rows, RANKS], from pointers [rows, 1] to each row's first slot of a block."""
    split = tl.arange(0, SPLITS)[:, None, None]
    slots = firsts[None, :, :] + split * RANKS + tl.arange(0, RANKS)[None, None, :]
    return tl.sum(tl.load(slots, mask=live[None, :, :] & (split < splits), other=0.0), axis=0)
