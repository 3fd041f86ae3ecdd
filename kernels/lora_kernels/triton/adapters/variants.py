"""What adapters need beyond plain LoRA: gains and biases, and whole matrices of their own."""

import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from lora_kernels.metadata import LoRAMapping, Projection
from lora_kernels.pool import PagedMatrix, Pool, ceil_div
from lora_kernels.triton.adapters.products import RANKS, sgmv_shrink
from lora_kernels.triton.jit import kernel
from lora_kernels.triton.paging import (
    AFFINE_COLUMNS,
    AFFINE_TILE,
    Matrix,
    Paging,
    find_columns,
    find_site,
    locate,
)

_AFFINE_BLOCK = tl.constexpr(1024)
_PRODUCT_ROWS = tl.constexpr(16)
_PRODUCT_COLUMNS = tl.constexpr(256)
_INPUT_GROUP = tl.constexpr(8)
"""Inputs are counted in groups of so many, to tell the compiler that rows allow 128-bit loads."""


def affine(y: Tensor, x: Tensor, projection: Projection, mapping: LoRAMapping) -> None:
    """Apply an adapter's gain and bias on each output: DoRA, trained biases and replaced norms."""
    num_blocks = sum(ceil_div(width, _AFFINE_BLOCK.value) for width in projection.widths)
    gain_and_bias[len(y), num_blocks](
        y,
        x,
        mapping.pool.floats,
        mapping.pool.words,
        mapping.loras,
        mapping.token_lora_indices,
        projection.first_site,
        STRIDE=y.shape[1],
        WIDTHS=projection.widths,
        NUM_SITES=len(projection.widths),
        PAGING=Paging.of(mapping.pool),
    )


def paged_linear(x: Tensor, pool: Pool, descriptor: int, matrix: PagedMatrix) -> Tensor:
    """Multiply by a whole matrix of one adapter, such as a replaced head or a Medusa head.

    The width is no constant of the kernel, since for a LoRA on the embedding it is the rank.
    """
    num_missing = -matrix.num_columns % _INPUT_GROUP.value
    if num_missing:
        x = pad(x, (0, num_missing))  # The matrix's tiles hold zeros there.
    y = x.new_empty(len(x), matrix.num_rows)
    num_programs = ceil_div(len(x), _PRODUCT_ROWS.value) * ceil_div(matrix.num_rows, RANKS.value)
    paged_product[num_programs,](
        y,
        x,
        pool.weights,
        pool.words,
        descriptor,
        matrix.first_tile,
        num_rows=len(x),
        out_features=matrix.num_rows,
        num_input_groups=x.shape[1] // _INPUT_GROUP.value,
        PAGING=Paging.of(pool),
        num_stages=1,
    )
    return y


@kernel("y", "x", "floats")
def gain_and_bias(
    y: tl.tensor,
    x: tl.tensor,
    floats: tl.tensor,
    words: tl.tensor,
    loras: tl.tensor,
    token_lora_indices: tl.tensor,
    first_site: tl.int32,
    STRIDE: tl.constexpr,
    WIDTHS: tl.constexpr,
    NUM_SITES: tl.constexpr,
    PAGING: tl.constexpr,
) -> None:
    """y[row, site's columns] = gain * x[row, site's columns] + bias"""
    row = tl.program_id(0).to(tl.int64)
    lora_index = tl.load(token_lora_indices + row)
    if lora_index < 0:
        return
    site, offset, width, column = find_columns(tl.program_id(1), WIDTHS, NUM_SITES, _AFFINE_BLOCK)
    site_words, page_list = find_site(words, loras, lora_index, first_site + site, PAGING)
    first_tile = tl.load(site_words + AFFINE_TILE)
    if first_tile == 0:
        return

    tiles = column // AFFINE_COLUMNS + tl.arange(0, _AFFINE_BLOCK // AFFINE_COLUMNS)[:, None]
    columns_in_tile = tl.arange(0, AFFINE_COLUMNS)[None, :]
    columns = tiles * AFFINE_COLUMNS + columns_in_tile
    is_inside = columns < width
    places = locate(page_list, first_tile + tiles, tiles * AFFINE_COLUMNS < width, PAGING)
    gains = floats + places * (PAGING.page_words // PAGING.tiles_per_page) + columns_in_tile
    gain = tl.load(gains, mask=is_inside)
    bias = tl.load(gains + AFFINE_COLUMNS, mask=is_inside)

    elements = row * STRIDE + offset + columns
    values = tl.load(x + elements, mask=is_inside).to(tl.float32)
    tl.store(y + elements, gain * values + bias, mask=is_inside)


@kernel("y", "x", "weights")
def paged_product(
    y: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    words: tl.tensor,
    descriptor: tl.int32,
    first_tile: tl.int32,
    num_rows: tl.int32,
    out_features: tl.int32,
    num_input_groups: tl.int32,
    PAGING: tl.constexpr,
) -> None:
    """y = x @ matrix.T, which is a shrink with the matrix for its A.

    The programs that read the same block of the matrix are neighbours.
    """
    in_features = num_input_groups * _INPUT_GROUP
    num_chunks = (num_rows + _PRODUCT_ROWS - 1) // _PRODUCT_ROWS
    block = tl.program_id(0) // num_chunks
    first_row = tl.program_id(0) % num_chunks * _PRODUCT_ROWS
    rows = (first_row + tl.arange(0, _PRODUCT_ROWS)[:, None]).to(tl.int64)
    is_live = rows < num_rows

    page_list = words + descriptor.to(tl.int64) * PAGING.page_words + PAGING.page_list_word
    matrix = Matrix(weights, page_list, first_tile, out_features, in_features)
    x_rows = x + rows * in_features
    product = sgmv_shrink(x_rows, is_live, matrix, block, 0, 1, _PRODUCT_COLUMNS, PAGING)
    columns = block * RANKS + tl.arange(0, RANKS)[None, :]
    tl.store(y + rows * out_features + columns, product, mask=is_live & (columns < out_features))
