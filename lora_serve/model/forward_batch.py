"""A step's plan, as tensors on the device. It is worked out in NumPy, whose calls cost less than torch's."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lora_kernels.interface import Backend
from lora_kernels.metadata import AttentionMetadata, LoRAMapping, Segments
from lora_kernels.pool import Pool, ceil_div
from lora_serve.engine.plan import Ints, StepPlan
from lora_serve.model.lora.packing import AdapterLayout


class LoadedAdapter(NamedTuple):
    """An adapter that lies in this shard's pool."""

    descriptor: int
    contents: AdapterLayout


@dataclass(frozen=True)
class LoRAMetadata:
    """The index table of some rows, and the sites at which any of its entries acts."""

    table: LoRAMapping | None = None
    low_rank_sites: int = 0
    affine_sites: int = 0


class LoRABatch:
    """Rows and their adapters: on the host for the rare variants, and on the device for the kernels."""

    def __init__(
        self, entries: Ints, installed: list[LoadedAdapter], pool: Pool, backend: Backend
    ) -> None:
        self.entries, self.installed, self.pool = entries, installed, pool
        self._backend = backend
        self.low_rank_sites = self.affine_sites = self.max_rank = 0
        for _, contents in installed:
            self.low_rank_sites |= contents.low_rank_sites
            self.affine_sites |= contents.affine_sites
            self.max_rank = max(self.max_rank, contents.max_rank)

    def acts_at(self, sites: int) -> bool:
        return bool((self.low_rank_sites | self.affine_sites) & sites)

    @cached_property
    def adapters(self) -> LoRAMetadata:
        if not (self.low_rank_sites or self.affine_sites) or (self.entries < 0).all():
            return LoRAMetadata()
        descriptors, row_entries, rows, spans = upload(self._backend.device, *self.index_arrays())
        table = LoRAMapping(
            self.pool, descriptors, row_entries, Segments(rows, spans), self.max_rank
        )
        return LoRAMetadata(table, self.low_rank_sites, self.affine_sites)

    def index_arrays(self) -> tuple[Ints, Ints, Ints, Ints]:
        """What an `LoRAMapping` holds: its entries, each row's entry, and the segments' rows and spans."""
        most, counts = self._backend.segment_rows, np.bincount(self.entries + 1).tolist()[1:]
        spans = [
            (entry, first, min(most, end - first))
            for entry, (start, end) in enumerate(pairwise(accumulate(counts, initial=0)))
            for first in range(start, end, most)
        ]
        rows = (
            self.entries.view(np.uint32).argsort(kind="stable").astype(np.int32)
        )  # the base's come last
        descriptors = np.array([(adapter.descriptor, 0) for adapter in self.installed], np.int32)
        return descriptors, self.entries, rows, np.array(spans, np.int32)

    def by_adapter(
        self, wanted: Callable[[AdapterLayout], object]
    ) -> Iterator[tuple[LoadedAdapter, Ints]]:
        """Each adapter that has something `wanted`, with the numbers of its rows."""
        for entry, adapter in enumerate(self.installed):
            if wanted(adapter.contents) and len(rows := np.flatnonzero(self.entries == entry)):
                yield adapter, rows.astype(np.int32)


def sequences_of(plan: StepPlan, pool: Pool, device: torch.device) -> AttentionMetadata:
    counts = plan.query_lens
    row_sequences = np.arange(len(counts), dtype=np.int32).repeat(counts)
    host = (
        plan.positions,
        row_sequences,
        plan.query_start_loc,
        plan.block_tables,
        plan.block_table_starts[0, :-1],
    )
    positions, owners, row_starts, pages, page_starts = upload(device, *host)
    max_rows, max_length = int(counts.max()), int(plan.positions.max()) + 1
    return AttentionMetadata(
        pool, positions, owners, row_starts, pages, page_starts, max_rows, max_length
    )


def upload(device: torch.device, *arrays: np.ndarray) -> list[Tensor]:
    """Copy arrays of one dtype in one transfer that does not wait for the device."""
    starts = list(accumulate((aligned(array.size) for array in arrays), initial=0))
    packed = np.zeros(starts[-1], arrays[0].dtype)
    for start, array in zip(starts, arrays, strict=False):
        packed[start : start + array.size] = array.ravel()
    data = staged(packed, device).to(device, non_blocking=True)
    return [
        data[start : start + a.size].view(a.shape) for start, a in zip(starts, arrays, strict=False)
    ]


def aligned(count: int) -> int:
    """Where the next array may start: Triton compiles a kernel anew for each pattern of alignments."""
    return ceil_div(count, 16) * 16


def staged(array: np.ndarray, device: torch.device) -> Tensor:
    """In host memory that `device` can copy from while the host goes on."""
    host = torch.from_numpy(array)
    return host.pin_memory() if device.type == "cuda" else host
