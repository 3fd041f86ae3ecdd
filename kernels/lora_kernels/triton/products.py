"""The four products of LoRA, each on one block of a paged matrix."""

import triton
import triton.language as tl

from lora_kernels.triton.paging import Matrix, load_block

RANKS = tl.constexpr(16)
"""In a block: the shortest sum that tensor cores take."""


@triton.jit
def bgmv_shrink(
    x_row: tl.tensor,
    a: Matrix,
    block: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    COLUMNS: tl.constexpr,
    PAGING: tl.constexpr,
) -> tl.tensor:
    """[RANKS]: x_row @ a[block].T, over the steps of COLUMNS inputs that belong to `split`."""
    terms = tl.zeros((RANKS, COLUMNS), tl.float32)
    for step in range(split, (a.width + COLUMNS - 1) // COLUMNS, splits):
        columns = step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        if COLUMNS < 256:  # So short a row would be spread over the threads in 16-bit pieces.
            columns = tl.broadcast_to(columns, (RANKS, COLUMNS))
        values = tl.load(x_row + columns, mask=columns < a.width, other=0.0)
        factors = load_block(a, block * RANKS, step * COLUMNS, RANKS, COLUMNS, PAGING)
        terms += factors.to(tl.float32) * values.to(tl.float32)
    return tl.sum(terms, axis=1)


@triton.jit
def sgmv_shrink(
    x_rows: tl.tensor,
    live: tl.tensor,
    a: Matrix,
    block: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    COLUMNS: tl.constexpr,
    PAGING: tl.constexpr,
) -> tl.tensor:
    """[rows, RANKS]: the same, for the `live` ones among pointers `x_rows` [rows, 1]."""
    shrunk = tl.zeros((x_rows.shape[0], RANKS), tl.float32)
    for step in range(split, (a.width + COLUMNS - 1) // COLUMNS, splits):
        columns = step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        values = tl.load(x_rows + columns, mask=live & (columns < a.width), other=0.0)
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
    splits: tl.tensor,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAGING: tl.constexpr,
) -> None:
    """y_row[column : column + COLUMNS] += scale * sum over splits of partials [blocks, splits, RANKS] @ b"""
    columns = column + tl.arange(0, COLUMNS)
    ranks, split = tl.arange(0, RANKS)[:, None], tl.arange(0, SPLITS)[None, :]
    before = tl.load(y_row + columns, mask=columns < b.width)
    terms = tl.zeros((RANKS, COLUMNS), tl.float32)
    for block in range((b.height + RANKS - 1) // RANKS):
        parts = tl.load(
            partials + (block * splits + split) * RANKS + ranks, mask=split < splits, other=0.0
        )
        factors = load_block(b, block * RANKS, column, RANKS, COLUMNS, PAGING)
        terms += factors.to(tl.float32) * tl.sum(parts, axis=1)[:, None]
    tl.store(
        y_row + columns,
        before.to(tl.float32) + scale * tl.sum(terms, axis=0),
        mask=columns < b.width,
    )


@triton.jit
def sgmv_expand(
    y_rows: tl.tensor,
    partials: tl.tensor,
    live: tl.tensor,
    b: Matrix,
    scale: tl.tensor,
    column: tl.tensor,
    splits: tl.tensor,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAGING: tl.constexpr,
) -> None:
    """The same, for the `live` ones among pointers `y_rows` and `partials` [rows, 1]."""
    AT_ONCE: tl.constexpr = min(SPLITS, 4)
    ranks, split = tl.arange(0, RANKS)[None, None, :], tl.arange(0, AT_ONCE)[:, None, None]
    update = tl.zeros((y_rows.shape[0], COLUMNS), tl.float32)
    for block in range((b.height + RANKS - 1) // RANKS):
        factors = load_block(b, block * RANKS, column, RANKS, COLUMNS, PAGING)
        parts = tl.zeros((AT_ONCE, y_rows.shape[0], RANKS), tl.float32)
        for first in range(0, splits, AT_ONCE):
            sources = partials[None, :, :] + (block * splits + first + split) * RANKS + ranks
            parts += tl.load(sources, mask=live[None, :, :] & (first + split < splits), other=0.0)
        shrunk = tl.sum(parts, axis=0).to(y_rows.dtype.element_ty)
        update = tl.dot(shrunk, factors.to(shrunk.dtype), update, input_precision="ieee")
    columns = column + tl.arange(0, COLUMNS)[None, :]
    inside = live & (columns < b.width)
    before = tl.load(y_rows + columns, mask=inside)
    tl.store(y_rows + columns, before.to(tl.float32) + scale * update, mask=inside)
