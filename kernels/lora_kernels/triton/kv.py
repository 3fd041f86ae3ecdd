"""Rotary positions and the KV write, in one launch.

A layer's share of a page is [key heads and then value heads, BLOCK_SIZE, head_dim].
"""

import triton.language as tl
from torch import Tensor

from lora_kernels.metadata import AttentionLayer, AttentionMetadata
from lora_kernels.pool import ceil_div
from lora_kernels.triton.jit import kernel, power_of_two
from lora_kernels.triton.paging import BLOCK_SIZE

_PAIRS = 1024


def layer_constants(layer: AttentionLayer, batch: AttentionMetadata) -> dict[str, int]:
    return {
        "HEADS": layer.num_heads,
        "KV_HEADS": layer.num_kv_heads,
        "HEAD_DIM": layer.head_dim,
        "PAGE_ELEMENTS": batch.pool.kv.shape[1],
    }


def store_kv(
    qkv: Tensor, rotary: Tensor | None, layer: AttentionLayer, batch: AttentionMetadata
) -> None:
    columns = power_of_two(ceil_div(layer.head_dim, 2))
    block_heads = ceil_div(_PAIRS, columns)
    rotate_and_store[len(qkv), ceil_div(layer.num_heads + 2 * layer.num_kv_heads, block_heads)](
        *(
            qkv,
            rotary,
            batch.pool.kv,
            batch.positions,
            batch.token_seq_indices,
            batch.block_tables,
            batch.block_table_starts,
        ),
        layer.number,
        BLOCK_HEADS=block_heads,
        COLUMNS=columns,
        **layer_constants(layer, batch),
    )


@kernel("qkv", "rotary", "kv")
def rotate_and_store(
    qkv: tl.tensor,
    rotary: tl.tensor,
    kv: tl.tensor,
    positions: tl.tensor,
    row_sequences: tl.tensor,
    pages: tl.tensor,
    page_starts: tl.tensor,
    layer: tl.int32,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_ELEMENTS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Rotate q in place, and write v and the rotated k to their page. `rotary` may be None."""
    HALF: tl.constexpr = (HEAD_DIM + 1) // 2
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + row)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    in_first = (heads < HEADS + 2 * KV_HEADS) & (columns < HALF)
    in_second = in_first & (columns < HEAD_DIM - HALF)
    sources = qkv + (row * (HEADS + 2 * KV_HEADS) + heads) * HEAD_DIM + columns
    first = tl.load(sources, mask=in_first, other=0.0).to(tl.float32)
    second = tl.load(sources + HALF, mask=in_second, other=0.0).to(tl.float32)
    if rotary is not None:
        angles = rotary + position.to(tl.int64) * HEAD_DIM + columns
        cos = tl.load(angles, mask=columns < HALF, other=0.0)
        sin = tl.load(angles + HALF, mask=columns < HALF, other=0.0)
        turned = heads < HEADS + KV_HEADS
        first, second = (
            tl.where(turned, first * cos - second * sin, first),
            tl.where(turned, second * cos + first * sin, second),
        )
        tl.store(sources, first, mask=in_first & (heads < HEADS))
        tl.store(sources + HALF, second, mask=in_second & (heads < HEADS))

    page = tl.load(
        pages + tl.load(page_starts + tl.load(row_sequences + row)) + position // BLOCK_SIZE
    )
    slots = (layer * 2 * KV_HEADS + heads - HEADS) * BLOCK_SIZE + position % BLOCK_SIZE
    targets = kv + page.to(tl.int64) * PAGE_ELEMENTS + slots * HEAD_DIM + columns
    tl.store(targets, first, mask=in_first & (heads >= HEADS))
    tl.store(targets + HALF, second, mask=in_second & (heads >= HEADS))
