"""LoRA as one product over the ranks of every adapter, with a mask that leaves each row its own."""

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
    PagedMatrix,
    Pool,
    ceil_div,
)


def masked_product(x: Tensor, site: int, out_features: int, mapping: LoRAMapping) -> Tensor:
    """Return each row's low-rank update at one site."""
    descriptors, words = _read_site(site, mapping)
    ranks = words[:, RANK]
    scales = words.view(torch.float32)[:, SCALE, None]

    def read_factors(first_tiles: Tensor, num_columns: int) -> Tensor:
        shape = mapping.max_rank, num_columns
        factors = _read_matrices(mapping.pool, descriptors, first_tiles, ranks, shape)
        return factors.to(x.dtype).flatten(0, 1)

    a = read_factors(words[:, A_TILE], x.shape[1])
    b = read_factors(words[:, B_TILE], out_features)
    shrunk = (x @ a.T).view(len(x), len(descriptors), -1) * scales
    lora_indices = torch.arange(len(descriptors), device=x.device)
    is_own = mapping.token_lora_indices[:, None] == lora_indices
    return torch.where(is_own[:, :, None], shrunk, 0).flatten(1).to(x.dtype) @ b


def masked_affine(y: Tensor, x: Tensor, site: int, mapping: LoRAMapping) -> Tensor:
    """Return `y`, with gain * x + bias in the rows whose adapter has them at this site."""
    pool = mapping.pool
    width = y.shape[1]
    descriptors, words = _read_site(site, mapping)
    first_tiles = words[:, AFFINE_TILE, None]
    has_affine = first_tiles > 0
    tile_offsets = torch.arange(ceil_div(width, AFFINE_COLUMNS), device=y.device)
    tile_numbers = torch.where(has_affine, first_tiles + tile_offsets, 0)
    all_tiles = pool.floats.view(-1, pool.layout.tile_bytes // pool.floats.element_size())
    tiles = all_tiles[pool.locate(descriptors[:, None], tile_numbers)]
    gains, biases = tiles[..., : 2 * AFFINE_COLUMNS].chunk(2, dim=-1)

    lora_indices = mapping.token_lora_indices.clamp(min=0)
    gain = gains.flatten(1)[lora_indices, :width]
    bias = biases.flatten(1)[lora_indices, :width]
    applies = (mapping.token_lora_indices[:, None] >= 0) & has_affine[lora_indices]
    return torch.where(applies, gain * x + bias, y)


def read_matrix(pool: Pool, descriptor: int, matrix: PagedMatrix) -> Tensor:
    """Copy one matrix out of the pool."""

    def as_tensor(number: int) -> Tensor:
        return torch.full((1,), number, device=pool.bytes.device)

    matrices = _read_matrices(
        pool,
        as_tensor(descriptor),
        as_tensor(matrix.first_tile),
        as_tensor(matrix.num_rows),
        (matrix.num_rows, matrix.num_columns),
    )
    return matrices[0, : matrix.num_rows]


def _read_matrices(
    pool: Pool, descriptors: Tensor, first_tiles: Tensor, heights: Tensor, shape: tuple[int, int]
) -> Tensor:
    """Stack a matrix of each adapter, padded with rows of zeros to `shape` and to whole strips."""
    num_rows, num_columns = shape
    num_strips = ceil_div(num_rows, TILE_ROWS)
    tiles_per_strip = ceil_div(num_columns, TILE_COLUMNS)
    grid = torch.arange(num_strips * tiles_per_strip, device=descriptors.device)
    grid = grid.view(num_strips, tiles_per_strip)

    is_present = grid // tiles_per_strip * TILE_ROWS < heights[:, None, None]
    tile_numbers = torch.where(is_present, first_tiles[:, None, None] + grid, 0)
    places = pool.locate(descriptors[:, None, None], tile_numbers)
    tiles = pool.weights.view(-1, TILE_ROWS, TILE_COLUMNS)[places]
    tiles = torch.where(is_present[..., None, None], tiles, 0)
    return tiles.transpose(2, 3).flatten(3).flatten(1, 2)[..., :num_columns]


def _read_site(site: int, mapping: LoRAMapping) -> tuple[Tensor, Tensor]:
    """Return each adapter's descriptor, and the words [num_loras, SITE_WORDS] of `site` there."""
    descriptors, shifts = mapping.loras.long().unbind(dim=1)
    first_words = (site + shifts[:, None]) * SITE_WORDS
    words = first_words + torch.arange(SITE_WORDS, device=shifts.device)
    return descriptors, mapping.pool.words[descriptors[:, None], words]
