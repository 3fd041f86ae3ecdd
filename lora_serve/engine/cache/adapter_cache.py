"""Which adapters are in the pool, who is using them, and which one goes when room is needed."""

from collections import OrderedDict
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from lora_serve.engine.cache.page_allocator import PageAllocator
from lora_serve.engine.capacity import Capacity
from lora_serve.identity import AdapterInfo, Digest


class AdapterHandle(NamedTuple):
    """A line of a step's index table."""

    descriptor: int
    """The first page of the adapter."""
    generation: int
    """Tells this copy from any other that has lain at that page."""


class AdapterSize(NamedTuple):
    """What the shards learn by reading an adapter."""

    num_pages: int
    num_draft_heads: int = 0


@dataclass(eq=False, slots=True)
class CachedAdapter:
    info: AdapterInfo
    handle: AdapterHandle
    pages: list[int]
    num_draft_heads: int = 0
    is_ready: bool = False
    """Whether every shard has finished copying it."""
    ref_count: int = 0

    @property
    def is_idle(self) -> bool:
        return self.is_ready and not self.ref_count


class AdapterCache:
    """Nothing leaves the pool unless its room is needed or it is retired."""

    def __init__(
        self, accounts: PageAllocator, capacity: Capacity, on_evict: Callable[[CachedAdapter], None]
    ) -> None:
        self.adapters: OrderedDict[Digest, CachedAdapter] = OrderedDict()
        """The least recently leased first."""
        self.pins: Sequence[Digest] = ()
        """The most important first."""
        self.operator_pins: Set[Digest] = frozenset()
        """Those that an operator asked for. They never give way."""
        self.num_pages = 0
        self._accounts = accounts
        self._capacity = capacity
        self._on_evict = on_evict
        self._generations = count(1)

    def pinned(self) -> set[Digest]:
        """The resident pins that fit the adapter budget. The controller only estimates their sizes."""
        pinned, pages = set(), 0
        for resident in filter(None, map(self.adapters.get, self.pins)):
            if (pages := pages + len(resident.pages)) <= self._capacity.adapter_budget:
                pinned.add(resident.info.digest)
        return pinned

    def acquire(self, resident: CachedAdapter) -> None:
        resident.ref_count += 1
        self.adapters.move_to_end(resident.info.digest)

    def release(self, resident: CachedAdapter) -> None:
        resident.ref_count -= 1

    def has_spare_room(self, pages: int) -> bool:
        """Whether an adapter fits within the budget, with nothing evicted."""
        within_budget = self.num_pages + pages <= self._capacity.adapter_budget
        return (
            within_budget and pages <= self._accounts.num_available and not self.excess_adapters()
        )

    def victims_for_adapter(self, pages: int) -> list[CachedAdapter] | None:
        """Who must go so that one more fits: idle ones first. None if only freeing KV could help."""
        return self._victims(pages, self.num_pages + pages, self.excess_adapters(), idle_only=False)

    def make_room_for_kv(self, pages: int) -> bool:
        victims = self._victims(pages, self.num_pages, 0, idle_only=True)
        for victim in victims or ():
            self.evict(victim)
        return victims is not None

    def add(self, info: AdapterInfo, footprint: AdapterSize) -> CachedAdapter:
        pages = self._accounts.allocate(footprint.num_pages)
        resident = CachedAdapter(
            info, AdapterHandle(pages[0], next(self._generations)), pages, footprint.num_draft_heads
        )
        self.adapters[info.digest] = resident
        self.num_pages += len(pages)
        return resident

    def evict(self, resident: CachedAdapter) -> None:
        self.remove(resident)
        self._on_evict(resident)

    def remove(self, resident: CachedAdapter) -> None:
        assert not resident.ref_count
        del self.adapters[resident.info.digest]
        self.num_pages -= len(resident.pages)
        self._accounts.free(resident.pages)

    def excess_adapters(self) -> int:
        """How many must go before one more is within `max_loras`."""
        cap = self._capacity.max_loras
        return 0 if cap is None else max(0, len(self.adapters) + 1 - cap)

    def _victims(
        self, pages: int, adapter_pages: int, excess: int, *, idle_only: bool
    ) -> list[CachedAdapter] | None:
        missing, victims = pages - self._accounts.num_available, list[CachedAdapter]()
        if missing <= 0 and not excess:
            return victims
        pinned = self.pinned()
        candidates = (
            resident
            for idle in ((True,) if idle_only else (True, False))
            for digest, resident in self.adapters.items()
            if resident.is_idle == idle and digest not in pinned
        )
        while len(victims) < excess or missing > 0:
            may_evict = len(victims) < excess or adapter_pages > self._capacity.adapter_budget
            if not may_evict or (victim := next(candidates, None)) is None:
                return None
            victims.append(victim)
            missing -= len(victim.pages)
            adapter_pages -= len(victim.pages)
        return victims
