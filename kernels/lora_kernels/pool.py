"""The page pool, and how an adapter lies in it.

A page holds either the KV of BLOCK_SIZE positions for every layer, or a part of one adapter. An adapter is
an *image*: a run of equal tiles, cut into pages that may lie anywhere. It starts with its descriptor, in
int32 words:

    for each site:  RANK, SCALE (float32 bits), A_TILE, B_TILE, AFFINE_TILE        all zero where it is absent
    then:           the numbers of the adapter's pages, in order

Tile t is tile `t % tiles_per_page` of page `pages[t // tiles_per_page]`, so none straddles a page.

The sites lie within the first page. The page list is as long as its adapter needs, and runs on into the next
pages if it must: the part of it that lies in the first page says where those are. Only a model with pages of
a few kilobytes ever needs that second look-up.

A matrix [rows, columns] is padded with zeros to whole tiles of TILE_ROWS x TILE_COLUMNS, stored one strip of
rows after another. A is [rank, inputs] and B is stored transposed, as [rank, outputs]. An affine tile holds,
in float32, AFFINE_COLUMNS gains and then as many biases.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from lora_kernels.host import huge_bytes

BLOCK_SIZE = 16
TILE_ROWS = 8
TILE_COLUMNS = 64
TILE_ELEMENTS = TILE_ROWS * TILE_COLUMNS
AFFINE_COLUMNS = 128
RANK, SCALE, A_TILE, B_TILE, AFFINE_TILE = range(5)
SITE_WORDS = 5
_MIN_DIRECT_PAGES = 1024


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


@dataclass(frozen=True)
class PoolLayout:
    num_sites: int
    num_kv_elements: int
    """In one block: layers * 2 * KV heads * BLOCK_SIZE * head size."""
    weight_dtype: torch.dtype
    kv_dtype: torch.dtype

    @cached_property
    def tile_bytes(self) -> int:
        return TILE_ELEMENTS * self.weight_dtype.itemsize

    @cached_property
    def page_list_word(self) -> int:
        return self.num_sites * SITE_WORDS

    @cached_property
    def tiles_per_page(self) -> int:
        block_bytes = self.num_kv_elements * self.kv_dtype.itemsize
        descriptor_bytes = 4 * (self.page_list_word + _MIN_DIRECT_PAGES)
        return ceil_div(max(block_bytes, descriptor_bytes), self.tile_bytes)

    @cached_property
    def page_bytes(self) -> int:
        return self.tiles_per_page * self.tile_bytes

    @cached_property
    def page_words(self) -> int:
        return self.page_bytes // 4

    @cached_property
    def num_direct_pages(self) -> int:
        """How many entries of a page list lie in the adapter's first page."""
        return self.page_words - self.page_list_word


class PagedMatrix(NamedTuple):
    """Where a matrix lies in an adapter's image."""

    first_tile: int
    rows: int
    columns: int


class Pool:
    """One allocation, seen as [pages, elements] in each type that it holds."""

    def __init__(self, layout: PoolLayout, pages: int, device: torch.device) -> None:
        self.layout = layout
        self.has_long_lists = pages > layout.num_direct_pages
        """Whether it has room for an adapter whose page list outgrows a page."""
        self.spare_page = pages
        """One page more than was asked for: it takes padding rows' writes and vector loads past the end."""
        size = (pages + 1) * layout.page_bytes
        on_host = device.type == "cpu"
        memory = (
            huge_bytes(size) if on_host else torch.empty(size, dtype=torch.uint8, device=device)
        )
        self.bytes = memory.view(pages + 1, layout.page_bytes)
        self.words = self.bytes.view(torch.int32)
        self.floats = self.bytes.view(torch.float32)
        self.weights = self.bytes.view(layout.weight_dtype)
        self.kv = self.bytes.view(layout.kv_dtype)

    def locate(self, descriptors: Tensor | int, tiles: Tensor) -> Tensor:
        """The place in the whole pool, counted in tiles, of tiles of the adapters at `descriptors`."""
        per_page = self.layout.tiles_per_page
        page_words = self.layout.page_words
        words = self.words.view(-1)

        list_word = self.layout.page_list_word + tiles.long() // per_page
        holders = descriptors
        if self.has_long_lists:
            holders = words[
                descriptors * page_words + self.layout.page_list_word + list_word // page_words
            ]
            holders = holders.long()
            list_word = list_word % page_words
        return words[holders * page_words + list_word].long() * per_page + tiles % per_page

    def gather(self, descriptor: int, matrix: PagedMatrix, rows: Tensor, columns: Tensor) -> Tensor:
        """matrix[rows, columns], with the two index tensors broadcast together."""
        strip = ceil_div(matrix.columns, TILE_COLUMNS)
        tiles = matrix.first_tile + rows // TILE_ROWS * strip + columns // TILE_COLUMNS
        within = rows % TILE_ROWS * TILE_COLUMNS + columns % TILE_COLUMNS
        return self.weights.view(-1)[self.locate(descriptor, tiles) * TILE_ELEMENTS + within]
