"""SGMV, BGMV and the other operations that read an adapter from the pool."""

from typing import Any

import numpy as np

from lora_kernels.cpu.jit import Part, claim, routine, share
from lora_kernels.cpu.memory import Pointer, pointer, prefetch, stack
from lora_kernels.cpu.product import (
    BLOCK_COLUMNS,
    MAX_ROWS,
    Block,
    Rows,
    add_dots,
    adjacent_rows,
    block,
    listed_rows,
    multiply,
    shifted,
    store_dots,
)
from lora_kernels.cpu.vector import LANES, REGISTER_LANES, fma, load, store
from lora_kernels.metadata import COUNT, KEY, START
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

PoolView = tuple[int, np.generic, int, int, int]
"""Its address, a sample of its weights' type, bytes per page, tiles per page and the page list's word."""
TableView = tuple[int, int, int, int]
"""The addresses of the entries, the segments' rows and their spans, and the number of segments."""

_STRIPS = 8
_SHRUNK = MAX_ROWS * _STRIPS * TILE_ROWS
_HALF = MAX_ROWS // 2
_SGMV_SUMS = 4 * _HALF
_LOOKAHEAD_TILES = 3


def add_lora(
    part: Part,
    y_address: int,
    x_address: int,
    inputs: int,
    first_site: int,
    sites: int,
    bounds: tuple[int, ...],
    pool: PoolView,
    table: TableView,
) -> None:
    """Site i writes columns bounds[i] to bounds[i + 1]. Parts claim work, since ranks differ."""
    y, x = pointer(y_address, np.float32), pointer(x_address, np.float32)
    room = stack(_SHRUNK, np.float32)
    # With enough segments each is one item, which reads its sites' tiles straight through.
    pieces = 1 if table[3] >= 4 * part[1] else sites
    while True:
        segment, piece = divmod(claim(part), pieces)
        if segment >= table[3]:
            return
        if segment + part[1] < table[3]:
            _prefetch_site(pool, table, segment + part[1], first_site)
        for which in range(sites * piece // pieces, sites * (piece + 1) // pieces):
            listed, count, descriptor, site = _segment(pool, table, segment, first_site + which)
            if count:
                rows = listed_rows(x, inputs, listed, count)
                out = listed_rows(y + bounds[which], bounds[-1], listed, count)
                outputs = bounds[which + 1] - bounds[which]
                _update(out, rows, count, inputs, outputs, pool, descriptor, site, room)


@routine
def _update(
    y: Rows,
    x: Rows,
    count: int,
    inputs: int,
    outputs: int,
    pool: PoolView,
    descriptor: int,
    site: int,
    room: Pointer,
) -> None:
    """y[i] += scale * x[i] @ A.T @ B.T, for as many strips at a time as `room` holds."""
    words, scale = pointer(site, np.int32), pointer(site, np.float32)[SCALE]
    strips, shrunk = -(-words[RANK] // TILE_ROWS), adjacent_rows(room, _STRIPS * TILE_ROWS, count)
    for first in range(0, strips, _STRIPS):
        for strip in range(first, min(first + _STRIPS, strips)):
            own, tile = (
                shifted(shrunk, (strip - first) * TILE_ROWS),
                words[A_TILE] + strip * _tiles(inputs),
            )
            _shrink(own, x, count, inputs, pool, descriptor, tile, scale)
        for strip in range(first, min(first + _STRIPS, strips)):
            own, tile = (
                shifted(shrunk, (strip - first) * TILE_ROWS),
                words[B_TILE] + strip * _tiles(outputs),
            )
            _expand(y, own, count, outputs, pool, descriptor, tile)


def paged_linear(
    part: Part,
    y_address: int,
    x_address: int,
    rows: int,
    inputs: int,
    strips: int,
    pool: PoolView,
    descriptor: int,
    first_tile: int,
) -> None:
    y, x, outputs = (
        pointer(y_address, np.float32),
        pointer(x_address, np.float32),
        strips * TILE_ROWS,
    )
    for strip in share(part, strips):
        for row in range(0, rows, MAX_ROWS):
            count = min(MAX_ROWS, rows - row)
            out = adjacent_rows(y + (row * outputs + strip * TILE_ROWS), outputs, count)
            left, tile = (
                adjacent_rows(x + row * inputs, inputs, count),
                first_tile + strip * _tiles(inputs),
            )
            _shrink(out, left, count, inputs, pool, descriptor, tile, np.float32(1))


def affine(
    part: Part,
    y_address: int,
    x_address: int,
    first_site: int,
    sites: int,
    bounds: tuple[int, ...],
    pool: PoolView,
    table: TableView,
) -> None:
    y, x = pointer(y_address, np.float32), pointer(x_address, np.float32)
    for item in share(part, table[3] * sites):
        segment, which = divmod(item, sites)
        listed, count, descriptor, site = _segment(pool, table, segment, first_site + which)
        first_tile = pointer(site, np.int32)[AFFINE_TILE] if count else 0
        if first_tile == 0:
            continue
        width = bounds[which + 1] - bounds[which]
        for column in range(0, width, LANES):
            tile, within = divmod(column, AFFINE_COLUMNS)
            gains = pointer(_tile_address(pool, descriptor, first_tile + tile), np.float32) + within
            gain, bias = load(gains, 0, LANES, 0), load(gains + AFFINE_COLUMNS, 0, LANES, 0)
            for i in range(count):
                start = listed[i] * bounds[-1] + bounds[which]
                store(y + start, column, width, fma(gain, load(x + start, column, width, 0), bias))


@routine
def _shrink(
    out: Rows,
    x: Rows,
    count: int,
    inputs: int,
    pool: PoolView,
    descriptor: int,
    tile: int,
    scale: float,
) -> None:
    """out[i][:TILE_ROWS] = scale * x[i] @ strip.T, for the strip that starts at `tile`."""
    task = inputs, pool, descriptor, tile, scale
    if count == 1:  # BGMV
        _dot_rows(block(TILE_ROWS, REGISTER_LANES), out[:1], x[:1], 0, *task)
        return
    for line in (0, 4):  # SGMV, in blocks of half the rows by four ranks
        _dot_rows(block(_SGMV_SUMS, REGISTER_LANES), out[:_HALF], x[:_HALF], line, *task)
        if count > _HALF:
            _dot_rows(block(_SGMV_SUMS, REGISTER_LANES), out[_HALF:], x[_HALF:], line, *task)


@routine
def _dot_rows(
    sums: Block,
    out: Rows,
    x: Rows,
    line: int,
    inputs: int,
    pool: PoolView,
    descriptor: int,
    tile: int,
    scale: float,
) -> None:
    for across in range(_tiles(inputs)):
        weights, first = _tile(pool, descriptor, tile + across), across * TILE_COLUMNS
        ahead = weights + _LOOKAHEAD_TILES * TILE_ELEMENTS
        weights = weights + line * TILE_COLUMNS
        if first + TILE_COLUMNS > inputs:
            for k in range(0, inputs - first, REGISTER_LANES):
                sums = add_dots(sums, x, first + k, inputs - first - k, weights + k, TILE_COLUMNS)
            break
        for k in range(0, TILE_COLUMNS, REGISTER_LANES):
            sums = add_dots(sums, x, first + k, REGISTER_LANES, weights + k, TILE_COLUMNS)
            for offset in range(0, 2 * TILE_ROWS * REGISTER_LANES, 64):
                prefetch(ahead + k * TILE_ROWS, offset)
    store_dots(sums, out, line, scale)


@routine
def _expand(
    y: Rows, shrunk: Rows, count: int, outputs: int, pool: PoolView, descriptor: int, tile: int
) -> None:
    """y[i] += shrunk[i] @ strip, for the strip that starts at `tile`."""
    for across in range(_tiles(outputs)):
        weights, first = _tile(pool, descriptor, tile + across), across * TILE_COLUMNS
        columns, ahead = (
            min(TILE_COLUMNS, outputs - first),
            weights + _LOOKAHEAD_TILES * TILE_ELEMENTS,
        )
        task = shifted(y, first), shrunk, count, weights, TILE_COLUMNS, TILE_ROWS
        pace = 2 * BLOCK_COLUMNS if count > 2 else 64
        if columns == TILE_COLUMNS:  # as a constant, it leaves no loop and no mask
            multiply(*task, TILE_COLUMNS, True, ahead, pace)
        else:
            multiply(*task, columns, True, ahead, pace)


@routine
def _segment(
    pool: PoolView, table: TableView, segment: int, site: int
) -> tuple[Pointer, Any, Any, int]:
    """A segment's rows and their count, its descriptor, and the address of the site's words there."""
    span = pointer(table[2], np.int32) + 3 * segment
    entry = pointer(table[0], np.int32) + 2 * span[KEY]
    words = pool[0] + entry[0] * pool[2] + 4 * SITE_WORDS * (site + entry[1])
    return (
        pointer(table[1], np.int32) + span[START],
        np.int64(span[COUNT]),
        np.int64(entry[0]),
        words,
    )


@routine
def _tile_address(pool: PoolView, descriptor: int, tile: int) -> int:
    address, element, page_bytes, per_page, page_list = pool
    page = np.int64(np.uint32(tile) // np.uint32(per_page))
    words = pointer(address + descriptor * page_bytes, np.int32)
    word = page_list + page
    if 4 * word >= page_bytes:  # The list has run on into a later page.
        holder = np.int64(np.uint32(word) // np.uint32(page_bytes >> 2))
        word -= holder * (page_bytes >> 2)
        words = pointer(address + words[page_list + holder] * page_bytes, np.int32)
    tile_bytes = TILE_ELEMENTS * (4 if isinstance(element, np.float32) else 2)
    return address + words[word] * page_bytes + (tile - page * per_page) * tile_bytes


@routine
def _tile(pool: PoolView, descriptor: int, tile: int) -> Pointer:
    return pointer(_tile_address(pool, descriptor, tile), pool[1])


@routine
def _tiles(columns: int) -> int:
    return (columns + TILE_COLUMNS - 1) // TILE_COLUMNS


@routine
def _prefetch_site(pool: PoolView, table: TableView, segment: int, site: int) -> None:
    """Its first tiles, which no lookahead within an earlier segment reaches."""
    _, count, descriptor, words = _segment(pool, table, segment, site)
    if count:
        first = _tile(pool, descriptor, pointer(words, np.int32)[A_TILE])
        for offset in range(0, 2 * TILE_ELEMENTS, 64):
            prefetch(first, offset)
