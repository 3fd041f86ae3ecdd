"""The rules by which names are bound, replaced, routed and unbound."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

from lora_serve.adapters.names import require_loadable, require_plain, unknown_adapter
from lora_serve.adapters.storage.fetch import kind_of
from lora_serve.adapters.versions import split_version
from lora_serve.config import ServerConfig
from lora_serve.errors import ConflictError, RequestError
from lora_serve.identity import AdapterInfo, AdapterName, Digest, NamedAdapter
from lora_serve.registry.bindings import Bindings, Publish
from lora_serve.registry.change_log import log_change
from lora_serve.registry.entry import Entry, Record, StoredVersion
from lora_serve.registry.lookup import Lookup
from lora_serve.registry.routes import RouteEditor
from lora_serve.registry.sources.flags import Flags
from lora_serve.registry.sources.folders import AdapterFolders
from lora_serve.registry.sources.follower import Follower
from lora_serve.registry.sources.ingest import AdapterIngest
from lora_serve.registry.sources.quota import Allowance, metadata_bytes, require_room_for_name
from lora_serve.registry.sources.repairs import Repairs
from lora_serve.registry.sources.uploads import Upload
from lora_serve.registry.state import RegistryState
from lora_serve.serving.service import WeightedModel
from lora_serve.serving.tenants.tenant import ADMIN, Tenant

logger = logging.getLogger(__name__)

_ANY_NEW_ADAPTER = AdapterInfo(Digest(""), num_parameters=0, vocab_size=0)


class Pin(NamedTuple):
    """An operator's pin of one name."""

    active: AdapterInfo
    """It was found to fit when it was pinned."""
    served: tuple[AdapterInfo, ...]


