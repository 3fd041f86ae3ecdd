"""Bounds what one tenant can add to the store and to the registry."""

import json
from dataclasses import dataclass
from typing import Self

from lora_serve.errors import ForbiddenError
from lora_serve.identity import AdapterInfo, AdapterName, Digest
from lora_serve.registry.records import Registry
from lora_serve.serving.tenants.tenant import Tenant

MAX_NAMES = 10_000
"""A route, or another name for a stored adapter, takes no bytes. So names have their own limit."""
MAX_NAME_BYTES = 256
"""As the registry spells a name, which it does again in each route to that name."""
MAX_METADATA_BYTES = 4 << 20
"""The registry and the table hold an adapter's metadata again under each name that has it."""


@dataclass(frozen=True, slots=True)
class Allowance:
    """What one push may add to the store and to the registry."""

    max_bytes: int
    used_bytes: int
    counted: frozenset[Digest]
    """The adapters that `used_bytes` covers. Pushing one of them adds nothing."""
    used_metadata_bytes: int
    listed: frozenset[Digest]
    """The adapters that were pushed to this name before, whose metadata is counted already."""

    @classmethod
    def of(cls, tenant: Tenant, name: AdapterName, registry: Registry) -> Self | None:
        """Add up a tenant's versions, for a push to `name`. Returns None if it has no limit."""
        if tenant.max_stored_bytes is None:
            return None
        versions = [
            version
            for history in registry.histories.values()
            for version in history
            if version.pushed_by == tenant.name
        ]
        sizes = {version.info.digest: version.num_bytes for version in versions}
        history = registry.entry(name).history
        return cls(
            max_bytes=tenant.max_stored_bytes,
            used_bytes=sum(sizes.values()),
            counted=frozenset(sizes),
            used_metadata_bytes=sum(version.num_metadata_bytes for version in versions),
            listed=frozenset(old.info.digest for old in history if old.pushed_by is not None),
        )

    def require(self, info: AdapterInfo, num_bytes: int) -> None:
        self._require_store_room(info.digest, num_bytes)
        self._require_registry_room(info.digest, metadata_bytes(info))

    def _require_registry_room(self, digest: Digest, num_bytes: int) -> None:
        if digest not in self.listed and self.used_metadata_bytes + num_bytes > MAX_METADATA_BYTES:
            raise ForbiddenError(
                f"the adapter's labels and end tokens take {num_bytes:,} bytes, and those of your "
                f"other versions take {self.used_metadata_bytes:,} of {MAX_METADATA_BYTES:,}; "
                "unload a name, or an old version as NAME@DIGEST"
            )

    def _require_store_room(self, digest: Digest, num_bytes: int) -> None:
        if digest not in self.counted and self.used_bytes + num_bytes > self.max_bytes:
            raise ForbiddenError(
                f"the adapter takes {num_bytes:,} bytes, and your other versions take "
                f"{self.used_bytes:,} of your max_stored_bytes of {self.max_bytes:,}; "
                "unload a name, or an old version as NAME@DIGEST"
            )


def metadata_bytes(info: AdapterInfo) -> int:
    """Measure, as the registry spells them, the parts of `info` whose size its files decide."""
    labels = info.classifier.labels if info.classifier else ()
    return len(json.dumps([*labels, *info.eos_token_ids], separators=(",", ":")))


def require_room_for_name(name: str, tenant: Tenant, registry: Registry) -> None:
    """Refuse a tenant a long new name, or one too many. Each slows every write of the registry."""
    if tenant.max_stored_bytes is None or name in registry:
        return
    if len(json.dumps(name)) - len('""') > MAX_NAME_BYTES:
        raise ForbiddenError(
            f"a tenant's name for an adapter may have {MAX_NAME_BYTES} characters, "
            "of which one outside ASCII takes 6 or 12"
        )
    names = registry.histories.keys() | registry.routes.keys()
    if len(names) >= MAX_NAMES and sum(map(tenant.matches, names)) >= MAX_NAMES:
        raise ForbiddenError(f"you have {MAX_NAMES:,} names, which is the most; unload some")
