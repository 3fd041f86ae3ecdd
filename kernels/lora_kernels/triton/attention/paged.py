"""Paged attention with a running softmax, for prefill and decode alike.

A program takes one KV head and one task of `plan.py`: a chunk of a sequence's tokens, and a split
of their context. Its *lanes* are those tokens times the query heads that share the KV head, so each
key and value is read once for all of them.
"""

import math
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import triton.language as tl
from torch import Tensor

from lora_kernels.metadata import AttentionLayer, AttentionMetadata
from lora_kernels.pool import ceil_div
from lora_kernels.triton.attention.kv_cache import cache_arguments
from lora_kernels.triton.attention.merge import FLOOR, merge
from lora_kernels.triton.attention.plan import MAX_SPLITS, Cut, Plan, make_plan, read_task
from lora_kernels.triton.chip import Chip
from lora_kernels.triton.elementwise import tanh
from lora_kernels.triton.jit import kernel, power_of_two
from lora_kernels.triton.paging import BLOCK_SIZE

_LOG2_E = math.log2(math.e)
_MAX_DECODE_LEN = 8
"""A sequence that checks drafts has a few tokens in the step, and is still decoding."""
_FOUR_WARPS_OUTPUTS = 8192
_MAX_SCORES = 4096
"""Before Hopper the queries stay in registers too, and more scores than this would spill."""


class Tiling(NamedTuple):
    """The sizes of one kind of program, and how many of them a step is cut for."""

    max_lanes: int
    step_bytes: int
    """The keys of one step take at most so much shared memory, and the queries twice as much."""
    num_buffers: int
    """So many steps' keys and values are in shared memory or on their way, if they fit."""
    min_split_len: int
    min_programs: int
    max_programs: int
    """For each multiprocessor: the bounds on the shares into which the work is divided."""


NARROW = Tiling(
    max_lanes=16,
    step_bytes=16384,
    num_buffers=2,
    min_split_len=128,
    min_programs=2,
    max_programs=8,
)
# A wide program's partial results are large, so it is split only to occupy the chip.
WIDE = Tiling(
    max_lanes=128,
    step_bytes=16384,
    num_buffers=2,
    min_split_len=512,
    min_programs=2,
    max_programs=2,
)


class _Launch(NamedTuple):
    cut: Cut
    num_lanes: int
    num_stages: int


