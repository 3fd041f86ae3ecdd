"""The gated delta net.

A value head's cell holds its state as strips of LANES columns, each [key_dim, LANES]. No column
depends on another, so a strip stays in the first-level cache while a run of tokens passes over it.
After the state come the convolution's earlier inputs, in rows of the head's q, k and v. Each of
those three is padded to whole vectors.
"""

from typing import NamedTuple

import numpy as np

from lora_kernels.cpu.elementwise import silu
from lora_kernels.cpu.runtime.jit import Part, inlined, routine
from lora_kernels.cpu.runtime.parts import walk
from lora_kernels.cpu.simd.memory import Pointer, fetch_and_increment, prefetch, widen
from lora_kernels.cpu.simd.vector import LANES, Vector, copy, fma, load, splat, store, total
from lora_kernels.cpu.views import BatchView, DeltaNetView
from lora_kernels.metadata import SOURCE_BLOCK, TARGET_BLOCK, DeltaNetLayer
from lora_kernels.pool import ceil_div

_MAX_RUN = 32
"""How many tokens are convolved together, and then pass over each strip."""
_TOKENS_AHEAD = 4
"""How early a token's inputs are fetched. Rows lie too far apart for the processor to guess."""
_VECTOR_BYTES = 4 * LANES


class _Head(NamedTuple):
    """The sizes of one value head."""

    key_dim: int
    value_dim: int
    k_start: int
    """Where k starts in a padded row of q, k and v."""
    v_start: int
    row_size: int
    state_size: int


class _Workspace(NamedTuple):
    """One part's scratch."""

    decays: Pointer
    """[_MAX_RUN]"""
    write_strengths: Pointer
    """[_MAX_RUN]"""
    convolved: Pointer
    """[_MAX_RUN, row_size] The run's q, k and v."""
    draft_cell: Pointer
    """Takes the state that drafts leave."""


class _Inputs(NamedTuple):
    """The convolution's inputs for one head's q, k or v."""

    earlier: Pointer
    """[num_earlier, row_size] Those from before the run, in a cell."""
    num_earlier: int
    row_size: int
    present: Pointer
    """[run_len, qkv_width]"""
    qkv_width: int


class _Step(NamedTuple):
    """What one token does to one strip."""

    q: Pointer
    k: Pointer
    next_k: Pointer
    """The next token's, whose product with the strip is taken in the same pass."""
    decay: Vector
    correction: Vector
    """sigmoid(b) * (v - k @ S)"""


def workspace_size(layer: DeltaNetLayer) -> int:
    """Count the floats of a `_Workspace`."""
    row_size = LANES * (2 * ceil_div(layer.key_dim, LANES) + ceil_div(layer.value_dim, LANES))
    return _MAX_RUN * (2 + row_size) + layer.cell_bytes // 4


def delta_net(
    part: Part,
    y: Pointer,
    qkv: Pointer,
    zba: Pointer,
    zba_width: int,
    scratch: Pointer,
    scratch_width: int,
    layer: DeltaNetView,
    batch: BatchView,
) -> None:
    """y = the delta net's result. An item of work is one value head of one sequence.

    `scratch` is [num_parts, scratch_width], with a `_Workspace` in each row.
    """
    sizes = _measure_head(layer)
    workspace = _cut_workspace(scratch + part.number * scratch_width, sizes)
    num_heads = layer.num_value_heads
    qkv_width = 2 * layer.num_key_heads * layer.key_dim + num_heads * layer.value_dim
    y_width = num_heads * layer.value_dim
    items, num_taken = walk(part, num_heads * batch.num_seqs)
    for item in items:
        if fetch_and_increment(num_taken) >= len(items):
            return
        head, seq = divmod(item, batch.num_seqs)
        next_item = item + items.step
        next_head, next_seq = divmod(item if next_item == items.stop else next_item, batch.num_seqs)
        next_source = _find_cell(layer, batch, next_seq, next_head, SOURCE_BLOCK)
        token = widen(batch.query_start_loc[seq])
        end = widen(batch.query_start_loc[seq + 1])
        if token == end:
            continue
        first_draft = token + batch.state_lens[seq]
        kept_cell = _find_cell(layer, batch, seq, head, TARGET_BLOCK)
        if batch.positions[token] == 0:
            source = kept_cell
            _clear(source, layer.cell_size)
        else:
            source = _find_cell(layer, batch, seq, head, SOURCE_BLOCK)

        while token < end:
            is_draft = token >= first_draft
            target = workspace.draft_cell if is_draft else kept_cell
            run_len = min(_MAX_RUN, (end if is_draft else first_draft) - token)
            b = zba + ((token + 1) * zba_width - 2 * num_heads + head)
            _open_gates(workspace, b, zba_width, run_len, layer, head)
            inputs = qkv + token * qkv_width
            _convolve(workspace, source, target, inputs, qkv_width, run_len, layer, head, sizes)
            outputs = y + (token * y_width + head * layer.value_dim)
            _recur(outputs, y_width, source, target, next_source, workspace, run_len, sizes)
            source = target
            token += run_len


