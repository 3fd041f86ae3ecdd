"""Keeps names in step with the folders and Hub repositories that they were read from."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Set
from typing import NamedTuple

from cachetools import FIFOCache

from lora_serve.errors import AdapterError, LoraServeError
from lora_serve.identity import AdapterInfo, AdapterName, Digest
from lora_serve.registry.bindings import Bindings
from lora_serve.registry.change_log import Change, log_change
from lora_serve.registry.entry import Record
from lora_serve.registry.records import Registry
from lora_serve.registry.sources.folders import AdapterFolders, Scan
from lora_serve.registry.sources.ingest import AdapterIngest, UnreadableSourceError

logger = logging.getLogger(__name__)

REFUSAL_SECONDS = 30
"""How long requests for a refused source get the same answer, without another read."""
_MAX_REFUSALS = 4096
_MAX_REASON_LENGTH = 1000
_SCANS_TO_FORGET = 2
"""More than one, so that a folder that is being replaced by two renames keeps its pin."""


class _Refusal(NamedTuple):
    """Why a source was refused, while it had this fingerprint."""

    fingerprint: str
    reason: str
    expires: float


class Follower:
    """Reads a source on its first use, and again when it changes.

    A version stays in service until the next one has been read whole. The caller of `read` and
    `refresh` must hold the name's lock. The other methods take it themselves.
    """

    def __init__(
        self,
        registry: Registry,
        bindings: Bindings,
        folders: AdapterFolders,
        ingest: AdapterIngest,
        base_name: str,
    ) -> None:
        self._registry = registry
        self._records = registry.records
        self._bindings = bindings
        self._folders = folders
        self._ingest = ingest
        self._base_name = base_name
        self._refusals: FIFOCache[AdapterName, _Refusal] = FIFOCache(_MAX_REFUSALS)
        self._num_scans_removed: Counter[AdapterName] = Counter()
        self._is_away = False

    async def start(self) -> None:
        """Publish every name. A source that may have changed is read at first use, a pin's now."""
        unchecked = self._bindings.unchecked
        unchecked.update(name for name, record in self._records.items() if record.origin == "hub")
        unchecked.update(await self._scan_for_changes())
        for name in [name for name in unchecked if self._records[name].pinned]:
            await self.refresh(name)
        self._bindings.publish_all()

    async def follow_folders(self) -> None:
        """Publish the folders that have come and gone, and read again those that have changed."""
        changed = await self._scan_for_changes()
        for name, record in changed.items():
            if record.pinned or name not in self._bindings.unchecked:
                await self._lock_and_refresh(name, record)

    async def follow_hub(self, used: Set[Digest]) -> None:
        """Move the repositories that are in use to their latest commits."""
        for name, record in list(self._records.items()):
            if record.origin == "hub" and record.info.digest in used:
                await self._lock_and_refresh(name, record)

    async def read(self, name: AdapterName, *, is_folder: bool) -> AdapterInfo:
        """Read a source on its first use."""
        found = await asyncio.to_thread(self._folders.fingerprint, name) if is_folder else None
        fingerprint = found or ""
        refusal = self._refusals.get(name)
        if refusal and refusal.fingerprint == fingerprint and time.monotonic() < refusal.expires:
            raise AdapterError(refusal.reason)
        try:
            if is_folder:
                return await self._read_folder(name, fingerprint)
            return await self._read_repository(name)
        except AdapterError as error:
            # A client can make up any number of repositories' names, so those get no card.
            self._report_problem(name, error, has_card=is_folder)
            raise

    async def refresh(self, name: AdapterName) -> None:
        """Read a name's source again if it has changed. If that fails, the old version stays."""
        record = self._records[name]
        try:
            if record.origin == "hub":
                await self._read_repository(name)
            else:
                fingerprint = await asyncio.to_thread(self._folders.fingerprint, name)
                if fingerprint is None and name in self._bindings.missing:
                    return
                if fingerprint is not None and fingerprint != record.fingerprint:
                    await self._read_folder(name, fingerprint)
            self._bindings.problems.pop(name, None)
        except LoraServeError as error:
            self._report_problem(name, error, has_card=True)
        self._bindings.settle(name)

    async def _lock_and_refresh(self, name: AdapterName, record: Record) -> None:
        async with self._bindings.lock(name):
            if self._records.get(name) is record:
                await self.refresh(name)

    async def _scan_for_changes(self) -> dict[AdapterName, Record]:
        """Note which folders have come and gone, and return the records that need a refresh."""
        followed = {name: record for name, record in self._records.items() if record.follows_folder}
        refused = self._bindings.problems.keys() - self._records.keys()
        watched = {*followed, *refused, *self._registry.tombstones}
        scan = await asyncio.to_thread(self._folders.scan, watched)
        if scan is None and not self._is_away:
            logger.warning(
                "adapter_dir is unreadable or unmounted; what was read from it stays in service"
            )
        self._is_away = scan is None
        if scan is None:
            return {}

        folders = scan.names - {self._base_name}
        come_or_gone = folders ^ self._bindings.folders
        self._bindings.folders = folders
        # A record that was replaced during the scan is newer than what the scan saw.
        followed = {
            name: record for name, record in followed.items() if self._records.get(name) is record
        }
        self._note_absences(scan, followed)
        for name in refused - self._records.keys():
            if not self._was_refused(name, scan.fingerprints.get(name)):
                self._bindings.problems.pop(name, None)
        self._bindings.publish(come_or_gone | refused | self._bindings.missing)
        return {
            name: record
            for name, record in followed.items()
            if name in scan.fingerprints
            and self._needs_refresh(name, record, scan.fingerprints[name])
        }

    def _note_absences(self, scan: Scan, followed: dict[AdapterName, Record]) -> None:
        """Stop serving the folders that are missing, and forget those that were removed."""
        # An adapter that was loaded outlives its folder.
        folder_bound = {name for name, record in followed.items() if record.origin == "folder"}
        self._bindings.missing |= folder_bound - scan.fingerprints.keys()

        removed = scan.removed & (folder_bound | self._registry.tombstones)
        self._num_scans_removed = Counter(
            {name: self._num_scans_removed[name] + 1 for name in removed}
        )
        for name, num_scans in self._num_scans_removed.items():
            if num_scans >= _SCANS_TO_FORGET and not self._bindings.is_locked(name):
                if record := self._records.get(name):
                    log_change("removed", name, record.info.digest, source=record.source)
                self._bindings.forget_source(name)

    def _needs_refresh(self, name: AdapterName, record: Record, fingerprint: str) -> bool:
        has_changed = fingerprint != record.fingerprint
        is_news = has_changed and not self._was_refused(name, fingerprint)
        return is_news or name in self._bindings.missing

    def _was_refused(self, name: AdapterName, fingerprint: str | None) -> bool:
        refusal = self._refusals.get(name)
        return refusal is not None and refusal.fingerprint == fingerprint

    async def _read_folder(self, name: AdapterName, fingerprint: str) -> AdapterInfo:
        old = self._records.get(name)
        try:
            path = await asyncio.to_thread(self._folders.path, name)
            async with self._ingest.add(path) as info:
                record = Record(
                    info=info,
                    source=str(path),
                    origin=old.origin if old else "folder",
                    pinned=bool(old and old.pinned),
                    fingerprint=fingerprint,
                )
                return self._bind(name, record)
        except UnreadableSourceError:
            raise  # the same files may be readable in a moment
        except AdapterError as error:
            self._remember_refusal(name, fingerprint, error)
            raise

    async def _read_repository(self, name: AdapterName) -> AdapterInfo:
        old = self._records.get(name)
        try:
            commit = await self._ingest.hub_commit(name)
            if old and old.fingerprint == commit:
                return old.info
            async with self._ingest.add(name) as info:
                pinned = bool(old and old.pinned)
                record = Record(
                    info=info, source=name, origin="hub", pinned=pinned, fingerprint=commit
                )
                return self._bind(name, record)
        except AdapterError as error:
            self._remember_refusal(name, "", error)
            raise

    def _bind(self, name: AdapterName, record: Record) -> AdapterInfo:
        self._refusals.pop(name, None)
        self._bindings.problems.pop(name, None)
        old = self._registry.entry(name)
        self._bindings.remember(old.with_active(record, keeps_route=True))
        if record.info.digest != old.active_digest:
            change: Change = "changed" if old.record else "read"
            note = "its route still decides what is served" if old.route else None
            log_change(change, name, record.info.digest, source=record.source, note=note)
        return record.info

    def _report_problem(self, name: AdapterName, error: LoraServeError, *, has_card: bool) -> None:
        """Show on the name's card why its source was refused, and log each new reason once."""
        reason = str(error).encode(errors="replace").decode()[:_MAX_REASON_LENGTH]
        if self._bindings.problems.get(name) == reason:
            return
        record = self._records.get(name)
        if record:
            note = "this version stays in service"
            log_change("stale", name, record.info.digest, reason=reason, note=note)
        else:
            log_change("refused", name, None, reason=reason)
        if has_card:
            self._bindings.problems[name] = reason
            self._bindings.publish([name])

    def _remember_refusal(self, name: AdapterName, fingerprint: str, error: AdapterError) -> None:
        self._refusals[name] = _Refusal(fingerprint, str(error), time.monotonic() + REFUSAL_SECONDS)
