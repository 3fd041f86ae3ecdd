"""Paged attention by gathering each sequence's KV into a padded batch."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from lora_kernels.metadata import AttentionLayer, Sequences
from lora_kernels.pool import BLOCK_TOKENS


def store_kv(qkv: Tensor, rotary: Tensor | None, layer: AttentionLayer, batch: Sequences) -> None:
    heads = qkv.view(len(qkv), -1, layer.head_size)
    if rotary is not None:
        rotated = heads[:, : layer.heads + layer.kv_heads]
        cos, sin = rotary[batch.positions, None].chunk(2, dim=-1)
        first, second = rotated.chunk(2, dim=-1)
        rotated.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1))
    pages = batch.pages[batch.page_starts[batch.row_sequences] + batch.positions // BLOCK_TOKENS]
    _blocks(layer, batch)[pages, batch.positions % BLOCK_TOKENS] = heads[:, layer.heads :]


def attend(qkv: Tensor, layer: AttentionLayer, batch: Sequences) -> Tensor:
    # Padding repeats a sequence's last row and last position, so that nothing unwritten is read.
    first_rows, last_rows = batch.row_starts[:-1, None], batch.row_starts[1:, None] - 1
    rows = (first_rows + torch.arange(batch.max_rows, device=qkv.device)).minimum(last_rows)
    context = torch.arange(batch.max_length, device=qkv.device)
    stored = context.minimum(batch.positions[last_rows])
    pages = batch.pages[batch.page_starts[:, None] + stored // BLOCK_TOKENS]
    keys, values = _blocks(layer, batch)[pages, stored % BLOCK_TOKENS].transpose(1, 2).chunk(2, dim=1)
    queries = qkv.view(len(qkv), -1, layer.head_size)[rows, : layer.heads].transpose(1, 2)

    distance = batch.positions[rows][:, None, :, None] - context
    visible = (distance >= 0) & (distance < (layer.window or batch.max_length))
    padded = scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=True).transpose(1, 2)
    within = torch.arange(len(qkv), device=qkv.device) - batch.row_starts[batch.row_sequences]
    return padded[batch.row_sequences, within].flatten(1)


def _blocks(layer: AttentionLayer, batch: Sequences) -> Tensor:
    """[pages, BLOCK_TOKENS, key heads and then value heads, head_size]"""
    size = 2 * layer.kv_heads * BLOCK_TOKENS * layer.head_size
    shares = batch.pool.kv.narrow(1, layer.number * size, size)
    return shares.unflatten(1, (BLOCK_TOKENS, -1, layer.head_size))