class PagedAttention:
    """Launches attention, and plans each step once for all the layers of a kind."""

    def __init__(self, chip: Chip) -> None:
        self._chip = chip
        self.is_simple = False
        """If set, no context is split and no load is pipelined."""
        self._plans: WeakKeyDictionary[
            AttentionMetadata, dict[tuple[Cut, ...], tuple[AttentionLayer, Plan]]
        ] = WeakKeyDictionary()

    def __call__(self, qkv: Tensor, layer: AttentionLayer, batch: AttentionMetadata) -> Tensor:
        """Attend with narrow programs for the sequences that decode, and wide ones for the rest."""
        launches = self._choose_launches(qkv, layer, batch)
        plan = self._plan(tuple(launch.cut for launch in launches), layer, batch)
        y = qkv.new_empty(len(qkv), layer.num_heads * layer.head_dim)
        partials_shape = max(plan.num_partials, 1), layer.num_heads
        partials = qkv.new_empty((*partials_shape, layer.head_dim), dtype=torch.float32)
        log_totals = qkv.new_empty(partials_shape, dtype=torch.float32)
        for launch, tasks in zip(launches, plan.tasks, strict=True):
            attend_to_pages[len(tasks) * layer.num_kv_heads,](
                y,
                partials,
                log_totals,
                qkv,
                tasks,
                WINDOW=layer.window,
                SCALE=layer.scale * _LOG2_E,
                SOFTCAP=None if layer.softcap is None else layer.softcap * _LOG2_E,
                LANES=launch.num_lanes,
                STEP=launch.cut.step_len,
                COLUMNS=_padded_head_dim(layer),
                num_warps=_num_warps(launch.num_lanes, layer),
                num_stages=launch.num_stages,
                # For the widest heads, the assembler would spill to stay at 128 registers.
                maxnreg=255 if layer.head_dim > 256 else None,
                **cache_arguments(layer, batch),
            )
        if plan.num_partials:
            merge(y, partials, log_totals, plan.token_partials)
        return y

    def _plan(self, cuts: tuple[Cut, ...], layer: AttentionLayer, batch: AttentionMetadata) -> Plan:
        """Make a plan in the first layer of its kind, and hand the later ones the same.

        That layer plans each time that it comes, since the batch's tensors may be overwritten.
        """
        plans = self._plans.setdefault(batch, {})
        if cuts not in plans or plans[cuts][0] == layer:
            plans[cuts] = layer, make_plan(cuts, batch)
        return plans[cuts][1]

    def _choose_launches(
        self, qkv: Tensor, layer: AttentionLayer, batch: AttentionMetadata
    ) -> list[_Launch]:
        head_bytes = _padded_head_dim(layer) * qkv.element_size()
        longest = batch.max_query_len
        if longest <= _MAX_DECODE_LEN:
            return [self._describe(NARROW, range(1, longest + 1), layer, head_bytes)]
        # A wide program would waste most of its lanes on a decoding sequence.
        chunk_len = _num_lanes(NARROW, layer, head_bytes) // _group_size(layer)
        longest_short = min(chunk_len, _MAX_DECODE_LEN) if batch.num_seqs > 1 else 0
        launches = [self._describe(WIDE, range(longest_short + 1, longest + 1), layer, head_bytes)]
        if longest_short:
            launches.append(self._describe(NARROW, range(1, longest_short + 1), layer, head_bytes))
        return launches

    def _describe(
        self, tiling: Tiling, query_lens: range, layer: AttentionLayer, head_bytes: int
    ) -> _Launch:
        """Fit a tiling to a layer's heads and to the chip."""
        num_lanes = _num_lanes(tiling, layer, head_bytes)
        step_len = min(max(tiling.step_bytes // head_bytes, 16), 64)
        if num_lanes * step_len > _MAX_SCORES and not self._chip.has_wgmma:
            step_len = max(_MAX_SCORES // num_lanes, 16)
        multiprocessors = self._chip.num_multiprocessors
        cut = Cut(
            query_lens=query_lens,
            chunk_len=num_lanes // _group_size(layer),
            step_len=step_len,
            window=layer.window,
            min_share=ceil_div(tiling.min_split_len, step_len),
            min_shares=ceil_div(tiling.min_programs * multiprocessors, layer.num_kv_heads),
            max_shares=ceil_div(tiling.max_programs * multiprocessors, layer.num_kv_heads),
            max_splits=1 if self.is_simple else MAX_SPLITS,
        )
        if self.is_simple:
            return _Launch(cut, num_lanes, num_stages=1)

        score_bytes = num_lanes * step_len * 4
        spare_bytes = self._chip.shared_bytes - num_lanes * head_bytes - score_bytes
        num_buffers = min(tiling.num_buffers, max(spare_bytes // (2 * step_len * head_bytes), 1))
        # Each buffer takes two stages, since a page's number must arrive before its keys can leave.
        return _Launch(cut, num_lanes, num_stages=2 * num_buffers + 1)


def _group_size(layer: AttentionLayer) -> int:
    return layer.num_heads // layer.num_kv_heads


def _padded_head_dim(layer: AttentionLayer) -> int:
    return max(16, power_of_two(layer.head_dim))


def _num_lanes(tiling: Tiling, layer: AttentionLayer, head_bytes: int) -> int:
    """Take as many lanes as the tiling allows, but enough for one token and for tensor cores."""
    num_allowed = min(tiling.max_lanes, 2 * tiling.step_bytes // head_bytes)
    return max(num_allowed, power_of_two(_group_size(layer)), 16)


def _num_warps(num_lanes: int, layer: AttentionLayer) -> int:
    """Use twice the warps for many lanes, or where four could not keep the output in registers."""
    is_small = num_lanes < 64 and num_lanes * _padded_head_dim(layer) <= _FOUR_WARPS_OUTPUTS
    return 4 if is_small else 8


@kernel("y", "partials", "qkv", "kv")
def attend_to_pages(
    y: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    qkv: tl.tensor,
    tasks: tl.tensor,
    kv: tl.tensor,
    block_tables: tl.tensor,
    block_table_starts: tl.tensor,
    page_in_block: tl.int32,
    layer_offset: tl.int32,
    PAGES_PER_BLOCK: tl.constexpr,
    PAGE_ELEMENTS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    NUM_QKV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    LANES: tl.constexpr,
    STEP: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write softmax(scale * q @ k.T) @ v to `y`, or to `partials` for a split of the context.

    SCALE and SOFTCAP include log2(e), since the exponentials are powers of two.
    """
    GROUP_SIZE: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    task = read_task(tasks, tl.program_id(0) // NUM_KV_HEADS)
    if task.num_tokens == 0:
        return
    kv_head = tl.program_id(0) % NUM_KV_HEADS

    lanes = tl.arange(0, LANES)
    columns = tl.arange(0, COLUMNS)[None, :]
    in_chunk = lanes // GROUP_SIZE
    is_live = in_chunk < task.num_tokens
    is_inside = is_live[:, None] & (columns < HEAD_DIM)
    tokens = (task.first_token + in_chunk).to(tl.int64)
    heads = kv_head * GROUP_SIZE + lanes % GROUP_SIZE
    heads_in_qkv = tokens * NUM_QKV_HEADS + heads
    queries = tl.load(qkv + heads_in_qkv[:, None] * HEAD_DIM + columns, mask=is_inside, other=0.0)
    query_positions = (task.first_position + in_chunk)[:, None]
    block_table = block_tables + tl.load(block_table_starts + task.seq) + page_in_block
    head_keys = kv + (layer_offset + kv_head * HEAD_DIM) * BLOCK_SIZE

    peak = tl.full((LANES,), FLOOR, tl.float32)
    total = tl.zeros((LANES,), tl.float32)
    output = tl.zeros((LANES, COLUMNS), tl.float32)
    for step_start in range(task.start, task.end, STEP):
        key_positions = step_start + tl.arange(0, STEP)
        is_stored = key_positions < task.end
        table_indices = key_positions // BLOCK_SIZE * PAGES_PER_BLOCK
        pages = tl.load(block_table + table_indices, mask=is_stored, other=0).to(tl.int64)
        slots = pages * PAGE_ELEMENTS + key_positions % BLOCK_SIZE * HEAD_DIM
        sources = head_keys + slots[:, None] + columns
        is_loaded = is_stored[:, None] & (columns < HEAD_DIM)
        keys = tl.load(sources, mask=is_loaded, other=0.0)
        values = tl.load(sources + NUM_KV_HEADS * BLOCK_SIZE * HEAD_DIM, mask=is_loaded, other=0.0)

        is_visible = key_positions[None, :] <= query_positions
        if WINDOW is not None:
            is_visible &= key_positions[None, :] > query_positions - WINDOW
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * SCALE
        if SOFTCAP is not None:
            scores = SOFTCAP * tanh(scores * (1 / SOFTCAP))
        scores = tl.where(is_visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, axis=1)
        output *= decay[:, None]
        output = tl.dot(weights.to(values.dtype), values, output, input_precision="ieee")
        peak = new_peak

    # The peak's own weight is 1, so this changes only a lane that saw nothing.
    total = tl.maximum(total, 1.0)
    output /= total[:, None]
    if task.num_splits == 1:
        results = tokens * NUM_HEADS + heads
        tl.store(y + results[:, None] * HEAD_DIM + columns, output, mask=is_inside)
    else:
        results = (task.first_partial + in_chunk * task.num_splits).to(tl.int64) * NUM_HEADS + heads
        tl.store(partials + results[:, None] * HEAD_DIM + columns, output, mask=is_inside)
        tl.store(log_totals + results, peak + tl.log2(total), mask=is_live)
