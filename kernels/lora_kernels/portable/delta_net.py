"""The gated delta net, with all sequences padded to `max_query_len` tokens."""

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from lora_kernels.metadata import SOURCE_BLOCK, TARGET_BLOCK, AttentionMetadata, DeltaNetLayer


def delta_net(qkv: Tensor, zba: Tensor, layer: DeltaNetLayer, batch: AttentionMetadata) -> Tensor:
    """Step all sequences through their tokens at once. Tensors are [num_seqs, value heads, ...]."""
    inputs = _by_value_head(qkv.float(), layer)
    conv_weight = _by_value_head(layer.conv_weight, layer).transpose(0, 1)
    b, a = zba[:, -2 * layer.num_value_heads :].float().chunk(2, dim=1)
    write_strength = b.sigmoid()
    decay = torch.exp(-layer.decay_rate * softplus(a + layer.dt_bias))

    # A sequence with no tokens borrows another's, and stores what it read.
    first_tokens = batch.query_start_loc[:-1].clamp(max=len(qkv) - 1)
    last_tokens = (batch.query_start_loc[1:] - 1).maximum(first_tokens)
    cells = _cells(layer, batch)
    is_new = (batch.positions[first_tokens] == 0)[:, None, None]
    kept = torch.where(is_new, 0, cells[_find_cells(SOURCE_BLOCK, layer, batch)])
    num_state_elements = layer.key_dim * layer.value_dim
    state = kept[..., :num_state_elements].unflatten(-1, (layer.key_dim, layer.value_dim))
    earlier_inputs = kept[..., num_state_elements:].unflatten(-1, (-1, inputs.shape[-1]))

    outputs = []
    for offset in range(batch.max_query_len):
        tokens = (first_tokens + offset).minimum(last_tokens)
        window = torch.cat([earlier_inputs, inputs[tokens, :, None]], dim=2)
        earlier_inputs = window[:, :, 1:]
        convolved = silu((window * conv_weight).sum(dim=2, keepdim=True))
        q, k, v = convolved.split([layer.key_dim, layer.key_dim, layer.value_dim], dim=-1)
        q = _unit_length(q) * layer.key_dim**-0.5
        k = _unit_length(k)

        state = state * decay[tokens, :, None, None]
        state = state + k.mT * (write_strength[tokens, :, None, None] * (v - k @ state))
        outputs.append((q @ state).flatten(1))

        cell = torch.cat([state.flatten(2), earlier_inputs.flatten(2)], dim=-1)
        kept = torch.where((offset < batch.state_lens)[:, None, None], cell, kept)
    cells[_find_cells(TARGET_BLOCK, layer, batch)] = kept

    seq_starts = batch.query_start_loc[batch.token_seq_indices]
    offsets_in_seq = torch.arange(len(qkv), device=qkv.device) - seq_starts
    return torch.stack(outputs)[offsets_in_seq, batch.token_seq_indices].to(qkv.dtype)


def stored_state(layer: DeltaNetLayer, batch: AttentionMetadata) -> tuple[Tensor, Tensor]:
    """Return the states and earlier inputs that a step left, as [num_seqs, value heads, ...]."""
    cells = _cells(layer, batch)[_find_cells(TARGET_BLOCK, layer, batch)]
    num_state_elements = layer.key_dim * layer.value_dim
    return cells[..., :num_state_elements], cells[..., num_state_elements:]


def _by_value_head(channels: Tensor, layer: DeltaNetLayer) -> Tensor:
    """Turn [rows, all q | all k | all v] into [rows, value heads, the head's q | k | v]."""
    key_size = layer.num_key_heads * layer.key_dim
    q, k, v = channels.split([key_size, key_size, layer.num_value_heads * layer.value_dim], dim=1)
    group_size = layer.num_value_heads // layer.num_key_heads
    q = q.unflatten(1, (-1, layer.key_dim)).repeat_interleave(group_size, dim=1)
    k = k.unflatten(1, (-1, layer.key_dim)).repeat_interleave(group_size, dim=1)
    return torch.cat([q, k, v.unflatten(1, (-1, layer.value_dim))], dim=-1)


def _unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt((x * x).sum(dim=-1, keepdim=True) + 1e-6)


def _cells(layer: DeltaNetLayer, batch: AttentionMetadata) -> Tensor:
    """View the pool as [pages, cells, the state and then the convolution's earlier inputs]."""
    floats = batch.pool.floats
    cell_size = layer.cell_bytes // floats.element_size()
    cells = floats[:, : layer.place.cells_per_page * cell_size].unflatten(1, (-1, cell_size))
    num_conv_inputs = (len(layer.conv_weight) - 1) * (2 * layer.key_dim + layer.value_dim)
    return cells[..., : layer.key_dim * layer.value_dim + num_conv_inputs]


def _find_cells(
    block: int, layer: DeltaNetLayer, batch: AttentionMetadata
) -> tuple[Tensor, Tensor]:
    """Return the page of each sequence and head in one of its two blocks, and the cell there."""
    place = layer.place
    cells = place.first_cell + torch.arange(layer.num_value_heads, device=batch.positions.device)
    block_starts = batch.block_table_starts[place.group][:, None] + block * place.pages_per_block
    pages = batch.block_tables[block_starts + cells // place.cells_per_page]
    return pages, cells % place.cells_per_page
