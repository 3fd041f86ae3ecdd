from collections.abc import Callable
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lora_kernels.cpu import attention, lora, rowwise
from lora_kernels.cpu.launch import Launcher
from lora_kernels.cpu.linear import linear as linear_kernel
from lora_kernels.cpu.linear import pack_panels
from lora_kernels.cpu.product import MAX_ROWS
from lora_kernels.cpu.scratch import Scratch
from lora_kernels.cpu.vector import LANES
from lora_kernels.host import Arena
from lora_kernels.interface import Activation, Backend, Linear, Norm, Recording
from lora_kernels.metadata import (
    AttentionLayer,
    AttentionMetadata,
    LoRAMapping,
    Projection,
    Segments,
)
from lora_kernels.pool import BLOCK_SIZE, TILE_ROWS, PagedMatrix, Pool, ceil_div

_ELEMENTS = {torch.float32: np.float32(0), torch.bfloat16: np.uint16(0), torch.float16: np.int16(0)}
_PANEL_ELEMENTS = _ELEMENTS | {torch.bfloat16: np.uint32(0)}


class CpuBackend(Backend, Recording):
    """Uses as many threads as numba has: every core, or NUMBA_NUM_THREADS."""

    segment_rows = MAX_ROWS

    def __init__(self, device: torch.device, weight_dtype: torch.dtype) -> None:
        super().__init__(device, weight_dtype)
        self._element: Any = _ELEMENTS[weight_dtype]
        self._launch = Launcher()
        self._arena = Arena()
        self._scratch = Scratch()
        self._empty: Callable[[int, int], Tensor] = torch.empty

    def capture(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Python's turn between two kernels is slow, since the weights have pushed it out of the caches."""
        self._empty = self._scratch.empty
        try:
            launches, result = self._launch.record(work)
        finally:
            self._empty = torch.empty

        def replay() -> Tensor:
            self._launch.run(launches)
            return result

        return replay

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        bias = None if bias is None else bias.float().clone()
        return Linear(pack_panels(weight, self.weight_dtype, self._arena), bias, weight.shape[-2])

    def first_outputs(self, linear: Linear, count: int) -> Linear:
        return Linear(linear.weight, None, count)

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        return self.grouped_linear(x, linear, _all_rows(x.shape[0]))

    def grouped_linear(self, x: Tensor, linear: Linear, experts: Segments) -> Tensor:
        rows, inputs = x.shape
        y = self._empty(rows, linear.outputs)
        weight = linear.weight.data_ptr(), _PANEL_ELEMENTS[self.weight_dtype], _floats(linear.bias)
        matrices = _floats(y), _floats(x), inputs, linear.outputs
        self._launch(linear_kernel, *matrices, *weight, *_segments(experts))
        return y

    def add_lora(self, y: Tensor, x: Tensor, projection: Projection, table: LoRAMapping) -> None:
        self._launch(
            lora.add_lora, _floats(y), _floats(x), x.shape[1], *self._sites(projection, table)
        )

    def affine(self, y: Tensor, x: Tensor, projection: Projection, table: LoRAMapping) -> None:
        self._launch(lora.affine, _floats(y), _floats(x), *self._sites(projection, table))

    def paged_linear(self, x: Tensor, pool: Pool, descriptor: int, matrix: PagedMatrix) -> Tensor:
        strips = ceil_div(matrix.num_rows, TILE_ROWS)
        y = self._empty(x.shape[0], strips * TILE_ROWS)
        place = self._pool(pool), descriptor, matrix.first_tile
        self._launch(lora.paged_linear, _floats(y), _floats(x), *x.shape, strips, *place)
        return y[:, : matrix.num_rows].contiguous() if matrix.num_rows % TILE_ROWS else y

    def norm(self, x: Tensor, norm: Norm, add: Tensor | None = None) -> Tensor:
        y = self._empty(*x.shape)
        settings = _floats(norm.weight), _floats(norm.bias), float(norm.epsilon), int(norm.centred)
        self._launch(rowwise.norm, _floats(y), _floats(x), _floats(add), *x.shape, *settings)
        return y

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        (rows, width), gated = x.shape, activation == "swiglu"
        y = self._empty(rows, width := width // 2 if gated else width)
        self._launch(rowwise.activate, _floats(y), _floats(x), rows, width, int(gated))
        return y

    def store_kv(
        self, qkv: Tensor, rotary: Tensor | None, layer: AttentionLayer, batch: AttentionMetadata
    ) -> None:
        self._launch(attention.store_kv, _floats(qkv), _floats(rotary), *_paged_kv(layer, batch))

    def attend(self, qkv: Tensor, layer: AttentionLayer, batch: AttentionMetadata) -> Tensor:
        out = self._empty(qkv.shape[0], layer.num_heads * layer.head_dim)
        capacity = (ceil_div(batch.max_seq_len, LANES) + 1) * LANES
        scores = self._empty(self._launch.threads * MAX_ROWS, capacity)
        buffers = _floats(out), _floats(qkv), _floats(scores), capacity
        self._launch(attention.attend, *buffers, layer.window or capacity, *_paged_kv(layer, batch))
        return out

    # NumPy's versions of these two are vectorised, and ten times as fast as torch's.
    def argmax(self, x: Tensor) -> Tensor:
        return torch.from_numpy(x.numpy().argmax(axis=-1))

    def sort_descending(self, x: Tensor) -> Tensor:
        return torch.from_numpy(np.sort(x.numpy(), axis=-1)).flip(-1)

    def _sites(self, projection: Projection, table: LoRAMapping) -> tuple[object, ...]:
        entries = table.entries.data_ptr(), *_segments(table.segments)
        sites = projection.first_site, len(projection.widths), _bounds(projection.widths)
        return *sites, self._pool(table.pool), entries

    def _pool(self, pool: Pool) -> lora.PoolView:
        layout = pool.layout
        sizes = layout.page_bytes, layout.tiles_per_page, layout.page_list_word
        return pool.bytes.data_ptr(), self._element, *sizes


def _floats(tensor: Tensor | None) -> int:
    """The address that kernels take, where 0 means absent."""
    if tensor is None:
        return 0
    assert tensor.dtype is torch.float32 and tensor.is_contiguous()
    return tensor.data_ptr()


def _segments(segments: Segments) -> tuple[int, int, int]:
    return segments.rows.data_ptr(), segments.spans.data_ptr(), segments.spans.shape[0]


def _paged_kv(
    layer: AttentionLayer, batch: AttentionMetadata
) -> tuple[attention.LayerView, attention.BatchView]:
    pool, layer_bytes = batch.pool, 4 * 2 * layer.num_kv_heads * BLOCK_SIZE * layer.head_dim
    share = pool.bytes.data_ptr() + layer.number * layer_bytes, pool.layout.page_bytes // 4
    rows = (
        batch.positions.data_ptr(),
        batch.token_seq_indices.data_ptr(),
        batch.query_start_loc.data_ptr(),
    )
    pages = batch.block_tables.data_ptr(), batch.block_table_starts.data_ptr()
    return (*share, layer.num_heads, layer.num_kv_heads, layer.head_dim), (
        batch.positions.shape[0],
        *rows,
        *pages,
    )


@cache
def _all_rows(count: int) -> Segments:
    """Never dropped, since a recording may hold its address."""
    rows, spans = Segments.group(torch.zeros(count, dtype=torch.int32), 1, MAX_ROWS)
    return Segments(rows, spans[: ceil_div(count, MAX_ROWS)])


@lru_cache
def _bounds(widths: tuple[int, ...]) -> tuple[int, ...]:
    """Always four numbers, so that one compiled kernel serves every projection."""
    return 0, *accumulate((*widths, 0, 0)[:3])
