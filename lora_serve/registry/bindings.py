"""Derives what each name means to a request from the registry's records and their sources."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

from lora_serve.identity import AdapterInfo, AdapterName
from lora_serve.registry.records import Registry

Publish = Callable[[Mapping[AdapterName, AdapterInfo | None], Iterable[AdapterName]], None]
"""Takes names that are now bound, with None for a source not read yet, and names that are gone."""


class Bindings:
    """Derives the table's names from the registry and the folders, and publishes what changes."""

    def __init__(self, registry: Registry, publish: Publish) -> None:
        self.folders: set[AdapterName] = set()
        """The subfolders that were last listed."""
        self.missing: set[AdapterName] = set()
        """Names whose folders are gone. They are not served, but keep their records and pins."""
        self.unchecked: set[AdapterName] = set()
        """Names whose sources may have changed since they were read. A request finds out."""
        self._registry = registry
        self._publish = publish
        self._published: dict[AdapterName, AdapterInfo | None] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def ready(self, name: AdapterName) -> AdapterInfo | None:
        """Return the adapter that a name means, if nothing has to be read first."""
        record = self._registry.records.get(name)
        is_ready = name not in self.missing and name not in self.unchecked
        return record.info if record and is_ready else None

    def settle(self, name: AdapterName) -> None:
        """Publish a name whose record is now up to date, or gone."""
        self.missing.discard(name)
        self.unchecked.discard(name)
        self._publish_changes([name])

    def publish_all(self) -> None:
        self._publish_changes({*self._published, *self._registry.records, *self.folders})

    @asynccontextmanager
    async def lock(self, name: str) -> AsyncIterator[None]:
        """Hold a name, so that changes to it happen in the order that they were asked for."""
        async with self._locks.setdefault(name, asyncio.Lock()):
            yield

    def _publish_changes(self, names: Iterable[AdapterName]) -> None:
        """Publish those of `names` whose meaning differs from what was last published."""
        bound: dict[AdapterName, AdapterInfo | None] = {}
        unbound = []
        for name in names:
            if self._is_listed(name):
                info = self.ready(name)
                if name not in self._published or self._published[name] != info:
                    self._published[name] = info
                    bound[name] = info
            elif name in self._published:
                del self._published[name]
                unbound.append(name)
        if bound or unbound:
            self._publish(bound, unbound)

    def _is_listed(self, name: AdapterName) -> bool:
        if name in self._registry.records:
            return name not in self.missing
        return name in self.folders and name not in self._registry.tombstones
