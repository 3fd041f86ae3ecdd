"""The fixed addresses from which a graph reads a step's rows and tables."""

from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lora_kernels.metadata import AttentionMetadata, LoRAMapping, Segments
from lora_kernels.pool import Pool
from lora_serve.adapters import limits
from lora_serve.engine.cache.spec import num_blocks_for
from lora_serve.engine.capacity import Capacity
from lora_serve.engine.plan import StepPlan
from lora_serve.model.forward_batch import LoRABatch, aligned, staged

MAX_ROWS_PER_SEQUENCE = 8
"""A token and its drafts."""
MAX_RANK = limits.RANK
"""It sizes scratch memory only: kernels read true ranks. Only a weighted sum can exceed it."""


class _Tables(NamedTuple):
    """The parts of one int32 array, on the host or on the device."""

    positions: Any
    row_sequences: Any
    row_starts: Any
    page_starts: Any
    entries: Any
    row_entries: Any
    segment_rows: Any
    spans: Any
    pages: Any


class InputBuffers:
    """One set serves every graph: a graph of `size` rows sees the start of each table.

    A padding row is a sequence of its own, of the base model, at position 0 of the spare page. Sequences and
    segments that are left over have no rows.
    """

    def __init__(
        self, rows: int, width: int, dtype: torch.dtype, pool: Pool, capacity: Capacity
    ) -> None:
        self._pool, self._max_length = pool, capacity.max_model_len
        self._most_rows, self._most_pages = rows, rows * num_blocks_for(capacity.max_model_len)
        lengths = rows, rows, rows + 1, rows, 2 * rows, rows, rows, 3 * rows
        self._starts = list(accumulate(map(aligned, lengths), initial=0))
        self._x = torch.zeros(rows, width, dtype=dtype, device=pool.bytes.device)
        self._ints = self._x.new_zeros(self._starts[-1] + self._most_pages + 1, dtype=torch.int32)

    def holds(self, plan: StepPlan, rows: LoRABatch) -> bool:
        fits = len(plan.input_ids) <= self._most_rows and len(plan.block_tables) <= self._most_pages
        return fits and plan.query_lens.max() <= MAX_ROWS_PER_SEQUENCE and rows.max_rank <= MAX_RANK

    def fill(self, size: int, x: Tensor, plan: StepPlan, rows: LoRABatch | None) -> None:
        """The tables are laid out on the host, and take one copy."""
        used, counts = len(plan.input_ids), plan.query_lens
        own = self._split(host := np.zeros(self._starts[-1] + 1 + len(plan.block_tables), np.int32))
        padded = np.array([*counts.tolist(), *[1] * (size - used), *[0] * (used - len(counts))])
        own.positions[:used] = plan.positions
        own.row_sequences[:size] = np.arange(size).repeat(padded)
        own.row_starts[1 : size + 1] = padded.cumsum()
        own.pages[0], own.pages[1:] = self._pool.spare_page, plan.block_tables
        own.page_starts[: len(counts)] = plan.block_table_starts[0, :-1] + 1
        if rows:
            own.row_entries[used:] = -1
            index = own.entries, own.row_entries, own.segment_rows, own.spans
            for table, values in zip(index, rows.index_arrays(), strict=True):
                table[: values.size] = values.ravel()
        self._ints[: len(host)].copy_(staged(host, x.device), non_blocking=True)
        self._x[:used] = x
        if used < size:
            self._x[used:size].zero_()

    def view(self, size: int) -> tuple[Tensor, AttentionMetadata, LoRAMapping]:
        """With the loosest bounds, since a graph keeps the Python numbers that it was captured with."""
        own = self._split(self._ints)
        rows = own.positions[:size], own.row_sequences[:size], own.row_starts[: size + 1]
        pages = own.pages, own.page_starts[:size]
        sequences = AttentionMetadata(
            self._pool, *rows, *pages, min(size, MAX_ROWS_PER_SEQUENCE), self._max_length
        )
        segments = Segments(own.segment_rows[:size], own.spans[: 3 * size].view(size, 3))
        entries = own.entries[: 2 * size].view(size, 2), own.row_entries[:size]
        return self._x[:size], sequences, LoRAMapping(self._pool, *entries, segments, MAX_RANK)

    def _split(self, ints: Tensor | np.ndarray) -> _Tables:
        ends = *self._starts[1:], None
        return _Tables(*[ints[start:end] for start, end in zip(self._starts, ends, strict=True)])
