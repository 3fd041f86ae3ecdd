"""SGMV, BGMV and the other operations that read an adapter from the pool.

A *strip* is TILE_ROWS rows of a paged matrix, and so that many ranks of a LoRA's A or B.
"""

from typing import NamedTuple

import numpy as np

from lora_kernels.cpu.runtime.jit import Part, routine
from lora_kernels.cpu.runtime.parts import claim, share
from lora_kernels.cpu.simd.emit import REGISTER_LANES
from lora_kernels.cpu.simd.memory import (
    Pointer,
    cast,
    prefetch,
    stack,
    weight_bytes,
    widen,
)
from lora_kernels.cpu.simd.product import (
    BLOCK_COLUMNS,
    MAX_ROWS,
    Block,
    Prefetch,
    Rows,
    add_dots,
    adjacent_rows,
    block,
    listed_rows,
    multiply,
    shifted,
    store_dots,
)
from lora_kernels.cpu.simd.vector import LANES, fma, load, store
from lora_kernels.cpu.views import (
    LINE_BYTES,
    MappingView,
    PoolView,
    ProjectionView,
    Ranges,
    read_segment,
)
from lora_kernels.metadata import DESCRIPTOR, LORA_WORDS, SITE_SHIFT
from lora_kernels.pool import (
    A_TILE,
    AFFINE_COLUMNS,
    AFFINE_TILE,
    B_TILE,
    RANK,
    SCALE,
    SITE_WORDS,
    TILE_COLUMNS,
    TILE_ELEMENTS,
    TILE_ROWS,
)

_STRIPS_AT_ONCE = 8
_RANKS_AT_ONCE = _STRIPS_AT_ONCE * TILE_ROWS
_SHRUNK_ELEMENTS = MAX_ROWS * _RANKS_AT_ONCE
_HALF_ROWS = MAX_ROWS // 2
_SGMV_RANKS = 4
_SGMV_SUMS = _SGMV_RANKS * _HALF_ROWS
_LOOKAHEAD_ELEMENTS = 3 * TILE_ELEMENTS


class _Site(NamedTuple):
    """One adapter's descriptor page, and the words that it has there for one site."""

    descriptor: int
    words: Pointer


class _Strip(NamedTuple):
    """One strip of a paged matrix."""

    descriptor: int
    first_tile: int
    num_columns: int


def add_lora(
    part: Part,
    y: Pointer,
    x: Pointer,
    in_features: int,
    projection: ProjectionView,
    mapping: MappingView,
) -> None:
    """y[row, site's columns] += scale * x[row] @ A.T @ B.T

    The parts claim their work as they go, since ranks differ.
    """
    num_segments = mapping.segments.num_segments
    num_sites = projection.num_sites
    bounds = projection.bounds
    shrunk = stack(_SHRUNK_ELEMENTS, np.float32)
    # With enough segments each is one item, which reads its sites' tiles straight through.
    items_per_segment = 1 if num_segments >= 4 * part.num_parts else num_sites
    sites_per_item = num_sites // items_per_segment
    while True:
        number, item = divmod(claim(part), items_per_segment)
        if number >= num_segments:
            return
        if number + part.num_parts < num_segments:
            _prefetch_site(mapping, number + part.num_parts, projection.first_site)
        segment = read_segment(mapping.segments, number)
        if segment.num_rows == 0:
            continue
        inputs = listed_rows(x, in_features, segment.rows, segment.num_rows)
        for i in range(item * sites_per_item, (item + 1) * sites_per_item):
            _add_site(
                y=listed_rows(y + bounds[i], bounds[-1], segment.rows, segment.num_rows),
                x=inputs,
                num_rows=segment.num_rows,
                in_features=in_features,
                out_features=bounds[i + 1] - bounds[i],
                pool=mapping.pool,
                site=_find_site(mapping, segment.key, projection.first_site + i),
                scratch=shrunk,
            )