@routine
def _open_gates(
    workspace: _Workspace, b: Pointer, stride: int, run_len: int, layer: DeltaNetView, head: int
) -> None:
    """Work out the decay and the write strength of each token of a run."""
    a = b + layer.num_value_heads
    for i in range(run_len):
        shifted_a = np.float64(a[i * stride] + layer.dt_bias[head])
        softplus = shifted_a if shifted_a > 20 else np.log1p(np.exp(shifted_a))
        workspace.decays[i] = np.exp(-layer.decay_rate[head] * softplus)
        workspace.write_strengths[i] = 1 / (1 + np.exp(-b[i * stride]))


@routine
def _convolve(
    workspace: _Workspace,
    source: Pointer,
    target: Pointer,
    qkv: Pointer,
    qkv_width: int,
    run_len: int,
    layer: DeltaNetView,
    head: int,
    sizes: _Head,
) -> None:
    """Work out a run's q, k and v, and leave its last inputs in the cell `target`."""
    key_head = head * layer.num_key_heads // layer.num_value_heads
    key_size = layer.num_key_heads * sizes.key_dim
    for channel, start, width in (
        (key_head * sizes.key_dim, widen(0), sizes.key_dim),
        (key_size + key_head * sizes.key_dim, sizes.k_start, sizes.key_dim),
        (2 * key_size + head * sizes.value_dim, sizes.v_start, sizes.value_dim),
    ):
        inputs = _Inputs(
            earlier=source + (sizes.state_size + start),
            num_earlier=layer.conv_width - 1,
            row_size=sizes.row_size,
            present=qkv + channel,
            qkv_width=qkv_width,
        )
        _filter(workspace.convolved + start, inputs, layer.conv_weight + channel, run_len, width)
        for i in range(inputs.num_earlier):
            kept = target + (sizes.state_size + i * sizes.row_size + start)
            copy(kept, _input_row(inputs, run_len - inputs.num_earlier + i), width)

    for i in range(0, run_len * sizes.row_size, LANES):
        _store_whole(workspace.convolved, i, silu(_load_whole(workspace.convolved, i)))
    for token in range(run_len):
        row = workspace.convolved + token * sizes.row_size
        _set_length(row, sizes.k_start, 1 / np.sqrt(sizes.key_dim))
        _set_length(row + sizes.k_start, sizes.k_start, 1.0)


@routine
def _filter(out: Pointer, inputs: _Inputs, weight: Pointer, run_len: int, width: int) -> None:
    """Convolve `width` channels into padded rows, whose padding becomes zeros."""
    for token in range(run_len):
        for i in range(0, width, LANES):
            sums = splat(0.0)
            for tap in range(inputs.num_earlier + 1):
                values = load(_input_row(inputs, token - inputs.num_earlier + tap), i, width, 0)
                sums = fma(values, load(weight + tap * inputs.qkv_width, i, width, 0), sums)
            _store_whole(out + token * inputs.row_size, i, sums)
            prefetch(inputs.present + ((token + _TOKENS_AHEAD) * inputs.qkv_width + i), 0)


@inlined
def _input_row(inputs: _Inputs, token: int) -> Pointer:
    """Find the inputs of a token of the run, or with a negative number, of one before it."""
    if token < 0:
        return inputs.earlier + (token + inputs.num_earlier) * inputs.row_size
    return inputs.present + token * inputs.qkv_width


@routine
def _set_length(x: Pointer, size: int, length: float) -> None:
    """x *= length / sqrt(x @ x + 1e-6)"""
    squares = splat(0.0)
    for i in range(0, size, LANES):
        squares = fma(_load_whole(x, i), _load_whole(x, i), squares)
    factor = length / np.sqrt(total(squares) + 1e-6)
    for i in range(0, size, LANES):
        _store_whole(x, i, _load_whole(x, i) * factor)


