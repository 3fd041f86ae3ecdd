"""The rotary embedding and the KV write, in one launch.

A layer's part of a page is [key heads and then value heads, BLOCK_SIZE, head_dim].
"""

from typing import Any

import triton.language as tl
from torch import Tensor

from lora_kernels.metadata import AttentionLayer, AttentionMetadata
from lora_kernels.pool import ceil_div
from lora_kernels.triton.jit import kernel, power_of_two
from lora_kernels.triton.paging import BLOCK_SIZE

_PAIRS_PER_PROGRAM = 1024


def cache_arguments(layer: AttentionLayer, batch: AttentionMetadata) -> dict[str, Any]:
    """Return the arguments with which a kernel finds one layer's KV for each token.

    The offset counts runs of BLOCK_SIZE elements, which tells the compiler how it is aligned.
    """
    kv = batch.pool.kv
    return {
        "kv": kv,
        "positions": batch.positions,
        "token_seq_indices": batch.token_seq_indices,
        "block_tables": batch.block_tables,
        "block_table_starts": batch.block_table_starts[layer.place.group],
        "page_in_block": layer.place.page,
        "layer_offset": layer.place.offset // (BLOCK_SIZE.value * kv.element_size()),
        "PAGES_PER_BLOCK": layer.place.pages_per_block,
        "PAGE_ELEMENTS": kv.shape[1],
        "NUM_HEADS": layer.num_heads,
        "NUM_KV_HEADS": layer.num_kv_heads,
        "HEAD_DIM": layer.head_dim,
    }


def store_kv(
    qkv: Tensor, cos_sin: Tensor | None, layer: AttentionLayer, batch: AttentionMetadata
) -> None:
    """Launch `rotate_and_store`, with a program for each token and few heads."""
    columns = power_of_two(ceil_div(layer.head_dim, 2))
    heads_per_program = ceil_div(_PAIRS_PER_PROGRAM, columns)
    num_qkv_heads = layer.num_heads + 2 * layer.num_kv_heads
    rotate_and_store[len(qkv), ceil_div(num_qkv_heads, heads_per_program)](
        qkv, cos_sin, HEADS=heads_per_program, COLUMNS=columns, **cache_arguments(layer, batch)
    )


@kernel("qkv", "cos_sin", "kv")
def rotate_and_store(
    qkv: tl.tensor,
    cos_sin: tl.tensor,
    kv: tl.tensor,
    positions: tl.tensor,
    token_seq_indices: tl.tensor,
    block_tables: tl.tensor,
    block_table_starts: tl.tensor,
    page_in_block: tl.int32,
    layer_offset: tl.int32,
    PAGES_PER_BLOCK: tl.constexpr,
    PAGE_ELEMENTS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Rotate q in place, and write v and the rotated k to their page. `cos_sin` may be None."""
    HALF: tl.constexpr = (HEAD_DIM + 1) // 2
    NUM_QKV_HEADS: tl.constexpr = NUM_HEADS + 2 * NUM_KV_HEADS
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + token)
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    in_first = (heads < NUM_QKV_HEADS) & (columns < HALF)
    in_second = in_first & (columns < HEAD_DIM - HALF)
    sources = qkv + (token * NUM_QKV_HEADS + heads) * HEAD_DIM + columns
    first = tl.load(sources, mask=in_first, other=0.0).to(tl.float32)
    second = tl.load(sources + HALF, mask=in_second, other=0.0).to(tl.float32)

    if cos_sin is not None:
        cosines = cos_sin + position.to(tl.int64) * HEAD_DIM + columns
        cos = tl.load(cosines, mask=columns < HALF, other=0.0)
        sin = tl.load(cosines + HALF, mask=columns < HALF, other=0.0)
        is_rotated = heads < NUM_HEADS + NUM_KV_HEADS
        rotated_first = first * cos - second * sin
        rotated_second = second * cos + first * sin
        first = tl.where(is_rotated, rotated_first, first)
        second = tl.where(is_rotated, rotated_second, second)
        tl.store(sources, first, mask=in_first & (heads < NUM_HEADS))
        tl.store(sources + HALF, second, mask=in_second & (heads < NUM_HEADS))

    block_table = block_tables + tl.load(block_table_starts + tl.load(token_seq_indices + token))
    page = tl.load(block_table + position // BLOCK_SIZE * PAGES_PER_BLOCK + page_in_block)
    layer_kv = kv + page.to(tl.int64) * PAGE_ELEMENTS + layer_offset * BLOCK_SIZE
    slots = (heads - NUM_HEADS) * BLOCK_SIZE + position % BLOCK_SIZE
    targets = layer_kv + slots * HEAD_DIM + columns
    tl.store(targets, first, mask=in_first & (heads >= NUM_HEADS))
    tl.store(targets + HALF, second, mask=in_second & (heads >= NUM_HEADS))
