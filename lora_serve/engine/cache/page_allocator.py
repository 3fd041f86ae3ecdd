"""Who holds which page of the pool, and which pages hold a reusable prefix."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Sequence

from lora_serve.identity import Digest


class PageAccounts:
    """A page is free, held by one or more users, or idle: unheld, but still a cached prefix block."""

    def __init__(self, pages: int) -> None:
        self._free = list(reversed(range(pages)))
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._blocks: dict[bytes, int] = {}
        self._keys: dict[int, tuple[bytes, Digest | None]] = {}
        self._blocks_of: defaultdict[Digest | None, set[int]] = defaultdict(set)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def cached(self) -> int:
        return len(self._blocks)

    def take(self, count: int) -> list[int]:
        """Free pages first, then the blocks that have been idle longest."""
        while len(self._free) < count:
            self._uncache(next(iter(self._idle)))
        pages = [self._free.pop() for _ in range(count)]
        self._holders.update(dict.fromkeys(pages, 1))
        return pages

    def release(self, pages: Sequence[int]) -> None:
        # A prefix's last block goes idle first, and so is reused first: it is no use without the others.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            del self._holders[page]
            if page in self._keys:
                self._idle[page] = None
            else:
                self._free.append(page)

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
            self._holders[page] = self._holders.get(page, 0) + 1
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
        self._free.append(page)
