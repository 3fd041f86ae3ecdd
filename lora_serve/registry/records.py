"""Reads and writes `registry.json`. The fields of its models are the keys of that file."""

import asyncio
import hashlib
import json
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, Self

from pydantic import BaseModel, TypeAdapter, ValidationError

from lora_serve.adapters.storage.filesystem import Storage
from lora_serve.adapters.storage.stored_files import StoredFiles
from lora_serve.checkpoint.fingerprint import Fingerprint
from lora_serve.checkpoint.spec import ModelSpec
from lora_serve.errors import ConfigError
from lora_serve.identity import AdapterName, Digest
from lora_serve.registry.entry import Entry, Record, StoredTarget, StoredVersion
from lora_serve.registry.ownership import Ownership
from lora_serve.registry.rollback import Trail

FORMAT = 2
"""Format 1 had no histories and no routes. It is read, and written back as format 2."""
_REGISTRY_FILE = "registry.json"
_CHECKSUM_KEY = "checksum"


class Registry(BaseModel):
    """The contents of `registry.json`."""

    format: int = FORMAT
    model: str
    """The base model's family and shape, in words."""
    base: Fingerprint | None = None
    """A registry without one adopts that of the next model to open it."""
    run: str = ""
    """The deployment that last applied its --lora-modules."""
    flags: dict[AdapterName, Digest] = {}
    """What those flags held then."""
    records: dict[AdapterName, Record] = {}
    tombstones: set[AdapterName] = set()
    """Folders that were unloaded, and must not come back by themselves."""
    histories: dict[AdapterName, tuple[StoredVersion, ...]] = {}
    routes: dict[AdapterName, tuple[StoredTarget, ...]] = {}
    trails: dict[AdapterName, Trail] = {}

    def __contains__(self, name: str) -> bool:
        """Whether the name has a version or a route."""
        return name in self.histories or name in self.routes

    def entry(self, name: AdapterName) -> Entry:
        return Entry(
            name=name,
            record=self.records.get(name),
            history=self.histories.get(name, ()),
            route=self.routes.get(name, ()),
            is_tombstoned=name in self.tombstones,
            trail=self.trails.get(name, ()),
        )

    def put(self, entry: Entry) -> None:
        """Replace all that is held under a name."""
        _set_or_drop(self.records, entry.name, entry.record)
        _set_or_drop(self.histories, entry.name, entry.history)
        _set_or_drop(self.routes, entry.name, entry.route)
        _set_or_drop(self.trails, entry.name, entry.trail)
        if entry.is_tombstoned:
            self.tombstones.add(entry.name)
        else:
            self.tombstones.discard(entry.name)

    def with_entries(self, entries: Iterable[Entry]) -> Self:
        """Return a copy that has these entries."""
        by_name = ("records", "tombstones", "histories", "routes", "trails")
        registry = self.model_copy(update={key: getattr(self, key).copy() for key in by_name})
        for entry in entries:
            registry.put(entry)
        return registry


def _set_or_drop(values: dict[AdapterName, Any], name: AdapterName, value: object) -> None:
    if value:
        values[name] = value
    else:
        values.pop(name, None)


class _Header(BaseModel):
    """The one key that every format has."""

    format: int


class _Dumper:
    """Turns each name's immutable value into plain data, again only when it has been replaced.

    The whole file is written at each change, and converting it all would be most of that work.
    """

    def __init__(self, value_type: Any) -> None:
        self._adapter = TypeAdapter(value_type)
        self._values: Mapping[AdapterName, object] = {}
        self._dumped: dict[AdapterName, Any] = {}

    def dump(self, values: Mapping[AdapterName, object]) -> dict[AdapterName, Any]:
        dumped = {}
        for name, value in values.items():
            if self._values.get(name) is value:
                dumped[name] = self._dumped[name]
            else:
                dumped[name] = self._adapter.dump_python(value, mode="json")
        self._values = dict(values)
        self._dumped = dumped
        return dumped


def store_location(state_dir: str) -> str:
    return f"{state_dir.rstrip('/')}/adapters"


