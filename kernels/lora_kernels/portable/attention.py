"""Paged attention, by gathering each sequence's KV into a padded batch."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from lora_kernels.metadata import AttentionLayer, AttentionMetadata
from lora_kernels.pool import BLOCK_SIZE


def store_kv(
    qkv: Tensor, cos_sin: Tensor | None, layer: AttentionLayer, batch: AttentionMetadata
) -> None:
    """Rotate q and k in place, and write k and v to their pages."""
    heads = qkv.view(len(qkv), -1, layer.head_dim)
    if cos_sin is not None:
        q_and_k = heads[:, : layer.num_heads + layer.num_kv_heads, : cos_sin.shape[1]]
        cos, sin = cos_sin[batch.rope_positions, None].chunk(2, dim=-1)
        first, second = q_and_k.chunk(2, dim=-1)
        q_and_k.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1))
    if layer.shares_kv:
        return
    table_starts = batch.block_table_starts[layer.place.group][batch.token_seq_indices]
    pages = _find_pages(table_starts, batch.positions, layer, batch)
    _kv_cache(layer, batch)[pages, batch.positions % BLOCK_SIZE] = heads[:, layer.num_heads :]


def attend(qkv: Tensor, layer: AttentionLayer, batch: AttentionMetadata) -> Tensor:
    """Attend with every sequence padded to `max_query_len` tokens and `max_seq_len` positions."""
    window = layer.window or batch.max_seq_len
    first_tokens = batch.query_start_loc[:-1, None]
    last_tokens = batch.query_start_loc[1:, None] - 1
    query_offsets = torch.arange(batch.max_query_len, device=qkv.device)
    tokens = (first_tokens + query_offsets).minimum(last_tokens)
    queries = qkv.view(len(qkv), -1, layer.head_dim)[tokens, : layer.num_heads].transpose(1, 2)
    query_positions = batch.positions[tokens]

    # A mask does not stop a NaN, so the positions that no query sees repeat one that some do.
    context = torch.arange(batch.max_seq_len, device=qkv.device)
    first_seen = query_positions[:, :1] - window + 1
    last_seen = batch.positions[last_tokens]
    gathered = context.maximum(first_seen).minimum(last_seen)
    table_starts = batch.block_table_starts[layer.place.group][:, None]
    pages = _find_pages(table_starts, gathered, layer, batch)
    kv = _kv_cache(layer, batch)[pages, gathered % BLOCK_SIZE]
    keys, values = kv.transpose(1, 2).chunk(2, dim=1)

    distance = query_positions[:, None, :, None] - context
    is_visible = (distance >= 0) & (distance < window)
    if layer.softcap is None:
        padded = scaled_dot_product_attention(
            queries, keys, values, is_visible, scale=layer.scale, enable_gqa=True
        )
    else:
        padded = _capped_attention(queries, keys, values, is_visible, layer.scale, layer.softcap)
    seq_starts = batch.query_start_loc[batch.token_seq_indices]
    offsets_in_seq = torch.arange(len(qkv), device=qkv.device) - seq_starts
    return padded.transpose(1, 2)[batch.token_seq_indices, offsets_in_seq].flatten(1)


def _capped_attention(
    queries: Tensor, keys: Tensor, values: Tensor, is_visible: Tensor, scale: float, cap: float
) -> Tensor:
    """Attend in separate steps, since torch's fused attention cannot cap its scores."""
    group_size = queries.shape[1] // keys.shape[1]
    keys = keys.repeat_interleave(group_size, dim=1).float()
    values = values.repeat_interleave(group_size, dim=1).float()
    scores = cap * torch.tanh(queries.float() @ keys.mT * scale / cap)
    weights = scores.masked_fill(~is_visible, -torch.inf).softmax(dim=-1)
    return (weights @ values).to(queries.dtype)


def _find_pages(
    table_starts: Tensor, positions: Tensor, layer: AttentionLayer, batch: AttentionMetadata
) -> Tensor:
    blocks = positions // BLOCK_SIZE
    place = layer.place
    return batch.block_tables[table_starts + blocks * place.pages_per_block + place.page]


def _kv_cache(layer: AttentionLayer, batch: AttentionMetadata) -> Tensor:
    """View the layer's KV as [pages, BLOCK_SIZE, key heads and then value heads, head_dim]."""
    kv = batch.pool.kv
    num_elements = 2 * layer.num_kv_heads * BLOCK_SIZE * layer.head_dim
    own = kv.narrow(1, layer.place.offset // kv.element_size(), num_elements)
    return own.unflatten(1, (BLOCK_SIZE, -1, layer.head_dim))
