"""Packing an adapter into the bytes that the pool will hold. `pool` describes the format."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from lora_kernels.pool import (
    A_TILE,
    AFFINE_COLUMNS,
    AFFINE_TILE,
    B_TILE,
    RANK,
    SCALE,
    SITE_WORDS,
    TILE_COLUMNS,
    TILE_ELEMENTS,
    TILE_ROWS,
    PagedMatrix,
    Pool,
    PoolLayout,
    ceil_div,
)

BIAS_COLUMNS = 8
"""One would do, but a GPU loads rows faster when their length is a multiple of 8."""


@dataclass(frozen=True)
class PackedAdapter:
    """An adapter in host memory. It does not depend on the pages that it will get."""

    layout: PoolLayout
    bytes: Tensor

    @property
    def num_pages(self) -> int:
        return ceil_div(len(self.bytes), self.layout.page_bytes)

    def write(
        self,
        pool: Pool,
        pages: Sequence[int],
        copy: Callable[[Tensor, Tensor], object] = Tensor.copy_,
    ) -> None:
        """Copy into `pages` with `copy(target, source)`. The first is then the adapter's descriptor."""
        pages = pages[: self.num_pages]
        for page, part in zip(pages, self.bytes.split(self.layout.page_bytes), strict=True):
            copy(pool.bytes[page, : len(part)], part)

        entries = torch.tensor(pages, dtype=torch.int32)
        first_word = self.layout.page_list_word
        for page in pages:
            room = pool.words[page, first_word:][: len(entries)]
            copy(room.view(torch.uint8), entries[: len(room)].view(torch.uint8))
            entries = entries[len(room) :]
            first_word = 0
            if not len(entries):
                break


