"""Holds the registry in the controller's memory, and decides when it is written."""

import asyncio
import logging
from collections import Counter
from typing import NamedTuple

from lora_serve.identity import AdapterName, Digest
from lora_serve.registry.entry import Entry, StoredTarget
from lora_serve.registry.records import Registry, RegistryFile
from lora_serve.registry.rollback import Model

logger = logging.getLogger(__name__)


class _Change(NamedTuple):
    """An operator's change to one name, on its way to the file."""

    entry: Entry
    stored: asyncio.Future[None]


class RegistryState:
    """Keeps the registry in memory and its file in step.

    An operator's change takes effect only once it is stored (`commit`). What can be redone, such as
    reading a folder, takes effect at once and is stored later (`remember` and `save`).
    """

    def __init__(self, file: RegistryFile, registry: Registry) -> None:
        self.registry = registry
        """Whoever changes it in place sets `is_saved` to False."""
        self.is_saved = True
        self._file = file
        self._pending: dict[AdapterName, _Change] = {}
        self._writing = asyncio.Lock()
        self._num_routes: Counter[Model] = Counter()
        """For each version of each name, how many routes of other names need it."""
        for name, route in registry.routes.items():
            self._num_routes.update(_versions_of_others(name, route))

    def routed_digests(self, entry: Entry) -> set[Digest]:
        """List the versions of a name that its route in `entry`, or any other route, needs."""
        own = {target.digest for target in entry.route if target.name == entry.name}
        return {
            digest
            for digest in entry.digests
            if digest in own or Model(entry.name, digest) in self._num_routes
        }

    def with_pending(self) -> Registry:
        """Return the registry as it will be once the changes on their way are stored."""
        return self.registry.with_entries(change.entry for change in self._pending.values())

    def remember(self, entry: Entry) -> None:
        self._put(entry)
        self.is_saved = False

    async def commit(self, entry: Entry) -> None:
        """Store a change to one name, and then apply it. If the write fails, nothing has changed.

        The caller holds the name's lock, and is not cancelled.
        Changes that arrive during a write share the next one, since GCS takes about one a second.
        """
        change = _Change(entry, asyncio.get_running_loop().create_future())
        self._pending[entry.name] = change
        async with self._writing:
            if not change.stored.done():
                await self._write_pending()
        await change.stored

    async def save(self) -> None:
        async with self._writing:
            if not self.is_saved:
                await self._write(self.registry.with_entries(()))

    async def repair(self) -> None:
        """Write the file again if it was damaged, or overwritten by an outgoing controller."""
        async with self._writing:
            if not await asyncio.to_thread(self._file.is_intact):
                await self._write(self.registry.with_entries(()))
                logger.warning(
                    "registry.json had changed under the controller, which wrote it again"
                )

    def _put(self, entry: Entry) -> None:
        for version in _versions_of_others(entry.name, self.registry.routes.get(entry.name, ())):
            self._num_routes[version] -= 1
            if not self._num_routes[version]:
                del self._num_routes[version]
        self._num_routes.update(_versions_of_others(entry.name, entry.route))
        self.registry.put(entry)

    async def _write_pending(self) -> None:
        """Store all pending changes in one write, and tell each one's caller how that went."""
        changes = dict(self._pending)
        try:
            await self._write(self.with_pending())
        except Exception as error:
            for change in changes.values():
                change.stored.set_exception(error)
        else:
            for change in changes.values():
                self._put(change.entry)
                change.stored.set_result(None)
        for name in changes:
            del self._pending[name]

    async def _write(self, registry: Registry) -> None:
        self.is_saved = True
        try:
            await asyncio.to_thread(self._file.write, registry)
        except BaseException:
            self.is_saved = False
            raise


def _versions_of_others(name: AdapterName, route: tuple[StoredTarget, ...]) -> list[Model]:
    """List the versions of other names that the route of `name` gives by digest."""
    others = (target for target in route if target.name != name)
    return [Model(target.name, target.digest) for target in others if target.digest]
