"""Paged attention by gathering each sequence's KV into a padded batch."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from lora_kernels.metadata import AttentionLayer, AttentionMetadata
from lora_kernels.pool import BLOCK_SIZE


def store_kv(
    qkv: Tensor, rotary: Tensor | None, layer: AttentionLayer, batch: AttentionMetadata
) -> None:
    heads = qkv.view(len(qkv), -1, layer.head_dim)
    if rotary is not None:
        rotated = heads[:, : layer.num_heads + layer.num_kv_heads]
        cos, sin = rotary[batch.positions, None].chunk(2, dim=-1)
        first, second = rotated.chunk(2, dim=-1)
        rotated.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1))
    pages = batch.block_tables[
        batch.block_table_starts[batch.token_seq_indices] + batch.positions // BLOCK_SIZE
    ]
    _blocks(layer, batch)[pages, batch.positions % BLOCK_SIZE] = heads[:, layer.num_heads :]


def attend(qkv: Tensor, layer: AttentionLayer, batch: AttentionMetadata) -> Tensor:
    # Padding repeats a sequence's last row and last position, so that nothing unwritten is read.
    first_rows, last_rows = batch.query_start_loc[:-1, None], batch.query_start_loc[1:, None] - 1
    rows = (first_rows + torch.arange(batch.max_query_len, device=qkv.device)).minimum(last_rows)
    context = torch.arange(batch.max_seq_len, device=qkv.device)
    stored = context.minimum(batch.positions[last_rows])
    pages = batch.block_tables[batch.block_table_starts[:, None] + stored // BLOCK_SIZE]
    keys, values = _blocks(layer, batch)[pages, stored % BLOCK_SIZE].transpose(1, 2).chunk(2, dim=1)
    queries = qkv.view(len(qkv), -1, layer.head_dim)[rows, : layer.num_heads].transpose(1, 2)

    distance = batch.positions[rows][:, None, :, None] - context
    visible = (distance >= 0) & (distance < (layer.window or batch.max_seq_len))
    padded = scaled_dot_product_attention(
        queries, keys, values, visible, enable_gqa=True
    ).transpose(1, 2)
    within = (
        torch.arange(len(qkv), device=qkv.device) - batch.query_start_loc[batch.token_seq_indices]
    )
    return padded[batch.token_seq_indices, within].flatten(1)


def _blocks(layer: AttentionLayer, batch: AttentionMetadata) -> Tensor:
    """[pages, BLOCK_SIZE, key heads and then value heads, head_dim]"""
    size = 2 * layer.num_kv_heads * BLOCK_SIZE * layer.head_dim
    shares = batch.pool.kv.narrow(1, layer.number * size, size)
    return shares.unflatten(1, (BLOCK_SIZE, -1, layer.head_dim))
