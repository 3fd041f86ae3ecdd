"""Applies changes to names, and publishes what each name then means to a request."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from weakref import WeakValueDictionary

from lora_serve.adapters.names import unknown_adapter
from lora_serve.adapters.versions import AdapterVersion, Binding, Target
from lora_serve.identity import AdapterInfo, AdapterName
from lora_serve.registry.entry import Entry, StoredTarget
from lora_serve.registry.state import RegistryState
from lora_serve.serving.model_names import is_visible
from lora_serve.serving.tenants.tenant import Tenant

Publish = Callable[[Mapping[AdapterName, Binding], Iterable[AdapterName]], None]
"""Takes the names whose bindings are new, and the names that are gone."""

_UNREAD = Binding()


class Bindings:
    """Derives the table's names from the registry and the folders, and publishes what changes.

    Whoever changes a name holds its lock, or has seen that nobody does and awaits nothing.
    """

    def __init__(self, state: RegistryState, publish: Publish, num_kept_versions: int) -> None:
        self.folders: set[AdapterName] = set()
        """The adapters' folders that were last listed."""
        self.missing: set[AdapterName] = set()
        """Names whose folders are gone. They are not served, but keep their records and pins."""
        self.unchecked: set[AdapterName] = set()
        """Names whose sources may have changed since they were read. A request finds out."""
        self.problems: dict[AdapterName, str] = {}
        """Why a name's source, as it is now, was refused."""
        self._state = state
        self._registry = state.registry
        self._publish = publish
        self._num_kept_versions = num_kept_versions
        self._published: dict[AdapterName, Binding] = {}
        self._untrimmed: set[AdapterName] = set()
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def ready(self, name: AdapterName) -> AdapterInfo | None:
        """Return a name's active version, if nothing has to be read first."""
        record = self._registry.records.get(name)
        is_ready = name not in self.missing and name not in self.unchecked
        return record.info if record and is_ready else None

    def is_visible(self, name: AdapterName, tenant: Tenant) -> bool:
        return is_visible(name, self._published.get(name, _UNREAD), tenant)

    def require_visible(self, name: AdapterName, tenant: Tenant) -> None:
        """Refuse a change to a name that does not exist for a tenant. The caller holds its lock."""
        if not self.is_visible(name, tenant):
            raise unknown_adapter(name)

    @asynccontextmanager
    async def lock(self, *names: str) -> AsyncIterator[None]:
        """Hold some names, so that changes to each happen in the order that they were asked for."""
        async with AsyncExitStack() as held:
            for name in sorted(set(names)):  # one order for all, so that none deadlock
                await held.enter_async_context(self._locks.setdefault(name, asyncio.Lock()))
            yield

    def is_locked(self, name: AdapterName) -> bool:
        lock = self._locks.get(name)
        return lock is not None and lock.locked()

    async def commit(self, entry: Entry) -> None:
        """Store an operator's change, and then publish it."""
        old = self._registry.entry(entry.name)
        await self._state.commit(self.trimmed(entry))
        if entry.record is old.record:
            self.publish([entry.name])
        else:
            if _source_of(entry) != _source_of(old):
                self.problems.pop(entry.name, None)
            self.settle(entry.name)
        self.trim(target.name for target in old.route if target.name)

    def remember(self, entry: Entry) -> None:
        """Publish what was read from a source. It can be read again, so it is stored later."""
        self._state.remember(self.trimmed(entry))
        self.settle(entry.name)

    def forget_source(self, name: AdapterName) -> None:
        """Drop what a name had from a folder, a repository or a flag that is gone."""
        entry = self._registry.entry(name)
        self.problems.pop(name, None)
        self.remember(entry.without_source(self._state.routed_digests(entry)))

    def trimmed(self, entry: Entry) -> Entry:
        """Return an entry without the versions that are too old to keep."""
        return entry.trimmed(self._num_kept_versions, self._state.routed_digests(entry))

    def trim(self, names: Iterable[AdapterName] = ()) -> None:
        """Drop the old versions that only a route had kept.

        A name that is changing is left for the next call.
        """
        due = self._untrimmed.union(names)
        self._untrimmed = set(filter(self.is_locked, due))
        for name in due - self._untrimmed:
            entry = self._registry.entry(name)
            trimmed = self.trimmed(entry)
            if len(trimmed.history) < len(entry.history):
                self._state.remember(trimmed)
                self.publish([name])

    def settle(self, name: AdapterName) -> None:
        """Publish a name whose record is now up to date, or gone."""
        self.missing.discard(name)
        self.unchecked.discard(name)
        self.publish([name])

    def publish_all(self) -> None:
        self.publish(
            {*self._published, *self._registry.histories, *self._registry.routes, *self.folders}
        )

    def publish(self, names: Iterable[AdapterName]) -> None:
        """Publish those of `names` whose meaning differs from what was last published."""
        bound = {}
        unbound = []
        for name in names:
            binding = self._binding(name)
            if binding == self._published.get(name):
                continue
            if binding is None:
                del self._published[name]
                unbound.append(name)
            else:
                self._published[name] = binding
                bound[name] = binding
        if bound or unbound:
            self._publish(bound, unbound)

    def _binding(self, name: AdapterName) -> Binding | None:
        """Describe a name to the ingresses, or return None if it is not listed."""
        has_source = self._has_source(name)
        problem = self.problems.get(name)
        if name not in self._registry:
            if not has_source:
                return None
            return Binding(problem=problem) if problem else _UNREAD
        entry = self._registry.entry(name)
        if name in self.missing and not entry.route:
            return None
        return Binding(
            active=self.ready(name),
            versions=tuple(AdapterVersion(old.info, old.created) for old in entry.history),
            targets=tuple(map(self._target, entry.route)),
            previous=_previous(entry),
            has_source=has_source,
            problem=problem,
        )

    def _has_source(self, name: AdapterName) -> bool:
        if name in self._registry.records:
            return name not in self.missing
        return name in self.folders and name not in self._registry.tombstones

    def _target(self, target: StoredTarget) -> Target:
        if target.name is None or target.digest is None:
            return Target(target.name, None, target.weight)
        version = self._registry.entry(target.name).version(target.digest)
        assert version, "a version that a route names is never dropped"
        return Target(target.name, version.info, target.weight)


def _previous(entry: Entry) -> str | None:
    """Spell where a rollback would go, as `Binding.previous` has it."""
    if not entry.trail:
        return None
    name, digest = entry.trail[0]
    is_active = name == entry.name and digest == entry.active_digest
    return f"{name}@{digest}" if digest and not is_active else name or ""


def _source_of(entry: Entry) -> tuple[str, str] | None:
    return (entry.record.source, entry.record.fingerprint) if entry.record else None
