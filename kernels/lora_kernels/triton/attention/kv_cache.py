"""The rotary embedding and the KV write, in one launch.

A layer's part of a page is [key heads and then value heads, BLOCK_SIZE, head_dim].
"""

from typing import Any

import triton.language as tl
from torch import Tensor

from lora_kernels.metadata import AttentionLayer, AttentionMetadata
from lora_kernels.pool import ceil_div
from lora_kernels.triton.jit import ELEMENTS_PER_PROGRAM, kernel, power_of_two
from lora_kernels.triton.paging import BLOCK_SIZE


def cache_arguments(layer: AttentionLayer, batch: AttentionMetadata) -> dict[str, Any]:
    """Return the arguments with which a kernel finds one layer's KV for each sequence.

    The offset counts runs of BLOCK_SIZE elements, which tells the compiler how it is aligned.
    """
    kv = batch.pool.kv
    return {
        "kv": kv,
        "block_tables": batch.block_tables,
        "block_table_starts": batch.block_table_starts[layer.place.group],
        "page_in_block": layer.place.page,
        "layer_offset": layer.place.offset // (BLOCK_SIZE.value * kv.element_size()),
        "PAGES_PER_BLOCK": layer.place.pages_per_block,
        "PAGE_ELEMENTS": kv.shape[1],
        "NUM_HEADS": layer.num_heads,
        "NUM_KV_HEADS": layer.num_kv_heads,
        "NUM_QKV_HEADS": _num_qkv_heads(layer),
        "HEAD_DIM": layer.head_dim,
    }


def store_kv(
    qkv: Tensor, cos_sin: Tensor | None, layer: AttentionLayer, batch: AttentionMetadata
) -> None:
    """Launch `rotate_and_store`, with a program for each token and few heads."""
    if cos_sin is None and layer.shares_kv:
        return
    rotary_dim = 0 if cos_sin is None else cos_sin.shape[1]
    pair_columns = power_of_two(rotary_dim // 2)
    rest_columns = power_of_two(layer.head_dim - rotary_dim)
    heads_per_program = ceil_div(ELEMENTS_PER_PROGRAM, pair_columns if rotary_dim else rest_columns)
    rotate_and_store[len(qkv), ceil_div(_num_qkv_heads(layer), heads_per_program)](
        qkv,
        cos_sin,
        batch.positions,
        batch.rope_positions,
        batch.token_seq_indices,
        ROTARY_DIM=rotary_dim,
        HEADS=heads_per_program,
        PAIR_COLUMNS=pair_columns,
        REST_COLUMNS=rest_columns,
        **cache_arguments(layer, batch),
    )


def _num_qkv_heads(layer: AttentionLayer) -> int:
    return layer.num_heads if layer.shares_kv else layer.num_heads + 2 * layer.num_kv_heads


@kernel("qkv", "cos_sin", "kv")
def rotate_and_store(
    qkv: tl.tensor,
    cos_sin: tl.tensor,
    positions: tl.tensor,
    rope_positions: tl.tensor,
    token_seq_indices: tl.tensor,
    kv: tl.tensor,
    block_tables: tl.tensor,
    block_table_starts: tl.tensor,
    page_in_block: tl.int32,
    layer_offset: tl.int32,
    PAGES_PER_BLOCK: tl.constexpr,
    PAGE_ELEMENTS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    NUM_QKV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    HEADS: tl.constexpr,
    PAIR_COLUMNS: tl.constexpr,
    REST_COLUMNS: tl.constexpr,
) -> None:
    """Rotate q in place, and write v and the rotated k to their page, if `qkv` has them."""
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    is_query = heads < NUM_HEADS
    is_stored = (heads >= NUM_HEADS) & (heads < NUM_QKV_HEADS)
    sources = qkv + (token * NUM_QKV_HEADS + heads) * HEAD_DIM

    position = tl.load(positions + token)
    block_table = block_tables + tl.load(block_table_starts + tl.load(token_seq_indices + token))
    page = tl.load(block_table + position // BLOCK_SIZE * PAGES_PER_BLOCK + page_in_block)
    layer_kv = kv + page.to(tl.int64) * PAGE_ELEMENTS + layer_offset * BLOCK_SIZE
    targets = layer_kv + ((heads - NUM_HEADS) * BLOCK_SIZE + position % BLOCK_SIZE) * HEAD_DIM

    if ROTARY_DIM > 0:
        HALF: tl.constexpr = ROTARY_DIM // 2
        pairs = tl.arange(0, PAIR_COLUMNS)[None, :]
        is_pair = pairs < HALF
        is_inside = (heads < NUM_QKV_HEADS) & is_pair
        first = tl.load(sources + pairs, mask=is_inside, other=0.0).to(tl.float32)
        second = tl.load(sources + HALF + pairs, mask=is_inside, other=0.0).to(tl.float32)
        cosines = cos_sin + tl.load(rope_positions + token).to(tl.int64) * ROTARY_DIM + pairs
        cos = tl.load(cosines, mask=is_pair, other=0.0)
        sin = tl.load(cosines + HALF, mask=is_pair, other=0.0)

        is_rotated = heads < NUM_HEADS + NUM_KV_HEADS
        new_first = tl.where(is_rotated, first * cos - second * sin, first)
        new_second = tl.where(is_rotated, second * cos + first * sin, second)
        tl.store(sources + pairs, new_first, mask=is_query & is_pair)
        tl.store(sources + HALF + pairs, new_second, mask=is_query & is_pair)
        tl.store(targets + pairs, new_first, mask=is_stored & is_pair)
        tl.store(targets + HALF + pairs, new_second, mask=is_stored & is_pair)

    if ROTARY_DIM < HEAD_DIM:
        rest = ROTARY_DIM + tl.arange(0, REST_COLUMNS)[None, :]
        is_copied = is_stored & (rest < HEAD_DIM)
        tl.store(targets + rest, tl.load(sources + rest, mask=is_copied), mask=is_copied)
