"""Binds the names of `lora_modules`, once for each start of the server."""

import logging
from collections.abc import Mapping

from lora_serve.adapters.names import require_loadable
from lora_serve.errors import ConfigError, LoraServeError, OutageError, UnavailableError, is_outage
from lora_serve.identity import AdapterInfo, AdapterName, Digest
from lora_serve.registry.bindings import Bindings
from lora_serve.registry.change_log import log_change
from lora_serve.registry.entry import Record
from lora_serve.registry.records import Registry
from lora_serve.registry.sources.ingest import AdapterIngest

logger = logging.getLogger(__name__)


def flag_error(name: str, error: LoraServeError) -> ConfigError:
    """Make the error that stops a start, for an adapter of `lora_modules` that failed to load."""
    kind = OutageError if is_outage(error) else ConfigError
    return kind(f"lora_modules: {name}: {error}")


class Flags:
    """Applies `lora_modules`. A change made at run time outlasts a flag that is as it was."""

    def __init__(
        self, registry: Registry, bindings: Bindings, ingest: AdapterIngest, base_name: str
    ) -> None:
        self._registry = registry
        self._bindings = bindings
        self._ingest = ingest
        self._base_name = base_name
        self._to_check: dict[AdapterName, AdapterInfo] = {}

    async def apply(self, flags: Mapping[str, str]) -> None:
        """Load the flags' adapters, and drop the names of flags that are gone."""
        for name, record in list(self._registry.records.items()):
            if record.origin == "flag" and name not in flags:
                log_change("removed", name, record.info.digest, source=record.source)
                self._bindings.forget_source(name)
        digests = {}
        for name in map(AdapterName, flags):
            try:
                digests[name] = await self._apply_flag(name, flags[name])
            except LoraServeError as error:
                raise flag_error(name, error) from None
        self._registry.flags = digests

    async def require_fit(self) -> None:
        """Check the flags' adapters, which were read before the pool was known."""
        for name, info in self._to_check.items():
            try:
                await self._ingest.require_fit(info)
            except LoraServeError as error:
                raise flag_error(name, error) from None
        self._to_check = {}

    async def _apply_flag(self, name: AdapterName, path: str) -> Digest:
        """Bind one name, and return the digest of what its path holds."""
        require_loadable(name, self._base_name)
        entry = self._registry.entry(name)
        old = entry.record
        applied = self._registry.flags.get(name)
        try:
            async with self._ingest.add(path) as info:
                self._to_check[name] = info
        except UnavailableError as error:
            if old is None or applied is None:
                raise
            if old.origin == "flag" and old.source != path:
                raise
            logger.warning(
                "%r cannot be checked, but its stored version is served: %r", name, str(error)
            )
            return applied
        is_unchanged = applied == info.digest
        if old is None or not is_unchanged:
            pinned = bool(old and old.pinned)
            record = Record(info=info, source=path, origin="flag", pinned=pinned)
            self._bindings.remember(entry.with_active(record, keeps_route=is_unchanged))
            log_change("loaded", name, info.digest, source=path)
        return info.digest
