"""The rules by which names are bound, replaced and unbound."""

import asyncio
import logging
import time
import unicodedata
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path

from lora_serve.adapters.storage.fetch import kind_of
from lora_serve.adapters.storage.hub import HubSource
from lora_serve.config import ServerConfig
from lora_serve.errors import (
    ConfigError,
    ConflictError,
    LoraServeError,
    RequestError,
    UnavailableError,
    UnknownModelError,
)
from lora_serve.identity import AdapterInfo, AdapterName, Digest, NamedAdapter
from lora_serve.registry.bindings import Bindings, Publish
from lora_serve.registry.folders import AdapterFolders
from lora_serve.registry.follower import REFUSAL_SECONDS, Follower
from lora_serve.registry.ingest import AdapterIngest
from lora_serve.registry.records import Record
from lora_serve.registry.state import RegistryState

logger = logging.getLogger(__name__)


class AdapterRegistry:
    """Answers what requests, operators and the server's settings ask of the registry."""

    def __init__(
        self,
        config: ServerConfig,
        state: RegistryState,
        ingest: AdapterIngest,
        publish: Publish,
        pins_fit: Callable[[list[AdapterInfo]], bool],
    ) -> None:
        self.state = state
        self._config = config
        self._ingest = ingest
        self._pins_fit = pins_fit
        self._registry = self.state.registry
        self._records = self._registry.records
        self._folders = AdapterFolders(config.adapter_dir)
        self._bindings = Bindings(self._registry, publish)
        self.follower = Follower(state, self._bindings, self._folders, ingest, config.base_name)
        self._flags_to_check: dict[AdapterName, AdapterInfo] = {}
        self._next_repairs: dict[Digest, float] = {}

    @property
    def pinned(self) -> dict[AdapterName, AdapterInfo]:
        return {name: record.info for name, record in self._records.items() if record.pinned}

    @property
    def digests(self) -> set[Digest]:
        """The stored copies that some name needs, whether or not it is served at the moment."""
        return {record.info.digest for record in self._records.values()}

    async def start(self, run: str) -> None:
        """Apply the server's settings, and publish every name.

        `run` stays the same when the controller restarts, and then the settings are not applied.
        """
        if self._registry.run != run:
            await self._apply_settings()
            self._registry.run = run
            self.state.is_saved = False
        await self.follower.start()
        for name in self._bindings.folders & self._records.keys():
            self._warn_if_detached(name)
        await self.state.save()

    async def require_flags_fit(self) -> None:
        """Check the adapters of `lora_modules`, which were read before the pool was known."""
        for name, info in self._flags_to_check.items():
            try:
                await self._ingest.require_fit(info)
            except LoraServeError as error:
                raise ConfigError(f"lora_modules: {name}: {error}") from None
        self._flags_to_check = {}

    async def resolve(self, asked: str) -> NamedAdapter:
        """Find what a request means by `asked`, and read it if this is its first use."""
        name = AdapterName(asked)
        if info := self._bindings.ready(name):
            return NamedAdapter(name, info)
        folder = None
        if name not in self._records:
            folder = await asyncio.to_thread(self._folders.name_of, asked)
        name = folder or name
        async with self._bindings.lock(name):
            if name in self._records:
                await self._bring_up_to_date(name)
            elif folder and name not in self._registry.tombstones:
                await self.follower.read(name, is_folder=True)
            elif not folder and self._is_allowed_repository(name):
                await self.follower.read(name, is_folder=False)
            if info := self._bindings.ready(name):
                return NamedAdapter(name, info)
        if "://" in asked:  # a URL means the adapter that was last loaded from it
            for name, record in reversed(self._records.items()):
                if record.source == asked:
                    return NamedAdapter(name, record.info)
        raise UnknownModelError(f"no model or adapter is named {asked!r}", "model")

    async def load(
        self, name: AdapterName, path: str, *, replace: bool, pinned: bool | None
    ) -> AdapterInfo:
        """Validate an adapter and bind `name` to it. `pinned=None` keeps the name's pin."""
        self._require_usable(name)
        source = await asyncio.to_thread(self._locate, path)
        async with self._bindings.lock(name):
            fingerprint = await asyncio.to_thread(self._fingerprint_if_own_folder, name, source)
            is_own_folder = bool(fingerprint)
            async with self._ingest.add(source) as info:
                if not replace and await self._would_replace(name, info, is_own_folder):
                    raise ConflictError(
                        f"{name!r} is another adapter; set load_inplace to replace it", "lora_name"
                    )
                if pinned is None:
                    pinned = name in self.pinned
                record = Record(
                    info=info,
                    source=str(source),
                    origin="loaded",
                    pinned=pinned,
                    fingerprint=fingerprint,
                )
                await self._commit(name, record)
        self._warn_if_detached(name)
        return info

    async def unload(self, name: AdapterName) -> None:
        """Unbind a name. A folder's name gets a tombstone, so that no rescan brings it back."""
        async with self._bindings.lock(name):
            record = self._records.get(name)
            # The last listing counts too, for a folder whose storage is away.
            was_listed = name in self._bindings.folders and name not in self._registry.tombstones
            is_folder = was_listed or await self._is_served_folder(name)
            if record is None and not is_folder:
                raise UnknownModelError(f"no adapter is named {name!r}", "lora_name")
            is_tombstoned = is_folder or bool(record and record.origin == "folder")
            await self.state.commit(name, None, is_tombstoned=is_tombstoned)
            self._bindings.settle(name)

    async def pin(self, name: AdapterName, pinned: bool) -> None:
        """Set or clear a name's pin. A folder that has not been read yet is read first."""
        async with self._bindings.lock(name):
            if name in self._records:
                await self._bring_up_to_date(name)
            elif await self._is_served_folder(name):
                await self.follower.read(name, is_folder=True)
            if self._bindings.ready(name) is None:
                raise UnknownModelError(f"no adapter is named {name!r}", "lora_name")
            await self._commit(name, self._records[name].model_copy(update={"pinned": pinned}))

    async def repair(self, digest: Digest) -> None:
        """Replace an adapter's damaged copy, if one of its sources still holds that adapter."""
        async with self._bindings.lock(digest):
            now = time.monotonic()
            self._next_repairs = {
                other: due for other, due in self._next_repairs.items() if due > now
            }
            if digest in self._next_repairs:
                return
            records = self._records.values()
            sources = {record.source for record in records if record.info.digest == digest}
            is_repaired = False
            for source in sources:
                is_repaired = is_repaired or await self._store_again(source, digest)
            if is_repaired:
                logger.warning(
                    "the stored copy of %.12s was damaged, and was read from its source", digest
                )
            else:
                logger.error(
                    "the stored copy of %.12s is damaged, and its source has changed", digest
                )
            # The requests that failed together share one repair.
            self._next_repairs[digest] = time.monotonic() + (1 if is_repaired else REFUSAL_SECONDS)

    async def _store_again(self, source: str, digest: Digest) -> bool:
        """Store what `source` holds now, and return whether that is the adapter `digest`."""
        try:
            async with self._ingest.add(source) as info:
                return info.digest == digest
        except LoraServeError:
            return False

    async def _apply_settings(self) -> None:
        """Load `lora_modules`, and drop the names that came from settings which are gone."""
        flags = self._config.lora_modules
        for name, record in list(self._records.items()):
            is_dropped_flag = record.origin == "flag" and name not in flags
            is_disallowed = record.origin == "hub" and not self._is_allowed_repository(name)
            if is_dropped_flag or is_disallowed:
                del self._records[name]
        digests = {}
        for name in map(AdapterName, flags):
            try:
                digests[name] = await self._apply_flag(name, flags[name])
            except LoraServeError as error:
                raise ConfigError(f"lora_modules: {name}: {error}") from None
        self._registry.flags = digests

    async def _apply_flag(self, name: AdapterName, path: str) -> Digest:
        """Bind one name of `lora_modules`, and return the digest of what its path holds."""
        self._require_usable(name)
        old = self._records.get(name)
        applied = self._registry.flags.get(name)
        try:
            async with self._ingest.add(path) as info:
                self._flags_to_check[name] = info
        except UnavailableError as error:
            if old is None or applied is None:
                raise
            if old.origin == "flag" and old.source != path:
                raise
            logger.warning(
                "%r cannot be checked, but its stored version is served: %r", name, str(error)
            )
            return applied
        # A load made at run time outlasts a flag that has not changed since.
        if old is None or applied != info.digest:
            self._records[name] = Record(
                info=info, source=path, origin="flag", pinned=name in self.pinned
            )
        return info.digest

    async def _bring_up_to_date(self, name: AdapterName) -> None:
        if self._bindings.ready(name) is None:
            await self.follower.refresh(name)

    async def _commit(self, name: AdapterName, record: Record) -> None:
        """Store an operator's change and publish it, unless its pin has no room."""
        if record.pinned:
            records = self.state.records_with_staged() | {name: record}
            served = (records.keys() - self._bindings.missing) | {name}
            pins = [records[other].info for other in served if records[other].pinned]
            if not self._pins_fit(pins):
                raise RequestError(
                    "pinned adapters may take only half of a replica's adapter budget", "pinned"
                )
        await self.state.commit(name, record)
        self._bindings.settle(name)

    def _require_usable(self, name: AdapterName) -> None:
        if name == self._config.base_name:
            raise ConflictError(f"{name!r} is the base model's name", "lora_name")
        categories = set(map(unicodedata.category, name))
        if "Cc" in categories:
            raise RequestError(f"the name {name!r} holds a control character", "lora_name")
        if "Cs" in categories:  # a lone surrogate, which no table could carry
            raise RequestError(f"the name {name!r} is not valid Unicode text", "lora_name")

    def _locate(self, path: str) -> str | Path:
        return self._folders.path(path) if kind_of(path, self._folders.root) == "folder" else path

    def _fingerprint_if_own_folder(self, name: AdapterName, source: str | Path) -> str:
        """Fingerprint `source` if it is the folder of this name, which is then still followed."""
        if self._folders.name_of(name) == name and self._folders.is_at(name, source):
            return self._folders.fingerprint(name) or ""
        return ""

    def _warn_if_detached(self, name: AdapterName) -> None:
        record = self._records.get(name)
        if record and name in self._bindings.folders and not record.follows_folder:
            logger.warning(
                "%r was loaded from %r and does not follow the folder of its name; "
                "load that folder to do so",
                name,
                record.source,
            )

    async def _would_replace(
        self, name: AdapterName, info: AdapterInfo, is_own_folder: bool
    ) -> bool:
        """Whether binding `name` to `info` would change what the name means."""
        if ready := self._bindings.ready(name):
            return ready.digest != info.digest
        if name in self._bindings.unchecked and not is_own_folder:
            return self._records[name].info.digest != info.digest
        return not is_own_folder and await self._is_served_folder(name)

    async def _is_served_folder(self, name: AdapterName) -> bool:
        is_unloaded = name in self._registry.tombstones
        return not is_unloaded and await asyncio.to_thread(self._folders.name_of, name) == name

    def _is_allowed_repository(self, name: str) -> bool:
        """Whether a pattern of `allow_hub` matches the repository, or that folder of it."""
        source = HubSource.parse(name)
        if source is None or kind_of(name) != "hub":
            return False
        spellings = source.repository, name.partition("@")[0]
        return any(
            fnmatchcase(text, pattern) for text in spellings for pattern in self._config.allow_hub
        )
