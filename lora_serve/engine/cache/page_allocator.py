"""The one allocator of the pool, which KV blocks and adapters share."""

from collections.abc import Iterable, Sequence

from lora_serve.engine.cache.prefix_cache import PrefixCache
from lora_serve.identity import Digest


class PageAllocator:
    """Hands out page numbers, and keeps a ref count for each.

    A page is free, or held by one or more users, or idle: unheld, but still in the prefix cache.
    """

    def __init__(self, num_pages: int) -> None:
        self.prefix_cache = PrefixCache()
        self._free_pages = list(reversed(range(num_pages)))
        self._ref_counts: dict[int, int] = {}

    @property
    def num_available(self) -> int:
        """How many pages `allocate` can give."""
        return len(self._free_pages) + self.prefix_cache.num_idle_pages

    @property
    def num_held(self) -> int:
        return len(self._ref_counts)

    def allocate(self, num_pages: int) -> list[int]:
        """Take free pages first, and then those of the blocks that have been idle longest."""
        while len(self._free_pages) < num_pages:
            self._free_pages += self.prefix_cache.evict_oldest()
        pages = [self._free_pages.pop() for _ in range(num_pages)]
        self._ref_counts.update(dict.fromkeys(pages, 1))
        return pages

    def share(self, pages: Iterable[int]) -> None:
        """Add a reference to each page of some cached blocks."""
        for page in pages:
            self.prefix_cache.mark_held(page)
            self._ref_counts[page] = self._ref_counts.get(page, 0) + 1

    def free(self, pages: Sequence[int]) -> None:
        """Drop a reference to each page."""
        # A prefix's last block goes idle first, and so is evicted first: it is no use alone.
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if self._ref_counts[page]:
                continue
            del self._ref_counts[page]
            if self.prefix_cache.has_page(page):
                self.prefix_cache.mark_idle(page)
            else:
                self._free_pages.append(page)

    def drop_prefixes(self, digest: Digest) -> None:
        """Free the cached blocks of an adapter that no sequence uses."""
        self._free_pages += self.prefix_cache.evict_adapter(digest)
