"""Who holds which page of the pool, and which pages hold a reusable prefix."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Sequence

from lora_serve.identity import Digest


class PageAllocator:
    """A page is free, held by one or more users, or idle: unheld, but still a cached prefix block."""

    def __init__(self, pages: int) -> None:
        self._free_pages = list(reversed(range(pages)))
        self._ref_counts: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._blocks: dict[bytes, int] = {}
        self._keys: dict[int, tuple[bytes, Digest | None]] = {}
        self._blocks_of: defaultdict[Digest | None, set[int]] = defaultdict(set)

    @property
    def num_available(self) -> int:
        return len(self._free_pages) + len(self._idle)

    @property
    def num_held(self) -> int:
        return len(self._ref_counts)

    @property
    def num_cached(self) -> int:
        return len(self._blocks)

    def allocate(self, count: int) -> list[int]:
        """Free pages first, then the blocks that have been idle longest."""
        while len(self._free_pages) < count:
            self._uncache(next(iter(self._idle)))
        pages = [self._free_pages.pop() for _ in range(count)]
        self._ref_counts.update(dict.fromkeys(pages, 1))
        return pages

    def free(self, pages: Sequence[int]) -> None:
        # A prefix's last block goes idle first, and so is reused first: it is no use without the others.
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if self._ref_counts[page]:
                continue
            del self._ref_counts[page]
            if page in self._keys:
                self._idle[page] = None
            else:
                self._free_pages.append(page)

    def cache(self, page: int, key: bytes, adapter: Digest | None) -> None:
        """Offer a full block for reuse. If another page has the same content, that one stays."""
        if self._blocks.setdefault(key, page) == page:
            self._keys[page] = key, adapter
            self._blocks_of[adapter].add(page)

    def share_prefix(self, keys: Iterable[bytes]) -> list[int]:
        """Hold the cached blocks for the longest run of `keys`."""
        pages = []
        for key in keys:
            if (page := self._blocks.get(key)) is None:
                break
            self._idle.pop(page, None)
            self._ref_counts[page] = self._ref_counts.get(page, 0) + 1
            pages.append(page)
        return pages

    def drop_prefixes(self, adapter: Digest) -> None:
        """For an adapter that no sequence uses."""
        for page in list(self._blocks_of.get(adapter, ())):
            self._uncache(page)

    def _uncache(self, page: int) -> None:
        key, adapter = self._keys.pop(page)
        del self._blocks[key], self._idle[page]
        self._blocks_of[adapter].remove(page)
        if not self._blocks_of[adapter]:
            del self._blocks_of[adapter]
        self._free_pages.append(page)
