"""The LoRA operator alone: y += x @ A.T @ B.T with each row's own adapter.

Each timed call reads another site's weights, and the cache is flushed between rounds, so none comes
from L2.
"""

import math
from collections.abc import Iterator
from itertools import groupby, product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lora_kernels import load_backend
from lora_kernels.metadata import LoRAMapping, Projection
from lora_kernels.packed_adapter import AdapterPacker
from lora_kernels.pool import Pool, PoolLayout

from .timer import Timer

_PAGE_BYTES = 2**21
"""Pages of 2 MiB, as Llama-3-8B has."""


class Size(NamedTuple):
    width: int
    sites: int
    batches: tuple[int, ...]
    ranks: tuple[tuple[int, ...], ...]
    """Adapters take the ranks of one of these in turn."""


FULL = Size(4096, 16, (1, 4, 16, 32, 64), ((8,), (16,), (32,), (64,), (8, 16, 32, 64)))
SMOKE = Size(64, 1, (3,), ((8, 16),))


class Row(NamedTuple):
    workload: str
    batch: int
    ranks: str
    ours_us: float
    gather_bmm_us: float
    loop_us: float
    floor_us: float
    """The time to move its bytes, and the latency of two kernels."""
    error: float


def workloads(batch: int) -> dict[str, list[int]]:
    """Each row's adapter. In Skewed, each adapter has 1.5 times the rows of the next."""
    return {
        "Distinct": list(range(batch)),
        "Uniform": [row * math.ceil(math.sqrt(batch)) // batch for row in range(batch)],
        "Skewed": [int(-math.log(1 - row / batch, 1.5)) for row in range(batch)],
        "Identical": [0] * batch,
    }


def measure(timer: Timer, size: Size) -> Iterator[Row]:
    for ranks in size.ranks:
        adapters = Adapters(timer.device, size, ranks)
        for batch, name in product(size.batches, workloads(1)):
            case = Case(adapters, workloads(batch)[name])
            times = [
                timer.microseconds(way, case.num_calls)
                for way in (case.ours, case.gather_bmm, case.loop)
            ]
            floor = case.least_bytes / timer.bytes_per_second * 1e6 + 2 * timer.kernel_latency_us
            yield Row(name, batch, "/".join(map(str, ranks)), *times, floor, case.error())


class Adapters:
    """The same adapters twice: in a pool, and in stacks padded to the highest rank."""

    def __init__(self, device: torch.device, size: Size, ranks: tuple[int, ...]) -> None:
        dtype = torch.float32 if device.type == "cpu" else torch.float16
        self.backend = load_backend("triton", device, dtype)
        self.ranks = [ranks[i % len(ranks)] for i in range(max(size.batches))]
        layout = PoolLayout(size.sites, _PAGE_BYTES, torch.float16, dtype)
        packed, stacks = {}, {}
        for rank in ranks:
            factors = (torch.randn(2, size.sites, rank, size.width) / size.width**0.25).half()
            packer = AdapterPacker(layout)
            for site, (a, b) in enumerate(zip(*factors, strict=True)):
                packer.add_factors(site, a, b.T, scale=1)
            packed[rank] = packer.build()
            stacks[rank] = pad(factors, (0, 0, 0, max(ranks) - rank)).to(device, dtype)

        stride = max(adapter.num_pages for adapter in packed.values())
        self.pool = Pool(layout, stride * len(self.ranks), device)
        self.descriptors = range(0, stride * len(self.ranks), stride)
        for descriptor, rank in zip(self.descriptors, self.ranks, strict=True):
            packed[rank].write(self.pool, range(descriptor, descriptor + stride))
        self.a, self.b = torch.stack([stacks[rank] for rank in self.ranks], dim=2)
        """[sites, adapters, rank, width]"""


class Case:
    def __init__(self, adapters: Adapters, row_adapters: list[int]) -> None:
        backend, width = adapters.backend, adapters.a.shape[-1]
        self.num_calls = len(adapters.a)
        self._adapters = adapters
        self._x = torch.randn(len(row_adapters), width).to(backend.device, backend.activation_dtype)
        self._y = torch.zeros_like(self._x)
        self._runs = []
        for adapter, rows in groupby(row_adapters):
            first = row_adapters.index(adapter)
            self._runs.append((adapter, slice(first, first + len(list(rows)))))
        ranks = sum(adapters.ranks[adapter] for adapter, _ in self._runs)
        self.least_bytes = 2 * ranks * width * torch.float16.itemsize + 3 * self._x.nbytes

        # As in a decode graph, the mapping has room for a segment per row.
        self._indices = torch.tensor(row_adapters, dtype=torch.int32, device=backend.device)
        loras = self._indices.new_tensor([[descriptor, 0] for descriptor in adapters.descriptors])
        segments = backend.group_rows(self._indices, len(loras))
        self._mapping = LoRAMapping(
            adapters.pool, loras, self._indices, segments, max(adapters.ranks)
        )

    def ours(self, site: int) -> None:
        self._adapters.backend.add_lora(
            self._y, self._x, Projection(site, (self._y.shape[1],)), self._mapping
        )

    def gather_bmm(self, site: int) -> None:
        a, b = self._adapters.a[site][self._indices], self._adapters.b[site][self._indices]
        self._y[:, None].baddbmm_(torch.bmm(self._x[:, None], a.mT), b)

    def loop(self, site: int) -> None:
        for adapter, rows in self._runs:
            a, b = (
                stack[site, adapter, : self._adapters.ranks[adapter]]
                for stack in (self._adapters.a, self._adapters.b)
            )
            self._y[rows].addmm_(self._x[rows] @ a.T, b)

    def error(self) -> float:
        """The largest relative distance from gather + bmm to either of the others."""

        def result(way) -> Tensor:
            self._y.zero_()
            way(0)
            return self._y.to(torch.float32, copy=True)

        expected = result(self.gather_bmm)
        distances = torch.stack([(result(way) - expected).norm() for way in (self.ours, self.loop)])
        return float((distances.max() / expected.norm()).nan_to_num(1))
