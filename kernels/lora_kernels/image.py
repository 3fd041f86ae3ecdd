"""Packing an adapter into the bytes that the pool will hold. `pool` describes the format."""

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
    """Raises OverflowError for an adapter that the layout cannot hold."""

    def __init__(self, layout: PoolLayout) -> None:
        self._layout = layout
        self._sites = np.zeros((layout.sites, SITE_WORDS), np.int32)
        self._parts: list[tuple[int, Tensor]] = []
        self._tiles = ceil_div(layout.descriptor_bytes, layout.tile_bytes)

    def add_factors(self, site: int, a: Tensor, b: Tensor, scale: float) -> None:
        """`a` is [rank, inputs] and `b` is [outputs, rank]."""
        words = self._sites[site]
        words[RANK], words[SCALE] = len(a), np.float32(scale).view(np.int32)
        words[A_TILE], words[B_TILE] = self.add_matrix(a).first_tile, self.add_matrix(b.t()).first_tile

    def add_affine(self, site: int, gain: Tensor, bias: Tensor) -> None:
        pairs = pad(torch.stack([gain.float(), bias.float()]), (0, -len(gain) % AFFINE_COLUMNS))
        tiles = pairs.view(2, -1, AFFINE_COLUMNS).transpose(0, 1).flatten(1)
        self._sites[site, AFFINE_TILE] = self._append(
            pad(tiles, (0, self._layout.tile_bytes // 4 - tiles.shape[1]))
        )

    def add_matrix(self, matrix: Tensor) -> PagedMatrix:
        rows, columns = matrix.shape
        if rows % TILE_ROWS or columns % TILE_COLUMNS:
            matrix = pad(matrix, (0, -columns % TILE_COLUMNS, 0, -rows % TILE_ROWS))
        strips = matrix.reshape(-1, TILE_ROWS, ceil_div(columns, TILE_COLUMNS), TILE_COLUMNS).transpose(1, 2)
        tiles = torch.empty(strips.shape, dtype=self._layout.weight_dtype).copy_(strips)
        if tiles.dtype == torch.float16 and tiles.isinf().any():
            raise OverflowError("it holds values beyond the range of float16")
        return PagedMatrix(self._append(tiles), rows, columns)

    def build(self, *, pinned: bool = False) -> Image:
        layout = self._layout
        data = torch.zeros(self._tiles * layout.tile_bytes, dtype=torch.uint8, pin_memory=pinned)
        for tile, part in [(0, torch.from_numpy(self._sites).view(torch.uint8).view(-1)), *self._parts]:
            data[tile * layout.tile_bytes :][: len(part)] = part
        image = Image(layout, data)
        if image.pages > layout.max_adapter_pages:
            raise OverflowError(f"it needs {image.pages} pages, of at most {layout.max_adapter_pages}")
        return image

    def _append(self, tiles: Tensor) -> int:
        first, part = self._tiles, tiles.contiguous().view(torch.uint8).view(-1)
        self._parts.append((first, part))
        self._tiles += len(part) // self._layout.tile_bytes
        return first
