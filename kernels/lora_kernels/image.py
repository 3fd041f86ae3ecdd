"""Packing an adapter into the bytes that the pool will hold. `pool` describes the format."""

from collections import defaultdict
from collections.abc import Sequence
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


@dataclass(frozen=True)
class Image:
    """An adapter in host memory. It does not depend on the pages that it will get."""

    layout: PoolLayout
    bytes: Tensor

    @property
    def pages(self) -> int:
        return ceil_div(len(self.bytes), self.layout.page_bytes)

    def write(self, pool: Pool, pages: Sequence[int]) -> None:
        """Copy into `pages`. The first of them is then the adapter's descriptor."""
        pages = pages[: self.pages]
        for page, part in zip(pages, self.bytes.split(self.layout.page_bytes), strict=True):
            pool.bytes[page, : len(part)].copy_(part, non_blocking=True)
        page_list = pool.words[pages[0], self.layout.page_list_word :][: len(pages)]
        page_list.copy_(torch.tensor(pages, dtype=torch.int32), non_blocking=True)


class ImageBuilder:
    """`build` raises OverflowError for an adapter that the layout cannot hold.

    It tiles all matrices of one shape together, since a torch call costs more than a small factor's bytes.
    """

    def __init__(self, layout: PoolLayout) -> None:
        self._layout = layout
        self._sites = np.zeros((layout.sites, SITE_WORDS), np.int32)
        self._matrices: dict[tuple[torch.Size, torch.dtype, bool], dict[int, Tensor]] = defaultdict(dict)
        """By shape, type and whether they are to be transposed, and then by first tile."""
        self._affines: dict[int, Tensor] = {}
        self._tiles = ceil_div(layout.descriptor_bytes, layout.tile_bytes)

    def add_factors(self, site: int, a: Tensor, b: Tensor, scale: float) -> None:
        """`a` is [rank, inputs] and `b` is [outputs, rank]."""
        words, first = self._sites[site], self.add_matrix(a)
        words[RANK], words[A_TILE] = first.rows, first.first_tile
        words[B_TILE] = self.add_matrix(b, transposed=True).first_tile
        words.view(np.float32)[SCALE] = scale

    def add_affine(self, site: int, gain: Tensor, bias: Tensor) -> None:
        pairs = pad(torch.stack([gain.float(), bias.float()]), (0, -len(gain) % AFFINE_COLUMNS))
        tiles = pairs.view(2, -1, AFFINE_COLUMNS).transpose(0, 1).flatten(1)
        self._sites[site, AFFINE_TILE], self._affines[self._tiles] = self._tiles, tiles
        self._tiles += len(tiles)

    def add_matrix(self, matrix: Tensor, *, transposed: bool = False) -> PagedMatrix:
        shape = matrix.shape
        rows, columns = shape[::-1] if transposed else shape
        self._matrices[shape, matrix.dtype, transposed][first := self._tiles] = matrix
        self._tiles += ceil_div(rows, TILE_ROWS) * ceil_div(columns, TILE_COLUMNS)
        return PagedMatrix(first, rows, columns)

    def build(self, *, pinned: bool = False) -> Image:
        layout = self._layout
        if (pages := ceil_div(self._tiles, layout.tiles_per_page)) > layout.max_adapter_pages:
            raise OverflowError(f"it needs {pages} pages, of at most {layout.max_adapter_pages}")
        data = torch.zeros(self._tiles, layout.tile_bytes, dtype=torch.uint8, pin_memory=pinned)
        data.view(torch.int32).view(-1)[: self._sites.size] = torch.from_numpy(self._sites).view(-1)
        for first, tiles in self._affines.items():
            data.view(torch.float32)[first : first + len(tiles), : tiles.shape[1]] = tiles
        for (_, _, transposed), matrices in self._matrices.items():
            stack = torch.stack(list(matrices.values()))
            tiles = _cut_into_tiles(stack.mT if transposed else stack, layout.weight_dtype)
            places = np.add.outer(list(matrices), np.arange(len(tiles) // len(matrices)))
            data.numpy()[places.ravel()] = tiles.view(torch.uint8).numpy()
        return Image(layout, data.view(-1))


def _cut_into_tiles(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """[n, rows, columns] to [tiles, TILE_ELEMENTS]."""
    _, rows, columns = matrices.shape
    if rows % TILE_ROWS or columns % TILE_COLUMNS:
        matrices = pad(matrices, (0, -columns % TILE_COLUMNS, 0, -rows % TILE_ROWS))
    strips = matrices.to(dtype).unflatten(2, (-1, TILE_COLUMNS)).unflatten(1, (-1, TILE_ROWS))
    if dtype == torch.float16 and strips.isinf().any():
        raise OverflowError("it holds values beyond the range of float16")
    return strips.transpose(2, 3).contiguous().view(-1, TILE_ELEMENTS)
