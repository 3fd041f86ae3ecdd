"""Replaces damaged copies in the store from the sources that they were read from."""

import logging
import time
from contextlib import suppress

from lora_serve.errors import LoraServeError
from lora_serve.identity import Digest
from lora_serve.registry.bindings import Bindings
from lora_serve.registry.records import Registry
from lora_serve.registry.sources.follower import REFUSAL_SECONDS
from lora_serve.registry.sources.ingest import AdapterIngest

logger = logging.getLogger(__name__)


class Repairs:
    """Stores an adapter again, once for all the requests that found its copy damaged together."""

    def __init__(self, registry: Registry, bindings: Bindings, ingest: AdapterIngest) -> None:
        self._registry = registry
        self._bindings = bindings
        self._ingest = ingest
        self._next_repairs: dict[Digest, float] = {}

    async def repair(self, digest: Digest) -> None:
        """Replace an adapter's damaged copy, if one of its sources still holds that adapter."""
        async with self._bindings.lock(digest):
            now = time.monotonic()
            self._next_repairs = {
                other: due for other, due in self._next_repairs.items() if due > now
            }
            if digest in self._next_repairs:
                return
            is_repaired = False
            for source in self._sources_of(digest):
                is_repaired = is_repaired or await self._store_again(source, digest)
            if is_repaired:
                logger.warning(
                    "the stored copy of %.12s was damaged, and was read from its source", digest
                )
            else:
                logger.error(
                    "the stored copy of %.12s is damaged, and no source still holds it; "
                    "load or push it again",
                    digest,
                )
            self._next_repairs[digest] = time.monotonic() + (1 if is_repaired else REFUSAL_SECONDS)

    def _sources_of(self, digest: Digest) -> set[str]:
        versions = (version for history in self._registry.histories.values() for version in history)
        return {old.source for old in versions if old.info.digest == digest and old.source}

    async def _store_again(self, source: str, digest: Digest) -> bool:
        """Store what `source` holds now, and return whether that is the adapter `digest`."""
        with suppress(LoraServeError):
            async with self._ingest.add(source) as info:
                return info.digest == digest
        return False
