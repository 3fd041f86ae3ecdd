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
    WORD_BYTES,
    PagedMatrix,
    Pool,
    PoolLayout,
    ceil_div,
)

BIAS_COLUMNS = 8
"""One would do, but a GPU loads rows faster when their length is a multiple of 8."""

_MatrixKind = tuple[torch.Size, torch.dtype, bool]
"""What matrices must share to be tiled together: shape, dtype, and whether they are transposed."""


@dataclass(frozen=True)
class PackedAdapter:
    """An adapter's tiles in host memory. They do not depend on the pages that it will get."""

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
        """Copy into `pages` with `copy(target, source)`. The first then holds the descriptor."""
        pages = pages[: self.num_pages]
        for page, part in zip(pages, self.bytes.split(self.layout.page_bytes), strict=True):
            copy(pool.bytes[page, : len(part)], part)

        unlisted = torch.tensor(pages, dtype=torch.int32)
        first_word = self.layout.page_list_word
        for page in pages:
            room = pool.words[page, first_word:][: len(unlisted)]
            copy(room.view(torch.uint8), unlisted[: len(room)].view(torch.uint8))
            unlisted = unlisted[len(room) :]
            first_word = 0
            if not len(unlisted):
                break


class AdapterPacker:
    """Lays out an adapter's matrices by their shapes. Nothing is read or copied before `build`.

    Tiles are numbered as they are added, so the page list that precedes them gets its room first,
    for `num_listed_pages`. If `num_pages` comes out higher, lay the adapter out again with that.
    """

    def __init__(self, layout: PoolLayout, num_listed_pages: int = 512) -> None:
        self.num_listed_pages = num_listed_pages
        self._layout = layout
        self._sites = np.zeros((layout.num_sites, SITE_WORDS), np.int32)
        self._num_tiles = self._num_descriptor_tiles(num_listed_pages)
        # These three are keyed by first tile.
        self._matrices: dict[_MatrixKind, dict[int, Tensor]] = defaultdict(dict)
        self._biased_matrices: dict[int, tuple[Tensor, Tensor]] = {}
        self._affines: dict[int, tuple[Tensor, Tensor]] = {}

    @property
    def num_pages(self) -> int:
        """The pages that the adapter takes, with a page list that names them all."""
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
        """Add a site's low-rank update: `a` [rank, in_features] and `b` [out_features, rank]."""
        words = self._sites[site]
        words[RANK] = a.shape[0]
        words.view(np.float32)[SCALE] = scale
        words[A_TILE] = self.add_matrix(a).first_tile
        words[B_TILE] = self.add_matrix(b, transposed=True).first_tile

    def add_affine(self, site: int, gain: Tensor, bias: Tensor) -> None:
        """Add a gain and a bias for each of a site's outputs."""
        self._sites[site, AFFINE_TILE] = self._num_tiles
        self._affines[self._num_tiles] = gain, bias
        self._num_tiles += ceil_div(len(gain), AFFINE_COLUMNS)

    def add_matrix(self, matrix: Tensor, *, transposed: bool = False) -> PagedMatrix:
        """Add a matrix, or its transpose, and return where it will lie."""
        shape = matrix.shape
        self._matrices[shape, matrix.dtype, transposed][self._num_tiles] = matrix
        num_rows, num_columns = shape[::-1] if transposed else shape
        return self._reserve(num_rows, num_columns)

    def add_biased_matrix(self, weight: Tensor, bias: Tensor) -> PagedMatrix:
        """Add `weight` followed by BIAS_COLUMNS: its bias, then zeros."""
        num_rows, num_columns = weight.shape
        self._biased_matrices[self._num_tiles] = weight, bias
        return self._reserve(num_rows, num_columns + BIAS_COLUMNS)

    def build(self) -> PackedAdapter:
        """Copy everything into tiles. Raises OverflowError for values beyond their dtype."""
        if self.num_pages > self.num_listed_pages:
            raise ValueError(
                f"the page list has room for {self.num_listed_pages} of {self.num_pages} pages"
            )
        data = torch.zeros(self._num_tiles, self._layout.tile_bytes, dtype=torch.uint8)
        site_words = torch.from_numpy(self._sites).view(-1)
        data.view(torch.int32).view(-1)[: len(site_words)] = site_words
        self._write_affines(data)
        self._write_biased_matrices(data)
        self._write_matrices(data)
        return PackedAdapter(self._layout, data.view(-1))

    def _write_affines(self, data: Tensor) -> None:
        for first_tile, (gain, bias) in self._affines.items():
            pairs = torch.stack([gain.float(), bias.float()])
            pairs = pad(pairs, (0, -len(gain) % AFFINE_COLUMNS))
            tiles = pairs.view(2, -1, AFFINE_COLUMNS).transpose(0, 1).flatten(1)
            data.view(torch.float32)[first_tile : first_tile + len(tiles), : tiles.shape[1]] = tiles

    def _write_biased_matrices(self, data: Tensor) -> None:
        for first_tile, (weight, bias) in self._biased_matrices.items():
            joined = pad(torch.column_stack([weight, bias]), (0, BIAS_COLUMNS - 1))
            tiles = _cut_into_tiles(joined[None], self._layout.adapter_dtype)
            data[first_tile : first_tile + len(tiles)] = tiles.view(torch.uint8)

    def _write_matrices(self, data: Tensor) -> None:
        """Tile the matrices a kind at a time: a torch call costs more than a small one's bytes."""
        for (_, _, is_transposed), matrices in self._matrices.items():
            stack = torch.stack(list(matrices.values()))
            if is_transposed:
                stack = stack.mT
            tiles = _cut_into_tiles(stack, self._layout.adapter_dtype)
            tiles_per_matrix = len(tiles) // len(matrices)
            tile_numbers = np.add.outer(list(matrices), np.arange(tiles_per_matrix))
            data.numpy()[tile_numbers.ravel()] = tiles.view(torch.uint8).numpy()

    def _reserve(self, num_rows: int, num_columns: int) -> PagedMatrix:
        matrix = PagedMatrix(self._num_tiles, num_rows, num_columns)
        self._num_tiles += ceil_div(num_rows, TILE_ROWS) * ceil_div(num_columns, TILE_COLUMNS)
        return matrix

    def _num_descriptor_tiles(self, num_listed_pages: int) -> int:
        num_words = self._layout.page_list_word + num_listed_pages
        return ceil_div(num_words * WORD_BYTES, self._layout.tile_bytes)


def _cut_into_tiles(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn [matrices, rows, columns] into [tiles, TILE_ELEMENTS]."""
    _, num_rows, num_columns = matrices.shape
    if num_rows % TILE_ROWS or num_columns % TILE_COLUMNS:
        matrices = pad(matrices, (0, -num_columns % TILE_COLUMNS, 0, -num_rows % TILE_ROWS))
    strips = matrices.to(dtype).unflatten(2, (-1, TILE_COLUMNS)).unflatten(1, (-1, TILE_ROWS))
    if dtype == torch.float16 and strips.isinf().any():
        raise OverflowError("it holds values beyond the range of float16")
    return strips.transpose(2, 3).contiguous().view(-1, TILE_ELEMENTS)
