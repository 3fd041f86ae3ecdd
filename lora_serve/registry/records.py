"""Reads and writes `registry.json`. The fields of its models are the keys of that file."""

import asyncio
import hashlib
import json
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ValidationError, WrapSerializer

from lora_serve.adapters.storage.filesystem import Storage
from lora_serve.adapters.storage.stored_files import StoredFiles
from lora_serve.checkpoint.fingerprint import Fingerprint
from lora_serve.checkpoint.spec import ModelSpec
from lora_serve.errors import ConfigError
from lora_serve.identity import AdapterInfo, AdapterName, Digest
from lora_serve.registry.ownership import Ownership

FORMAT = 1
_REGISTRY_FILE = "registry.json"
_CHECKSUM_KEY = "checksum"

_STORED_INFO_KEYS = {
    "digest": "digest",
    "num_parameters": "parameters",
    "vocab_size": "vocab_size",
    "has_tokenizer": "has_tokenizer",
    "eos_token_ids": "end_tokens",
    "unsummable": "unsummable",
    "parts": "parts",
}
"""Each field of `AdapterInfo`, with its key in the file. The keys belong to the format."""


def _fields_from_stored(info: Any) -> Any:
    if not isinstance(info, dict):
        return info
    return {field: info[key] for field, key in _STORED_INFO_KEYS.items() if key in info}


def _stored_from_fields(info: AdapterInfo, dump: Any) -> dict[str, Any]:
    return {_STORED_INFO_KEYS[field]: value for field, value in dump(info).items()}


class Record(BaseModel, frozen=True):
    """What a name is bound to, and where that came from."""

    info: Annotated[
        AdapterInfo, BeforeValidator(_fields_from_stored), WrapSerializer(_stored_from_fields)
    ]
    source: str
    origin: Literal["loaded", "flag", "folder", "hub"]
    """By the load route, by --lora-modules, or by a first use."""
    pinned: bool = False
    fingerprint: str = ""
    """What a followed source was when it was read: a folder's file stamps, or a Hub commit."""

    @property
    def follows_folder(self) -> bool:
        """Whether changes to the folder of its name are served, as after a load from there."""
        return self.origin == "folder" or (self.origin == "loaded" and bool(self.fingerprint))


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


class _Header(BaseModel):
    """The one key that every format has."""

    format: int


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
        fields = registry.model_dump(mode="json")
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
            if found_format != FORMAT:
                raise ConfigError(
                    f"{self._path} has format {found_format}, and this version reads {FORMAT}"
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
        return registry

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


def _checksum(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
