"""The rules by which names are bound, replaced and unbound."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from weakref import WeakValueDictionary

from lora_serve.adapters.sources import kind_of
from lora_serve.config import ServerConfig
from lora_serve.errors import ConfigError, ConflictError, LoraServeError, RequestError, UnknownModelError
from lora_serve.identity import AdapterInfo, AdapterName
from lora_serve.registry.folders import AdapterFolders
from lora_serve.registry.records import Record, RegistryFile
from lora_serve.registry.shelf import Shelf

logger = logging.getLogger(__name__)

Publish = Callable[[Mapping[AdapterName, AdapterInfo | None], Iterable[AdapterName]], None]
"""Takes names that are now bound, with None for a folder not read yet, and names that are gone."""


class Names:
    """An operator's change is stored before it is published. A first use, which can be redone, later."""

    def __init__(
        self,
        config: ServerConfig,
        file: RegistryFile,
        shelf: Shelf,
        publish: Publish,
        pins_fit: Callable[[list[AdapterInfo]], bool],
    ) -> None:
        self._config, self._file, self._shelf = config, file, shelf
        self._publish, self._pins_fit = publish, pins_fit
        self._folders = AdapterFolders(config.adapter_dir)
        self._registry = file.found
        self._records = self._registry.records
        self._listed: set[AdapterName] = set()
        self._unreadable: dict[AdapterName, str] = {}
        self._is_saved = True
        self._saving = asyncio.Lock()
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    @property
    def pinned(self) -> dict[AdapterName, AdapterInfo]:
        return {name: record.info for name, record in self._records.items() if record.pinned}

    async def start(self, run: str) -> None:
        """`run` stays the same when the controller restarts, and then the registry is left as it was."""
        if self._registry.run != run:
            await self._apply_settings()
            self._registry.run, self._is_saved = run, False
        self._publish({name: record.info for name, record in self._records.items()}, ())
        await self._list_folders()
        await self.save()

    async def resolve(self, asked: str) -> AdapterInfo:
        """What a request means by `asked`, read now if this is its first use."""
        if record := self._records.get(AdapterName(asked)):
            return record.info
        folder = await asyncio.to_thread(self._folders.name_of, asked)
        name = folder or AdapterName(asked)
        async with self._turn(name):
            if record := self._records.get(name):
                return record.info
            if folder and name not in self._registry.tombstones:
                return await self._read_folder(name)
            if not folder and self._is_allowed_repository(name):
                async with self._shelf.add(name) as info:
                    return self._remember(name, Record(info=info, source=name, origin="hub"))
        if "://" in asked and (loaded := [r.info for r in self._records.values() if r.source == asked]):
            return loaded[-1]
        raise UnknownModelError(f"no model or adapter is named {asked!r}", "model")

    async def load(self, name: AdapterName, path: str, *, replace: bool, pinned: bool | None) -> AdapterInfo:
        if name == self._config.base_name:
            raise ConflictError(f"{name!r} is the base model's name", "lora_name")
        source = self._folders.path(path) if kind_of(path, self._folders.root) == "folder" else path
        async with self._turn(name), self._shelf.add(source) as info:
            old = self._records.get(name)
            if not replace and await self._would_replace(name, info, source):
                raise ConflictError(
                    f"{name!r} is another adapter; set load_inplace to replace it", "lora_name"
                )
            pinned = bool(old and old.pinned) if pinned is None else pinned
            await self._commit(name, Record(info=info, source=str(source), origin="loaded", pinned=pinned))
        return info

    async def unload(self, name: AdapterName) -> None:
        async with self._turn(name):
            if name not in self._records and not await self._is_served_folder(name):
                raise UnknownModelError(f"no adapter is named {name!r}", "lora_name")
            await self._commit(name, None)

    async def pin(self, name: AdapterName, pinned: bool) -> None:
        async with self._turn(name):
            if name not in self._records and await self._is_served_folder(name):
                await self._read_folder(name)
            if name not in self._records:
                raise UnknownModelError(f"no adapter is named {name!r}", "lora_name")
            await self._commit(name, self._records[name].model_copy(update={"pinned": pinned}))

    async def rescan(self) -> None:
        """Follow --adapter-dir. A folder that does not read whole leaves its last version in service."""
        await self._list_folders()
        read = {name: record for name, record in self._records.items() if record.origin == "folder"}
        now = await asyncio.to_thread(lambda: {name: self._folders.fingerprint(name) for name in read})
        for name, record in read.items():
            if now[name] is not None and now[name] in (record.fingerprint, self._unreadable.get(name)):
                continue
            async with self._turn(name):
                if self._records.get(name) is record:
                    await self._refresh(name, now[name])

    async def save(self) -> None:
        async with self._saving:
            if not self._is_saved:
                await self._write(dict(self._records), set(self._registry.tombstones))

    async def _apply_settings(self) -> None:
        flags, applied = self._config.lora_modules, self._registry.flags
        for name, record in list(self._records.items()):
            is_gone = {
                "flag": name not in flags,
                "hub": not self._is_allowed_repository(name),
                "folder": self._folders.fingerprint(name) != record.fingerprint and not record.pinned,
            }
            if is_gone.get(record.origin):
                del self._records[name]
        self._registry.flags = {}
        for name, path in ((AdapterName(name), path) for name, path in flags.items()):
            try:
                async with self._shelf.add(path) as info:
                    self._registry.flags[name] = info.digest
            except LoraServeError as error:
                raise ConfigError(f"lora_modules: {name}: {error}") from None
            # A load made at run time outlasts a flag that has not changed since.
            if (old := self._records.get(name)) is None or applied.get(name) != info.digest:
                pinned = bool(old and old.pinned)
                self._records[name] = Record(info=info, source=path, origin="flag", pinned=pinned)

    async def _list_folders(self) -> None:
        folders = await asyncio.to_thread(self._folders.names) - {self._config.base_name}
        if buried := {name for name in self._registry.tombstones if self._folders.fingerprint(name) is None}:
            self._registry.tombstones -= buried
            self._is_saved = False
        unread = folders - self._records.keys() - self._registry.tombstones
        self._publish(dict.fromkeys(unread - self._listed), self._listed - folders - self._records.keys())
        self._listed = unread

    async def _refresh(self, name: AdapterName, fingerprint: str | None) -> None:
        self._unreadable.pop(name, None)
        if fingerprint is None:
            del self._records[name]
            self._is_saved = False
            return self._publish({}, [name])
        try:
            await self._read_folder(name)
        except LoraServeError as error:
            self._unreadable[name] = fingerprint
            logger.warning("%r changed, but its earlier version stays in service: %s", name, error)

    async def _read_folder(self, name: AdapterName) -> AdapterInfo:
        path, seen = await asyncio.to_thread(
            lambda: (self._folders.path(name), self._folders.fingerprint(name))
        )
        pinned = name in self._records and self._records[name].pinned
        async with self._shelf.add(path) as info:
            record = Record(
                info=info, source=str(path), origin="folder", pinned=pinned, fingerprint=seen or ""
            )
            return self._remember(name, record)

    def _remember(self, name: AdapterName, record: Record) -> AdapterInfo:
        self._records[name], self._is_saved = record, False
        self._publish({name: record.info}, ())
        return record.info

    async def _commit(self, name: AdapterName, record: Record | None) -> None:
        """If the write fails, nothing has changed."""
        async with self._saving:
            if record and record.pinned:
                self._require_room_to_pin(name, record.info)
            buried = {name} if record is None and self._folders.name_of(name) == name else set()
            others = {other: kept for other, kept in self._records.items() if other != name}
            tombstones = self._registry.tombstones - {name} | buried
            await self._write(others | ({name: record} if record else {}), tombstones)
            self._registry.tombstones = tombstones
            self._listed.discard(name)
            if record:
                self._records[name] = record
                self._publish({name: record.info}, ())
            else:
                self._records.pop(name, None)
                self._publish({}, [name])

    def _require_room_to_pin(self, name: AdapterName, info: AdapterInfo) -> None:
        if not self._pins_fit(list((self.pinned | {name: info}).values())):
            raise RequestError("pinned adapters may take only half of a replica's adapter budget", "pinned")

    async def _write(self, records: dict[AdapterName, Record], tombstones: set[AdapterName]) -> None:
        registry = self._registry.model_copy(update={"records": records, "tombstones": tombstones})
        self._is_saved = True
        try:
            await asyncio.to_thread(self._file.write, registry)
        except BaseException:
            self._is_saved = False
            raise

    async def _would_replace(self, name: AdapterName, info: AdapterInfo, source: str | Path) -> bool:
        if old := self._records.get(name):
            return old.info.digest != info.digest
        return await self._is_served_folder(name) and self._folders.path(name) != source

    async def _is_served_folder(self, name: AdapterName) -> bool:
        is_unloaded = name in self._registry.tombstones
        return not is_unloaded and await asyncio.to_thread(self._folders.name_of, name) == name

    def _is_allowed_repository(self, name: str) -> bool:
        repository = name.partition("@")[0]
        matches = any(fnmatchcase(repository, pattern) for pattern in self._config.allow_hub)
        return matches and kind_of(name) == "hub"

    @asynccontextmanager
    async def _turn(self, name: str) -> AsyncIterator[None]:
        """Changes to one name happen in the order they were asked for."""
        async with self._turns.setdefault(name, asyncio.Lock()):
            yield
