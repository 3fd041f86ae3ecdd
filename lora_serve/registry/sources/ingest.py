"""Brings adapters from their sources into the store, and removes the copies that nothing uses."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from lora_serve.adapters.storage.fetch import hub_commit
from lora_serve.adapters.storage.stored_files import StoredFiles
from lora_serve.checkpoint.fingerprint import Fingerprint
from lora_serve.engine.capacity import PoolFormat
from lora_serve.errors import AdapterError
from lora_serve.identity import AdapterInfo, Digest
from lora_serve.registry.records import store_location
from lora_serve.registry.sources.quota import Allowance
from lora_serve.registry.sources.uploads import Upload, Uploads

NUM_DOWNLOAD_THREADS = 8

_Store = Callable[[], Awaitable[AdapterInfo]]


@dataclass(frozen=True, slots=True)
class PoolRoom:
    """Describes the smallest pool among the replicas, which an adapter must fit."""

    tp_size: int
    pool_format: PoolFormat
    pool_bytes: int


class UnreadableSourceError(AdapterError):
    """A file of the adapter could not be read. It may be readable in a moment, unchanged."""


class Validator(Protocol):
    """Does all of the registry's work that reads tensors. A refusal is a `LoraServeError`."""

    async def add(self, source: str | Path, room: PoolRoom | None) -> AdapterInfo:
        """Fetch an adapter, check it against the base model and `room`, and store it."""

    async def add_upload(
        self, upload: Upload, room: PoolRoom | None, allowance: Allowance | None
    ) -> AdapterInfo:
        """Do as `add`, with the files of a push, which must also fit their tenant's `allowance`."""

    async def require_fit(self, info: AdapterInfo, room: PoolRoom) -> None:
        """Check that a stored adapter fits `room`."""

    async def fingerprint_base(self, known: Fingerprint | None) -> Fingerprint:
        """Hash the base model. `known` spares reading weights whose files are untouched."""


class AdapterIngest:
    """Adds adapters to the store through a `Validator`, and collects the store's garbage."""

    def __init__(self, state_dir: str, validator: Validator) -> None:
        self.room: PoolRoom | None = None
        """What an adapter must fit. It is not known until a replica has started."""
        self.gc_candidates: set[Digest] = set()
        """The copies that the last collection found unused, and that the next one may remove."""
        self.uploads = Uploads(state_dir)
        self._validator = validator
        self._store = StoredFiles(store_location(state_dir))
        # A slow Hub must not take the default threads, which write the registry.
        self._hub_threads = ThreadPoolExecutor(NUM_DOWNLOAD_THREADS, "hub")
        self._collecting = asyncio.Lock()
        self._held: Counter[Digest] = Counter()
        """The copies that have been stored, and are about to get a name."""
        self._removed_during: dict[object, set[Digest]] = {}
        """For each addition under way, the copies that have been removed since it began."""

    def add(self, source: str | Path) -> AbstractAsyncContextManager[AdapterInfo]:
        """Validate and store an adapter, for the block to give it a name."""
        return self._holding(lambda: self._validator.add(source, self.room))

    def add_upload(
        self, upload: Upload, allowance: Allowance | None
    ) -> AbstractAsyncContextManager[AdapterInfo]:
        """Do as `add`, with the files of a push."""
        return self._holding(lambda: self._validator.add_upload(upload, self.room, allowance))

    async def size_of(self, digest: Digest) -> int:
        return await asyncio.to_thread(self._store.size_of, digest)

    async def hub_commit(self, source: str) -> str:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._hub_threads, hub_commit, source)

    async def require_fit(self, info: AdapterInfo) -> None:
        """Check an adapter that was stored before the room was known."""
        if self.room:
            await self._validator.require_fit(info, self.room)

    async def collect(self, in_use: Callable[[], Set[Digest]]) -> None:
        """Remove the copies that this call and the last one both find unused.

        It takes two calls because a request may have resolved an adapter just before that lost its
        name.
        """
        stored = await asyncio.to_thread(self._store.digests)
        async with self._collecting:
            unused = stored - in_use() - self._held.keys()
            for digest in unused & self.gc_candidates:
                for removed in self._removed_during.values():
                    removed.add(digest)
                await asyncio.to_thread(self._store.remove, digest)
            self.gc_candidates = unused - self.gc_candidates

    @asynccontextmanager
    async def _holding(self, store: _Store) -> AsyncIterator[AdapterInfo]:
        """Store an adapter, and keep its copy from being collected until the block ends."""
        info = await self._store_and_hold(store)
        try:
            yield info
        finally:
            self._held -= Counter([info.digest])

    async def _store_and_hold(self, store: _Store) -> AdapterInfo:
        """Store an adapter, and do so again if it was garbage that was collected meanwhile.

        Collections cannot wait for additions instead, or steady pushes would fill the disk.
        """
        addition = object()
        try:
            while True:
                async with self._collecting:
                    self._removed_during[addition] = set()
                info = await store()
                async with self._collecting:
                    if info.digest not in self._removed_during[addition]:
                        self._held[info.digest] += 1
                        return info
        finally:
            self._removed_during.pop(addition, None)
