"""LoRA as one product over every entry's ranks, with a mask that leaves each row its own."""

import torch
from torch import Tensor

from lora_kernels.metadata import LoRAMapping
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
    Pool,
    ceil_div,
)


def masked_product(x: Tensor, site: int, outputs: int, table: LoRAMapping) -> Tensor:
    """Each row's low-rank update at one site."""
    descriptors, words = _site_words(site, table)
    strips = ceil_div(table.max_rank, TILE_ROWS)
    a, b = (
        read_matrices(table.pool, descriptors, words[:, first], words[:, RANK], strips, width).to(
            x.dtype
        )
        for first, width in ((A_TILE, x.shape[1]), (B_TILE, outputs))
    )
    shrunk = (x @ a.flatten(0, 1).T).view(len(x), len(a), -1) * words.view(torch.float32)[
        :, SCALE, None
    ]
    mask = table.token_lora_indices[:, None] == torch.arange(len(a), device=x.device)
    return torch.where(mask[:, :, None], shrunk, 0).flatten(1).to(x.dtype) @ b.flatten(0, 1)


def masked_affine(y: Tensor, x: Tensor, site: int, table: LoRAMapping) -> Tensor:
    """`y`, with gain * x + bias in the rows whose entry has them at this site."""
    descriptors, words = _site_words(site, table)
    pool, first, width = table.pool, words[:, AFFINE_TILE, None], y.shape[1]
    tiles = torch.where(
        first > 0, first + torch.arange(ceil_div(width, AFFINE_COLUMNS), device=y.device), 0
    )
    pairs = pool.floats.view(-1, pool.layout.tile_bytes // 4)[
        pool.locate(descriptors[:, None], tiles)
    ]
    entries = table.token_lora_indices.clamp(min=0)
    gain, bias = (
        part.flatten(1)[entries, :width]
        for part in pairs[..., : 2 * AFFINE_COLUMNS].chunk(2, dim=-1)
    )
    return torch.where(
        (table.token_lora_indices[:, None] >= 0) & (first[entries] > 0), gain * x + bias, y
    )


def read_matrices(
    pool: Pool, descriptors: Tensor, first_tiles: Tensor, rows: Tensor, strips: int, columns: int
) -> Tensor:
    """[matrices, strips * TILE_ROWS, columns], zero below each matrix's own `rows`."""
    across = ceil_div(columns, TILE_COLUMNS)
    grid = torch.arange(strips * across, device=descriptors.device).view(strips, across)
    present = grid // across * TILE_ROWS < rows[:, None, None]
    numbers = torch.where(present, first_tiles[:, None, None] + grid, 0)
    places = pool.locate(descriptors[:, None, None], numbers)
    tiles = torch.where(
        present[..., None, None], pool.weights.view(-1, TILE_ROWS, TILE_COLUMNS)[places], 0
    )
    return tiles.transpose(2, 3).flatten(3).flatten(1, 2)[..., :columns]


def _site_words(site: int, table: LoRAMapping) -> tuple[Tensor, Tensor]:
    descriptors, shifts = table.entries.long().unbind(dim=1)
    words = (site + shifts[:, None]) * SITE_WORDS + torch.arange(SITE_WORDS, device=shifts.device)
    return descriptors, table.pool.words[descriptors[:, None], words]
