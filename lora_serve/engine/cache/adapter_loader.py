"""An adapter's way into the pool: read on the host, given pages, copied. The slow parts run elsewhere."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence, Set
from typing import NamedTuple

from lora_serve.engine.cache.adapter_cache import (
    AdapterCache,
    AdapterHandle,
    AdapterSize,
    CachedAdapter,
)
from lora_serve.engine.stats import Counters
from lora_serve.identity import AdapterInfo, Digest

MAX_READ_AHEAD = 32
"""Adapters being read, or read and without pages. More would push each other out of the host cache."""


class LoadCalls(NamedTuple):
    """Each starts work on the shards and returns at once. Outcomes come back through `AdapterLoader`."""

    read: Callable[[AdapterInfo], None]
    copy: Callable[[CachedAdapter], None]
    drop: Callable[[AdapterHandle | None, Digest | None], None]
    """Takes an entry that is no longer valid, and an adapter whose host copy can go too."""


class AdapterLoader:
    """Pages are taken only after a read succeeds, so a broken adapter evicts nothing."""

    def __init__(self, residency: AdapterCache, loader: LoadCalls, counters: Counters) -> None:
        self.wanted: Counter[Digest] = Counter()
        """Sequences per adapter, waiting or running."""
        self.most_pages = 0
        """The size of the largest adapter that has been read."""
        self._residency = residency
        self._loader = loader
        self._counters = counters
        self._reading: set[Digest] = set()
        self._read: dict[Digest, AdapterSize] = {}
        self._prefetches: deque[AdapterInfo] = deque()

    @property
    def is_busy(self) -> bool:
        return bool(self._reading) or not all(r.is_ready for r in self._residency.adapters.values())

    @property
    def is_prefetching(self) -> bool:
        return bool(self._prefetches)

    def want(self, info: AdapterInfo) -> None:
        self.wanted[info.digest] += 1
        self.footprint(info)

    def unwant(self, digest: Digest) -> None:
        self.wanted[digest] -= 1
        if not self.wanted[digest]:
            del self.wanted[digest]
            self._read.pop(digest, None)

    def footprint(self, info: AdapterInfo, *, urgent: bool = False) -> AdapterSize | None:
        """The size of an adapter that awaits pages. If it is not known yet, this starts the read."""
        digest = info.digest
        started = (
            digest in self._reading or digest in self._read or digest in self._residency.adapters
        )
        if not started and (urgent or len(self._reading) + len(self._read) < MAX_READ_AHEAD):
            self._reading.add(digest)
            self._loader.read(info)
        return self._read.get(digest)

    def num_pages_of(self, digest: Digest) -> int:
        """The size of an adapter that is resident or has been read, and otherwise 0."""
        if resident := self._residency.adapters.get(digest):
            return len(resident.pages)
        return self._read[digest].num_pages if digest in self._read else 0

    def begin_copy(self, info: AdapterInfo, victims: Iterable[CachedAdapter]) -> None:
        for victim in victims:
            self._residency.evict(victim)
        self._loader.copy(self._residency.add(info, self._read.pop(info.digest)))

    def on_read(self, digest: Digest, footprint: AdapterSize | None) -> None:
        """None means that the read failed."""
        self._reading.remove(digest)
        prefetching = bool(self._prefetches) and self._prefetches[0].digest == digest
        if footprint and (prefetching or digest in self.wanted):
            self._read[digest] = footprint
            self.most_pages = max(self.most_pages, footprint.num_pages)
        elif prefetching:
            self._prefetches.popleft()

    def on_copied(self, resident: CachedAdapter, *, succeeded: bool) -> None:
        if succeeded:
            resident.is_ready = True
            self._counters.num_loads += 1
        else:
            self._residency.remove(resident)

    def place(
        self,
        pins: Sequence[Digest],
        prefetches: Iterable[AdapterInfo],
        operator_pins: Set[Digest] = frozenset(),
    ) -> None:
        self._residency.pins = pins
        self._residency.operator_pins = operator_pins
        self._prefetches = deque(prefetches)
        self._read = {digest: size for digest, size in self._read.items() if digest in self.wanted}

    def prefetch(self) -> None:
        """Move the prefetches on, one at a time. Only a pin may evict, and only what nobody wants."""
        residency = self._residency
        while self._prefetches:
            info = self._prefetches[0]
            needless = info.digest in residency.adapters or info.digest in self.wanted
            is_pin = not needless and info.digest in residency.pins
            if is_pin or (not needless and residency.has_spare_room(1)):
                if (footprint := self.footprint(info, urgent=True)) is None:
                    return
                victims = residency.victims_for_adapter(footprint.num_pages)
                if victims is not None and (
                    is_pin or residency.has_spare_room(footprint.num_pages)
                ):
                    if any(
                        not victim.is_idle or victim.info.digest in self.wanted
                        for victim in victims
                    ):
                        return
                    self.begin_copy(info, victims)
            if info.digest not in self.wanted:
                self._read.pop(info.digest, None)
            self._prefetches.popleft()
