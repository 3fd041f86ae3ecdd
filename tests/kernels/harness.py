"""Builds the pools, adapters and batches that the kernels' tests run on."""

import random
from itertools import accumulate, chain
from typing import NamedTuple

import pytest
import torch

from lora_kernels.metadata import AttentionMetadata, DeltaNetLayer, LoRAMapping
from lora_kernels.packed_adapter import AdapterPacker
from lora_kernels.pool import BLOCK_SIZE, Pool, PoolLayout, ceil_div

CPU = torch.device("cpu")

every_weight_dtype = pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        ("cpu", torch.float32),
        ("cpu", torch.bfloat16),
        ("cpu", torch.float16),
        ("portable", torch.float32),
        ("portable", torch.bfloat16),
        ("triton", torch.float16),
        pytest.param("triton", torch.float32, marks=pytest.mark.exhaustive),
        pytest.param("triton", torch.bfloat16, marks=pytest.mark.exhaustive),
    ],
    indirect=["backend"],
    ids=lambda value: str(value).removeprefix("torch."),
)
"""Runs a test on each `backend`, with each `dtype` that its weights and adapters may have."""


def ints(values, device=CPU):
    return torch.tensor(values, dtype=torch.int32, device=device)


def assert_close(actual, expected):
    """Compare float32 or int32 results with expected ones, which may be float64."""
    expected = expected.float() if expected.dtype == torch.float64 else expected
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def random_weight(dtype, *shape):
    """Return float32 weights that `dtype` holds exactly."""
    return (torch.randn(shape) / shape[-1] ** 0.5).to(dtype).float()


def random_cos_sin(num_positions, rotary_dim):
    angles = torch.randn(num_positions, rotary_dim // 2)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def kv_bytes(num_kv_heads, head_dim, dtype=torch.float32):
    """Return the size of one layer's KV for one block."""
    return 2 * num_kv_heads * BLOCK_SIZE * head_dim * dtype.itemsize


def random_delta_net(
    num_key_heads, num_value_heads, key_dim, value_dim, place, conv_width=4, device=CPU
):
    """Return a layer whose heads forget slowly, so that a wrong state shows for many tokens."""
    num_channels = 2 * num_key_heads * key_dim + num_value_heads * value_dim
    return DeltaNetLayer(
        num_key_heads,
        num_value_heads,
        key_dim,
        value_dim,
        conv_weight=torch.randn(conv_width, num_channels).to(device),
        decay_rate=(0.2 * torch.rand(num_value_heads)).to(device),
        dt_bias=torch.randn(num_value_heads).to(device),
        place=place,
    )


class LoRA(NamedTuple):
    """An adapter in a pool, and the dense matrix that it adds at each site."""

    descriptor: int
    updates: list[torch.Tensor]


class Pages:
    """Hands out a pool's pages in a shuffled order."""

    def __init__(self, pool, free=None):
        self.pool = pool
        self.device = pool.bytes.device
        self.free = list(free or range(pool.spare_page))
        random.Random(0).shuffle(self.free)

    @classmethod
    def full_of_nan(
        cls,
        adapter_dtype=torch.float32,
        kv_dtype=torch.float32,
        *,
        num_sites=8,
        page_bytes=16384,
        num_pages=400,
        device=CPU,
    ):
        """Make a pool in which any read of what was never written shows."""
        layout = PoolLayout.smallest(num_sites, adapter_dtype, kv_dtype, page_bytes)
        pool = Pool(layout, num_pages, device)
        pool.bytes.fill_(0xFF)
        return cls(pool)

    @classmethod
    def past_two_to_the_31_words(cls, adapter_dtype, kv_dtype, device=CPU):
        """Make a huge pool, and hand out only its last pages. On the CPU the rest are free."""
        layout = PoolLayout.smallest(8, adapter_dtype, kv_dtype, 16384)
        first_page = ceil_div(2**31, layout.page_words)
        pool = Pool(layout, first_page + 40, device)
        return cls(pool, range(first_page, pool.spare_page))

    def take(self, num_pages):
        return [self.free.pop() for _ in range(num_pages)]

    def packer(self):
        return AdapterPacker(self.pool.layout)

    def write(self, packer):
        """Copy an adapter into the pool, and return its descriptor."""
        adapter = packer.build()
        pages = self.take(adapter.num_pages)
        adapter.write(self.pool, pages)
        return pages[0]

    def add_lora(self, ranks, in_features, widths):
        """Write an adapter with a rank for each site. A rank of 0 leaves the site out."""
        dtype = self.pool.layout.adapter_dtype
        packer = self.packer()
        updates = []
        for site, (rank, width) in enumerate(zip(ranks, widths, strict=True)):
            a = random_weight(dtype, rank, in_features)
            b = random_weight(dtype, width, rank)
            scale = 0.5 + site
            if rank:
                packer.add_factors(site, a, b, scale)
            updates.append(scale * b @ a)
        return LoRA(self.write(packer), updates)

    def mapping(self, backend, descriptors, lora_indices, max_rank=0):
        """Map each row to one of `descriptors`, or with -1 to the base model."""
        loras = ints([[descriptor, 0] for descriptor in descriptors], self.device)
        lora_indices = ints(lora_indices, self.device)
        segments = backend.group_rows(lora_indices, len(descriptors))
        return LoRAMapping(self.pool, loras, lora_indices, segments, max_rank)

    def batch(self, chunks, *groups, state_lens=None, rope_shifts=None):
        """Describe a step that computes a range of positions for each sequence.

        Each cache group is a list with a block table for each sequence. Unless `state_lens`
        says otherwise, no token is a draft. `rope_shifts` move each sequence in the rotary tables.
        """
        query_lens = [len(chunk) for chunk in chunks]
        shifted_chunks = zip(chunks, rope_shifts or [0] * len(chunks), strict=True)
        rope_positions = [position + shift for chunk, shift in shifted_chunks for position in chunk]
        tables = list(chain(*groups))
        table_starts = list(accumulate(map(len, tables[:-1]), initial=0))
        seq_indices = [seq for seq, chunk in enumerate(chunks) for _ in chunk]
        return AttentionMetadata(
            self.pool,
            positions=ints(list(chain(*chunks)), self.device),
            rope_positions=ints(rope_positions, self.device),
            token_seq_indices=ints(seq_indices, self.device),
            query_start_loc=ints(list(accumulate(query_lens, initial=0)), self.device),
            state_lens=ints(state_lens or query_lens, self.device),
            block_tables=ints(list(chain(*tables)), self.device),
            block_table_starts=ints(table_starts, self.device).view(len(groups), -1),
            max_query_len=max(query_lens),
            max_seq_len=max(chunk.stop for chunk in chunks),
        )
