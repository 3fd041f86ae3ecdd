"""A step's plan, as tensors on the device."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lora_kernels.batch import COUNT, IndexTable, Segments, Sequences
from lora_kernels.interface import Backend
from lora_kernels.pool import Pool
from lora_serve.engine.plan import Ints, StepPlan
from lora_serve.model.packing import Contents


class Installed(NamedTuple):
    """An adapter that lies in this shard's pool."""

    descriptor: int
    contents: Contents


@dataclass(frozen=True)
class Adapters:
    """The index table of some rows, and the sites at which any of its entries acts."""

    table: IndexTable | None = None
    low_rank_sites: int = 0
    affine_sites: int = 0


@dataclass(frozen=True)
class Rows:
    """Rows and their adapters: on the host for the rare variants, and on the device for the kernels."""

    pool: Pool
    installed: list[Installed]
    entries: Ints
    adapters: Adapters

    @classmethod
    def of(cls, entries: Ints, installed: list[Installed], pool: Pool, backend: Backend) -> "Rows":
        low_rank = reduce(or_, (adapter.contents.low_rank_sites for adapter in installed), 0)
        affine = reduce(or_, (adapter.contents.affine_sites for adapter in installed), 0)
        if not (low_rank or affine) or (entries < 0).all():
            return cls(pool, installed, entries, Adapters())
        rows, spans = Segments.group(torch.tensor(entries), len(installed), backend.segment_rows)
        pages = np.array([(adapter.descriptor, 0) for adapter in installed], np.int32)
        host = pages, entries, rows.numpy(), spans[spans[:, COUNT] > 0].numpy()
        descriptors, row_entries, rows, spans = upload(backend.device, *host)
        max_rank = max(adapter.contents.max_rank for adapter in installed)
        table = IndexTable(pool, descriptors, row_entries, Segments(rows, spans), max_rank)
        return cls(pool, installed, entries, Adapters(table, low_rank, affine))

    def by_adapter(self, wanted: Callable[[Contents], object]) -> Iterator[tuple[Installed, Ints]]:
        """Each adapter that has something `wanted`, with the numbers of its rows."""
        for entry, adapter in enumerate(self.installed):
            if wanted(adapter.contents) and len(rows := np.flatnonzero(self.entries == entry)):
                yield adapter, rows.astype(np.int32)


def sequences_of(plan: StepPlan, pool: Pool, device: torch.device) -> Sequences:
    counts = np.diff(plan.row_starts)
    row_sequences = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    host = plan.positions, row_sequences, plan.row_starts, plan.pages, plan.page_starts[:-1]
    positions, owners, row_starts, pages, page_starts = upload(device, *host)
    max_rows, max_length = int(counts.max()), int(plan.positions.max()) + 1
    return Sequences(pool, positions, owners, row_starts, pages, page_starts, max_rows, max_length)


def upload(device: torch.device, *arrays: np.ndarray) -> list[Tensor]:
    """Copy arrays of one dtype in one transfer that does not wait for the device."""
    # Each starts on a 16-byte boundary, since Triton compiles a kernel anew for each pattern of alignments.
    starts = np.cumsum([0, *(-(-array.size // 16) * 16 for array in arrays)]).tolist()
    packed = np.zeros(starts[-1], arrays[0].dtype)
    for start, array in zip(starts, arrays, strict=False):
        packed[start : start + array.size] = array.ravel()
    host = torch.from_numpy(packed)
    data = (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)
    return [data[start : start + a.size].view(a.shape) for start, a in zip(starts, arrays, strict=False)]
