"""How the layers' KV and recurrent state are laid out in the pages of the pool.

Layers whose memory lives equally long form a cache group, and each group has its own block table. A
block is the KV of `BLOCK_SIZE` tokens, or one state, for all layers of one group. It takes
`pages_per_block` pages, which come and go together. All groups, and the adapters, share one page
size.

A model whose layers are all alike has one group, in which a block is a page. A model with 5 full
layers and 29 sliding ones gets pages of 5 layers: one for a full block, six for a sliding one.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

BLOCK_SIZE = 16
"""Tokens in a KV block."""
MAX_PAGES_PER_BLOCK = 8
"""The most pages in a block of KV. Smaller pages waste less, but lengthen every list of them."""
_TYPICAL_SEQ_LEN = 4096
"""The length at which the waste in full blocks is weighed against that in windows and states."""


def num_blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_SIZE)


class LayerCache(NamedTuple):
    """What one attention layer keeps in the pool."""

    block_bytes: int
    """The size of its keys and values for `BLOCK_SIZE` tokens, on one shard."""
    window: int | None
    """How many positions a token attends to, its own included. None is all of them."""


class LayerState(NamedTuple):
    """What one recurrent layer keeps in the pool for a sequence, on one shard."""

    num_cells: int
    cell_bytes: int
    """A cell is one head's state. It never straddles a page."""


class CacheGroup(NamedTuple):
    """The attention layers that have one window, or the recurrent layers with one size of cell."""

    window: int | None = None
    pages_per_block: int = 1
    is_state: bool = False
    """If so, a block table is two blocks: the one that a step reads, and the one that it writes."""

    def table_len(self, num_tokens: int) -> int:
        """Return the number of entries in the block table of a sequence with `num_tokens`."""
        num_blocks = 2 if self.is_state else num_blocks_for(num_tokens)
        return num_blocks * self.pages_per_block

    def first_live_block(self, position: int) -> int:
        """Return the earliest block that the token at `position` attends to."""
        if self.window is None:
            return 0
        return max(0, position - self.window + 1) // BLOCK_SIZE


class Place(NamedTuple):
    """Where one layer's KV lies in a block."""

    group: int
    page: int
    """Which of the block's pages."""
    offset: int
    """Bytes from the start of that page."""


class CellsPlace(NamedTuple):
    """Where one layer's cells lie in a block. Cell c is in the page `c // cells_per_page`."""

    group: int
    first_cell: int
    cells_per_page: int


class CacheSpec(NamedTuple):
    """The layout of a model's layers in the pool."""

    page_bytes: int
    groups: tuple[CacheGroup, ...]
    """Those of KV come first."""
    places: tuple[Place | CellsPlace, ...]
    """One for each layer."""


def lay_out_cache(
    layers: Sequence[LayerCache | LayerState], min_page_bytes: int, page_alignment: int
) -> CacheSpec:
    """Choose the page size that wastes least, and the largest among equals."""
    page_sizes = {
        -(-size // page_alignment) * page_alignment for size in _page_sizes(layers, min_page_bytes)
    }
    candidates = [_lay_out(layers, page_bytes) for page_bytes in page_sizes]
    allowed = [
        spec
        for spec in candidates
        if all(
            group.is_state or group.pages_per_block <= MAX_PAGES_PER_BLOCK for group in spec.groups
        )
    ]
    return min(allowed, key=lambda spec: (_typical_seq_bytes(spec), -spec.page_bytes))


def _typical_seq_bytes(spec: CacheSpec) -> int:
    num_pages = 0
    for group in spec.groups:
        num_live_tokens = min(group.window or _TYPICAL_SEQ_LEN, _TYPICAL_SEQ_LEN)
        num_pages += group.table_len(num_live_tokens)
    return num_pages * spec.page_bytes


def _page_sizes(layers: Sequence[LayerCache | LayerState], min_page_bytes: int) -> set[int]:
    """Return the sizes worth trying. The best page fits some layers' KV or some cells exactly.

    A page grows by no more than a cell for the sake of states, since adapters take whole pages.
    """
    kv_layers = [layer for layer in layers if isinstance(layer, LayerCache)]
    cell_sizes = {layer.cell_bytes for layer in layers if isinstance(layer, LayerState)}
    smallest = max(min_page_bytes, *cell_sizes, *(layer.block_bytes for layer in kv_layers))

    sizes = _run_sizes(kv_layers)
    largest = max([smallest, *sizes])
    for cell_bytes in cell_sizes:
        sizes.update(range(cell_bytes, largest + cell_bytes, cell_bytes))
    return {max(size, smallest) for size in sizes}


def _run_sizes(layers: Sequence[LayerCache]) -> set[int]:
    """Return the size of every run of layers within a group."""
    sizes: set[int] = set()
    for window in {layer.window for layer in layers}:
        offsets = [0]
        for layer in layers:
            if layer.window == window:
                offsets.append(offsets[-1] + layer.block_bytes)
        sizes.update(end - start for start, end in combinations(offsets, 2))
    return sizes


def _lay_out(layers: Sequence[LayerCache | LayerState], page_bytes: int) -> CacheSpec:
    kv_layers = [layer for layer in layers if isinstance(layer, LayerCache)]
    state_layers = [layer for layer in layers if isinstance(layer, LayerState)]
    kv_groups, kv_places = _lay_out_kv(kv_layers, page_bytes)
    state_groups, state_places = _lay_out_states(state_layers, page_bytes, len(kv_groups))
    places = [
        kv_places.pop(0) if isinstance(layer, LayerCache) else state_places.pop(0)
        for layer in layers
    ]
    return CacheSpec(page_bytes, (*kv_groups, *state_groups), tuple(places))


def _lay_out_kv(
    layers: Sequence[LayerCache], page_bytes: int
) -> tuple[list[CacheGroup], list[Place]]:
    """Fill each group's pages with its layers, in order. No layer straddles a page."""
    windows = list(dict.fromkeys(layer.window for layer in layers))
    next_places = [Place(group, page=0, offset=0) for group in range(len(windows))]
    places = []
    for layer in layers:
        place = next_places[windows.index(layer.window)]
        if place.offset + layer.block_bytes > page_bytes:
            place = Place(place.group, page=place.page + 1, offset=0)
        places.append(place)
        next_places[place.group] = place._replace(offset=place.offset + layer.block_bytes)

    groups = [
        CacheGroup(window, pages_per_block=end.page + 1)
        for window, end in zip(windows, next_places, strict=True)
    ]
    return groups, places


def _lay_out_states(
    layers: Sequence[LayerState], page_bytes: int, first_group: int
) -> tuple[list[CacheGroup], list[CellsPlace]]:
    """Number each group's cells through its layers, in order."""
    nums_cells = dict.fromkeys((layer.cell_bytes for layer in layers), 0)
    cell_sizes = list(nums_cells)
    places = []
    for layer in layers:
        group = first_group + cell_sizes.index(layer.cell_bytes)
        first_cell = nums_cells[layer.cell_bytes]
        places.append(CellsPlace(group, first_cell, page_bytes // layer.cell_bytes))
        nums_cells[layer.cell_bytes] += layer.num_cells

    groups = []
    for cell_bytes, num_cells in nums_cells.items():
        cells_per_page = page_bytes // cell_bytes
        groups.append(CacheGroup(pages_per_block=-(-num_cells // cells_per_page), is_state=True))
    return groups, places
