"""The page pool, and how an adapter lies in it.

A page holds the KV of BLOCK_SIZE positions for some layers, a part of one sequence's recurrent
state, or a part of one adapter. A packed adapter is a run of equal tiles, cut into pages that may
lie anywhere. It starts with its descriptor, in int32 words:

    for each site:  RANK, SCALE (float32 bits), A_TILE, B_TILE, AFFINE_TILE    zeros where absent
    then:           the numbers of the adapter's pages, in order

Tile t is tile `t % tiles_per_page` of page `pages[t // tiles_per_page]`, so none straddles a page.

The sites lie within the first page. The page list is as long as its adapter needs, and runs on
into the next pages if it must: the part of it that lies in the first page says where those are.
Only a model with pages of a few kilobytes ever needs that second look-up.

A matrix [rows, columns] is padded with zeros to whole tiles of TILE_ROWS x TILE_COLUMNS, stored one
strip of rows after another. A is [rank, in_features] and B is stored transposed, as
[rank, out_features]. An affine tile holds AFFINE_COLUMNS gains, then as many biases, in float32.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from lora_kernels.host import huge_bytes

BLOCK_SIZE = 16
"""The positions in one block of KV."""
TILE_ROWS = 8
TILE_COLUMNS = 64
TILE_ELEMENTS = TILE_ROWS * TILE_COLUMNS
AFFINE_COLUMNS = 128
RANK, SCALE, A_TILE, B_TILE, AFFINE_TILE = range(5)
SITE_WORDS = 5
WORD_BYTES = 4
_MIN_DIRECT_PAGES = 1024


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


@dataclass(frozen=True)
class PoolLayout:
    """The size of a pool's pages, and the types of what they hold."""

    num_sites: int
    page_bytes: int
    adapter_dtype: torch.dtype
    kv_dtype: torch.dtype

    def __post_init__(self) -> None:
        if self.page_bytes % self.tile_bytes or self.num_direct_pages < _MIN_DIRECT_PAGES:
            raise ValueError(
                f"a page of {self.page_bytes} bytes must hold a descriptor, and whole tiles"
            )

    @classmethod
    def smallest(
        cls, num_sites: int, adapter_dtype: torch.dtype, kv_dtype: torch.dtype, kv_bytes: int = 0
    ) -> Self:
        """Return the layout with the smallest page that holds a descriptor, or `kv_bytes`."""
        tile_bytes = TILE_ELEMENTS * adapter_dtype.itemsize
        descriptor_bytes = WORD_BYTES * (num_sites * SITE_WORDS + _MIN_DIRECT_PAGES)
        num_tiles = ceil_div(max(kv_bytes, descriptor_bytes), tile_bytes)
        return cls(num_sites, num_tiles * tile_bytes, adapter_dtype, kv_dtype)

    @cached_property
    def tile_bytes(self) -> int:
        return TILE_ELEMENTS * self.adapter_dtype.itemsize

    @cached_property
    def tiles_per_page(self) -> int:
        return self.page_bytes // self.tile_bytes

    @cached_property
    def page_words(self) -> int:
        return self.page_bytes // WORD_BYTES

    @cached_property
    def page_list_word(self) -> int:
        """The word of a descriptor at which its page list starts."""
        return self.num_sites * SITE_WORDS

    @cached_property
    def num_direct_pages(self) -> int:
        """How much of a page list lies in the adapter's first page."""
        return self.page_words - self.page_list_word


class PagedMatrix(NamedTuple):
    """Where a matrix lies in a packed adapter."""

    first_tile: int
    num_rows: int
    num_columns: int


class Pool:
    """One allocation, seen as [pages, elements] in each type that it holds."""

    def __init__(self, layout: PoolLayout, num_pages: int, device: torch.device) -> None:
        self.layout = layout
        self.has_long_lists = num_pages > layout.num_direct_pages
        """Whether the pool has room for an adapter whose page list outgrows a page."""
        self.spare_page = num_pages
        """One more page than was asked for, which may hold anything.

        It takes the writes of padding tokens and vector loads past the end, and block tables name
        it for the blocks that a sliding window has left.
        """
        num_bytes = (num_pages + 1) * layout.page_bytes
        if device.type == "cpu":
            memory = huge_bytes(num_bytes)
        else:
            memory = torch.empty(num_bytes, dtype=torch.uint8, device=device)
        self.bytes = memory.view(num_pages + 1, layout.page_bytes)
        self.words = self.bytes.view(torch.int32)
        self.floats = self.bytes.view(torch.float32)
        self.weights = self.bytes.view(layout.adapter_dtype)
        self.kv = self.bytes.view(layout.kv_dtype)

    def locate(self, descriptors: Tensor | int, tiles: Tensor) -> Tensor:
        """Find `tiles` of the adapters at `descriptors`, counted in tiles from the pool's start."""
        layout = self.layout
        words = self.words.view(-1)

        list_words = layout.page_list_word + tiles.long() // layout.tiles_per_page
        list_pages = descriptors
        if self.has_long_lists:
            page_lists = descriptors * layout.page_words + layout.page_list_word
            list_pages = words[page_lists + list_words // layout.page_words].long()
            list_words = list_words % layout.page_words
        pages = words[list_pages * layout.page_words + list_words].long()
        return pages * layout.tiles_per_page + tiles % layout.tiles_per_page

    def gather(self, descriptor: int, matrix: PagedMatrix, rows: Tensor, columns: Tensor) -> Tensor:
        """Return matrix[rows, columns], with the two index tensors broadcast together."""
        tiles_per_strip = ceil_div(matrix.num_columns, TILE_COLUMNS)
        tiles = matrix.first_tile + rows // TILE_ROWS * tiles_per_strip + columns // TILE_COLUMNS
        within_tile = rows % TILE_ROWS * TILE_COLUMNS + columns % TILE_COLUMNS
        return self.weights.view(-1)[self.locate(descriptor, tiles) * TILE_ELEMENTS + within_tile]
