"""Which adapters are in the pool, who is using them, and which one goes when room is needed."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from itertools import chain, count
from typing import NamedTuple

from lora_serve.engine.cache.page_allocator import PageAllocator
from lora_serve.engine.capacity import Capacity
from lora_serve.identity import AdapterInfo, Digest


class AdapterHandle(NamedTuple):
    """How a step plan names an adapter that lies in the pool."""

    descriptor_page: int
    """The adapter's first page, which says where the rest lies."""
    generation: int
    """Tells this copy from any other that has lain at that page."""


class AdapterSize(NamedTuple):
    """What the workers learn by reading an adapter."""

    num_pages: int
    num_draft_heads: int = 0
    adapts_embedding: bool = False
    """Whether it changes the embedding of some tokens, which the workers look up on the host."""


@dataclass(eq=False, slots=True)
class CachedAdapter:
    """An adapter that has pages in the pool."""

    info: AdapterInfo
    handle: AdapterHandle
    pages: list[int]
    num_draft_heads: int = 0
    adapts_embedding: bool = False
    is_ready: bool = False
    """Whether every worker has finished copying it."""
    ref_count: int = 0
    """How many sequences use it, that run or are still in a step."""

    @property
    def is_idle(self) -> bool:
        return self.is_ready and not self.ref_count


class AdapterCache:
    """An LRU cache of adapters, with pins. One leaves only if it is retired or its room is needed.

    Adapters may fill pages beyond the adapter budget while KV does not need them.
    """

    def __init__(
        self,
        allocator: PageAllocator,
        capacity: Capacity,
        on_evict: Callable[[CachedAdapter], None],
    ) -> None:
        self.adapters: OrderedDict[Digest, CachedAdapter] = OrderedDict()
        """The least recently used comes first."""
        self.pins: Sequence[Digest] = ()
        """What the controller wants kept. The most important comes first."""
        self.operator_pins: Set[Digest] = frozenset()
        """The pins that an operator asked for. They never give way."""
        self.num_pages = 0
        """How many pages the adapters hold."""
        self._allocator = allocator
        self._capacity = capacity
        self._on_evict = on_evict
        self._generations = count(1)

    def add(self, info: AdapterInfo, size: AdapterSize) -> CachedAdapter:
        """Give an adapter its pages. It is not ready until the workers have copied it there."""
        pages = self._allocator.allocate(size.num_pages)
        handle = AdapterHandle(descriptor_page=pages[0], generation=next(self._generations))
        adapter = CachedAdapter(info, handle, pages, size.num_draft_heads, size.adapts_embedding)
        self.adapters[info.digest] = adapter
        self.num_pages += len(pages)
        return adapter

    def acquire(self, adapter: CachedAdapter) -> None:
        adapter.ref_count += 1
        self.adapters.move_to_end(adapter.info.digest)

    def release(self, adapter: CachedAdapter) -> None:
        adapter.ref_count -= 1

    def remove(self, adapter: CachedAdapter) -> None:
        """Take back the pages of an adapter that no sequence uses."""
        assert not adapter.ref_count
        del self.adapters[adapter.info.digest]
        self.num_pages -= len(adapter.pages)
        self._allocator.free(adapter.pages)

    def evict(self, adapter: CachedAdapter) -> None:
        """Remove an adapter because its room is needed."""
        self.remove(adapter)
        self._on_evict(adapter)

    def pinned(self) -> set[Digest]:
        """Return the cached pins that fit the budget. The controller only estimates their sizes."""
        pinned = set()
        num_pages = 0
        for digest in self.pins:
            if adapter := self.adapters.get(digest):
                num_pages += len(adapter.pages)
                if num_pages <= self._capacity.adapter_budget:
                    pinned.add(digest)
        return pinned

    def num_excess_adapters(self) -> int:
        """Return how many adapters must go before one more is within `max_loras`."""
        if self._capacity.max_loras is None:
            return 0
        return max(0, len(self.adapters) + 1 - self._capacity.max_loras)

    def has_spare_room(self, num_pages: int) -> bool:
        """Tell whether one more adapter fits within the budget, with nothing evicted."""
        return (
            self.num_pages + num_pages <= self._capacity.adapter_budget
            and num_pages <= self._allocator.num_available
            and not self.num_excess_adapters()
        )

    def victims_for_adapter(
        self, num_pages: int, busy: Iterable[CachedAdapter] | None = None
    ) -> list[CachedAdapter] | None:
        """Choose who must go so that one more adapter fits. None if only freeing KV could help.

        Adapters that are in use are chosen last, and the caller has to wait for them. `busy` names
        which of those may be chosen, in order. By default all may.
        """
        return self._choose_victims(
            self._eviction_order(self.adapters.values() if busy is None else busy),
            num_missing_pages=num_pages - self._allocator.num_available,
            num_adapter_pages=self.num_pages + num_pages,
            min_num_victims=self.num_excess_adapters(),
        )

    def make_room_for_kv(self, num_pages: int) -> bool:
        """Evict idle adapters beyond the budget until `num_pages` are available, or evict none."""
        if num_pages <= self._allocator.num_available:
            return True
        victims = self._choose_victims(
            self._eviction_order(busy=()),
            num_missing_pages=num_pages - self._allocator.num_available,
            num_adapter_pages=self.num_pages,
            min_num_victims=0,
        )
        if victims is None:
            return False
        for victim in victims:
            self.evict(victim)
        return True

    def _eviction_order(self, busy: Iterable[CachedAdapter]) -> Iterator[CachedAdapter]:
        """Yield the idle adapters, and then those of `busy` that are in use, but no pins."""
        pinned = self.pinned()
        idle = (adapter for adapter in self.adapters.values() if adapter.is_idle)
        in_use = (adapter for adapter in busy if not adapter.is_idle)
        yield from (each for each in chain(idle, in_use) if each.info.digest not in pinned)

    def _choose_victims(
        self,
        candidates: Iterator[CachedAdapter],
        *,
        num_missing_pages: int,
        num_adapter_pages: int,
        min_num_victims: int,
    ) -> list[CachedAdapter] | None:
        """Take candidates until enough is freed. Within the budget, only `max_loras` evicts."""
        victims: list[CachedAdapter] = []
        while num_missing_pages > 0 or len(victims) < min_num_victims:
            is_over_budget = num_adapter_pages > self._capacity.adapter_budget
            if not is_over_budget and len(victims) >= min_num_victims:
                return None
            victim = next(candidates, None)
            if victim is None:
                return None
            victims.append(victim)
            num_missing_pages -= len(victim.pages)
            num_adapter_pages -= len(victim.pages)
        return victims