class AdapterRegistry:
    """Answers what requests, operators and the server's settings ask of the registry.

    The ingress has checked a `tenant`'s patterns. A name's route is checked here, under its lock.
    """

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
        bindings = Bindings(state, publish, config.keep_versions)
        self._bindings = bindings
        self.flags = Flags(self._registry, bindings, ingest, config.base_name)
        self.follower = Follower(self._registry, bindings, self._folders, ingest, config.base_name)
        self._lookup = Lookup(self._registry, bindings, self._folders, self.follower, config)
        self._routes = RouteEditor(self._registry, bindings, self._lookup, config.base_name)
        self._repairs = Repairs(self._registry, bindings, ingest)
        self._push_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    @property
    def pinned(self) -> dict[AdapterName, AdapterInfo]:
        return {name: record.info for name, record in self._records.items() if record.pinned}

    @property
    def pins(self) -> list[Pin]:
        """What each pinned name serves, which for a routed name is its targets."""
        pins = []
        for name, active in self.pinned.items():
            route = self._registry.routes.get(name)
            served = map(self._routes.adapter_of, route) if route else [active]
            pins.append(Pin(active, tuple(filter(None, served))))
        return pins

    @property
    def digests(self) -> set[Digest]:
        """The stored copies that some name needs, whether or not it is served at the moment."""
        histories = self._registry.histories.values()
        return {version.info.digest for history in histories for version in history}

    async def start(self, run: str) -> None:
        """Apply the server's settings, and publish every name.

        `run` stays the same when the controller restarts, and then the settings are not applied.
        """
        if self._registry.run != run:
            for name, record in list(self._records.items()):
                if record.origin == "hub" and not self._lookup.is_allowed_repository(name):
                    log_change("removed", name, record.info.digest, source=record.source)
                    self._bindings.forget_source(name)
            await self.flags.apply(self._config.lora_modules)
            self._registry.run = run
            self.state.is_saved = False
        self._bindings.trim(self._registry.histories)  # `keep_versions` may be lower now
        await self.follower.start()
        for name in self._bindings.folders & self._records.keys():
            self._warn_if_detached(name)
        await self.state.save()

    def trim_histories(self) -> None:
        """Drop the versions whose routes were removed while their own names were changing."""
        self._bindings.trim()

    async def canonical_name(self, asked: str, tenant: Tenant) -> str:
        return await self._lookup.canonical_name(asked, tenant)

    async def resolve(self, asked: str) -> NamedAdapter:
        return await self._lookup.resolve(asked)

    async def load(
        self, name: AdapterName, path: str, *, replace: bool, pinned: bool | None
    ) -> AdapterInfo:
        """Validate an adapter and bind `name` to it. `pinned=None` keeps the name's pin."""
        require_loadable(name, self._config.base_name)
        source = await asyncio.to_thread(self._locate, path)
        async with self._bindings.lock(name):
            fingerprint = await asyncio.to_thread(self._fingerprint_if_own_folder, name, source)
            is_own_folder = bool(fingerprint)
            async with self._ingest.add(source) as info:
                if not replace and await self._would_replace(name, info, is_own_folder):
                    raise ConflictError(
                        f"{name!r} is another adapter; set load_inplace to replace it", "lora_name"
                    )
                record = Record(
                    info=info,
                    source=str(source),
                    origin="loaded",
                    pinned=self._is_pinned(name) if pinned is None else pinned,
                    fingerprint=fingerprint,
                )
                await self._commit(
                    self._registry.entry(name).with_active(record, keeps_route=False)
                )
        log_change("loaded", name, info.digest, source=str(source))
        self._warn_if_detached(name)
        return info

    async def push(
        self, name: AdapterName, upload: Upload, *, activate: bool, tenant: Tenant = ADMIN
    ) -> AdapterInfo:
        """Validate an upload, add it to the name's history, and with `activate` serve it.

        A tenant's pushes take turns, so they neither pass its quota together nor hog the validator.
        """
        require_plain(name, self._config.base_name)
        if not activate and not self._config.keep_versions:
            raise RequestError("no version can be staged while --keep-versions is 0", "activate")
        turn = self._push_locks.setdefault(tenant.name, asyncio.Lock())
        async with turn, self._bindings.lock(name):
            self._bindings.require_visible(name, tenant)
            require_room_for_name(name, tenant, self._registry)
            # The versions that this push will drop from the history do not count.
            placeholder = StoredVersion(info=_ANY_NEW_ADAPTER)
            outcome = self._bindings.trimmed(self._with_pushed(name, placeholder, activate))
            allowance = Allowance.of(tenant, name, self._registry.with_entries([outcome]))
            async with self._ingest.add_upload(upload, allowance) as info:
                version = StoredVersion(
                    info=info,
                    pushed_by=tenant.name,
                    num_bytes=await self._ingest.size_of(info.digest),
                    num_metadata_bytes=metadata_bytes(info),
                )
                await self._commit(self._with_pushed(name, version, activate))
        log_change("pushed" if activate else "staged", name, info.digest, tenant=tenant.name)
        self._warn_if_detached(name)
        return info

    async def route(
        self, name: AdapterName, targets: Sequence[WeightedModel], tenant: Tenant = ADMIN
    ) -> list[WeightedModel]:
        """Send a name's requests to `targets`, or without any, remove its route.

        Returns the targets with their whole digests.
        """
        if not targets:
            await self._routes.remove(name, tenant)
            return []
        if name not in self._registry or split_version(name).prefix:
            require_plain(name, self._config.base_name)
        require_room_for_name(name, tenant, self._registry)
        return await self._routes.set(name, targets, tenant)

    async def unload(self, name: AdapterName, tenant: Tenant = ADMIN) -> None:
        """Drop a name with its history and its route, or as `NAME@DIGEST`, one old version.

        A folder's name gets a tombstone, so that no rescan brings it back.
        """
        async with self._bindings.lock(name):
            self._bindings.require_visible(name, tenant)
            entry = self._registry.entry(name)
            # The last listing counts too, for a folder whose storage is away.
            was_listed = name in self._bindings.folders and not entry.is_tombstoned
            is_folder = was_listed or await self._lookup.is_served_folder(name)
            if name in self._registry or is_folder:
                self._routes.require_unused(name, None, tenant)
                was_folder = bool(entry.record and entry.record.origin == "folder")
                is_tombstoned = is_folder or was_folder or entry.is_tombstoned
                await self._bindings.commit(Entry(name, is_tombstoned=is_tombstoned))
                log_change("unloaded", name, entry.active_digest, tenant=tenant.name)
                return
        await self._drop_version(name, tenant)

    async def pin(self, name: AdapterName, pinned: bool) -> None:
        """Set or clear a name's pin. A folder that has not been read yet is read first."""
        async with self._bindings.lock(name):
            if name in self._records or await self._lookup.is_served_folder(name):
                await self._lookup.read_if_needed(name, name)
            if self._bindings.ready(name) is None:
                if name in self._registry.routes:
                    raise RequestError(f"{name!r} is only a route; pin its targets", "lora_name")
                raise unknown_adapter(name)
            record = self._records[name].model_copy(update={"pinned": pinned})
            await self._commit(replace(self._registry.entry(name), record=record))
        log_change("pinned" if pinned else "unpinned", name, record.info.digest)

    async def repair(self, digest: Digest) -> None:
        await self._repairs.repair(digest)

    def _with_pushed(self, name: AdapterName, version: StoredVersion, activate: bool) -> Entry:
        entry = self._registry.entry(name).with_staged(version)
        if not activate:
            return entry
        record = Record(info=version.info, source="", origin="pushed", pinned=self._is_pinned(name))
        return entry.with_active(record, keeps_route=False)

    async def _drop_version(self, asked: AdapterName, tenant: Tenant) -> None:
        name = split_version(asked).name
        async with self._bindings.lock(name):
            is_visible = self._bindings.is_visible(name, tenant)
            info = self._lookup.find_version(asked) if is_visible else None
            if info is None:
                raise unknown_adapter(asked)
            entry = self._registry.entry(name)
            if info.digest == entry.active_digest:
                raise ConflictError(f"{asked!r} is the active version of its name", "lora_name")
            self._routes.require_unused(name, info.digest, tenant)
            await self._bindings.commit(entry.without_version(info.digest))
        log_change("unloaded", name, info.digest, tenant=tenant.name, note="only this version")

    async def _commit(self, entry: Entry) -> None:
        """Store an operator's change and publish it, unless its pin has no room."""
        is_new_record = entry.record is not self._records.get(entry.name)
        if is_new_record and entry.record and entry.record.pinned:
            records = self.state.with_pending().records | {entry.name: entry.record}
            served = (records.keys() - self._bindings.missing) | {entry.name}
            pins = [records[other].info for other in served if records[other].pinned]
            if not self._pins_fit(pins):
                raise RequestError(
                    "pinned adapters may take only half of a replica's adapter budget", "pinned"
                )
        await self._bindings.commit(entry)

    def _is_pinned(self, name: AdapterName) -> bool:
        return name in self._records and self._records[name].pinned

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
                "%r was %s and does not follow the folder of its name; load that folder to do so",
                name,
                f"loaded from {record.source!r}" if record.source else "pushed",
            )

    async def _would_replace(
        self, name: AdapterName, info: AdapterInfo, is_own_folder: bool
    ) -> bool:
        """Whether binding `name` to `info` would change what the name means."""
        if name in self._registry.routes:
            return True
        if ready := self._bindings.ready(name):
            return ready.digest != info.digest
        if name in self._bindings.unchecked and not is_own_folder:
            return self._records[name].info.digest != info.digest
        return not is_own_folder and await self._lookup.is_served_folder(name)
