"""Reading the index table and the adapters that it points to. `lora_kernels.pool` describes the format."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from lora_kernels import metadata, pool

# A kernel may refer to a global only if it is a constexpr.
KEY, START, COUNT = map(tl.constexpr, (metadata.KEY, metadata.START, metadata.COUNT))
RANK, SCALE, A_TILE, B_TILE = map(tl.constexpr, (pool.RANK, pool.SCALE, pool.A_TILE, pool.B_TILE))
AFFINE_TILE, AFFINE_COLUMNS = map(tl.constexpr, (pool.AFFINE_TILE, pool.AFFINE_COLUMNS))
TILE_ROWS, TILE_COLUMNS = map(tl.constexpr, (pool.TILE_ROWS, pool.TILE_COLUMNS))
SITE_WORDS, BLOCK_SIZE = map(tl.constexpr, (pool.SITE_WORDS, pool.BLOCK_SIZE))


class Matrix(NamedTuple):
    """A matrix of an adapter, as a kernel sees it."""

    weights: tl.tensor
    page_list: tl.tensor
    first_tile: tl.tensor
    height: tl.tensor
    width: tl.tensor


@dataclass(frozen=True)
class Paging:
    """What a kernel that reads adapters is compiled for. It takes this as one constant."""

    page_tiles: int
    page_words: int
    list_word: int
    has_long_lists: bool

    @classmethod
    def of(cls, memory: pool.Pool) -> "Paging":
        layout = memory.layout
        return cls(
            layout.tiles_per_page, layout.page_words, layout.page_list_word, memory.has_long_lists
        )


@triton.jit
def read_span(spans: tl.tensor, segment: tl.tensor) -> tuple:
    span = spans + 3 * segment
    return tl.load(span + KEY), tl.load(span + START), tl.load(span + COUNT)


@triton.jit
def find_site(
    words: tl.tensor,
    entries: tl.tensor,
    entry: tl.tensor,
    site: tl.tensor,
    PAGING: tl.constexpr,
) -> tuple:
    """Pointers to an entry's words for `site`, and to its page list."""
    descriptor = words + tl.load(entries + 2 * entry).to(tl.int64) * PAGING.page_words
    shift = tl.load(entries + 2 * entry + 1)
    return descriptor + (site + shift) * SITE_WORDS, descriptor + PAGING.list_word


@triton.jit
def find_columns(
    block: tl.tensor, WIDTHS: tl.constexpr, SITES: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple:
    """Where a block of a projection's columns lies, when each site is cut into blocks of its own.

    Returns the site's place in the projection, its offset and width, and the block's first column within it.
    """
    part, offset = tl.full((), 0, tl.int32), tl.full((), 0, tl.int32)
    width, column = tl.full((), WIDTHS[0], tl.int32), block * COLUMNS
    for following in tl.static_range(1, SITES):
        beyond = (part == following - 1) & (column >= width)
        part = tl.where(beyond, following, part)
        offset = tl.where(beyond, offset + width, offset)
        column = tl.where(
            beyond, column - (WIDTHS[following - 1] + COLUMNS - 1) // COLUMNS * COLUMNS, column
        )
        width = tl.where(beyond, WIDTHS[following], width)
    return part, offset, width, column


@triton.jit
def locate(
    page_list: tl.tensor, tiles: tl.tensor, present: tl.tensor, PAGING: tl.constexpr
) -> tl.tensor:
    """The place in the whole pool, counted in tiles, of an adapter's `tiles`."""
    entries = page_list + tiles // PAGING.page_tiles
    if PAGING.has_long_lists:
        # An entry may lie in a later page of the image. Move by how far that is from where it would follow.
        holders = (PAGING.list_word + tiles // PAGING.page_tiles) // PAGING.page_words
        distances = (
            tl.load(page_list + holders, mask=present, other=0) - tl.load(page_list) - holders
        )
        entries += distances.to(tl.int64) * PAGING.page_words
    pages = tl.load(entries, mask=present, other=0)
    return pages.to(tl.int64) * PAGING.page_tiles + tiles % PAGING.page_tiles


@triton.jit
def load_block(
    matrix: Matrix,
    row: tl.tensor,
    column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAGING: tl.constexpr,
) -> tl.tensor:
    """matrix[row : row + ROWS, column : column + COLUMNS], with zeros beyond its edges.

    Pages are looked up per tile row and not per element, and a tile row is read in 128-bit pieces.
    """
    across = (matrix.width + TILE_COLUMNS - 1) // TILE_COLUMNS
    rows = row + tl.arange(0, ROWS)[:, None]
    along = column // TILE_COLUMNS + tl.arange(0, COLUMNS // TILE_COLUMNS)[None, :]
    present = (rows < matrix.height) & (along < across)
    tiles = matrix.first_tile + rows // TILE_ROWS * across + along
    places = locate(matrix.page_list, tiles, present, PAGING)
    starts = matrix.weights + (places * TILE_ROWS + rows % TILE_ROWS) * TILE_COLUMNS
    block = starts[:, :, None] + tl.arange(0, TILE_COLUMNS)[None, None, :]
    return tl.reshape(tl.load(block, mask=present[:, :, None], other=0.0), (ROWS, COLUMNS))
