"""Finds the adapter that a text means, where an ingress's table cannot. Routes play no part."""

import asyncio
from fnmatch import fnmatchcase

from lora_serve.adapters.names import unknown_model
from lora_serve.adapters.storage.fetch import kind_of
from lora_serve.adapters.storage.hub import HubSource
from lora_serve.adapters.versions import find_version, split_version
from lora_serve.config import ServerConfig
from lora_serve.errors import UnknownModelError
from lora_serve.identity import AdapterInfo, AdapterName, NamedAdapter
from lora_serve.registry.bindings import Bindings
from lora_serve.registry.records import Registry
from lora_serve.registry.sources.folders import AdapterFolders
from lora_serve.registry.sources.follower import Follower
from lora_serve.serving.tenants.tenant import ADMIN, Tenant


class Lookup:
    """Tries a text as a name, as a folder, as `NAME@DIGEST` and on the Hub, in that order."""

    def __init__(
        self,
        registry: Registry,
        bindings: Bindings,
        folders: AdapterFolders,
        follower: Follower,
        config: ServerConfig,
    ) -> None:
        self._registry = registry
        self._bindings = bindings
        self._folders = folders
        self._follower = follower
        self._config = config

    async def canonical_name(self, asked: str, tenant: Tenant = ADMIN) -> str:
        """Put the name in place of a folder's path or a URL, and keep a digest. Nothing is read."""
        if name := await self._name_of(asked, tenant):
            return name
        spelling, prefix = split_version(asked)
        if prefix and (name := await self._name_of(spelling, tenant)):
            return f"{name}@{prefix}"
        return asked

    async def resolve(self, asked: str) -> NamedAdapter:
        """Find what a request means by `asked`, and read it if this is its first use."""
        name = AdapterName(await self.canonical_name(asked))
        if info := self._bindings.ready(name):
            return NamedAdapter(name, info)
        version = self.find_version(name)
        if version and not await self._name_of(name):
            return NamedAdapter(split_version(name).name, version)
        async with self._bindings.lock(name):
            if info := await self.read_if_needed(name, asked):
                return NamedAdapter(name, info)
        if name in self._registry.histories and name not in self._registry.records:
            raise UnknownModelError(
                f"{asked!r} has no active version; ask for one as NAME@DIGEST, or route to it",
                "model",
            )
        raise unknown_model(asked, "model")

    def find_version(self, asked: str) -> AdapterInfo | None:
        """Return the version that `NAME@DIGEST` means, if that name's history has it."""
        versioned = split_version(asked)
        history = self._registry.histories.get(versioned.name, ())
        return find_version((version.info for version in history), versioned)

    async def read_if_needed(self, name: AdapterName, asked: str) -> AdapterInfo | None:
        """Return the active version of a name that was spelt as `asked`, once its source is read.

        The caller holds the name's lock.
        """
        if name in self._registry.records:
            if self._bindings.ready(name) is None:
                await self._follower.refresh(name)
        elif await asyncio.to_thread(self._folders.name_of, asked) == name:
            if name not in self._registry.tombstones:
                await self._follower.read(name, is_folder=True)
        elif self.is_allowed_repository(name):
            await self._follower.read(name, is_folder=False)
        return self._bindings.ready(name)

    async def is_served_folder(self, name: AdapterName) -> bool:
        is_unloaded = name in self._registry.tombstones
        return not is_unloaded and await asyncio.to_thread(self._folders.name_of, name) == name

    def is_allowed_repository(self, name: str) -> bool:
        """Whether a pattern of `allow_hub` matches the repository, or that folder of it."""
        source = HubSource.parse(name)
        if source is None or kind_of(name) != "hub":
            return False
        spellings = source.repository, name.partition("@")[0]
        return any(
            fnmatchcase(text, pattern) for text in spellings for pattern in self._config.allow_hub
        )

    async def _name_of(self, spelling: str, tenant: Tenant = ADMIN) -> AdapterName | None:
        """Return the name that a text is, or that it spells as a folder's path or as a URL."""
        if spelling in self._registry:
            return AdapterName(spelling)
        if "://" in spelling:  # a URL means the last of the tenant's names to come from it
            records = reversed(self._registry.records.items())
            loaded = (name for name, record in records if record.source == spelling)
            return next((name for name in loaded if self._bindings.is_visible(name, tenant)), None)
        return await asyncio.to_thread(self._folders.name_of, spelling)