def list_factors(
    part: Part, ranges: Ranges, in_features: int, projection: ProjectionView, mapping: MappingView
) -> None:
    """Give each segment the range of the pool that `add_lora` will read for it.

    This assumes that an adapter's pages are contiguous. Where they are not, a prefetch is wasted.
    """
    tile_lines = TILE_ELEMENTS * weight_bytes(mapping.pool.weights) // LINE_BYTES
    for number in share(part, ranges.num_ranges):
        segment = read_segment(mapping.segments, number)
        first_tile = 0
        num_tiles = 0
        for i in range(projection.num_sites if segment.num_rows else 0):
            site = _find_site(mapping, segment.key, projection.first_site + i)
            if num_tiles == 0:
                first_tile = _tile_in_pool(mapping.pool, site.descriptor, site.words[A_TILE])
            out_features = projection.bounds[i + 1] - projection.bounds[i]
            num_strips = -(-site.words[RANK] // TILE_ROWS)
            num_tiles += num_strips * (_num_tiles(in_features) + _num_tiles(out_features))
        ranges.spans[2 * number] = first_tile * tile_lines
        ranges.spans[2 * number + 1] = num_tiles * tile_lines


def paged_linear(
    part: Part,
    y: Pointer,
    x: Pointer,
    num_rows: int,
    in_features: int,
    num_strips: int,
    pool: PoolView,
    descriptor: int,
    first_tile: int,
) -> None:
    """y = x @ matrix.T, which is a shrink with the matrix for its A."""
    out_features = num_strips * TILE_ROWS
    for number in share(part, num_strips):
        strip = _find_strip(descriptor, first_tile, in_features, number)
        for row in range(0, num_rows, MAX_ROWS):
            count = min(MAX_ROWS, num_rows - row)
            first_output = y + (row * out_features + number * TILE_ROWS)
            outputs = adjacent_rows(first_output, out_features, count)
            inputs = adjacent_rows(x + row * in_features, in_features, count)
            _shrink(outputs, inputs, count, pool, strip, np.float32(1))


def affine(
    part: Part,
    y: Pointer,
    x: Pointer,
    stride: int,
    projection: ProjectionView,
    mapping: MappingView,
) -> None:
    """y[row, site's columns] = gain * x[row, site's columns] + bias"""
    for item in share(part, mapping.segments.num_segments * projection.num_sites):
        number, i = divmod(item, projection.num_sites)
        segment = read_segment(mapping.segments, number)
        if segment.num_rows == 0:
            continue
        site = _find_site(mapping, segment.key, projection.first_site + i)
        first_tile = site.words[AFFINE_TILE]
        if first_tile == 0:
            continue
        width = projection.bounds[i + 1] - projection.bounds[i]
        for column in range(0, width, LANES):
            tile_number, column_in_tile = divmod(column, AFFINE_COLUMNS)
            tile = _find_tile(mapping.pool, site.descriptor, first_tile + tile_number)
            gains = cast(tile, np.float32) + column_in_tile
            gain = load(gains, 0, LANES, 0)
            bias = load(gains + AFFINE_COLUMNS, 0, LANES, 0)
            for member in range(segment.num_rows):
                start = segment.rows[member] * stride + projection.bounds[i]
                store(y + start, column, width, fma(gain, load(x + start, column, width, 0), bias))


@routine
def _add_site(
    y: Rows,
    x: Rows,
    num_rows: int,
    in_features: int,
    out_features: int,
    pool: PoolView,
    site: _Site,
    scratch: Pointer,
) -> None:
    """y[i] += scale * x[i] @ A.T @ B.T, for as many strips at a time as `scratch` holds."""
    scale = cast(site.words, np.float32)[SCALE]
    num_strips = -(-site.words[RANK] // TILE_ROWS)
    shrunk = adjacent_rows(scratch, _RANKS_AT_ONCE, num_rows)
    for first in range(0, num_strips, _STRIPS_AT_ONCE):
        count = min(_STRIPS_AT_ONCE, num_strips - first)
        for i in range(count):
            a = _find_strip(site.descriptor, site.words[A_TILE], in_features, first + i)
            _shrink(shifted(shrunk, i * TILE_ROWS), x, num_rows, pool, a, scale)
        for i in range(count):
            b = _find_strip(site.descriptor, site.words[B_TILE], out_features, first + i)
            _expand(y, shifted(shrunk, i * TILE_ROWS), num_rows, pool, b)


@routine
def _shrink(out: Rows, x: Rows, num_rows: int, pool: PoolView, a: _Strip, scale: float) -> None:
    """out[i][:TILE_ROWS] = scale * x[i] @ a.T"""
    if num_rows == 1:  # BGMV
        _dot_rows(block(TILE_ROWS, REGISTER_LANES), out[:1], x[:1], 0, pool, a, scale)
        return
    # SGMV, in blocks of half the rows by _SGMV_RANKS ranks
    zeros = block(_SGMV_SUMS, REGISTER_LANES)
    for rank in (0, _SGMV_RANKS):
        _dot_rows(zeros, out[:_HALF_ROWS], x[:_HALF_ROWS], rank, pool, a, scale)
        if num_rows > _HALF_ROWS:
            _dot_rows(zeros, out[_HALF_ROWS:], x[_HALF_ROWS:], rank, pool, a, scale)


@routine
def _dot_rows(
    sums: Block, out: Rows, x: Rows, first_rank: int, pool: PoolView, a: _Strip, scale: float
) -> None:
    """out[i][rank] = scale * x[i] @ a[rank], for as many ranks as `sums` has room for."""
    for tile_number in range(_num_tiles(a.num_columns)):
        tile = _find_tile(pool, a.descriptor, a.first_tile + tile_number)
        weights = tile + first_rank * TILE_COLUMNS
        column = tile_number * TILE_COLUMNS
        num_left = a.num_columns - column
        if num_left < TILE_COLUMNS:
            for k in range(0, num_left, REGISTER_LANES):
                sums = add_dots(sums, x, column + k, num_left - k, weights + k, TILE_COLUMNS)
            break
        # Each turn of the loop prefetches as many 2-byte weights of a later tile as it reads.
        ahead = tile + _LOOKAHEAD_ELEMENTS
        for k in range(0, TILE_COLUMNS, REGISTER_LANES):
            sums = add_dots(sums, x, column + k, REGISTER_LANES, weights + k, TILE_COLUMNS)
            for offset in range(0, 2 * TILE_ROWS * REGISTER_LANES, LINE_BYTES):
                prefetch(ahead + k * TILE_ROWS, offset)
    store_dots(sums, out, first_rank, scale)


@routine
def _expand(y: Rows, shrunk: Rows, num_rows: int, pool: PoolView, b: _Strip) -> None:
    """y[i] += shrunk[i][:TILE_ROWS] @ b"""
    # The bytes to prefetch with each term: one register block's row of 2-byte weights, or a line.
    pace = 2 * BLOCK_COLUMNS if num_rows > 2 else LINE_BYTES
    for tile_number in range(_num_tiles(b.num_columns)):
        tile = _find_tile(pool, b.descriptor, b.first_tile + tile_number)
        column = tile_number * TILE_COLUMNS
        out = shifted(y, column)
        ahead = Prefetch(tile + _LOOKAHEAD_ELEMENTS, pace)
        num_left = b.num_columns - column
        if num_left >= TILE_COLUMNS:  # A constant width leaves no loop and no mask.
            multiply(
                out, shrunk, num_rows, tile, TILE_COLUMNS, TILE_ROWS, TILE_COLUMNS, True, ahead
            )
        else:
            multiply(out, shrunk, num_rows, tile, TILE_COLUMNS, TILE_ROWS, num_left, True, ahead)


@routine
def _find_site(mapping: MappingView, lora_index: int, site: int) -> _Site:
    lora = mapping.loras + LORA_WORDS * lora_index
    descriptor = widen(lora[DESCRIPTOR])
    first_word = descriptor * mapping.pool.page_words + SITE_WORDS * (site + lora[SITE_SHIFT])
    return _Site(descriptor, mapping.pool.words + first_word)


@routine
def _find_strip(descriptor: int, first_tile: int, num_columns: int, number: int) -> _Strip:
    return _Strip(descriptor, first_tile + number * _num_tiles(num_columns), num_columns)


@routine
def _find_tile(pool: PoolView, descriptor: int, tile: int) -> Pointer:
    return pool.weights + _tile_in_pool(pool, descriptor, tile) * TILE_ELEMENTS


@routine
def _tile_in_pool(pool: PoolView, descriptor: int, tile: int) -> int:
    """Follow an adapter's page list to one of its tiles, and return its number in the pool."""
    page_number = _divide(tile, pool.tiles_per_page)
    words = pool.words + descriptor * pool.page_words
    word = pool.page_list_word + page_number
    if word >= pool.page_words:  # The list has run on into a later page.
        list_page_number = _divide(word, pool.page_words)
        word -= list_page_number * pool.page_words
        words = pool.words + words[pool.page_list_word + list_page_number] * pool.page_words
    page = words[word]
    tile_in_page = tile - page_number * pool.tiles_per_page
    return page * pool.tiles_per_page + tile_in_page


@routine
def _divide(dividend: int, divisor: int) -> int:
    """Divide as unsigned 32-bit numbers, which is the fastest kind of division."""
    return widen(np.uint32(dividend) // np.uint32(divisor))


@routine
def _num_tiles(num_columns: int) -> int:
    return (num_columns + TILE_COLUMNS - 1) // TILE_COLUMNS


@routine
def _prefetch_site(mapping: MappingView, segment_number: int, site_index: int) -> None:
    """Fetch the first tiles of a later segment, which no lookahead in an earlier one reaches."""
    segment = read_segment(mapping.segments, segment_number)
    if segment.num_rows:
        site = _find_site(mapping, segment.key, site_index)
        tile = _find_tile(mapping.pool, site.descriptor, site.words[A_TILE])
        for offset in range(0, 2 * TILE_ELEMENTS, LINE_BYTES):
            prefetch(tile, offset)
