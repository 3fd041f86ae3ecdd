from functools import lru_cache
from itertools import accumulate

import numba
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from lora_kernels.batch import AttentionLayer, IndexTable, Projection, Segments, Sequences
from lora_kernels.cpu import attention, lora, rowwise
from lora_kernels.cpu.linear import linear as linear_kernel
from lora_kernels.cpu.linear import pack_panels
from lora_kernels.cpu.product import DOT_LANES, MAX_ROWS
from lora_kernels.cpu.vector import LANES
from lora_kernels.interface import Activation, Backend, Linear, Norm
from lora_kernels.pool import BLOCK_TOKENS, TILE_ROWS, PagedMatrix, Pool, ceil_div

_ELEMENTS = {torch.float32: np.float32(0), torch.bfloat16: np.uint16(0), torch.float16: np.int16(0)}


class CpuBackend(Backend):
    """Uses as many threads as numba has: every core, or NUMBA_NUM_THREADS."""

    segment_rows = MAX_ROWS

    def __init__(self, device: torch.device, weight_dtype: torch.dtype) -> None:
        super().__init__(device, weight_dtype)
        self._element = _ELEMENTS[weight_dtype]
        self._threads = numba.get_num_threads()

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        bias = None if bias is None else bias.float().clone()
        return Linear(pack_panels(weight, self.weight_dtype), bias, weight.shape[-2])

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        return self.grouped_linear(x, linear, _all_rows(x.shape[0]))

    def grouped_linear(self, x: Tensor, linear: Linear, experts: Segments) -> Tensor:
        rows, inputs = x.shape
        y = x.new_empty(rows, linear.outputs)
        weight = linear.weight.data_ptr(), self._element, _floats(linear.bias)
        linear_kernel(
            self._threads, y.data_ptr(), _floats(x), inputs, linear.outputs, *weight, *_segments(experts)
        )
        return y

    def add_lora(self, y: Tensor, x: Tensor, projection: Projection, table: IndexTable) -> None:
        x = _whole_lanes(x)
        lora.add_lora(self._threads, _floats(y), _floats(x), x.shape[1], *self._sites(projection, table))

    def affine(self, y: Tensor, x: Tensor, projection: Projection, table: IndexTable) -> None:
        lora.affine(self._threads, _floats(y), _floats(x), *self._sites(projection, table))

    def paged_linear(self, x: Tensor, pool: Pool, descriptor: int, matrix: PagedMatrix) -> Tensor:
        x, strips = _whole_lanes(x), ceil_div(matrix.rows, TILE_ROWS)
        y = x.new_empty(x.shape[0], strips * TILE_ROWS)
        place = self._pool(pool), descriptor, matrix.first_tile
        lora.paged_linear(self._threads, y.data_ptr(), _floats(x), *x.shape, strips, *place)
        return y[:, : matrix.rows].contiguous()

    def norm(self, x: Tensor, norm: Norm, add: Tensor | None = None) -> Tensor:
        y = torch.empty_like(x)
        settings = _floats(norm.weight), _floats(norm.bias), norm.epsilon, int(norm.centred)
        rowwise.norm(self._threads, y.data_ptr(), _floats(x), _floats(add), *x.shape, *settings)
        return y

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        (rows, width), gated = x.shape, activation == "swiglu"
        y = x.new_empty(rows, width := width // 2 if gated else width)
        rowwise.activate(self._threads, y.data_ptr(), _floats(x), rows, width, int(gated))
        return y

    def store_kv(self, qkv: Tensor, rotary: Tensor | None, layer: AttentionLayer, batch: Sequences) -> None:
        attention.store_kv(self._threads, _floats(qkv), _floats(rotary), *_paged_kv(layer, batch))

    def attend(self, qkv: Tensor, layer: AttentionLayer, batch: Sequences) -> Tensor:
        out = qkv.new_empty(qkv.shape[0], layer.heads * layer.head_size)
        capacity = batch.max_length + LANES
        scores = qkv.new_empty(self._threads * MAX_ROWS * capacity)
        buffers = out.data_ptr(), _floats(qkv), scores.data_ptr(), capacity
        attention.attend(self._threads, *buffers, layer.window or capacity, *_paged_kv(layer, batch))
        return out

    # NumPy's versions of these two are vectorised, and ten times as fast as torch's.
    def argmax(self, x: Tensor) -> Tensor:
        return torch.from_numpy(x.numpy().argmax(axis=-1))

    def sort_descending(self, x: Tensor) -> Tensor:
        return torch.from_numpy(np.sort(x.numpy(), axis=-1)).flip(-1)

    def _sites(self, projection: Projection, table: IndexTable) -> tuple[object, ...]:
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


def _whole_lanes(x: Tensor) -> Tensor:
    return pad(x, (0, missing)) if (missing := -x.shape[1] % DOT_LANES) else x


def _segments(segments: Segments) -> tuple[int, int, int]:
    return segments.rows.data_ptr(), segments.spans.data_ptr(), segments.spans.shape[0]


def _paged_kv(layer: AttentionLayer, batch: Sequences) -> tuple[attention.LayerView, attention.BatchView]:
    pool, layer_bytes = batch.pool, 4 * 2 * layer.kv_heads * BLOCK_TOKENS * layer.head_size
    share = pool.bytes.data_ptr() + layer.number * layer_bytes, pool.layout.page_bytes // 4
    rows = batch.positions.data_ptr(), batch.row_sequences.data_ptr(), batch.row_starts.data_ptr()
    pages = batch.pages.data_ptr(), batch.page_starts.data_ptr()
    return (*share, layer.heads, layer.kv_heads, layer.head_size), (batch.positions.shape[0], *rows, *pages)


@lru_cache(maxsize=1024)
def _all_rows(count: int) -> Segments:
    rows, spans = Segments.group(torch.zeros(count, dtype=torch.int32), 1, MAX_ROWS)
    return Segments(rows, spans[: ceil_div(count, MAX_ROWS)])


@lru_cache
def _bounds(widths: tuple[int, ...]) -> tuple[int, ...]:
    """Always four numbers, so that one compiled kernel serves every projection."""
    return 0, *accumulate((*widths, 0, 0)[:3])