@routine
def _recur(
    y: Pointer,
    y_width: int,
    source: Pointer,
    target: Pointer,
    next_source: Pointer,
    workspace: _Workspace,
    run_len: int,
    sizes: _Head,
) -> None:
    """Take the state in `source` through a run of tokens, and leave it in `target`.

    Meanwhile the next strip is fetched, half by each of the two kinds of pass. After the last strip
    that is the first of `next_source`.
    """
    strip_size = sizes.key_dim * LANES
    for column in range(0, sizes.value_dim, LANES):
        old = source + column * sizes.key_dim
        new = target + column * sizes.key_dim
        ahead = old + strip_size if column + LANES < sizes.value_dim else next_source
        recalled = _recall(workspace.convolved + sizes.k_start, old, sizes.key_dim, ahead)
        ahead = ahead + strip_size // 2
        for token in range(run_len):
            q = workspace.convolved + token * sizes.row_size
            k = q + sizes.k_start
            next_k = k + sizes.row_size if token + 1 < run_len else k
            decay = workspace.decays[token]
            error = _load_whole(q + sizes.v_start, column) - recalled * decay
            step = _Step(q, k, next_k, splat(decay), error * workspace.write_strengths[token])
            result, recalled = _update(old, new, sizes.key_dim, step, ahead)
            store(y + token * y_width, column, sizes.value_dim, result)
            old = new


@inlined
def _update(
    old: Pointer, new: Pointer, key_dim: int, step: _Step, ahead: Pointer
) -> tuple[Vector, Vector]:
    """new = old * decay + outer(k, correction). Return q @ new and next_k @ new.

    Even and odd rows are summed apart, so that no addition waits for the one before.
    """
    even = odd = splat(0.0), splat(0.0)
    for pair in range(key_dim // 2):
        even = _update_row(old, new, 2 * pair, step, even)
        odd = _update_row(old, new, 2 * pair + 1, step, odd)
        prefetch(ahead, pair * _VECTOR_BYTES)
    if key_dim % 2:
        even = _update_row(old, new, key_dim - 1, step, even)
    return even[0] + odd[0], even[1] + odd[1]


@inlined
def _update_row(
    old: Pointer, new: Pointer, i: int, step: _Step, sums: tuple[Vector, Vector]
) -> tuple[Vector, Vector]:
    row = fma(step.k[i], step.correction, _load_whole(old, i * LANES) * step.decay)
    _store_whole(new, i * LANES, row)
    result, recalled = sums
    return fma(step.q[i], row, result), fma(step.next_k[i], row, recalled)


@inlined
def _recall(k: Pointer, strip: Pointer, key_dim: int, ahead: Pointer) -> Vector:
    """Return k @ strip, with the very bits that `_update` would give."""
    even = odd = splat(0.0)
    for pair in range(key_dim // 2):
        even = fma(k[2 * pair], _load_whole(strip, 2 * pair * LANES), even)
        odd = fma(k[2 * pair + 1], _load_whole(strip, (2 * pair + 1) * LANES), odd)
        prefetch(ahead, pair * _VECTOR_BYTES)
    if key_dim % 2:
        even = fma(k[key_dim - 1], _load_whole(strip, (key_dim - 1) * LANES), even)
    return even + odd


@routine
def _measure_head(layer: DeltaNetView) -> _Head:
    padded_key_dim = -(-layer.key_dim // LANES) * LANES
    padded_value_dim = -(-layer.value_dim // LANES) * LANES
    return _Head(
        key_dim=layer.key_dim,
        value_dim=layer.value_dim,
        k_start=padded_key_dim,
        v_start=2 * padded_key_dim,
        row_size=2 * padded_key_dim + padded_value_dim,
        state_size=layer.key_dim * padded_value_dim,
    )


@routine
def _cut_workspace(scratch: Pointer, sizes: _Head) -> _Workspace:
    convolved = scratch + 2 * _MAX_RUN
    return _Workspace(scratch, scratch + _MAX_RUN, convolved, convolved + _MAX_RUN * sizes.row_size)


@inlined
def _find_cell(layer: DeltaNetView, batch: BatchView, seq: int, head: int, block: int) -> Pointer:
    """Find a head's cell in one of its sequence's two blocks."""
    page_in_block, cell = divmod(layer.first_cell + head, layer.cells_per_page)
    table_start = batch.block_table_starts[layer.group * batch.num_seqs + seq]
    page = batch.block_tables[table_start + block * layer.pages_per_block + page_in_block]
    return batch.kv + (page * batch.page_elements + cell * layer.cell_size)


@routine
def _clear(x: Pointer, size: int) -> None:
    for i in range(0, size, LANES):
        _store_whole(x, i, splat(0.0))


@inlined
def _load_whole(source: Pointer, start: int) -> Vector:
    return load(source + start, 0, LANES, 0)


@inlined
def _store_whole(target: Pointer, start: int, value: Vector) -> None:
    store(target + start, 0, LANES, value)
