"""The LoRA product of a fused projection in two launches: shrink, x @ A.T, and expand, @ B.T.

Both grids are sized to occupy the chip, whatever the adapters. Several programs serve each *chunk*
of a segment: by BGMV if it is a single row, and by SGMV, on tensor cores, if it is longer.

A chunk's shrink programs share out the blocks of the site's true rank, and any that are left over
split the inputs. Each writes its own slot of `partials` [rows, sites, slots, RANKS]. The expand
programs share out the output columns, and sum each block's slots in a fixed order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lora_kernels.metadata import LoRAMapping, Projection
from lora_kernels.pool import TILE_COLUMNS, ceil_div
from lora_kernels.triton.adapters.products import (
    RANKS,
    bgmv_expand,
    bgmv_shrink,
    sgmv_expand,
    sgmv_shrink,
)
from lora_kernels.triton.jit import kernel, power_of_two
from lora_kernels.triton.paging import (
    A_TILE,
    B_TILE,
    COUNT,
    RANK,
    SCALE,
    SITE_WORDS,
    SPAN_WORDS,
    START,
    Matrix,
    Paging,
    find_columns,
    find_site,
    read_span,
)

MAX_SEGMENT_LEN = 64
_MAX_FEW_ROWS = 512
_MAX_SHRINKERS = tl.constexpr(64)
_SPANS_PER_SEARCH = tl.constexpr(128)


class Tiling(NamedTuple):
    """How the work is cut into programs."""

    rows: int
    columns: int
    max_splits: int
    num_programs: int
    shrink_warps: int
    expand_warps: int


# Decode waits on latency, so it is cut finely. Prefill reuses each weight for more rows.
DECODE = Tiling(
    rows=16, columns=256, max_splits=16, num_programs=1024, shrink_warps=4, expand_warps=4
)
# With 8 warps, a shrink on Hopper becomes wgmma of width 8, which Triton has often miscompiled.
PREFILL = Tiling(
    rows=MAX_SEGMENT_LEN,
    columns=128,
    max_splits=4,
    num_programs=4096,
    shrink_warps=4,
    expand_warps=8,
)


def add_lora(y: Tensor, x: Tensor, projection: Projection, mapping: LoRAMapping) -> None:
    """Size the two grids, and launch `shrink` and `expand`."""
    num_rows, in_features = x.shape
    num_sites = len(projection.widths)
    segments = mapping.segments
    if not (len(segments.rows) and len(segments.spans) and mapping.max_rank):
        return

    has_few_rows = num_rows <= _MAX_FEW_ROWS
    tiling = DECODE if has_few_rows else PREFILL
    num_teams = len(segments.rows) if has_few_rows else len(segments.spans)
    num_rank_blocks = ceil_div(mapping.max_rank, RANKS.value)
    max_splits = min(tiling.max_splits, power_of_two(ceil_div(in_features, tiling.columns)))
    # A gate with one output is read element by element, and a wide block of that would spill.
    out_columns = TILE_COLUMNS if projection.widths == (1,) else tiling.columns
    num_column_blocks = sum(ceil_div(width, out_columns) for width in projection.widths)
    max_shrinkers = min(num_rank_blocks * max_splits, _MAX_SHRINKERS.value)
    num_shrinkers = min(ceil_div(tiling.num_programs, num_teams * num_sites), max_shrinkers)
    num_expanders = min(ceil_div(tiling.num_programs, num_teams), num_column_blocks)
    num_slots = max(max_shrinkers, num_rank_blocks)
    partials = x.new_empty((num_rows, num_sites, num_slots, RANKS.value), dtype=torch.float32)

    shared = {
        "partials": partials,
        "num_slots": num_slots,
        "weights": mapping.pool.weights,
        "words": mapping.pool.words,
        "loras": mapping.loras,
        "segment_rows": segments.rows,
        "spans": segments.spans,
        "num_segments": len(segments.spans),
        "first_site": projection.first_site,
        "TEAM_PER_ROW": has_few_rows,
        "NUM_SITES": num_sites,
        "MAX_SPLITS": max_splits,
        "ROWS": tiling.rows,
        "PAGING": Paging.of(mapping.pool),
        # Loops are short, so latency is hidden by many resident programs, and not by pipelining.
        "num_stages": 1,
        "maxnreg": 128,
    }
    shrink[num_teams, num_shrinkers, num_sites](
        x, IN_FEATURES=in_features, COLUMNS=tiling.columns, num_warps=tiling.shrink_warps, **shared
    )
    expand[num_teams, num_expanders](
        y,
        num_shrinkers,
        OUT_FEATURES=y.shape[1],
        WIDTHS=projection.widths,
        NUM_COLUMN_BLOCKS=num_column_blocks,
        COLUMNS=out_columns,
        num_warps=tiling.expand_warps,
        **shared,
    )


@kernel("x", "partials", "weights")
def shrink(
    x: tl.tensor,
    partials: tl.tensor,
    num_slots: tl.int32,
    weights: tl.tensor,
    words: tl.tensor,
    loras: tl.tensor,
    segment_rows: tl.tensor,
    spans: tl.tensor,
    num_segments: tl.int32,
    first_site: tl.int32,
    IN_FEATURES: tl.constexpr,
    TEAM_PER_ROW: tl.constexpr,
    NUM_SITES: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAGING: tl.constexpr,
) -> None:
    """partials[row, site, block * num_splits + split] = x[row, the split] @ A[the block].T"""
    lora_index, start, count, program, num_teams = _find_chunk(
        spans, num_segments, TEAM_PER_ROW, ROWS
    )
    if count == 0:
        return
    site = tl.program_id(2)
    num_programs = num_teams * tl.num_programs(1)
    site_words, page_list = find_site(words, loras, lora_index, first_site + site, PAGING)
    rank = tl.load(site_words + RANK)
    in_features = tl.full((), IN_FEATURES, tl.int32)
    a = Matrix(weights, page_list, tl.load(site_words + A_TILE), rank, in_features)
    num_blocks, num_splits = _share_out(rank, num_programs, MAX_SPLITS)
    if count == 1:
        row = tl.load(segment_rows + start).to(tl.int64)
        for slot in range(program, num_blocks * num_splits, num_programs):
            x_row = x + row * IN_FEATURES
            shrunk_row = bgmv_shrink(
                x_row, a, slot // num_splits, slot % num_splits, num_splits, COLUMNS, PAGING
            )
            target = partials + ((row * NUM_SITES + site) * num_slots + slot) * RANKS
            tl.store(target + tl.arange(0, RANKS), shrunk_row)
    else:
        rows, is_live = _read_rows(segment_rows + start, count, ROWS)
        for slot in range(program, num_blocks * num_splits, num_programs):
            x_rows = x + rows * IN_FEATURES
            block = slot // num_splits
            split = slot % num_splits
            shrunk_rows = sgmv_shrink(x_rows, is_live, a, block, split, num_splits, COLUMNS, PAGING)
            targets = partials + ((rows * NUM_SITES + site) * num_slots + slot) * RANKS
            tl.store(targets + tl.arange(0, RANKS)[None, :], shrunk_rows, mask=is_live)


@kernel("y", "partials", "weights")
def expand(
    y: tl.tensor,
    num_shrinkers: tl.int32,
    partials: tl.tensor,
    num_slots: tl.int32,
    weights: tl.tensor,
    words: tl.tensor,
    loras: tl.tensor,
    segment_rows: tl.tensor,
    spans: tl.tensor,
    num_segments: tl.int32,
    first_site: tl.int32,
    OUT_FEATURES: tl.constexpr,
    WIDTHS: tl.constexpr,
    NUM_COLUMN_BLOCKS: tl.constexpr,
    TEAM_PER_ROW: tl.constexpr,
    NUM_SITES: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAGING: tl.constexpr,
) -> None:
    """y[row, site's columns] += scale * (partials[row, site], summed over the splits) @ B.T"""
    lora_index, start, count, program, num_teams = _find_chunk(
        spans, num_segments, TEAM_PER_ROW, ROWS
    )
    if count == 0:
        return
    site_words, page_list = find_site(words, loras, lora_index, first_site, PAGING)
    num_programs = num_teams * tl.num_programs(1)
    # Each path has its own loop: what the compiler hoists out of a shared one fills the registers.
    if count == 1:
        row = tl.load(segment_rows + start).to(tl.int64)
        for block in range(program, NUM_COLUMN_BLOCKS, num_programs):
            site, offset, width, column = find_columns(block, WIDTHS, NUM_SITES, COLUMNS)
            b, scale = _read_b(weights, site_words + site * SITE_WORDS, page_list, width)
            _, num_splits = _share_out(b.num_rows, num_teams * num_shrinkers, MAX_SPLITS)
            if b.num_rows > 0:
                shrunk_row = partials + (row * NUM_SITES + site) * num_slots * RANKS
                y_row = y + row * OUT_FEATURES + offset
                bgmv_expand(
                    y_row, shrunk_row, b, scale, column, num_splits, MAX_SPLITS, COLUMNS, PAGING
                )
    else:
        rows, is_live = _read_rows(segment_rows + start, count, ROWS)
        for block in range(program, NUM_COLUMN_BLOCKS, num_programs):
            site, offset, width, column = find_columns(block, WIDTHS, NUM_SITES, COLUMNS)
            b, scale = _read_b(weights, site_words + site * SITE_WORDS, page_list, width)
            _, num_splits = _share_out(b.num_rows, num_teams * num_shrinkers, MAX_SPLITS)
            if b.num_rows > 0:
                shrunk_rows = partials + (rows * NUM_SITES + site) * num_slots * RANKS
                y_rows = y + rows * OUT_FEATURES + offset
                sgmv_expand(
                    y_rows,
                    shrunk_rows,
                    is_live,
                    b,
                    scale,
                    column,
                    num_splits,
                    MAX_SPLITS,
                    COLUMNS,
                    PAGING,
                )


@triton.jit
def _read_b(
    weights: tl.tensor, site_words: tl.tensor, page_list: tl.tensor, width: tl.tensor
) -> tuple:
    """Return a site's B, which is stored as [rank, width], and its scale."""
    b = Matrix(weights, page_list, tl.load(site_words + B_TILE), tl.load(site_words + RANK), width)
    return b, tl.load(site_words + SCALE).to(tl.float32, bitcast=True)


@triton.jit
def _find_chunk(
    spans: tl.tensor, num_segments: tl.tensor, TEAM_PER_ROW: tl.constexpr, ROWS: tl.constexpr
) -> tuple:
    """Find the chunk that this program serves.

    Returns the chunk's adapter, start and count, this program's number among the chunk's, and how
    many teams the chunk has.

    A *team* is the programs at one place on the grid's first axis. In prefill each segment has one.
    In decode each row has one, and a chunk pools those of its rows: a graph's grid must allow for
    a segment per row, and would otherwise idle when a few adapters have all the rows.
    """
    team = tl.program_id(0)
    if TEAM_PER_ROW:
        segment = tl.full((), -1, tl.int32)
        for first in range(0, num_segments, _SPANS_PER_SEARCH):
            numbers = first + tl.arange(0, _SPANS_PER_SEARCH)
            searched = spans + SPAN_WORDS * numbers
            starts = tl.load(searched + START, mask=numbers < num_segments, other=0)
            counts = tl.load(searched + COUNT, mask=numbers < num_segments, other=0)
            holds_row = (starts <= team) & (team < starts + counts)
            segment = tl.maximum(segment, tl.max(tl.where(holds_row, numbers, -1), axis=0))
        lora_index, segment_start, segment_len = read_span(spans, tl.maximum(segment, 0))
        start = segment_start + (team - segment_start) // ROWS * ROWS
        count = tl.where(segment < 0, 0, tl.minimum(segment_start + segment_len - start, ROWS))
        program = tl.program_id(1) * count + team - start
        num_teams = count
    else:
        lora_index, start, count = read_span(spans, team)
        program = tl.program_id(1)
        num_teams = tl.full((), 1, tl.int32)
    return lora_index, start, count, program, num_teams


@triton.jit
def _read_rows(first: tl.tensor, count: tl.tensor, ROWS: tl.constexpr) -> tuple:
    """Return a chunk's row numbers [ROWS, 1], and which of them are real."""
    is_live = tl.arange(0, ROWS) < count
    rows = tl.load(first + tl.arange(0, ROWS), mask=is_live, other=0).to(tl.int64)
    return rows[:, None], is_live[:, None]


@triton.jit
def _share_out(rank: tl.tensor, num_programs: tl.tensor, MAX_SPLITS: tl.constexpr) -> tuple:
    """Return how many blocks a rank has, and into how many splits the inputs of each are cut."""
    num_blocks = (rank + RANKS - 1) // RANKS
    programs_per_block = tl.minimum(num_programs, _MAX_SHRINKERS) // tl.maximum(num_blocks, 1)
    return num_blocks, tl.minimum(tl.maximum(programs_per_block, 1), MAX_SPLITS)
