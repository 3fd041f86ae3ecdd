"""Sets and removes routes, and keeps their targets from being unloaded."""

from collections.abc import Sequence
from contextlib import suppress

from lora_serve.adapters.names import unknown_adapter
from lora_serve.adapters.versions import split_version
from lora_serve.errors import AdapterError, ConflictError, RequestError, UnknownModelError
from lora_serve.identity import AdapterInfo, AdapterName, Digest
from lora_serve.registry.bindings import Bindings
from lora_serve.registry.change_log import log_change
from lora_serve.registry.entry import StoredTarget
from lora_serve.registry.lookup import Lookup
from lora_serve.registry.records import Registry
from lora_serve.serving.service import WeightedModel
from lora_serve.serving.tenants.tenant import Tenant


class RouteEditor:
    """Changes a route while it holds the locks of its targets too, so that none goes meanwhile."""

    def __init__(
        self, registry: Registry, bindings: Bindings, lookup: Lookup, base_name: str
    ) -> None:
        self._registry = registry
        self._bindings = bindings
        self._lookup = lookup
        self._base_name = base_name

    async def set(
        self, name: AdapterName, targets: Sequence[WeightedModel], tenant: Tenant
    ) -> list[WeightedModel]:
        """Send a name's requests to `targets`, and return those with their whole digests."""
        route = tuple([await self._resolve(target) for target in targets])
        if len({(target.name, target.digest) for target in route}) < len(route):
            raise RequestError("targets names one model twice", "targets")
        async with self._bindings.lock(name, *(target.name for target in route if target.name)):
            self._bindings.require_visible(name, tenant)
            await self._read_own_folder(name)
            for target, asked in zip(route, targets, strict=True):
                if target.name and self.adapter_of(target) is None:
                    raise UnknownModelError(f"{asked.model!r} has just been unloaded", "targets")
            await self._bindings.commit(self._registry.entry(name).with_route(route))
            self._log(name, route, tenant)
        return [WeightedModel(self._spell(kept.name, kept.digest), kept.weight) for kept in route]

    async def remove(self, name: AdapterName, tenant: Tenant) -> None:
        """Remove a name's route, if it has one."""
        async with self._bindings.lock(name):
            self._bindings.require_visible(name, tenant)
            entry = self._registry.entry(name)
            if entry.route:
                await self._bindings.commit(entry.with_route(()))
                log_change("unrouted", name, entry.active_digest, tenant=tenant.name)
            elif name not in self._registry and not await self._lookup.is_served_folder(name):
                raise unknown_adapter(name)

    def require_unused(self, name: AdapterName, digest: Digest | None, tenant: Tenant) -> None:
        """Refuse to drop a version, or with None a whole name, that a route would miss."""

        def is_needed_by(route: Sequence[StoredTarget]) -> bool:
            own = [target for target in route if target.name == name]
            return any(target.digest == digest for target in own) if digest else bool(own)

        users = [other for other, route in self._registry.routes.items() if is_needed_by(route)]
        if digest is None and name in users:  # a name's own route goes with it
            users.remove(name)
        if users:
            shown = next((user for user in users if self._bindings.is_visible(user, tenant)), None)
            route = f"the route {shown!r}" if shown else "a route that only the operator can change"
            raise ConflictError(f"{name!r} cannot be unloaded: it is in {route}", "lora_name")

    def adapter_of(self, target: StoredTarget) -> AdapterInfo | None:
        """Return the version that a target means now, or None for the base or one that is gone."""
        if target.name is None:
            return None
        entry = self._registry.entry(target.name)
        version = entry.version(target.digest or entry.active_digest)
        return version.info if version else None

    async def _read_own_folder(self, name: AdapterName) -> None:
        """Read the unread folder that a first route is about to hide, for a rollback to find."""
        entry = self._registry.entry(name)
        if not entry.traffic and await self._lookup.is_served_folder(name):
            with suppress(AdapterError):  # a route is a way around a broken folder
                await self._lookup.read_if_needed(name, name)

    async def _resolve(self, asked: WeightedModel) -> StoredTarget:
        """Find a target by its canonical name, and read it if this is its first use."""
        model, weight = asked
        if model == self._base_name:
            return StoredTarget(name=None, weight=weight)
        try:
            name, info = await self._lookup.resolve(model)
        except UnknownModelError as error:
            if model in self._registry.routes and model not in self._registry.histories:
                raise RequestError(
                    f"{model!r} is only a route, and a target is resolved without routes", "targets"
                ) from None
            raise UnknownModelError(str(error), "targets") from None
        is_version = name != model and bool(split_version(model).prefix)
        return StoredTarget(name=name, digest=info.digest if is_version else None, weight=weight)

    def _log(self, name: AdapterName, route: Sequence[StoredTarget], tenant: Tenant) -> None:
        """Log a new route, with the version that each target means now."""
        digests = [info.digest if info else None for info in map(self.adapter_of, route)]
        targets = [
            f"{self._spell(target.name, digest)}={target.weight:g}"
            for target, digest in zip(route, digests, strict=True)
        ]
        only_digest = digests[0] if len(route) == 1 else None
        log_change("routed", name, only_digest, targets=targets, tenant=tenant.name)

    def _spell(self, name: AdapterName | None, digest: Digest | None) -> str:
        return f"{name}@{digest}" if digest else name or self._base_name
