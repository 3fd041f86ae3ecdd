"""Bounds what one tenant can add to the store and to the registry."""

from dataclasses import dataclass
from typing import Self

from lora_serve.errors import ForbiddenError
from lora_serve.identity import Digest
from lora_serve.registry.records import Registry
from lora_serve.serving.tenants.tenant import Tenant

MAX_NAMES = 10_000
"""A route, or another name for a stored adapter, takes no bytes. So names have their own limit."""


@dataclass(frozen=True, slots=True)
class Allowance:
    """What one push may add to the store."""

    max_bytes: int
    used_bytes: int
    counted: frozenset[Digest]
    """The adapters that `used_bytes` covers. Pushing one of them adds nothing."""

    @classmethod
    def of(cls, tenant: Tenant, registry: Registry) -> Self | None:
        """Add up a tenant's versions, each adapter once. Returns None if it has no limit."""
        if tenant.max_stored_bytes is None:
            return None
        sizes = {
            version.info.digest: version.num_bytes
            for history in registry.histories.values()
            for version in history
            if version.pushed_by == tenant.name
        }
        return cls(tenant.max_stored_bytes, sum(sizes.values()), frozenset(sizes))

    def require(self, digest: Digest, num_bytes: int) -> None:
        if digest not in self.counted and self.used_bytes + num_bytes > self.max_bytes:
            raise ForbiddenError(
                f"the adapter takes {num_bytes:,} bytes, and your other versions take "
                f"{self.used_bytes:,} of your max_stored_bytes of {self.max_bytes:,}; "
                "unload a name, or an old version as NAME@DIGEST"
            )


def require_room_for_name(name: str, tenant: Tenant, registry: Registry) -> None:
    """Refuse a new name to a tenant that has too many. Each slows every write of the registry."""
    if tenant.max_stored_bytes is None or name in registry:
        return
    names = registry.histories.keys() | registry.routes.keys()
    if len(names) >= MAX_NAMES and sum(map(tenant.matches, names)) >= MAX_NAMES:
        raise ForbiddenError(f"you have {MAX_NAMES:,} names, which is the most; unload some")
