"""The registry as it is stored."""

from typing import Literal

from pydantic import BaseModel, ValidationError

from lora_serve.adapters.storage import Storage
from lora_serve.checkpoint.spec import ModelSpec
from lora_serve.errors import ConfigError, UnavailableError
from lora_serve.identity import AdapterInfo, AdapterName, Digest

FORMAT = 1
_REGISTRY, _EPOCH = "registry.json", "epoch"


class Record(BaseModel, frozen=True):
    info: AdapterInfo
    source: str
    origin: Literal["loaded", "flag", "folder", "hub"]
    """By the load route, by --lora-modules, or by a first use."""
    pinned: bool = False
    fingerprint: str = ""
    """Of a folder's files, when they were read."""


class Registry(BaseModel):
    format: int = FORMAT
    model: str
    run: str = ""
    """The deployment that last applied its --lora-modules."""
    flags: dict[AdapterName, Digest] = {}
    """What those flags held then."""
    records: dict[AdapterName, Record] = {}
    tombstones: set[AdapterName] = set()
    """Folders that were unloaded, and must not come back by themselves."""


class _Header(BaseModel):
    format: int


def store_location(state_dir: str) -> str:
    return f"{state_dir.rstrip('/')}/adapters"


def holds_registry(state_dir: str) -> bool:
    return Storage(state_dir).read(_EPOCH) is not None


class RegistryFile:
    """Opening it starts a new epoch, after which earlier controllers can no longer write."""

    def __init__(self, state_dir: str, spec: ModelSpec) -> None:
        self._storage = Storage(state_dir)
        model = f"{spec.family}: {spec.layers} layers of {spec.hidden_size}, {spec.vocab_size} tokens"
        self.found = self._read(model)
        self.epoch = self._stored_epoch() + 1
        self._storage.write(_EPOCH, str(self.epoch).encode())

    def require_ownership(self) -> None:
        if self._stored_epoch() != self.epoch:
            raise UnavailableError("a newer controller has taken over the state directory")

    def write(self, registry: Registry) -> None:
        self.require_ownership()
        self._storage.write(_REGISTRY, registry.model_dump_json().encode())

    def _stored_epoch(self) -> int:
        return int(self._storage.read(_EPOCH) or 0)

    def _read(self, model: str) -> Registry:
        if (data := self._storage.read(_REGISTRY)) is None:
            return Registry(model=model)
        where = f"{self._storage.location}/{_REGISTRY}"
        try:
            if (found := _Header.model_validate_json(data).format) != FORMAT:
                raise ConfigError(f"{where} has format {found}, and this version reads format {FORMAT}")
            registry = Registry.model_validate_json(data)
        except ValidationError as error:
            raise ConfigError(f"{where} is damaged: {error.errors()[0]['msg']}") from None
        if registry.model != model:
            raise ConfigError(
                f"{where} belongs to another model ({registry.model}); use another state directory"
            )
        return registry
