"""SGMV, BGMV and the other operations that read an adapter from the pool."""

import numpy as np

from lora_kernels.batch import COUNT, KEY, START
from lora_kernels.cpu.jit import Thread, claim, kernel, routine, share
from lora_kernels.cpu.memory import Pointer, pointer, prefetch, stack
from lora_kernels.cpu.product import (
    DOT_LANES,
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
from lora_kernels.cpu.vector import LANES, fma, load, store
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

_SHRUNK = MAX_ROWS * TILE_ROWS
_LOOKAHEAD_TILES = 3


@kernel
def add_lora(
    thread: Thread,
    y_address: int,
    x_address: int,
    inputs: int,
    first_site: int,
    sites: int,
    bounds: tuple[int, ...],
    pool: PoolView,
    table: TableView,
) -> None:
    """Site i writes columns bounds[i] to bounds[i + 1]. Threads claim work, since ranks differ."""
    y, x = pointer(y_address, np.float32), pointer(x_address, np.float32)
    room = stack(_SHRUNK, np.float32)
    while True:
        item = claim(thread)
        if item >= table[3] * sites:
            return
        segment, part = divmod(item, sites)
        listed, count, descriptor, site = _segment(pool, table, segment, first_site + part)
        if count == 0:
            continue
        rows, out = (
            listed_rows(x, inputs, listed, count),
            listed_rows(y + bounds[part], bounds[-1], listed, count),
        )
        shrunk, outputs = adjacent_rows(room, TILE_ROWS, count), bounds[part + 1] - bounds[part]
        words = pointer(site, np.int32)
        for strip in range(-(-words[RANK] // TILE_ROWS)):
            a, b = words[A_TILE] + strip * _tiles(inputs), words[B_TILE] + strip * _tiles(outputs)
            _prefetch_tiles(_tile(pool, descriptor, b))
            _shrink(shrunk, rows, count, inputs, pool, descriptor, a, pointer(site, np.float32)[SCALE])
            _expand(out, shrunk, count, outputs, pool, descriptor, b)


@kernel
def paged_linear(
    thread: Thread,
    y_address: int,
    x_address: int,
    rows: int,
    inputs: int,
    strips: int,
    pool: PoolView,
    descriptor: int,
    first_tile: int,
) -> None:
    y, x, outputs = pointer(y_address, np.float32), pointer(x_address, np.float32), strips * TILE_ROWS
    for strip in share(thread, strips):
        for row in range(0, rows, MAX_ROWS):
            count = min(MAX_ROWS, rows - row)
            out = adjacent_rows(y + (row * outputs + strip * TILE_ROWS), outputs, count)
            left, tile = adjacent_rows(x + row * inputs, inputs, count), first_tile + strip * _tiles(inputs)
            _shrink(out, left, count, inputs, pool, descriptor, tile, np.float32(1))


@kernel
def affine(
    thread: Thread,
    y_address: int,
    x_address: int,
    first_site: int,
    sites: int,
    bounds: tuple[int, ...],
    pool: PoolView,
    table: TableView,
) -> None:
    y, x = pointer(y_address, np.float32), pointer(x_address, np.float32)
    for item in share(thread, table[3] * sites):
        segment, part = divmod(item, sites)
        listed, count, descriptor, site = _segment(pool, table, segment, first_site + part)
        first_tile = pointer(site, np.int32)[AFFINE_TILE] if count else 0
        if first_tile == 0:
            continue
        width = bounds[part + 1] - bounds[part]
        for column in range(0, width, LANES):
            tile, within = divmod(column, AFFINE_COLUMNS)
            gains = pointer(_tile_address(pool, descriptor, first_tile + tile), np.float32) + within
            gain, bias = load(gains, 0, LANES, 0), load(gains + AFFINE_COLUMNS, 0, LANES, 0)
            for i in range(count):
                start = listed[i] * bounds[-1] + bounds[part]
                store(y + start, column, width, fma(gain, load(x + start, column, width, 0), bias))


@routine
def _shrink(
    out: Rows, x: Rows, count: int, inputs: int, pool: PoolView, descriptor: int, tile: int, scale: float
) -> None:
    """out[i][:TILE_ROWS] = scale * x[i] @ strip.T, for the strip that starts at `tile`."""
    task = inputs, pool, descriptor, tile, scale
    if count == 1:  # BGMV
        _dot_rows(block(TILE_ROWS, DOT_LANES), out[:1], x[:1], 0, *task)
        return
    for line in (0, 4):  # SGMV, in blocks of three rows by four ranks
        _dot_rows(block(12, DOT_LANES), out[:3], x[:3], line, *task)
        if count > 3:
            _dot_rows(block(12, DOT_LANES), out[3:], x[3:], line, *task)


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
    """`inputs` is a multiple of DOT_LANES."""
    for across in range(_tiles(inputs)):
        weights, first = _tile(pool, descriptor, tile + across), across * TILE_COLUMNS
        ahead = weights + _LOOKAHEAD_TILES * TILE_ELEMENTS
        for step in range(min(TILE_COLUMNS, inputs - first) // DOT_LANES):
            k = step * DOT_LANES
            sums = add_dots(sums, x, first + k, weights + (line * TILE_COLUMNS + k), TILE_COLUMNS)
            prefetch(ahead + step * TILE_COLUMNS, 0)
            prefetch(ahead + step * TILE_COLUMNS, 64)
    store_dots(sums, out, line, scale)


@routine
def _expand(
    y: Rows, shrunk: Rows, count: int, outputs: int, pool: PoolView, descriptor: int, tile: int
) -> None:
    """y[i] += shrunk[i] @ strip, for the strip that starts at `tile`."""
    for across in range(_tiles(outputs)):
        weights, first = _tile(pool, descriptor, tile + across), across * TILE_COLUMNS
        columns, ahead = min(TILE_COLUMNS, outputs - first), weights + _LOOKAHEAD_TILES * TILE_ELEMENTS
        pace = 32 if count > 2 else 64
        multiply(
            shifted(y, first), shrunk, count, weights, TILE_COLUMNS, TILE_ROWS, columns, True, ahead, pace
        )


@routine
def _segment(pool: PoolView, table: TableView, segment: int, site: int) -> tuple[Pointer, int, int, int]:
    """A segment's rows and their count, its descriptor, and the address of the site's words there."""
    span = pointer(table[2], np.int32) + 3 * segment
    entry = pointer(table[0], np.int32) + 2 * span[KEY]
    words = pool[0] + entry[0] * pool[2] + 4 * SITE_WORDS * (site + entry[1])
    return pointer(table[1], np.int32) + span[START], np.int64(span[COUNT]), np.int64(entry[0]), words


@routine
def _tile_address(pool: PoolView, descriptor: int, tile: int) -> int:
    address, element, page_bytes, per_page, page_list = pool
    page = np.int64(np.uint32(tile) // np.uint32(per_page))
    pages = pointer(address + descriptor * page_bytes, np.int32) + page_list
    tile_bytes = TILE_ELEMENTS * (4 if isinstance(element, np.float32) else 2)
    return address + pages[page] * page_bytes + (tile - page * per_page) * tile_bytes


@routine
def _tile(pool: PoolView, descriptor: int, tile: int) -> Pointer:
    return pointer(_tile_address(pool, descriptor, tile), pool[1])


@routine
def _tiles(columns: int) -> int:
    return (columns + TILE_COLUMNS - 1) // TILE_COLUMNS


@routine
def _prefetch_tiles(first: Pointer) -> None:
    for offset in range(0, 2 * TILE_ELEMENTS, 64):
        prefetch(first, offset)
