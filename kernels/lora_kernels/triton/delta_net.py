"""The gated delta net, in two launches.

`convolve_inputs` does all that needs no state, for all tokens at once. It only reads the pool.
`scan_tokens` then goes through each sequence, with a few columns of one head's state in the
registers of one warp. A step may write the block that it reads, so in that launch no program reads
what another writes.

A cell is laid out as the portable backend's, so that the self-check can compare the two: the state
as [key_dim, value_dim], and then the convolution's earlier inputs as [conv_width - 1, q | k | v].
The value heads of one key head all store its inputs, and the first one's are read.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lora_kernels.metadata import SOURCE_BLOCK, TARGET_BLOCK, AttentionMetadata, DeltaNetLayer
from lora_kernels.pool import Pool, ceil_div
from lora_kernels.triton.jit import ELEMENTS_PER_PROGRAM, kernel, power_of_two

_SOURCE_BLOCK = tl.constexpr(SOURCE_BLOCK)
_TARGET_BLOCK = tl.constexpr(TARGET_BLOCK)
_STATE_ELEMENTS = 2048
"""That is 64 registers in each thread of one warp."""


@dataclass(frozen=True)
class Sizes:
    """A layer's heads and cells, as one constant for which the kernels are compiled."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    key_columns: int
    value_columns: int
    """Each of the two dimensions, rounded up to a power of two."""
    num_channels: int
    num_earlier: int
    """How many inputs before its own a token's convolution sees."""
    pages_per_block: int
    cells_per_page: int
    page_floats: int
    cell_floats: int

    @classmethod
    def of(cls, layer: DeltaNetLayer, pool: Pool) -> "Sizes":
        conv_width, num_channels = layer.conv_weight.shape
        return cls(
            num_key_heads=layer.num_key_heads,
            num_value_heads=layer.num_value_heads,
            key_dim=layer.key_dim,
            value_dim=layer.value_dim,
            key_columns=power_of_two(layer.key_dim),
            value_columns=power_of_two(layer.value_dim),
            num_channels=num_channels,
            num_earlier=conv_width - 1,
            pages_per_block=layer.place.pages_per_block,
            cells_per_page=layer.place.cells_per_page,
            page_floats=pool.floats.shape[1],
            cell_floats=layer.cell_bytes // pool.floats.element_size(),
        )


class _Past(NamedTuple):
    """Where the inputs of one value head's sequence are: from `start` on, and before it."""

    qkv: tl.tensor
    start: tl.tensor
    """The sequence's first token in this step."""
    cell: tl.tensor
    has_cell: tl.tensor
    """False if the sequence starts at position 0."""


def delta_net(qkv: Tensor, zba: Tensor, layer: DeltaNetLayer, batch: AttentionMetadata) -> Tensor:
    """Launch `convolve_inputs` over the tokens, and then `scan_tokens` over the sequences."""
    sizes = Sizes.of(layer, batch.pool)
    num_tokens = len(qkv)
    convolved = torch.empty_like(qkv, dtype=torch.float32)
    decays = convolved.new_empty(num_tokens, layer.num_value_heads)
    strengths = torch.empty_like(decays)
    shared = {
        "convolved": convolved,
        "decays": decays,
        "strengths": strengths,
        "qkv": qkv,
        "floats": batch.pool.floats,
        "positions": batch.positions,
        "query_start_loc": batch.query_start_loc,
        "block_tables": batch.block_tables,
        "block_table_starts": batch.block_table_starts[layer.place.group],
        "first_cell": layer.place.first_cell,
        "SIZES": sizes,
    }

    rows = ceil_div(ELEMENTS_PER_PROGRAM, max(sizes.key_columns, sizes.value_columns))
    convolve_inputs[ceil_div(num_tokens, rows), layer.num_key_heads + layer.num_value_heads](
        zba,
        layer.conv_weight,
        layer.decay_rate,
        layer.dt_bias,
        batch.token_seq_indices,
        num_tokens,
        ZBA_WIDTH=zba.shape[1],
        ROWS=rows,
        **shared,
    )

    y = qkv.new_empty(num_tokens, layer.num_value_heads * layer.value_dim)
    columns = min(sizes.value_columns, ceil_div(_STATE_ELEMENTS, sizes.key_columns))
    scan_tokens[ceil_div(layer.value_dim, columns), layer.num_value_heads, batch.num_seqs](
        y, batch.state_lens, COLUMNS=columns, num_warps=1, **shared
    )
    return y


