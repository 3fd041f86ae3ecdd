"""The gated delta net alone, at the shape of a layer of Qwen3.5-9B, beside plain torch.

Each timed call has another layer's state, and the cache is flushed between rounds, so none comes
from L2.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lora_kernels import load_backend
from lora_kernels.interface import Backend
from lora_kernels.metadata import AttentionMetadata, DeltaNetLayer, StatePlace, state_cell_bytes
from lora_kernels.pool import Pool, PoolLayout
from lora_kernels.portable.delta_net import stored_state

from .timer import Timer

_CONV_WIDTH = 4


class Size(NamedTuple):
    num_key_heads: int
    num_value_heads: int
    head_dim: int
    num_layers: int
    steps: tuple[tuple[int, int], ...]
    """The number of sequences in each, and the tokens that each sequence has."""


FULL = Size(16, 32, 128, 4, ((1, 1), (8, 1), (32, 1), (128, 1), (32, 4), (1, 2048), (8, 256)))
SMOKE = Size(1, 2, 8, 1, ((2, 3),))


class Row(NamedTuple):
    sequences: int
    tokens_each: int
    ours_us: float
    floor_us: float
    """The time to move its states, inputs and results, and the latency of two kernels."""
    error: float
    """The largest relative distance from plain torch, in the results or in what is stored."""


def measure(timer: Timer, size: Size) -> Iterator[Row]:
    for num_seqs, query_len in size.steps:
        case = _Case(timer.device, size, num_seqs, query_len)
        error = case.error()
        floor = case.least_bytes / timer.bytes_per_second * 1e6 + 2 * timer.kernel_latency_us
        yield Row(num_seqs, query_len, timer.microseconds(case.ours, size.num_layers), floor, error)


class _Case:
    """One step of sequences that are under way. A page holds one layer's state of one of them."""

    def __init__(self, device: torch.device, size: Size, num_seqs: int, query_len: int) -> None:
        dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
        self._triton = load_backend("triton", device, dtype)
        self._portable = load_backend("portable", device, dtype)
        self._layers = [_random_layer(device, size, index) for index in range(size.num_layers)]

        num_tokens = num_seqs * query_len
        num_channels = self._layers[0].conv_weight.shape[1]
        value_size = size.num_value_heads * size.head_dim
        self._qkv = torch.randn(num_tokens, num_channels).to(device, dtype)
        self._zba = torch.randn(num_tokens, value_size + 2 * size.num_value_heads).to(device, dtype)

        cell_bytes = state_cell_bytes(size.head_dim, size.head_dim, _CONV_WIDTH)
        state_bytes = size.num_value_heads * cell_bytes
        layout = PoolLayout.smallest(1, dtype, dtype, state_bytes)
        pool = Pool(layout, num_seqs * size.num_layers, device)
        self._batch = _batch(pool, num_seqs, query_len, size.num_layers)
        token_bytes = (num_channels + value_size) * dtype.itemsize
        self.least_bytes = 2 * num_seqs * state_bytes + num_tokens * token_bytes

    def ours(self, layer: int) -> None:
        self._triton.delta_net(self._qkv, self._zba, self._layers[layer], self._batch)

    def error(self) -> float:
        pairs = zip(self._outcome(self._triton), self._outcome(self._portable), strict=True)
        errors = [(actual - expected).norm() / expected.norm() for actual, expected in pairs]
        return float(torch.stack(errors).max().nan_to_num(1))

    def _outcome(self, backend: Backend) -> list[Tensor]:
        """Run the first layer from zeros, and then again from what that stored."""
        self._batch.pool.floats.zero_()
        for _ in range(2):
            results = backend.delta_net(self._qkv, self._zba, self._layers[0], self._batch)
        return [results.float(), *stored_state(self._layers[0], self._batch)]


def _random_layer(device: torch.device, size: Size, index: int) -> DeltaNetLayer:
    num_heads = size.num_value_heads
    num_channels = (2 * size.num_key_heads + num_heads) * size.head_dim
    return DeltaNetLayer(
        num_key_heads=size.num_key_heads,
        num_value_heads=num_heads,
        key_dim=size.head_dim,
        value_dim=size.head_dim,
        conv_weight=torch.randn(_CONV_WIDTH, num_channels, device=device) / 2,
        decay_rate=torch.logspace(-3, 1, num_heads, device=device),
        dt_bias=torch.randn(num_heads, device=device),
        place=StatePlace(0, size.num_layers, index * num_heads, cells_per_page=num_heads),
    )


def _batch(pool: Pool, num_seqs: int, query_len: int, pages_per_block: int) -> AttentionMetadata:
    """Describe sequences that start at position 1, and write the block that they read."""

    def count(stop: int) -> Tensor:
        return torch.arange(stop, dtype=torch.int32, device=pool.bytes.device)

    positions = count(query_len).repeat(num_seqs) + 1
    blocks = count(num_seqs * pages_per_block).view(num_seqs, pages_per_block)
    return AttentionMetadata(
        pool=pool,
        positions=positions,
        rope_positions=positions,
        token_seq_indices=count(num_seqs).repeat_interleave(query_len),
        query_start_loc=count(num_seqs + 1) * query_len,
        state_lens=positions.new_full((num_seqs,), query_len),
        block_tables=blocks.repeat(1, 2).flatten(),
        block_table_starts=count(num_seqs)[None] * 2 * pages_per_block,
        max_query_len=query_len,
        max_seq_len=query_len + 1,
    )
