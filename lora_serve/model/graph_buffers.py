"""The fixed addresses from which a graph reads a step's rows and tables."""

import torch
from torch import Tensor

from lora_kernels.batch import IndexTable, Segments, Sequences
from lora_kernels.pool import Pool
from lora_serve.adapters import limits
from lora_serve.engine.capacity import Capacity, blocks_for

MAX_ROWS_PER_SEQUENCE = 8
"""A token and its drafts."""
MAX_RANK = limits.RANK
"""It sizes scratch memory only: kernels read true ranks. Only a weighted sum can exceed it."""


class Buffers:
    """One set serves every graph: a graph of `size` rows sees the start of each buffer.

    A padding row is a sequence of its own, of the base model, at position 0 of the spare page. Sequences and
    segments that are left over have no rows.
    """

    def __init__(self, rows: int, width: int, dtype: torch.dtype, pool: Pool, capacity: Capacity) -> None:
        device = pool.bytes.device

        def ints(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=device)

        self._pool, self._max_length = pool, capacity.max_model_len
        self._counting = torch.arange(2 * rows + 1, dtype=torch.int32, device=device)
        self._x = torch.zeros(rows, width, dtype=dtype, device=device)
        self._positions, self._row_sequences, self._row_starts = ints(rows), ints(rows), ints(rows + 1)
        self._pages, self._page_starts = ints(rows * blocks_for(capacity.max_model_len) + 1), ints(rows)
        self._pages[-1] = pool.spare_page
        self._entries, self._row_entries = ints(rows, 2), ints(rows)
        self._segment_rows, self._spans = ints(rows), ints(rows, 3)

    def holds(self, sequences: Sequences, table: IndexTable | None) -> bool:
        fits = len(sequences.positions) <= len(self._x) and len(sequences.pages) < len(self._pages)
        return (
            fits and sequences.max_rows <= MAX_ROWS_PER_SEQUENCE and (not table or table.max_rank <= MAX_RANK)
        )

    def fill(self, size: int, x: Tensor, sequences: Sequences, table: IndexTable | None) -> None:
        rows, count = len(x), len(sequences.page_starts)
        _pad(self._x[:size], x, 0)
        _pad(self._positions[:size], sequences.positions, 0)
        _pad(self._row_sequences[:size], sequences.row_sequences, self._counting[count : count + size - rows])
        later_starts = self._counting[rows + 1 : rows + 1 + size - count].clamp(max=size)
        _pad(self._row_starts[: size + 1], sequences.row_starts, later_starts)
        _pad(self._page_starts[:size], sequences.page_starts, len(self._pages) - 1)
        self._pages[: len(sequences.pages)] = sequences.pages
        if table:
            self._entries[: len(table.entries)] = table.entries
            self._segment_rows[: len(table.segments.rows)] = table.segments.rows
            _pad(self._row_entries[:size], table.row_entries, -1)
            _pad(self._spans[:size], table.segments.spans, 0)

    def view(self, size: int) -> tuple[Tensor, Sequences, IndexTable]:
        """With the loosest bounds, since a graph keeps the Python numbers that it was captured with."""
        rows = self._positions[:size], self._row_sequences[:size], self._row_starts[: size + 1]
        pages = self._pages, self._page_starts[:size]
        sequences = Sequences(self._pool, *rows, *pages, min(size, MAX_ROWS_PER_SEQUENCE), self._max_length)
        segments = Segments(self._segment_rows[:size], self._spans[:size])
        table = IndexTable(self._pool, self._entries[:size], self._row_entries[:size], segments, MAX_RANK)
        return self._x[:size], sequences, table


def _pad(buffer: Tensor, values: Tensor, padding: Tensor | int) -> None:
    buffer[: len(values)] = values
    if len(values) == len(buffer):
        return
    if isinstance(padding, int):
        buffer[len(values) :].fill_(padding)
    else:
        buffer[len(values) :] = padding
