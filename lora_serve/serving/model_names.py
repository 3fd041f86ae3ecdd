"""Which names exist for a tenant, and which version a request for one of them gets."""

from typing import NamedTuple

from lora_serve.adapters.names import unknown_model
from lora_serve.adapters.versions import Binding, choose_target, find_version, split_version
from lora_serve.identity import AdapterInfo, AdapterName
from lora_serve.serving.service import Service
from lora_serve.serving.tenants.tenant import Tenant


class ChosenModel(NamedTuple):
    """What answers one request."""

    name: str
    """The name that was asked for, in its canonical spelling and without a digest."""
    adapter: AdapterInfo | None
    """None for the base model."""


class ModelNames:
    """Resolves names by the ingress's table, and asks the controller only where that cannot tell.

    A name that a tenant may not use gets the answer of one that does not exist, by the same steps.
    """

    def __init__(self, service: Service, base_name: str) -> None:
        self._service = service
        self._base_name = base_name

    async def choose(self, asked: str, tenant: Tenant, user: str) -> ChosenModel:
        """Return what `asked` means now. A `user` that is not empty fixes a route's choice."""
        if not asked or asked == self._base_name:
            return ChosenModel(self._base_name, None)
        name = AdapterName(await self.canonical(asked, tenant, "model"))
        bindings = self._service.bindings()
        binding = bindings.get(name)

        if binding is None:
            versioned = split_version(name)
            history = bindings.get(versioned.name, Binding()).versions
            if info := find_version((version.info for version in history), versioned):
                return ChosenModel(versioned.name, info)
        elif binding.targets:
            target = choose_target(name, binding.targets, user)
            if target.name is None or target.version:
                return ChosenModel(name, target.version)
            return ChosenModel(name, (await self._active(target.name, tenant)).adapter)
        elif binding.active:
            return ChosenModel(name, binding.active)
        return await self._active(asked, tenant)

    async def canonical(self, asked: str, tenant: Tenant, param: str) -> str:
        """Return the canonical spelling of a name that the tenant may use. Nothing is read."""
        name = asked
        is_known = may_use(tenant, asked) and self._is_in_table(asked)
        # Where ".." leads would tell a tenant whether another's name is a link.
        may_be_looked_up = tenant.sees_every_name or ".." not in asked.split("/")
        if "/" in asked and may_be_looked_up and not is_known:  # a folder's path, or a URL
            name = await self._service.canonical_name(asked, tenant)
        binding = self._service.bindings().get(AdapterName(name), Binding())
        if not is_visible(name, binding, tenant):
            raise unknown_model(asked, param)
        return name

    async def _active(self, asked: str, tenant: Tenant) -> ChosenModel:
        """Return a name's active version, whatever its route, and read it at its first use."""
        binding = self._service.bindings().get(AdapterName(asked))
        if binding and binding.active:
            return ChosenModel(asked, binding.active)
        name, info = await self._service.resolve(asked)
        if not may_use(tenant, name):  # a link has been moved since the name was checked
            raise unknown_model(asked, "model")
        return ChosenModel(name, info)

    def _is_in_table(self, asked: str) -> bool:
        bindings = self._service.bindings()
        return asked in bindings or split_version(asked).name in bindings


def may_use(tenant: Tenant, name: str) -> bool:
    """Whether a canonical name, with or without a digest, fits the tenant's patterns."""
    return tenant.matches(split_version(name).name)


def is_visible(name: str, binding: Binding, tenant: Tenant) -> bool:
    """Whether a name exists for a tenant. A route does only if all of its targets do."""
    targets = (target.name for target in binding.targets if target.name)
    return may_use(tenant, name) and all(may_use(tenant, target) for target in targets)
