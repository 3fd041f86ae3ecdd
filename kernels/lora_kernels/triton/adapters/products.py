"""The four products of LoRA, each on one block of a paged matrix."""

import triton
import triton.language as tl

from lora_kernels.triton.paging import Matrix, load_block

RANKS = tl.constexpr(16)
"""The ranks in a block. It is the shortest sum that tensor cores take."""


@triton.jit
def bgmv_shrink(
    x_row: tl.tensor,
    a: Matrix,
    block: tl.tensor,
    split: tl.tensor,
    num_splits: tl.tensor,
    COLUMNS: tl.constexpr,
    PAGING: tl.constexpr,
) -> tl.tensor:
    """Return x_row @ a[block].T as [RANKS], over the steps of COLUMNS that belong to `split`."""
    terms = tl.zeros((RANKS, COLUMNS), tl.float32)
    for step in range(split, (a.num_columns + COLUMNS - 1) // COLUMNS, num_splits):
        columns = step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        if COLUMNS < 256:  # So short a row would be spread over the threads in 16-bit pieces.
            columns = tl.broadcast_to(columns, (RANKS, COLUMNS))
        values = tl.load(x_row + columns, mask=columns < a.num_columns, other=0.0)
        factors = load_block(a, block * RANKS, step * COLUMNS, RANKS, COLUMNS, PAGING)
        terms += factors.to(tl.float32) * values.to(tl.float32)
    return tl.sum(terms, axis=1)


@triton.jit
def sgmv_shrink(
    x_rows: tl.tensor,
    is_live: tl.tensor,
    a: Matrix,
    block: tl.tensor,
    split: tl.tensor,
    num_splits: tl.tensor,
    COLUMNS: tl.constexpr,
    PAGING: tl.constexpr,
) -> tl.tensor:
    """Do as `bgmv_shrink`, for the live pointers in `x_rows` [rows, 1]. Returns [rows, RANKS]."""
    shrunk = tl.zeros((x_rows.shape[0], RANKS), tl.float32)
    for step in range(split, (a.num_columns + COLUMNS - 1) // COLUMNS, num_splits):
        columns = step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        values = tl.load(x_rows + columns, mask=is_live & (columns < a.num_columns), other=0.0)
        factors = load_block(a, block * RANKS, step * COLUMNS, RANKS, COLUMNS, PAGING)
        shrunk = tl.dot(values, tl.trans(factors.to(values.dtype)), shrunk, input_precision="ieee")
    return shrunk


@triton.jit
def bgmv_expand(
    y_row: tl.tensor,
    partials: tl.tensor,
    b: Matrix,
    scale: tl.tensor,
    column: tl.tensor,
    num_splits: tl.tensor,
    MAX_SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAGING: tl.constexpr,
) -> None:
    """y_row[column : column + COLUMNS] += scale * (partials, summed over the splits) @ b

    `partials` is [blocks, num_splits, RANKS].
    """
    columns = column + tl.arange(0, COLUMNS)
    ranks = tl.arange(0, RANKS)[:, None]
    split = tl.arange(0, MAX_SPLITS)[None, :]
    before = tl.load(y_row + columns, mask=columns < b.num_columns)
    terms = tl.zeros((RANKS, COLUMNS), tl.float32)
    for block in range((b.num_rows + RANKS - 1) // RANKS):
        sources = partials + (block * num_splits + split) * RANKS + ranks
        parts = tl.load(sources, mask=split < num_splits, other=0.0)
        factors = load_block(b, block * RANKS, column, RANKS, COLUMNS, PAGING)
        terms += factors.to(tl.float32) * tl.sum(parts, axis=1)[:, None]
    after = before.to(tl.float32) + scale * tl.sum(terms, axis=0)
    tl.store(y_row + columns, after, mask=columns < b.num_columns)


@triton.jit
def sgmv_expand(
    y_rows: tl.tensor,
    partials: tl.tensor,
    is_live: tl.tensor,
    b: Matrix,
    scale: tl.tensor,
    column: tl.tensor,
    num_splits: tl.tensor,
    MAX_SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAGING: tl.constexpr,
) -> None:
    """Do as `bgmv_expand`, for the live pointers in `y_rows` and `partials` [rows, 1]."""
    AT_ONCE: tl.constexpr = min(MAX_SPLITS, 4)
    ranks = tl.arange(0, RANKS)[None, None, :]
    split = tl.arange(0, AT_ONCE)[:, None, None]
    update = tl.zeros((y_rows.shape[0], COLUMNS), tl.float32)
    for block in range((b.num_rows + RANKS - 1) // RANKS):
        factors = load_block(b, block * RANKS, column, RANKS, COLUMNS, PAGING)
        parts = tl.zeros((AT_ONCE, y_rows.shape[0], RANKS), tl.float32)
        for first in range(0, num_splits, AT_ONCE):
            sources = partials[None, :, :] + (block * num_splits + first + split) * RANKS + ranks
            is_written = is_live[None, :, :] & (first + split < num_splits)
            parts += tl.load(sources, mask=is_written, other=0.0)
        shrunk = tl.sum(parts, axis=0).to(y_rows.dtype.element_ty)
        update = tl.dot(shrunk, factors.to(shrunk.dtype), update, input_precision="ieee")
    columns = column + tl.arange(0, COLUMNS)[None, :]
    is_inside = is_live & (columns < b.num_columns)
    before = tl.load(y_rows + columns, mask=is_inside)
    tl.store(y_rows + columns, before.to(tl.float32) + scale * update, mask=is_inside)
