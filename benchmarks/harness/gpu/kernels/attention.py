"""Attention alone, at the shape of a layer of Llama-3-8B, beside the formula.

Each timed call reads another layer's KV, and the cache is flushed between rounds, so none comes
from L2.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from lora_kernels import load_backend
from lora_kernels.metadata import AttentionLayer, AttentionMetadata, KVPlace
from lora_kernels.pool import BLOCK_SIZE, Pool, PoolLayout, ceil_div

from .timer import Timer

Step = Sequence[range]
"""The positions that each sequence computes."""


def decodes(num_seqs: int, seq_len: int) -> list[range]:
    return [range(seq_len - 1, seq_len)] * num_seqs


class Size(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_dim: int
    num_layers: int
    decode_steps: dict[str, Step]
    prompt_steps: dict[str, Step]


FULL = Size(
    32,
    8,
    128,
    num_layers=4,
    decode_steps={
        "1 x 512": decodes(1, 512),
        "1 x 8000": decodes(1, 8000),
        "32 x 512": decodes(32, 512),
        "256 x 512": decodes(256, 512),
        "8000, 63 x 500": decodes(1, 8000) + decodes(63, 500),
    },
    prompt_steps={
        "32 and a prompt": [*decodes(32, 512), range(100)],
        "100 after 7900": [range(7900, 8000)],
        "prompt of 4096": [range(4096)],
    },
)
SMOKE = Size(2, 1, 16, 1, {"2 x 140": decodes(2, 140)}, {"mixed": [*decodes(1, 9), range(12)]})


class Row(NamedTuple):
    step: str
    ours_us: float
    floor_us: float
    """The longer of the times to move its bytes and to multiply, and a kernel's latency."""
    error: float


def measure(timer: Timer, size: Size) -> Iterator[Row]:
    for name, step in (size.decode_steps | size.prompt_steps).items():
        case = Case(timer.device, size, step)
        seconds = max(case.least_bytes / timer.bytes_per_second, case.flop / timer.flops)
        floor = seconds * 1e6 + timer.kernel_latency_us
        yield Row(name, timer.microseconds(case.ours, case.num_calls), floor, case.error())


class Case:
    """One step over random KV. A page holds one block of all the layers."""

    def __init__(self, device: torch.device, size: Size, step: Step) -> None:
        dtype = torch.float16
        self.num_calls = size.num_layers
        self._backend = load_backend("triton", device, dtype)
        self._step = step

        token_bytes = 2 * size.num_kv_heads * size.head_dim * dtype.itemsize
        layer_bytes = BLOCK_SIZE * token_bytes
        heads = size.num_heads, size.num_kv_heads, size.head_dim
        self._layers = [
            AttentionLayer(*heads, size.head_dim**-0.5, None, KVPlace(0, 1, 0, layer * layer_bytes))
            for layer in range(size.num_layers)
        ]
        layout = PoolLayout.smallest(1, dtype, dtype, size.num_layers * layer_bytes)
        pool = Pool(layout, sum(ceil_div(chunk.stop, BLOCK_SIZE) for chunk in step), device)
        pool.kv.normal_()
        self._batch = batch_of(step, pool)

        width = (size.num_heads + 2 * size.num_kv_heads) * size.head_dim
        self._qkv = torch.randn(len(self._batch.positions), width).to(device, dtype)
        self.least_bytes = token_bytes * sum(chunk.stop for chunk in step)
        num_pairs = sum(position + 1 for chunk in step for position in chunk)
        self.flop = 4 * num_pairs * size.num_heads * size.head_dim

    def ours(self, layer: int) -> Tensor:
        return self._backend.attend(self._qkv, self._layers[layer], self._batch)

    def error(self) -> float:
        """Return the largest relative distance from the formula, in any sequence's last token."""
        last_tokens = self._batch.query_start_loc[1:] - 1
        expected = torch.stack([self._formula(*pair) for pair in enumerate(last_tokens.tolist())])
        distances = (self.ours(0)[last_tokens] - expected).norm(dim=1) / expected.norm(dim=1)
        return float(distances.nan_to_num(1).max())

    def _formula(self, seq: int, token: int) -> Tensor:
        num_heads, num_kv_heads, head_dim, scale, *_ = self._layers[0]
        seq_len = self._step[seq].stop
        table = self._batch.block_tables[int(self._batch.block_table_starts[0, seq]) :]
        pages = table[: ceil_div(seq_len, BLOCK_SIZE)]
        blocks = self._batch.pool.kv[pages, : 2 * num_kv_heads * BLOCK_SIZE * head_dim].float()
        by_head = blocks.unflatten(1, (-1, BLOCK_SIZE, head_dim)).transpose(0, 1).flatten(1, 2)
        keys, values = by_head[:, :seq_len].chunk(2)
        queries = self._qkv[token, : num_heads * head_dim].view(num_kv_heads, -1, head_dim)
        return ((queries.float() @ keys.mT * scale).softmax(dim=-1) @ values).flatten()


def batch_of(step: Step, pool: Pool) -> AttentionMetadata:
    """Describe a step whose sequences have the pool's first pages, in a shuffled order."""

    def ints(values: object) -> Tensor:
        return torch.as_tensor(values).to(pool.bytes.device, torch.int32)

    query_lens = [len(chunk) for chunk in step]
    *table_starts, num_pages = accumulate(
        (ceil_div(chunk.stop, BLOCK_SIZE) for chunk in step), initial=0
    )
    positions = ints([position for chunk in step for position in chunk])
    return AttentionMetadata(
        pool=pool,
        positions=positions,
        rope_positions=positions,
        token_seq_indices=ints([seq for seq, chunk in enumerate(step) for _ in chunk]),
        query_start_loc=ints(list(accumulate(query_lens, initial=0))),
        state_lens=ints(query_lens),
        block_tables=ints(torch.randperm(num_pages)),
        block_table_starts=ints([table_starts]),
        max_query_len=max(query_lens),
        max_seq_len=max(chunk.stop for chunk in step),
    )
