"""The full KV blocks, and the snapshots of recurrent state, that later sequences can reuse."""

from collections import OrderedDict, defaultdict
from typing import NamedTuple

from lora_serve.identity import Digest


class BlockKey(NamedTuple):
    group: int
    block_hash: bytes


class CachedBlock(NamedTuple):
    key: BlockKey
    pages: tuple[int, ...]
    adapter: Digest | None


class PrefixCache:
    """Finds full blocks by their hash, and chooses which to evict.

    A cached block that no sequence holds is idle. It stays until its pages are needed.
    """

    def __init__(self) -> None:
        self._blocks: dict[BlockKey, CachedBlock] = {}
        self._blocks_by_page: dict[int, CachedBlock] = {}
        self._blocks_by_adapter: defaultdict[Digest | None, set[CachedBlock]] = defaultdict(set)
        self._idle_pages: OrderedDict[int, None] = OrderedDict()
        """The page that has been idle longest comes first."""

    @property
    def num_blocks(self) -> int:
        return len(self._blocks)

    @property
    def num_idle_pages(self) -> int:
        return len(self._idle_pages)

    def get(self, key: BlockKey) -> CachedBlock | None:
        return self._blocks.get(key)

    def insert(self, block: CachedBlock) -> None:
        """Cache a block that a sequence holds. If an equal one is cached already, that stays."""
        if block.key in self._blocks:
            return
        self._blocks[block.key] = block
        self._blocks_by_adapter[block.adapter].add(block)
        for page in block.pages:
            self._blocks_by_page[page] = block

    def has_page(self, page: int) -> bool:
        return page in self._blocks_by_page

    def mark_idle(self, page: int) -> None:
        self._idle_pages[page] = None

    def mark_held(self, page: int) -> None:
        self._idle_pages.pop(page, None)

    def touch(self, block: CachedBlock) -> None:
        """Make a block the last to be evicted, if it is idle."""
        if block.pages[0] in self._idle_pages:
            for page in block.pages:
                self._idle_pages.move_to_end(page)

    def evict_oldest(self) -> tuple[int, ...]:
        """Forget the block that has been idle longest, and return its pages."""
        block = self._blocks_by_page[next(iter(self._idle_pages))]
        self._evict(block)
        return block.pages

    def evict_adapter(self, digest: Digest) -> list[int]:
        """Forget all blocks of an adapter that no sequence uses, and return their pages."""
        blocks = list(self._blocks_by_adapter.get(digest, ()))
        for block in blocks:
            self._evict(block)
        return sorted(page for block in blocks for page in block.pages)

    def _evict(self, block: CachedBlock) -> None:
        del self._blocks[block.key]
        for page in block.pages:
            del self._blocks_by_page[page]
            del self._idle_pages[page]

        siblings = self._blocks_by_adapter[block.adapter]
        siblings.remove(block)
        if not siblings:
            del self._blocks_by_adapter[block.adapter]
