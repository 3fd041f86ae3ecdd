"""Reading a `LoRAMapping` and its adapters. `lora_kernels.pool` describes their format."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from lora_kernels import metadata, pool
from lora_kernels.pool import Pool

# A kernel may refer to a global only if it is a constexpr.
KEY = tl.constexpr(metadata.KEY)
START = tl.constexpr(metadata.START)
COUNT = tl.constexpr(metadata.COUNT)
SPAN_WORDS = tl.constexpr(metadata.SPAN_WORDS)
DESCRIPTOR = tl.constexpr(metadata.DESCRIPTOR)
SITE_SHIFT = tl.constexpr(metadata.SITE_SHIFT)
LORA_WORDS = tl.constexpr(metadata.LORA_WORDS)
RANK = tl.constexpr(pool.RANK)
SCALE = tl.constexpr(pool.SCALE)
A_TILE = tl.constexpr(pool.A_TILE)
B_TILE = tl.constexpr(pool.B_TILE)
AFFINE_TILE = tl.constexpr(pool.AFFINE_TILE)
SITE_WORDS = tl.constexpr(pool.SITE_WORDS)
AFFINE_COLUMNS = tl.constexpr(pool.AFFINE_COLUMNS)
TILE_ROWS = tl.constexpr(pool.TILE_ROWS)
TILE_COLUMNS = tl.constexpr(pool.TILE_COLUMNS)
BLOCK_SIZE = tl.constexpr(pool.BLOCK_SIZE)


class Matrix(NamedTuple):
    """A matrix of an adapter, as a kernel sees it."""

    weights: tl.tensor
    page_list: tl.tensor
    first_tile: tl.tensor
    num_rows: tl.tensor
    num_columns: tl.tensor


@dataclass(frozen=True)
class Paging:
    """The pool's layout, as the one constant for which a kernel that reads adapters is compiled."""

    tiles_per_page: int
    page_words: int
    page_list_word: int
    has_long_lists: bool

    @classmethod
    def of(cls, pool: Pool) -> "Paging":
        layout = pool.layout
        return cls(
            layout.tiles_per_page, layout.page_words, layout.page_list_word, pool.has_long_lists
        )


@triton.jit
def read_span(spans: tl.tensor, segment: tl.tensor) -> tuple:
    """Return a segment's key, start and count."""
    span = spans + SPAN_WORDS * segment
    return tl.load(span + KEY), tl.load(span + START), tl.load(span + COUNT)


@triton.jit
def find_site(
    words: tl.tensor, loras: tl.tensor, lora_index: tl.tensor, site: tl.tensor, PAGING: tl.constexpr
) -> tuple:
    """Return pointers to an adapter's words for `site`, and to its page list."""
    lora = loras + LORA_WORDS * lora_index
    descriptor = words + tl.load(lora + DESCRIPTOR).to(tl.int64) * PAGING.page_words
    shift = tl.load(lora + SITE_SHIFT)
    return descriptor + (site + shift) * SITE_WORDS, descriptor + PAGING.page_list_word


@triton.jit
def find_columns(
    block: tl.tensor, WIDTHS: tl.constexpr, NUM_SITES: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple:
    """Find a block of a projection's columns, when each site is cut into blocks of its own.

    Returns the site's number in the projection, the site's first column and its width, and the
    block's first column within the site.
    """
    number = tl.full((), 0, tl.int32)
    offset = tl.full((), 0, tl.int32)
    width = tl.full((), WIDTHS[0], tl.int32)
    column = block * COLUMNS
    for following in tl.static_range(1, NUM_SITES):
        is_beyond = (number == following - 1) & (column >= width)
        number = tl.where(is_beyond, following, number)
        offset = tl.where(is_beyond, offset + width, offset)
        in_following = column - (WIDTHS[following - 1] + COLUMNS - 1) // COLUMNS * COLUMNS
        column = tl.where(is_beyond, in_following, column)
        width = tl.where(is_beyond, WIDTHS[following], width)
    return number, offset, width, column


@triton.jit
def locate(
    page_list: tl.tensor, tiles: tl.tensor, is_present: tl.tensor, PAGING: tl.constexpr
) -> tl.tensor:
    """Find an adapter's `tiles`, counted in tiles from the pool's start."""
    page_numbers = tiles // PAGING.tiles_per_page
    list_words = page_list + page_numbers
    if PAGING.has_long_lists:
        # The word may lie in a later page of the adapter. Move by how far that page is from where
        # it would be if the pages followed one another.
        list_page_numbers = (PAGING.page_list_word + page_numbers) // PAGING.page_words
        list_pages = tl.load(page_list + list_page_numbers, mask=is_present, other=0)
        distances = list_pages - tl.load(page_list) - list_page_numbers
        list_words += distances.to(tl.int64) * PAGING.page_words
    pages = tl.load(list_words, mask=is_present, other=0)
    return pages.to(tl.int64) * PAGING.tiles_per_page + tiles % PAGING.tiles_per_page


@triton.jit
def load_block(
    matrix: Matrix,
    row: tl.tensor,
    column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAGING: tl.constexpr,
) -> tl.tensor:
    """Load matrix[row : row + ROWS, column : column + COLUMNS], with zeros beyond its edges.

    Pages are looked up for each row of a tile, which is then read in 128-bit pieces.
    """
    tiles_per_strip = (matrix.num_columns + TILE_COLUMNS - 1) // TILE_COLUMNS
    rows = row + tl.arange(0, ROWS)[:, None]
    tiles_in_strip = column // TILE_COLUMNS + tl.arange(0, COLUMNS // TILE_COLUMNS)[None, :]
    is_present = (rows < matrix.num_rows) & (tiles_in_strip < tiles_per_strip)
    tiles = matrix.first_tile + rows // TILE_ROWS * tiles_per_strip + tiles_in_strip
    places = locate(matrix.page_list, tiles, is_present, PAGING)
    starts = matrix.weights + (places * TILE_ROWS + rows % TILE_ROWS) * TILE_COLUMNS
    block = starts[:, :, None] + tl.arange(0, TILE_COLUMNS)[None, None, :]
    return tl.reshape(tl.load(block, mask=is_present[:, :, None], other=0.0), (ROWS, COLUMNS))
