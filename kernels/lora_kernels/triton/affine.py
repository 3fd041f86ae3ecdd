"""An adapter's gain and bias on each output: DoRA, trained biases and replaced norms."""

import triton.language as tl
from torch import Tensor

from lora_kernels.metadata import LoRAMapping, Projection
from lora_kernels.pool import ceil_div
from lora_kernels.triton.jit import kernel
from lora_kernels.triton.paging import (
    AFFINE_COLUMNS,
    AFFINE_TILE,
    Paging,
    find_columns,
    find_site,
    locate,
)

_COLUMNS = 1024


def affine(y: Tensor, x: Tensor, projection: Projection, table: LoRAMapping) -> None:
    pool, widths = table.pool, tuple(projection.widths)
    gain_and_bias[len(y), sum(ceil_div(width, _COLUMNS) for width in widths)](
        *(
            y,
            x,
            pool.floats,
            pool.words,
            table.entries,
            table.token_lora_indices,
            projection.first_site,
        ),
        OUTPUTS=y.shape[1],
        WIDTHS=widths,
        SITES=len(widths),
        COLUMNS=_COLUMNS,
        PAGING=Paging.of(pool),
    )


@kernel("y", "x", "floats")
def gain_and_bias(
    y: tl.tensor,
    x: tl.tensor,
    floats: tl.tensor,
    words: tl.tensor,
    entries: tl.tensor,
    row_entries: tl.tensor,
    first_site: tl.int32,
    OUTPUTS: tl.constexpr,
    WIDTHS: tl.constexpr,
    SITES: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAGING: tl.constexpr,
) -> None:
    """y[row, site's columns] = gain * x[row, the same] + bias"""
    row = tl.program_id(0).to(tl.int64)
    entry = tl.load(row_entries + row)
    if entry < 0:
        return
    part, offset, width, column = find_columns(tl.program_id(1), WIDTHS, SITES, COLUMNS)
    site, page_list = find_site(words, entries, entry, first_site + part, PAGING)
    first_tile = tl.load(site + AFFINE_TILE)
    if first_tile == 0:
        return
    tiles = column // AFFINE_COLUMNS + tl.arange(0, COLUMNS // AFFINE_COLUMNS)[:, None]
    within = tl.arange(0, AFFINE_COLUMNS)[None, :]
    columns = tiles * AFFINE_COLUMNS + within
    inside = columns < width
    places = locate(page_list, first_tile + tiles, tiles * AFFINE_COLUMNS < width, PAGING)
    gains = floats + places * (PAGING.page_words // PAGING.page_tiles) + within
    gain, bias = tl.load(gains, mask=inside), tl.load(gains + AFFINE_COLUMNS, mask=inside)
    elements = row * OUTPUTS + offset + columns
    tl.store(
        y + elements, gain * tl.load(x + elements, mask=inside).to(tl.float32) + bias, mask=inside
    )
