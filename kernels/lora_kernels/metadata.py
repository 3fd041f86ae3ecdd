"""What the kernels are told about a step's rows. Tensors are int32 and on the pool's device."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lora_kernels.pool import Pool

KEY, START, COUNT = range(3)


class Segments(NamedTuple):
    """Rows grouped by a key. A segment of one row is BGMV's work, a longer one SGMV's."""

    rows: Tensor
    """[n] row numbers, ordered by key."""
    spans: Tensor
    """[m, 3] KEY, START and COUNT of each segment in `rows`. Segments with a count of 0 are padding."""

    @classmethod
    def group(cls, keys: Tensor, key_count: int, max_rows: int) -> "Segments":
        """Group rows by `keys`, skipping those at -1. Shapes never depend on values, so nothing syncs."""
        count = len(keys)
        places = torch.arange(count, device=keys.device)
        ordered, rows = torch.where(keys < 0, key_count, keys).sort(stable=True)
        first, end = (torch.searchsorted(ordered, ordered, right=right) for right in (False, True))
        opens = ((places - first) % max_rows == 0) & (ordered < key_count)
        starts = (~opens).argsort(stable=True)[: min(count, key_count + count // max_rows)]
        spans = torch.stack(
            [ordered[starts], starts, (end - places).clamp(max=max_rows)[starts]], dim=1
        )
        return cls(rows.int(), (spans * opens[starts, None]).int())


@dataclass(frozen=True)
class LoRAMapping:
    """Row -> entry -> descriptor."""

    pool: Pool
    entries: Tensor
    """[e, 2] The page of a descriptor, and a shift to add to site numbers, which only experts use."""
    token_lora_indices: Tensor
    """[n] -1 for a row of the base model."""
    segments: Segments
    """The same rows, keyed by entry."""
    max_rank: int
    """No site of any entry has a higher rank."""

    def for_experts(
        self, chosen: Tensor, experts: int, sites_per_expert: int, max_rows: int
    ) -> "LoRAMapping":
        """For the n * k rows that `chosen` [n, k] sends to experts: an entry per adapter and expert."""
        shifts = torch.arange(experts, dtype=torch.int32, device=chosen.device) * sites_per_expert
        entries = torch.stack(torch.broadcast_tensors(self.entries[:, :1], shifts), dim=-1).view(
            -1, 2
        )
        own = self.token_lora_indices[:, None]
        row_entries = torch.where(own < 0, -1, own * experts + chosen).view(-1).int()
        segments = Segments.group(row_entries, len(entries), max_rows)
        return LoRAMapping(self.pool, entries, row_entries, segments, self.max_rank)


class Projection(NamedTuple):
    """Consecutive sites that share an input, and whose outputs lie side by side: q/k/v, gate/up, or one."""

    first_site: int
    widths: tuple[int, ...]


@dataclass(frozen=True)
class AttentionMetadata:
    """Where each row stands in its sequence, and where that sequence keeps its KV."""

    pool: Pool
    positions: Tensor
    """[n] A sequence's rows are adjacent and have consecutive positions."""
    token_seq_indices: Tensor
    """[n]"""
    query_start_loc: Tensor
    """[s + 1] Sequence i has rows row_starts[i] to row_starts[i + 1]."""
    block_tables: Tensor
    """The sequences' page tables, end to end."""
    block_table_starts: Tensor
    """[s] Position p of sequence i is in page pages[page_starts[i] + p // BLOCK_SIZE]."""
    max_query_len: int
    """No sequence has more rows."""
    max_seq_len: int
    """Every position is below this."""


class AttentionLayer(NamedTuple):
    """A layer's share of a KV page starts at element `number * 2 * kv_heads * BLOCK_SIZE * head_dim`.

    The order within that share is the backend's own.
    """

    number: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    window: int | None