class RegistryFile:
    """A state directory's `registry.json`, with the lease that lets this controller write it."""

    def __init__(self, state_dir: str, spec: ModelSpec, app: str) -> None:
        self._storage = Storage(state_dir)
        self._path = f"{state_dir.rstrip('/')}/{_REGISTRY_FILE}"
        self._shape = (
            f"{spec.family}: {spec.num_layers} layers of {spec.hidden_size}, "
            f"{spec.vocab_size} tokens"
        )
        self._written = b""
        self._records = _Dumper(Record)
        self._histories = _Dumper(tuple[StoredVersion, ...])
        self.ownership = Ownership(self._storage, app)

    async def open(
        self, fingerprint_base: Callable[[Fingerprint | None], Awaitable[Fingerprint]]
    ) -> Registry:
        """Read the registry, and make this controller the owner of the state directory.

        A server that is refused leaves the directory, and its owner, as they were.
        """
        registry = await asyncio.to_thread(lambda: self._read() or self._start_empty())
        fingerprint = await fingerprint_base(registry.base)
        return await asyncio.to_thread(self._claim, registry, fingerprint)

    def write(self, registry: Registry) -> None:
        """Store the registry. If this returns, every later controller will read it."""
        fields = registry.model_dump(mode="json", exclude={"records", "histories"})
        fields["records"] = self._records.dump(registry.records)
        fields["histories"] = self._histories.dump(registry.histories)
        fields[_CHECKSUM_KEY] = _checksum(fields)
        data = json.dumps(fields, separators=(",", ":")).encode()
        self.ownership.require()
        self._storage.write(_REGISTRY_FILE, data)
        self.ownership.require()
        self._written = data

    def is_intact(self) -> bool:
        """Whether the file still holds what this controller last wrote."""
        return self._storage.read(_REGISTRY_FILE) == self._written

    def _claim(self, registry: Registry, fingerprint: Fingerprint) -> Registry:
        self._require_same_base(registry, fingerprint)
        self.ownership.claim()
        # Until the claim, the last controller may have stored more changes.
        registry = self._read() or registry
        self._require_same_base(registry, fingerprint)
        registry = registry.model_copy(update={"base": fingerprint})
        self.write(registry)
        return registry

    def _read(self) -> Registry | None:
        """Read and check the file. Returns None if there is none."""
        data = self._storage.read(_REGISTRY_FILE)
        if data is None:
            return None
        try:
            found_format = _Header.model_validate_json(data).format
            if not 1 <= found_format <= FORMAT:
                raise ConfigError(
                    f"{self._path} has format {found_format}, and this version reads 1 to {FORMAT}"
                )
            registry = Registry.model_validate_json(data)
        except ValidationError as error:
            raise self._damaged(error.errors()[0]["msg"]) from None
        if registry.model != self._shape:
            raise ConfigError(
                f"{self._path} belongs to another model ({registry.model}); "
                "use another state directory"
            )
        fields = json.loads(data)
        checksum = fields.pop(_CHECKSUM_KEY, None)
        if checksum not in (None, _checksum(fields)):
            raise self._damaged(
                f'it fails its checksum (after an edit by hand, remove "{_CHECKSUM_KEY}")'
            )
        _migrate(registry)
        self._require_routed_versions(registry)
        return registry

    def _require_routed_versions(self, registry: Registry) -> None:
        """Refuse a route to a version that an edit by hand has removed."""
        for name, route in registry.routes.items():
            for target in route:
                history = registry.entry(target.name).digests if target.name else []
                if target.digest and target.digest not in history:
                    raise self._damaged(f"the route {name!r} names a version that it does not hold")

    def _start_empty(self) -> Registry:
        """Make a new registry, but not for a store that has lost its own.

        Every copy in that store would be collected as garbage.
        """
        location = store_location(self._storage.location)
        if self.ownership.has_had_owner() and StoredFiles(location).digests():
            raise ConfigError(
                f"{self._path} is missing, but there are stored adapters beside it; "
                "restore it from a backup, or use another state directory"
            )
        return Registry(model=self._shape)

    def _require_same_base(self, registry: Registry, fingerprint: Fingerprint) -> None:
        difference = registry.base and fingerprint.difference_from(registry.base)
        if difference:
            raise ConfigError(
                f"{self._path} belongs to another model, of the same shape but with "
                f"{difference}; serve that model, or use another state directory and load the "
                "adapters again"
            )

    def _damaged(self, reason: str) -> ConfigError:
        return ConfigError(
            f"{self._path} is damaged: {reason}; restore it, or use another state directory"
        )


def _migrate(registry: Registry) -> None:
    """Bring a registry to the current format: each active version starts its name's history."""
    registry.format = FORMAT
    for name, record in registry.records.items():
        history = registry.histories.get(name, ())
        if all(version.info.digest != record.info.digest for version in history):
            active = StoredVersion(info=record.info, source=record.source)
            registry.histories[name] = (active, *history)


def _checksum(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