@kernel("conv_weight", "convolved", "qkv", "floats")
def convolve_inputs(
    zba: tl.tensor,
    conv_weight: tl.tensor,
    decay_rate: tl.tensor,
    dt_bias: tl.tensor,
    token_seq_indices: tl.tensor,
    num_tokens: tl.int32,
    convolved: tl.tensor,
    decays: tl.tensor,
    strengths: tl.tensor,
    qkv: tl.tensor,
    floats: tl.tensor,
    positions: tl.tensor,
    query_start_loc: tl.tensor,
    block_tables: tl.tensor,
    block_table_starts: tl.tensor,
    first_cell: tl.int32,
    SIZES: tl.constexpr,
    ZBA_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Compute a key head's q and k, or a value head's v, decay and strength, in float32."""
    # Rows past the end repeat the last token's work, and store nothing.
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    is_live = rows < num_tokens
    tokens = tl.minimum(rows, num_tokens - 1)
    is_key_head = tl.program_id(1) < SIZES.num_key_heads
    group_size = SIZES.num_value_heads // SIZES.num_key_heads
    head = tl.where(
        is_key_head, tl.program_id(1) * group_size, tl.program_id(1) - SIZES.num_key_heads
    )

    seqs = tl.load(token_seq_indices + tokens)
    starts = tl.load(query_start_loc + seqs)
    block_table = block_tables + tl.load(block_table_starts + seqs)
    cells = _find_cell(floats, block_table, _SOURCE_BLOCK, first_cell + head, SIZES)
    past = _Past(qkv, starts, cells, tl.load(positions + starts) > 0)
    targets = convolved + tokens * SIZES.num_channels

    if is_key_head:
        for part in tl.static_range(2):
            channels, places, is_inside = _find_part(head, part, SIZES)
            x = _convolve(past, tokens, conv_weight, channels, places, is_inside, SIZES)
            x *= tl.rsqrt(tl.sum(x * x, axis=1)[:, None] + 1e-6)
            if part == 0:
                x *= SIZES.key_dim**-0.5
            tl.store(targets + channels, x, mask=is_live & is_inside)
    else:
        v_channels, v_places, is_value = _find_part(head, 2, SIZES)
        v = _convolve(past, tokens, conv_weight, v_channels, v_places, is_value, SIZES)
        tl.store(targets + v_channels, v, mask=is_live & is_value)

        a_sources = zba + (tokens + 1) * ZBA_WIDTH - SIZES.num_value_heads + head
        a = tl.load(a_sources).to(tl.float32) + tl.load(dt_bias + head)
        b = tl.load(a_sources - SIZES.num_value_heads).to(tl.float32)
        decay = tl.exp(-tl.load(decay_rate + head) * _softplus(a))
        tl.store(decays + tokens * SIZES.num_value_heads + head, decay, mask=is_live)
        tl.store(strengths + tokens * SIZES.num_value_heads + head, tl.sigmoid(b), mask=is_live)


@kernel("y", "convolved", "qkv", "floats")
def scan_tokens(
    y: tl.tensor,
    state_lens: tl.tensor,
    convolved: tl.tensor,
    decays: tl.tensor,
    strengths: tl.tensor,
    qkv: tl.tensor,
    floats: tl.tensor,
    positions: tl.tensor,
    query_start_loc: tl.tensor,
    block_tables: tl.tensor,
    block_table_starts: tl.tensor,
    first_cell: tl.int32,
    SIZES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Take COLUMNS columns of one head's state through one sequence's tokens."""
    head = tl.program_id(1)
    seq = tl.program_id(2)
    start = tl.load(query_start_loc + seq)
    end = tl.load(query_start_loc + seq + 1)
    if start == end:
        return
    first_draft = start + tl.load(state_lens + seq)
    block_table = block_tables + tl.load(block_table_starts + seq)
    source = _find_cell(floats, block_table, _SOURCE_BLOCK, first_cell + head, SIZES)
    target = _find_cell(floats, block_table, _TARGET_BLOCK, first_cell + head, SIZES)
    has_cell = tl.load(positions + start) > 0
    if tl.program_id(0) == 0:
        _store_earlier_inputs(target, _Past(qkv, start, source, has_cell), first_draft, head, SIZES)

    keys = tl.arange(0, SIZES.key_columns)[:, None]
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    places = keys * SIZES.value_dim + columns[None, :]
    is_inside = (keys < SIZES.key_dim) & (columns < SIZES.value_dim)[None, :]
    state = tl.load(source + places, mask=is_inside & has_cell, other=0.0)
    state = _scan(state, y, convolved, decays, strengths, start, first_draft, head, columns, SIZES)
    tl.store(target + places, state, mask=is_inside)
    _scan(state, y, convolved, decays, strengths, first_draft, end, head, columns, SIZES)


@triton.jit
def _scan(
    state: tl.tensor,
    y: tl.tensor,
    convolved: tl.tensor,
    decays: tl.tensor,
    strengths: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    head: tl.tensor,
    columns: tl.tensor,
    SIZES: tl.constexpr,
) -> tl.tensor:
    """Write the results of the tokens from `start` up to `end`, and return the state after them."""
    inputs = _load_token(convolved, decays, strengths, start, end, head, columns, SIZES)
    for token in range(start, end):
        q, k, v, decay, strength = inputs
        # Nothing else hides the wait for memory, so each token's inputs are asked for a turn early.
        inputs = _load_token(convolved, decays, strengths, token + 1, end, head, columns, SIZES)
        state *= decay
        correction = strength * (v - tl.sum(k[:, None] * state, axis=0))
        state += k[:, None] * correction[None, :]
        results = y + (tl.cast(token, tl.int64) * SIZES.num_value_heads + head) * SIZES.value_dim
        result = tl.sum(q[:, None] * state, axis=0)
        tl.store(results + columns, result, mask=columns < SIZES.value_dim)
    return state


@triton.jit
def _load_token(
    convolved: tl.tensor,
    decays: tl.tensor,
    strengths: tl.tensor,
    token: tl.tensor,
    end: tl.tensor,
    head: tl.tensor,
    columns: tl.tensor,
    SIZES: tl.constexpr,
) -> tuple:
    """Return what `convolve_inputs` left for a token, or zeros if that is `end`.

    If q and k were loaded as [key_dim, 1], the compiler would spread the state's rows over all the
    threads to match, and the sums would take six times the shuffles.
    """
    is_live = token < end
    token = tl.cast(token, tl.int64)
    q_channel, k_channel, v_channel = _first_channels(head, SIZES)
    row = convolved + token * SIZES.num_channels
    keys = tl.arange(0, SIZES.key_columns)
    is_key = is_live & (keys < SIZES.key_dim)
    return (
        tl.load(row + q_channel + keys, mask=is_key, other=0.0),
        tl.load(row + k_channel + keys, mask=is_key, other=0.0),
        tl.load(row + v_channel + columns, mask=is_live & (columns < SIZES.value_dim), other=0.0),
        tl.load(decays + token * SIZES.num_value_heads + head, mask=is_live, other=0.0),
        tl.load(strengths + token * SIZES.num_value_heads + head, mask=is_live, other=0.0),
    )


@triton.jit
def _store_earlier_inputs(
    target: tl.tensor, past: _Past, end: tl.tensor, head: tl.tensor, SIZES: tl.constexpr
) -> None:
    """Write to a cell the inputs of the last few tokens before `end`."""
    rows = tl.arange(0, triton.next_power_of_2(SIZES.num_earlier))[:, None]
    tokens = end.to(tl.int64) - SIZES.num_earlier + rows
    for part in tl.static_range(3):
        channels, places, is_inside = _find_part(head, part, SIZES)
        is_kept = (rows < SIZES.num_earlier) & is_inside
        inputs = _load_inputs(past, tokens, channels, places, is_kept, SIZES)
        tl.debug_barrier()  # Rows may move up within one cell, from one thread's to another's.
        tl.store(_earlier_inputs(target, rows, SIZES) + places, inputs, mask=is_kept)


@triton.jit
def _convolve(
    past: _Past,
    tokens: tl.tensor,
    conv_weight: tl.tensor,
    channels: tl.tensor,
    places: tl.tensor,
    is_inside: tl.tensor,
    SIZES: tl.constexpr,
) -> tl.tensor:
    """Return silu(the causal convolution) as [tokens, channels]."""
    total = tl.zeros((tokens.shape[0], channels.shape[1]), tl.float32)
    for tap in tl.static_range(SIZES.num_earlier + 1):
        weights = conv_weight + tap * SIZES.num_channels + channels
        seen = tokens - SIZES.num_earlier + tap
        inputs = _load_inputs(past, seen, channels, places, is_inside, SIZES)
        total += inputs * tl.load(weights, mask=is_inside, other=0.0)
    return total * tl.sigmoid(total)


@triton.jit
def _load_inputs(
    past: _Past,
    tokens: tl.tensor,
    channels: tl.tensor,
    places: tl.tensor,
    is_wanted: tl.tensor,
    SIZES: tl.constexpr,
) -> tl.tensor:
    """Return qkv[tokens, channels] in float32. Tokens before the sequence's are in its cell."""
    is_in_step = tokens >= past.start
    in_step = past.qkv + tokens * SIZES.num_channels + channels
    in_cell = _earlier_inputs(past.cell, tokens - past.start + SIZES.num_earlier, SIZES) + places
    recent = tl.load(in_step, mask=is_wanted & is_in_step, other=0.0).to(tl.float32)
    earlier = tl.load(in_cell, mask=is_wanted & ~is_in_step & past.has_cell, other=0.0)
    return tl.where(is_in_step, recent, earlier)


@triton.jit
def _find_cell(
    floats: tl.tensor,
    block_table: tl.tensor,
    block: tl.constexpr,
    cell: tl.tensor,
    SIZES: tl.constexpr,
) -> tl.tensor:
    """Return a pointer to a cell of one of a sequence's two blocks."""
    page = tl.load(block_table + block * SIZES.pages_per_block + cell // SIZES.cells_per_page)
    in_page = cell % SIZES.cells_per_page * SIZES.cell_floats
    return floats + page.to(tl.int64) * SIZES.page_floats + in_page


@triton.jit
def _earlier_inputs(cell: tl.tensor, rows: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """Return pointers to rows of the earlier inputs in a cell, where the oldest is row 0."""
    return cell + SIZES.key_dim * SIZES.value_dim + rows * (2 * SIZES.key_dim + SIZES.value_dim)


@triton.jit
def _first_channels(head: tl.tensor, SIZES: tl.constexpr) -> tuple:
    """Return the channels at which a value head's q, k and v start."""
    key_size = SIZES.num_key_heads * SIZES.key_dim
    q_channel = head * SIZES.num_key_heads // SIZES.num_value_heads * SIZES.key_dim
    return q_channel, key_size + q_channel, 2 * key_size + head * SIZES.value_dim


@triton.jit
def _find_part(head: tl.tensor, PART: tl.constexpr, SIZES: tl.constexpr) -> tuple:
    """Find part 0, 1 or 2 of a value head: its q, k or v.

    Returns its channels, their places in a row of the earlier inputs, and which of them exist.
    """
    WIDTH: tl.constexpr = SIZES.value_dim if PART == 2 else SIZES.key_dim
    COLUMNS: tl.constexpr = SIZES.value_columns if PART == 2 else SIZES.key_columns
    columns = tl.arange(0, COLUMNS)[None, :]
    channels = _first_channels(head, SIZES)[PART] + columns
    return channels, PART * SIZES.key_dim + columns, columns < WIDTH


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """Return log(1 + exp(x)), also where exp(x) would overflow or be lost beside the 1."""
    small = tl.exp(-tl.abs(x))
    log1p = tl.where(small < 0.01, small * (1.0 - small * (0.5 - small / 3.0)), tl.log(1.0 + small))
    return tl.maximum(x, 0.0) + log1p
