"""Holds the registry in the controller's memory, and decides when it is written."""

import asyncio
import logging
from collections.abc import Mapping
from typing import NamedTuple

from lora_serve.identity import AdapterName
from lora_serve.registry.records import Record, Registry, RegistryFile

logger = logging.getLogger(__name__)


class _Change(NamedTuple):
    """An operator's change to one name, on its way to the file."""

    record: Record | None
    is_tombstoned: bool
    stored: asyncio.Future[None]


class RegistryState:
    """Keeps the registry in memory and its file in step.

    An operator's change takes effect only once it is stored (`commit`). What can be redone, such as
    reading a folder, takes effect at once and is stored later (`remember`, `forget` and `save`).
    """

    def __init__(self, file: RegistryFile, registry: Registry) -> None:
        self.registry = registry
        """Whoever changes it in place sets `is_saved` to False."""
        self.is_saved = True
        self._file = file
        self._staged: dict[AdapterName, _Change] = {}
        self._writing = asyncio.Lock()

    def records_with_staged(self) -> dict[AdapterName, Record]:
        """Return the records as they will be once the changes on their way are stored."""
        return self._copy_with(self._staged).records

    def remember(self, name: AdapterName, record: Record) -> None:
        self.registry.records[name] = record
        self.is_saved = False

    def forget(self, name: AdapterName) -> None:
        self.registry.records.pop(name, None)
        self.registry.tombstones.discard(name)
        self.is_saved = False

    async def commit(
        self, name: AdapterName, record: Record | None, *, is_tombstoned: bool = False
    ) -> None:
        """Store a change to one name, and then apply it. If the write fails, nothing has changed.

        Changes that arrive during a write share the next one, since GCS takes about one a second.
        """
        change = _Change(record, is_tombstoned, asyncio.get_running_loop().create_future())
        self._staged[name] = change
        async with self._writing:
            if not change.stored.done():
                await self._write_staged()
        await change.stored

    async def save(self) -> None:
        async with self._writing:
            if not self.is_saved:
                await self._write(self._copy_with({}))

    async def repair(self) -> None:
        """Write the file again if it was damaged, or overwritten by an outgoing controller."""
        async with self._writing:
            if not await asyncio.to_thread(self._file.is_intact):
                await self._write(self._copy_with({}))
                logger.warning(
                    "registry.json had changed under the controller, which wrote it again"
                )

    async def _write_staged(self) -> None:
        """Store all staged changes in one write, and tell each one's caller how that went."""
        changes = dict(self._staged)
        try:
            await self._write(self._copy_with(changes))
        except Exception as error:
            for change in changes.values():
                change.stored.set_exception(error)
        else:
            _apply(self.registry, changes)
            for change in changes.values():
                change.stored.set_result(None)
        for name in changes:
            del self._staged[name]

    def _copy_with(self, changes: Mapping[AdapterName, _Change]) -> Registry:
        """Copy the registry, and apply `changes` to the copy."""
        copies = {
            "records": dict(self.registry.records),
            "tombstones": set(self.registry.tombstones),
        }
        registry = self.registry.model_copy(update=copies)
        _apply(registry, changes)
        return registry

    async def _write(self, registry: Registry) -> None:
        self.is_saved = True
        try:
            await asyncio.to_thread(self._file.write, registry)
        except BaseException:
            self.is_saved = False
            raise


def _apply(registry: Registry, changes: Mapping[AdapterName, _Change]) -> None:
    for name, change in changes.items():
        if change.record:
            registry.records[name] = change.record
        else:
            registry.records.pop(name, None)
        if change.is_tombstoned:
            registry.tombstones.add(name)
        else:
            registry.tombstones.discard(name)
