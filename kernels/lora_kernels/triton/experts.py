"""A mixture of experts: the routing, all the experts' linears in one launch, and their sum."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lora_kernels.metadata import Routing, Segments
from lora_kernels.pool import ceil_div
from lora_kernels.triton.adapters.lora import MAX_SEGMENT_LEN
from lora_kernels.triton.jit import ELEMENTS_PER_PROGRAM, kernel, power_of_two
from lora_kernels.triton.paging import read_span

_NEIGHBOURS = tl.constexpr(8)
"""Blocks of rows that go through the weights together, so that they and the weights stay in L2."""


class _Tiling(NamedTuple):
    """The block of the output that a program computes, and the inputs that it takes at a time."""

    rows: int
    columns: int
    step_bytes: int


# A few rows reach only a few experts, whose weights must then be cut finely to occupy the chip.
_FEW_ROWS = _Tiling(rows=16, columns=32, step_bytes=512)
_MANY_ROWS = _Tiling(rows=MAX_SEGMENT_LEN, columns=128, step_bytes=128)


def route(
    router_logits: Tensor, top_k: int, renormalise: bool, expert_scales: Tensor | None
) -> Routing:
    """Launch `choose_experts`, with whole tokens in each program."""
    num_tokens, num_experts = router_logits.shape
    expert_ids = router_logits.new_empty((num_tokens, top_k), dtype=torch.int32)
    weights = router_logits.new_empty((num_tokens, top_k), dtype=torch.float32)
    columns = power_of_two(num_experts)
    rows = ceil_div(ELEMENTS_PER_PROGRAM, columns)
    choose_experts[ceil_div(num_tokens, rows),](
        expert_ids,
        weights,
        router_logits,
        expert_scales,
        num_tokens,
        NUM_EXPERTS=num_experts,
        TOP_K=top_k,
        RENORMALISE=renormalise,
        ROWS=rows,
        COLUMNS=columns,
    )
    return Routing(expert_ids, weights)


def grouped_linear(x: Tensor, weights: Tensor, experts: Segments) -> Tensor:
    """Launch `grouped_product`, with a program for each segment and block of outputs."""
    out_features = weights.shape[1]
    y = x.new_empty(len(x), out_features)
    tiling = _FEW_ROWS if len(x) <= _FEW_ROWS.rows else _MANY_ROWS
    num_segments = len(experts.spans)
    grouped_product[num_segments * ceil_div(out_features, tiling.columns),](
        y,
        x,
        weights,
        experts.rows,
        experts.spans,
        num_segments,
        IN_FEATURES=x.shape[1],
        OUT_FEATURES=out_features,
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        STEP=tiling.step_bytes // x.element_size(),
        num_stages=4,
    )
    return y


def combine(x: Tensor, weights: Tensor) -> Tensor:
    """Launch `sum_experts`."""
    num_tokens, top_k = weights.shape
    width = x.shape[1]
    y = x.new_empty(num_tokens, width)
    sum_experts[num_tokens, ceil_div(width, ELEMENTS_PER_PROGRAM)](
        y, x, weights, TOP_K=top_k, WIDTH=width, COLUMNS=ELEMENTS_PER_PROGRAM
    )
    return y


@kernel("router_logits")
def choose_experts(
    expert_ids: tl.tensor,
    weights: tl.tensor,
    router_logits: tl.tensor,
    expert_scales: tl.tensor,
    num_tokens: tl.int32,
    NUM_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALISE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Choose each token's TOP_K experts, and weigh them. `expert_scales` may be None."""
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    experts = tl.arange(0, COLUMNS)[None, :]
    is_live = tokens < num_tokens
    is_expert = experts < NUM_EXPERTS
    sources = router_logits + tokens[:, None] * NUM_EXPERTS + experts
    logits = tl.load(sources, mask=is_live[:, None] & is_expert, other=0.0).to(tl.float32)
    logits = tl.where(is_expert, logits, float("-inf"))
    # A NaN would equal no maximum, and leave its token with an expert that does not exist.
    merits = tl.where(logits == logits, logits, float("inf"))
    terms = tl.exp(logits - tl.max(merits, axis=1)[:, None])

    places = tl.full((ROWS, COLUMNS), TOP_K, tl.int32)  # TOP_K stands for not chosen.
    for place in tl.static_range(TOP_K):
        is_free = is_expert & (places == TOP_K)
        best = tl.max(tl.where(is_free, merits, float("-inf")), axis=1)
        chosen = tl.min(tl.where(is_free & (merits == best[:, None]), experts, COLUMNS), axis=1)
        places = tl.where(experts == chosen[:, None], place, places)
        tl.store(expert_ids + tokens * TOP_K + place, chosen, mask=is_live)

    if RENORMALISE:
        terms = tl.where(places < TOP_K, terms, 0.0)
    totals = tl.sum(terms, axis=1)
    if expert_scales is not None:
        terms *= tl.load(expert_scales + experts, mask=is_expert, other=0.0)
    for place in tl.static_range(TOP_K):
        term = tl.sum(tl.where(places == place, terms, 0.0), axis=1)
        tl.store(weights + tokens * TOP_K + place, term / totals, mask=is_live)


@kernel("y", "x", "weights")
def grouped_product(
    y: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    segment_rows: tl.tensor,
    spans: tl.tensor,
    num_segments: tl.int32,
    IN_FEATURES: tl.constexpr,
    OUT_FEATURES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """y[row] = x[row] @ weights[the key of the row's segment].T"""
    segment, column_block = find_neighbours(num_segments, (OUT_FEATURES + COLUMNS - 1) // COLUMNS)
    expert, start, count = read_span(spans, segment)
    if count == 0:
        return

    places = tl.arange(0, ROWS)[:, None]
    is_live = places < count
    rows = tl.load(segment_rows + start + places, mask=is_live, other=0).to(tl.int64)
    columns = column_block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_output = columns < OUT_FEATURES
    weight_rows = weights + (expert.to(tl.int64) * OUT_FEATURES + columns) * IN_FEATURES
    product = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range((IN_FEATURES + STEP - 1) // STEP):
        inputs = step * STEP + tl.arange(0, STEP)
        across = inputs[None, :]
        down = inputs[:, None]
        sources = x + rows * IN_FEATURES + across
        values = tl.load(sources, mask=is_live & (across < IN_FEATURES), other=0.0)
        weight = tl.load(weight_rows + down, mask=is_output & (down < IN_FEATURES), other=0.0)
        product = tl.dot(values, weight.to(values.dtype), product, input_precision="ieee")
    tl.store(y + rows * OUT_FEATURES + columns, product, mask=is_live & is_output)


@triton.jit
def find_neighbours(num_row_blocks: tl.tensor, num_column_blocks: tl.tensor) -> tuple:
    """Return this program's block of rows and its block of columns."""
    programs_per_group = _NEIGHBOURS * num_column_blocks
    first_row_block = tl.program_id(0) // programs_per_group * _NEIGHBOURS
    program = tl.program_id(0) % programs_per_group
    num_neighbours = tl.minimum(num_row_blocks - first_row_block, _NEIGHBOURS)
    return first_row_block + program % num_neighbours, program // num_neighbours


@kernel("y", "x")
def sum_experts(
    y: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """y[token] = sum over k of weights[token, k] * x[token * TOP_K + k]"""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for k in tl.static_range(TOP_K):
        row = token * TOP_K + k
        values = tl.load(x + row * WIDTH + columns, mask=columns < WIDTH, other=0.0)
        total += values.to(tl.float32) * tl.load(weights + row)
    tl.store(y + token * WIDTH + columns, total, mask=columns < WIDTH)