class AdapterPacker:
    """Lays out an adapter's matrices by their shapes. Nothing is read or copied before `build`.

    Tiles are numbered as they are added, so the page list that precedes them gets its room first, for
    `num_listed_pages`. If `num_pages` comes out higher, lay the adapter out again with that number.
    """

    def __init__(self, layout: PoolLayout, num_listed_pages: int = 512) -> None:
        self.num_listed_pages = num_listed_pages
        self._layout = layout
        self._sites = np.zeros((layout.num_sites, SITE_WORDS), np.int32)
        self._matrices: dict[tuple[torch.Size, torch.dtype, bool], dict[int, Tensor]] = defaultdict(
            dict
        )
        """By shape, type and whether they are to be transposed, and then by first tile."""
        self._biased_matrices: dict[int, tuple[Tensor, Tensor]] = {}
        self._affines: dict[int, tuple[Tensor, Tensor]] = {}
        self._num_tiles = self._num_descriptor_tiles(num_listed_pages)

    @property
    def num_pages(self) -> int:
        """The pages that the image takes, with a page list that names them all."""
        layout = self._layout
        num_data_tiles = self._num_tiles - self._num_descriptor_tiles(self.num_listed_pages)
        num_pages = ceil_div(self._num_tiles, layout.tiles_per_page)
        num_listed = self.num_listed_pages
        while num_listed < num_pages:  # A longer list may itself take another page.
            num_listed = num_pages
            num_tiles = self._num_descriptor_tiles(num_listed) + num_data_tiles
            num_pages = ceil_div(num_tiles, layout.tiles_per_page)
        if layout.page_list_word + num_pages > layout.num_direct_pages * layout.page_words:
            raise OverflowError(
                f"its {num_pages} pages of {layout.page_bytes} bytes are too many to address"
            )
        return num_pages

    def add_factors(self, site: int, a: Tensor, b: Tensor, scale: float) -> None:
        """`a` is [rank, inputs] and `b` is [outputs, rank]."""
        words, first = self._sites[site], self.add_matrix(a)
        words[RANK], words[A_TILE] = first.num_rows, first.first_tile
        words[B_TILE] = self.add_matrix(b, transposed=True).first_tile
        words.view(np.float32)[SCALE] = scale

    def add_affine(self, site: int, gain: Tensor, bias: Tensor) -> None:
        self._sites[site, AFFINE_TILE] = self._num_tiles
        self._affines[self._num_tiles] = gain, bias
        self._num_tiles += ceil_div(len(gain), AFFINE_COLUMNS)

    def add_matrix(self, matrix: Tensor, *, transposed: bool = False) -> PagedMatrix:
        shape = matrix.shape
        rows, columns = shape[::-1] if transposed else shape
        self._matrices[shape, matrix.dtype, transposed][self._num_tiles] = matrix
        return self._reserve(rows, columns)

    def add_biased_matrix(self, weight: Tensor, bias: Tensor) -> PagedMatrix:
        """Add `weight` followed by BIAS_COLUMNS: its bias, then zeros."""
        rows, columns = weight.shape
        self._biased_matrices[self._num_tiles] = weight, bias
        return self._reserve(rows, columns + BIAS_COLUMNS)

    def build(self) -> PackedAdapter:
        """Copy everything into an image. Raises OverflowError for values that its type cannot hold."""
        layout = self._layout
        if self.num_pages > self.num_listed_pages:
            raise ValueError(
                f"the page list has room for {self.num_listed_pages} of {self.num_pages} pages"
            )
        data = torch.zeros(self._num_tiles, layout.tile_bytes, dtype=torch.uint8)
        data.view(torch.int32).view(-1)[: self._sites.size] = torch.from_numpy(self._sites).view(-1)

        for first, (gain, bias) in self._affines.items():
            pairs = pad(torch.stack([gain.float(), bias.float()]), (0, -len(gain) % AFFINE_COLUMNS))
            tiles = pairs.view(2, -1, AFFINE_COLUMNS).transpose(0, 1).flatten(1)
            data.view(torch.float32)[first : first + len(tiles), : tiles.shape[1]] = tiles

        for first, (weight, bias) in self._biased_matrices.items():
            joined = pad(torch.column_stack([weight, bias]), (0, BIAS_COLUMNS - 1))
            tiles = _cut_into_tiles(joined[None], layout.adapter_dtype)
            data[first : first + len(tiles)] = tiles.view(torch.uint8)

        # Matrices of one shape are tiled together, since a torch call costs more than a small factor's bytes.
        for (_, _, transposed), matrices in self._matrices.items():
            stack = torch.stack(list(matrices.values()))
            tiles = _cut_into_tiles(stack.mT if transposed else stack, layout.adapter_dtype)
            places = np.add.outer(list(matrices), np.arange(len(tiles) // len(matrices)))
            data.numpy()[places.ravel()] = tiles.view(torch.uint8).numpy()
        return PackedAdapter(layout, data.view(-1))

    def _reserve(self, rows: int, columns: int) -> PagedMatrix:
        matrix = PagedMatrix(self._num_tiles, rows, columns)
        self._num_tiles += ceil_div(rows, TILE_ROWS) * ceil_div(columns, TILE_COLUMNS)
        return matrix

    def _num_descriptor_tiles(self, num_listed_pages: int) -> int:
        return ceil_div(
            4 * (self._layout.page_list_word + num_listed_pages), self._layout.tile_bytes
        )


def _cut_into_tiles(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """[n, rows, columns] to [tiles, TILE_ELEMENTS]."""
    _, rows, columns = matrices.shape
    if rows % TILE_ROWS or columns % TILE_COLUMNS:
        matrices = pad(matrices, (0, -columns % TILE_COLUMNS, 0, -rows % TILE_ROWS))
    strips = matrices.to(dtype).unflatten(2, (-1, TILE_COLUMNS)).unflatten(1, (-1, TILE_ROWS))
    if dtype == torch.float16 and strips.isinf().any():
        raise OverflowError("it holds values beyond the range of float16")
    return strips.transpose(2, 3).contiguous().view(-1, TILE_ELEMENTS)
