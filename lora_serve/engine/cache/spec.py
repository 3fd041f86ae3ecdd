"""How the layers' KV is laid out in the pages of the pool.

Layers whose KV lives equally long form a cache group, and each group has its own block table. A
block is the KV of `BLOCK_SIZE` tokens for all layers of one group. It takes `pages_per_block`
pages, which come and go together. All groups, and the adapters, share one page size.

A model whose layers are all alike has one group, in which a block is a page. A model with 5 full
layers and 29 sliding ones gets pages of 5 layers: one for a full block, six for a sliding one.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

BLOCK_SIZE = 16
"""Tokens in a KV block."""
MAX_PAGES_PER_BLOCK = 8
"""Smaller pages would waste less, but lengthen every block table and every adapter's page list."""


def num_blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_SIZE)


class LayerCache(NamedTuple):
    """What one layer keeps in the pool."""

    block_bytes: int
    """The size of its keys and values for `BLOCK_SIZE` tokens, on one shard."""
    window: int | None
    """How many positions a token attends to, its own included. None is all of them."""


class CacheGroup(NamedTuple):
    """The layers that have one window."""

    window: int | None = None
    pages_per_block: int = 1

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


class CacheSpec(NamedTuple):
    page_bytes: int
    groups: tuple[CacheGroup, ...]
    places: tuple[Place, ...]
    """One for each layer."""

    @property
    def block_bytes(self) -> int:
        """The memory that one block of every group takes, unused ends of pages included."""
        return self.page_bytes * sum(group.pages_per_block for group in self.groups)


def lay_out_cache(
    layers: Sequence[LayerCache], min_page_bytes: int, page_alignment: int
) -> CacheSpec:
    """Choose the page size that wastes least, and the largest among equals."""
    smallest = max(min_page_bytes, *(layer.block_bytes for layer in layers))
    page_sizes = {
        -(-max(size, smallest) // page_alignment) * page_alignment for size in _run_sizes(layers)
    }
    candidates = [_lay_out(layers, page_bytes) for page_bytes in page_sizes]
    allowed = [
        spec
        for spec in candidates
        if all(group.pages_per_block <= MAX_PAGES_PER_BLOCK for group in spec.groups)
    ]
    return min(allowed, key=lambda spec: (spec.block_bytes, -spec.page_bytes))


def _run_sizes(layers: Sequence[LayerCache]) -> set[int]:
    """Return the size of every run of layers within a group. The best page fits one exactly."""
    sizes: set[int] = set()
    for window in {layer.window for layer in layers}:
        offsets = [0]
        for layer in layers:
            if layer.window == window:
                offsets.append(offsets[-1] + layer.block_bytes)
        sizes.update(end - start for start, end in combinations(offsets, 2))
    return sizes


def _lay_out(layers: Sequence[LayerCache], page_bytes: int) -> CacheSpec:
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
    return CacheSpec(page_bytes, tuple(groups), tuple(places))
