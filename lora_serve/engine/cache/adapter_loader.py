"""An adapter's way into the pool and out of it: read on the host, given pages, copied, dropped."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence, Set
from functools import partial

from lora_serve.engine.background import BackgroundTasks
from lora_serve.engine.cache.adapter_cache import (
    AdapterCache,
    AdapterHandle,
    AdapterSize,
    CachedAdapter,
)
from lora_serve.engine.cache.page_allocator import PageAllocator
from lora_serve.engine.capacity import Capacity
from lora_serve.engine.executor import Executor, ExecutorLostError
from lora_serve.engine.stats import Counters
from lora_serve.identity import AdapterInfo, Digest

MAX_READ_AHEAD = 32
"""Adapters that are being read or await pages. More would push each other out of the host cache."""


class AdapterLoader:
    """Loads adapters into its `cache` in the background, so that no step waits for one.

    Pages are taken only after a read succeeds, so a broken adapter evicts nothing. `on_failure`
    hears of each load that fails, and `on_progress` of each read or copy that ends, with its start.
    """

    def __init__(
        self,
        allocator: PageAllocator,
        capacity: Capacity,
        executor: Executor,
        background: BackgroundTasks,
        counters: Counters,
        on_failure: Callable[[Digest, Exception], None],
        on_progress: Callable[[Digest, float], None],
    ) -> None:
        self.cache = AdapterCache(allocator, capacity, self._on_evict)
        self.wanted: Counter[Digest] = Counter()
        """How many sequences, waiting or running, are for each adapter."""
        self.max_num_pages = 0
        """The size of the largest adapter that has been read."""
        self._allocator = allocator
        self._executor = executor
        self._background = background
        self._counters = counters
        self._on_failure = on_failure
        self._on_progress = on_progress
        self._reading: set[Digest] = set()
        self._sizes: dict[Digest, AdapterSize] = {}
        """The adapters that have been read, and await pages."""
        self._prefetches: deque[AdapterInfo] = deque()

    @property
    def is_busy(self) -> bool:
        """Whether a read or a copy is under way."""
        is_copying = not all(adapter.is_ready for adapter in self.cache.adapters.values())
        return is_copying or bool(self._reading)

    @property
    def is_prefetching(self) -> bool:
        return bool(self._prefetches)

    def want(self, info: AdapterInfo) -> None:
        """Count one more sequence for an adapter, and start to read it if it is absent."""
        self.wanted[info.digest] += 1
        self.read(info)

    def unwant(self, digest: Digest) -> None:
        self.wanted[digest] -= 1
        if not self.wanted[digest]:
            del self.wanted[digest]
            self._sizes.pop(digest, None)

    def read(self, info: AdapterInfo, *, is_urgent: bool = False) -> AdapterSize | None:
        """Return the size of an adapter that awaits pages. If it is unread, start the read."""
        digest = info.digest
        is_known = digest in self._reading or digest in self._sizes or digest in self.cache.adapters
        may_read_ahead = len(self._reading) + len(self._sizes) < MAX_READ_AHEAD
        if not is_known and (is_urgent or may_read_ahead):
            self._reading.add(digest)
            self._background.run_read(
                partial(self._executor.read_adapter, info),
                then=partial(self._on_read, digest, time.monotonic()),
            )
        return self._sizes.get(digest)

    def num_pages_of(self, digest: Digest) -> int:
        """Return the size of an adapter that is cached or has been read, and otherwise 0."""
        if adapter := self.cache.adapters.get(digest):
            return len(adapter.pages)
        if size := self._sizes.get(digest):
            return size.num_pages
        return 0

    def begin_copy(self, info: AdapterInfo, victims: Iterable[CachedAdapter]) -> None:
        """Evict `victims`, give pages to an adapter that has been read, and start to fill them."""
        for victim in victims:
            self.cache.evict(victim)
        adapter = self.cache.add(info, self._sizes.pop(info.digest))
        self._background.run_copy(
            partial(self._executor.copy_adapter, info, adapter.pages, adapter.handle),
            then=partial(self._on_copied, adapter, time.monotonic()),
        )

    def place(
        self,
        pins: Sequence[Digest],
        prefetches: Iterable[AdapterInfo],
        operator_pins: Set[Digest] = frozenset(),
    ) -> None:
        """Take the controller's latest choice of what to keep, and what to load ahead."""
        self.cache.pins = pins
        self.cache.operator_pins = operator_pins
        self._prefetches = deque(prefetches)
        self._sizes = {
            digest: size for digest, size in self._sizes.items() if digest in self.wanted
        }

    def prefetch(self) -> None:
        """Move the prefetches on, one at a time."""
        while self._prefetches and self._try_prefetch(self._prefetches[0]):
            digest = self._prefetches.popleft().digest
            if digest not in self.wanted:
                self._sizes.pop(digest, None)

    def retire(self, digest: Digest) -> None:
        """Free all that an unloaded adapter holds. Does nothing while a sequence wants it."""
        adapter = self.cache.adapters.get(digest)
        is_copying = adapter is not None and not adapter.is_ready
        if is_copying or digest in self.wanted:
            return
        if adapter:
            self.cache.remove(adapter)
        self._allocator.drop_prefixes(digest)
        self._drop(adapter.handle if adapter else None, host_copy=digest)

    def _try_prefetch(self, info: AdapterInfo) -> bool:
        """Load an adapter ahead of its requests, or give up on it. False if it has to wait.

        Only a pin may evict, and only what nobody wants.
        """
        if info.digest in self.cache.adapters or info.digest in self.wanted:
            return True
        is_pin = info.digest in self.cache.pins
        if not is_pin and not self.cache.has_spare_room(1):
            return True

        size = self.read(info, is_urgent=True)
        if size is None:
            return False
        if not is_pin and not self.cache.has_spare_room(size.num_pages):
            return True

        victims = self.cache.victims_for_adapter(size.num_pages)
        if victims is None:
            return True
        if any(not victim.is_idle or victim.info.digest in self.wanted for victim in victims):
            return False
        self.begin_copy(info, victims)
        return True

    def _on_read(self, digest: Digest, started: float, outcome: AdapterSize | Exception) -> None:
        self._counters.load_seconds += time.monotonic() - started
        self._on_progress(digest, started)
        self._reading.remove(digest)
        is_prefetch = bool(self._prefetches) and self._prefetches[0].digest == digest
        if isinstance(outcome, Exception):
            if is_prefetch:
                self._prefetches.popleft()
            self._fail(digest, outcome)
        elif is_prefetch or digest in self.wanted:
            self._sizes[digest] = outcome
            self.max_num_pages = max(self.max_num_pages, outcome.num_pages)

    def _on_copied(self, adapter: CachedAdapter, started: float, error: Exception | None) -> None:
        self._counters.load_seconds += time.monotonic() - started
        self._on_progress(adapter.info.digest, started)
        if error:
            self.cache.remove(adapter)
            self._fail(adapter.info.digest, error)
        else:
            adapter.is_ready = True
            self._counters.num_loads += 1

    def _fail(self, digest: Digest, error: Exception) -> None:
        if isinstance(error, ExecutorLostError):  # This is no fault of the adapter's.
            raise error
        self._on_failure(digest, error)

    def _on_evict(self, adapter: CachedAdapter) -> None:
        self._counters.num_evictions += 1
        self._drop(adapter.handle, host_copy=None)

    def _drop(self, handle: AdapterHandle | None, *, host_copy: Digest | None) -> None:
        # A drop fails only if a worker is lost, which the next step reports.
        work = partial(self._executor.drop_adapter, handle, host_copy)
        self._background.run_copy(work, then=lambda outcome: None)
