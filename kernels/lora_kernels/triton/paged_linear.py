"""A whole matrix that belongs to one adapter, as a replaced head or a Medusa head does."""

import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from lora_kernels.pool import PagedMatrix, Pool, ceil_div
from lora_kernels.triton.jit import kernel
from lora_kernels.triton.paging import Matrix, Paging
from lora_kernels.triton.products import RANKS, sgmv_shrink

_ROWS, _COLUMNS = tl.constexpr(16), tl.constexpr(256)
_GROUP = tl.constexpr(8)
"""Inputs are counted in groups of so many, which tells the compiler that rows allow 128-bit loads."""


def paged_linear(x: Tensor, pool: Pool, descriptor: int, matrix: PagedMatrix) -> Tensor:
    """The width is no constant of the kernel, since for a LoRA on the embedding it is the adapter's rank."""
    if num_missing := -matrix.num_columns % _GROUP.value:
        x = pad(x, (0, num_missing))  # The matrix's tiles hold zeros there.
    num_groups = x.shape[1] // _GROUP.value
    y = x.new_empty(len(x), matrix.num_rows)
    tables = (pool.weights, pool.words, descriptor, matrix.first_tile)
    paged_product[ceil_div(len(x), _ROWS.value) * ceil_div(matrix.num_rows, RANKS.value),](
        y, x, *tables, *y.shape, num_groups, num_stages=1, PAGING=Paging.of(pool)
    )
    return y


@kernel("y", "x", "weights")
def paged_product(
    y: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    words: tl.tensor,
    descriptor: tl.int32,
    first_tile: tl.int32,
    count: tl.int32,
    outputs: tl.int32,
    num_groups: tl.int32,
    PAGING: tl.constexpr,
) -> None:
    """y = x @ matrix.T: a shrink whose A is the matrix. Programs that read the same block are neighbours."""
    inputs = num_groups * _GROUP
    chunks = (count + _ROWS - 1) // _ROWS
    block = tl.program_id(0) // chunks
    rows = (tl.program_id(0) % chunks * _ROWS + tl.arange(0, _ROWS)[:, None]).to(tl.int64)
    page_list = words + descriptor.to(tl.int64) * PAGING.page_words + PAGING.list_word
    matrix = Matrix(weights, page_list, first_tile, outputs, inputs)
    product = sgmv_shrink(x + rows * inputs, rows < count, matrix, block, 0, 1, _COLUMNS, PAGING)
    columns = block * RANKS + tl.arange(0, RANKS)[None, :]
    tl.store(y + rows * outputs + columns, product, mask=(rows < count) & (columns < outputs))
