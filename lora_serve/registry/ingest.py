"""Brings adapters from their sources into the store, and removes the copies that nothing uses."""

import asyncio
from collections.abc import AsyncIterator, Callable, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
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

NUM_DOWNLOAD_THREADS = 8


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
        self._validator = validator
        self._store = StoredFiles(store_location(state_dir))
        # A slow Hub must not take the default threads, which write the registry.
        self._hub_threads = ThreadPoolExecutor(NUM_DOWNLOAD_THREADS, "hub")
        self._collecting = asyncio.Lock()
        self._num_additions = 0

    @asynccontextmanager
    async def add(self, source: str | Path) -> AsyncIterator[AdapterInfo]:
        """Validate and store an adapter, for the block to give it a name.

        No garbage is collected until the block ends.
        """
        async with self._collecting:
            self._num_additions += 1
        try:
            yield await self._validator.add(source, self.room)
        finally:
            self._num_additions -= 1

    async def hub_commit(self, source: str) -> str:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._hub_threads, hub_commit, source)

    async def require_fit(self, info: AdapterInfo) -> None:
        """Check an adapter that was stored before the room was known."""
        if self.room:
            await self._validator.require_fit(info, self.room)

    async def collect(self, in_use: Callable[[], Set[Digest]]) -> bool:
        """Remove the copies that this call and the last one both find unused.

        It takes two calls because a request may have resolved an adapter just before that lost its
        name. Returns False if an addition is under way, and nothing was looked at.
        """
        stored = await asyncio.to_thread(self._store.digests)
        async with self._collecting:
            if self._num_additions:
                return False
            unused = stored - in_use()
            for digest in unused & self.gc_candidates:
                await asyncio.to_thread(self._store.remove, digest)
            self.gc_candidates = unused - self.gc_candidates
        return True
