"""Reads adapters' tensors, checks them against the base model, and stores them."""

import asyncio
import os
import sys
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path

from lora_serve.adapters.reader import ValidatedAdapter
from lora_serve.adapters.storage.fetch import fetch
from lora_serve.adapters.storage.store import AdapterStore
from lora_serve.checkpoint.fingerprint import Fingerprint, take_fingerprint
from lora_serve.checkpoint.locate import ModelLocation
from lora_serve.checkpoint.weights import Checkpoint
from lora_serve.errors import AdapterError
from lora_serve.identity import AdapterInfo
from lora_serve.registry.records import store_location
from lora_serve.registry.sources.fit import require_fit
from lora_serve.registry.sources.ingest import NUM_DOWNLOAD_THREADS, PoolRoom, UnreadableSourceError
from lora_serve.registry.sources.quota import Allowance
from lora_serve.registry.sources.uploads import Upload, Uploads

_NUM_READ_THREADS = 2
_NICENESS = 8
"""About a sixth of a busy core. A kernel's thread that loses its core holds up the whole step."""


class AdapterValidator:
    """Is a `Validator` that does the work itself, in threads of a low priority."""

    def __init__(
        self, state_dir: str, base: ModelLocation, ignored_settings: Collection[str] = ()
    ) -> None:
        self._ignored_settings = ignored_settings
        self._store_location = store_location(state_dir)
        self._uploads = Uploads(state_dir)
        self._spec = base.spec
        self._base_folder = base.folder(weights=True)
        self._base_weights = Checkpoint(self._base_folder, base.spec)
        # Downloads have their own threads, so that slow ones never hold up a local folder.
        self._read_threads = ThreadPoolExecutor(_NUM_READ_THREADS, "read", _lower_priority)
        self._download_threads = ThreadPoolExecutor(NUM_DOWNLOAD_THREADS, "fetch", _lower_priority)

    async def add(self, source: str | Path, room: PoolRoom | None) -> AdapterInfo:
        threads = self._read_threads if isinstance(source, Path) else self._download_threads
        try:
            return await asyncio.wrap_future(threads.submit(self._add, source, room))
        except AdapterError as error:
            # An error's kind reaches another process, but its cause does not.
            if isinstance(error.__cause__, OSError):
                raise UnreadableSourceError(str(error), error.param) from error
            raise

    async def add_upload(
        self, upload: Upload, room: PoolRoom | None, allowance: Allowance | None
    ) -> AdapterInfo:
        job = self._read_threads.submit(self._add_upload, upload, room, allowance)
        return await asyncio.wrap_future(job)

    async def require_fit(self, info: AdapterInfo, room: PoolRoom) -> None:
        def check() -> None:
            require_fit(self._store.load(info, self._base_weights), self._spec, room)

        await asyncio.to_thread(check)

    async def fingerprint_base(self, known: Fingerprint | None) -> Fingerprint:
        return await asyncio.to_thread(take_fingerprint, self._base_folder, self._spec, known)

    @cached_property
    def _store(self) -> AdapterStore:
        """Open the store on first use. That writes to it, which a refused server must not do."""
        return AdapterStore(self._store_location)

    def _add(self, source: str | Path, room: PoolRoom | None) -> AdapterInfo:
        with fetch(source) as folder:
            return self._store_folder(folder, partial(self._require_room, room=room))

    def _add_upload(
        self, upload: Upload, room: PoolRoom | None, allowance: Allowance | None
    ) -> AdapterInfo:
        with self._uploads.fetch(upload) as folder:

            def check(validated: ValidatedAdapter) -> None:
                upload.require_whole(folder)
                self._require_room(validated, room)
                if allowance:
                    archive = validated.tokenizer_archive or b""
                    num_bytes = len(validated.stored_bytes) + len(archive)
                    allowance.require(validated.info, num_bytes)

            return self._store_folder(folder, check)

    def _store_folder(self, folder: Path, check: Callable[[ValidatedAdapter], None]) -> AdapterInfo:
        return self._store.add(
            folder, self._base_weights, self._base_folder, self._ignored_settings, check
        )

    def _require_room(self, validated: ValidatedAdapter, room: PoolRoom | None) -> None:
        if room:
            require_fit(validated.adapter, self._spec, room)


def _lower_priority() -> None:
    """Lower the priority of the calling thread, which only Linux keeps for each thread."""
    if sys.platform == "linux":
        os.nice(_NICENESS)
