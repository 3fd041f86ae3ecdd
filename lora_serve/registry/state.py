"""Holds the registry in the controller's memory, and decides when it is written."""

import asyncio
import logging
from typing import NamedTuple

from lora_serve.identity import AdapterName
from lora_serve.registry.entry import Entry
from lora_serve.registry.records import Registry, RegistryFile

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
        self._staged: dict[AdapterName, _Change] = {}
        self._writing = asyncio.Lock()

    def with_staged(self) -> Registry:
        """Return the registry as it will be once the changes on their way are stored."""
        return self.registry.with_entries(change.entry for change in self._staged.values())

    def remember(self, entry: Entry) -> None:
        self.registry.put(entry)
        self.is_saved = False

    async def commit(self, entry: Entry) -> None:
        """Store a change to one name, and then apply it. If the write fails, nothing has changed.

        Changes that arrive during a write share the next one, since GCS takes about one a second.
        """
        change = _Change(entry, asyncio.get_running_loop().create_future())
        self._staged[entry.name] = change
        async with self._writing:
            if not change.stored.done():
                await self._write_staged()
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

    async def _write_staged(self) -> None:
        """Store all staged changes in one write, and tell each one's caller how that went."""
        changes = dict(self._staged)
        try:
            await self._write(self.with_staged())
        except Exception as error:
            for change in changes.values():
                change.stored.set_exception(error)
        else:
            for change in changes.values():
                self.registry.put(change.entry)
                change.stored.set_result(None)
        for name in changes:
            del self._staged[name]

    async def _write(self, registry: Registry) -> None:
        self.is_saved = True
        try:
            await asyncio.to_thread(self._file.write, registry)
        except BaseException:
            self.is_saved = False
            raise
