"""The store as the controller uses it: adapters go in from their sources, and unused copies go out."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Callable, Collection, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path

from lora_serve.adapters.storage.fetch import fetch, hub_commit
from lora_serve.adapters.storage.store import AdapterStore
from lora_serve.checkpoint.locate import ModelLocation
from lora_serve.checkpoint.weights import Checkpoint
from lora_serve.identity import AdapterInfo, Digest
from lora_serve.registry.fit import PoolRoom
from lora_serve.registry.records import store_location

_NICENESS = 8
"""About a sixth of a busy core. A kernel's thread that loses its core holds up the whole step."""


def _yield_to_shards() -> None:
    """Lower the priority of the calling thread, which only Linux keeps for each thread."""
    if sys.platform == "linux":
        os.nice(_NICENESS)


class AdapterIngest:
    def __init__(
        self, state_dir: str, base: ModelLocation, ignored_settings: Collection[str] = ()
    ) -> None:
        self.room: PoolRoom | None = None
        """What an adapter must fit. It is not known until a replica has started."""
        self._ignored_settings = ignored_settings
        self._store = AdapterStore(store_location(state_dir))
        self._base_folder = base.folder(weights=True)
        self._base = Checkpoint(self._base_folder, base.spec)
        # Downloads have their own threads, so that slow ones never hold up a local folder.
        self._local = ThreadPoolExecutor(2, "read", _yield_to_shards)
        self._remote = ThreadPoolExecutor(8, "fetch", _yield_to_shards)
        self._collecting = asyncio.Lock()
        self._additions = 0
        self.suspects: set[Digest] = set()
        """Unused when last looked at. A request may have resolved one just before it lost its name."""

    @asynccontextmanager
    async def add(self, source: str | Path) -> AsyncIterator[AdapterInfo]:
        """Validate and store an adapter. Nothing is collected until the block, which should name it, ends."""
        async with self._collecting:
            self._additions += 1
        try:
            threads = self._local if isinstance(source, Path) else self._remote
            yield await asyncio.get_running_loop().run_in_executor(threads, self._add, source)
        finally:
            self._additions -= 1

    async def hub_commit(self, source: str) -> str:
        return await asyncio.get_running_loop().run_in_executor(self._remote, hub_commit, source)

    async def require_fit(self, info: AdapterInfo) -> None:
        """Check an adapter that was stored before the room was known."""
        if room := self.room:
            await asyncio.to_thread(lambda: room.require_fit(self._store.load(info, self._base)))

    async def collect(self, in_use: Callable[[], Set[Digest]]) -> bool:
        """Remove the copies that this call and the last one both find unused. False if it must wait."""
        stored = await asyncio.to_thread(self._store.digests)
        async with self._collecting:
            if self._additions:
                return False
            unused = stored - in_use()
            for digest in unused & self.suspects:
                await asyncio.to_thread(self._store.remove, digest)
            self.suspects = unused - self.suspects
        return True

    def _add(self, source: str | Path) -> AdapterInfo:
        with fetch(source) as folder:
            require_fit = self.room.require_fit if self.room else None
            return self._store.add(
                folder, self._base, self._base_folder, self._ignored_settings, require_fit
            )
