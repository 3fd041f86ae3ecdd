"""A worker's side of the adapter cache: it reads adapters, and copies them into its pool.

The engine decides which adapters those are, and gives each its pages.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from cachetools import LRUCache

from lora_kernels.pool import Pool
from lora_serve.adapters.canonical import Adapter
from lora_serve.checkpoint.weights import Weights
from lora_serve.engine.cache.adapter_cache import AdapterHandle
from lora_serve.engine.plan import InvalidPlanError
from lora_serve.identity import AdapterInfo, Digest
from lora_serve.model.lora.mapping import LoadedAdapter
from lora_serve.model.lora.packing import HostAdapter, pack
from lora_serve.model.sharding import ShardMap
from lora_serve.worker.cuda.device import Cuda

_CPU_HOST_CACHE_BYTES = 2**28
_GPU_HOST_CACHE_BYTES = 2**32
_MAX_WAIT_FOR_READ_SECONDS = 0.1


class AdapterSource(Protocol):
    """Where a worker gets adapters from. In a server that is the store."""

    def load(self, info: AdapterInfo, base: Weights) -> Adapter: ...


class _Resident(NamedTuple):
    generation: int
    adapter: LoadedAdapter


class WorkerLoRAManager:
    """Knows which adapters lie in the pool. Its calls come from any thread, while steps run."""

    def __init__(
        self, source: AdapterSource, base: Weights, shard: ShardMap, pool: Pool, cuda: Cuda | None
    ) -> None:
        self.pool = pool
        self._source = source
        self._base = base
        self._shard = shard
        self._cuda = cuda
        self._lock = threading.Lock()
        self._read_lock = threading.Lock()
        self.residents: dict[int, _Resident] = {}
        """By the page of their descriptor."""

        # An adapter above the limit counts as the limit, or it would always be read again to copy.
        limit = _GPU_HOST_CACHE_BYTES if cuda else _CPU_HOST_CACHE_BYTES
        self.host_cache: LRUCache[Digest, HostAdapter] = LRUCache(
            limit, getsizeof=lambda adapter: min(len(adapter.packed.bytes), limit)
        )

    def read(self, info: AdapterInfo) -> HostAdapter:
        """Return an adapter from the host cache, into which it is read if need be."""
        with self._lock:
            adapter = self.host_cache.get(info.digest)
        if adapter is None:
            with self._turn_to_read():
                adapter = self.pack(self._source.load(info, self._base))
            with self._lock:
                self.host_cache[info.digest] = adapter
        return adapter

    def pack(self, adapter: Adapter) -> HostAdapter:
        return pack(adapter, self._shard, self.pool.layout)

    def copy_to_pool(self, adapter: HostAdapter, pages: list[int], handle: AdapterHandle) -> None:
        """Write an adapter into `pages`. Plans may then name it by `handle`."""
        if self._cuda:
            self._cuda.copy(adapter.packed, self.pool, pages)
        else:
            adapter.packed.write(self.pool, pages)
        loaded = LoadedAdapter(handle.descriptor_page, adapter.layout)
        with self._lock:
            self.residents[handle.descriptor_page] = _Resident(handle.generation, loaded)

    def look_up(self, handle: AdapterHandle) -> LoadedAdapter:
        """Return the adapter that a plan names, or refuse a handle whose pages were reused."""
        resident = self.residents.get(handle.descriptor_page)
        if resident is None or resident.generation != handle.generation:
            found = f"generation {resident.generation}" if resident else "no adapter"
            raise InvalidPlanError(f"the step plan names {handle}, but that page holds {found}")
        return resident.adapter

    def drop_from_pool(self, handle: AdapterHandle) -> None:
        """Refuse `handle` from now on. Its pages may already hold a later adapter, which stays."""
        with self._lock:
            resident = self.residents.get(handle.descriptor_page)
            if resident and resident.generation == handle.generation:
                del self.residents[handle.descriptor_page]

    def drop_from_host(self, digest: Digest) -> None:
        with self._lock:
            self.host_cache.pop(digest, None)

    @contextmanager
    def _turn_to_read(self) -> Iterator[None]:
        """Make reads take turns, but let none wait long for a slow one.

        Reads that run at once share the GIL, and so all end as late as the last.
        """
        has_turn = self._read_lock.acquire(timeout=_MAX_WAIT_FOR_READ_SECONDS)
        try:
            yield
        finally:
            if has_turn:
                self._read_lock.release()
