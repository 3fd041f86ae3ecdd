"""What every actor of one deployment is started with."""

import os
import tempfile
import uuid
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from lora_serve.adapters.storage.stored_files import StoredFiles
from lora_serve.checkpoint.locate import ModelLocation
from lora_serve.config import ServerConfig
from lora_serve.engine.admission import ModelLimits
from lora_serve.errors import ConfigError
from lora_serve.identity import AdapterInfo
from lora_serve.registry.records import store_location


@dataclass(frozen=True)
class Setup:
    config: ServerConfig
    base: ModelLocation
    state_dir: str
    run: str
    """New for each deployment, and the same across its actors' restarts."""
    is_state_temporary: bool = False

    @classmethod
    def of(cls, config: ServerConfig) -> "Setup":
        """Check what can be checked without an actor, and make paths mean the same in every process."""
        base = ModelLocation.find(config.model)
        config.context_length(base.spec)
        if (shards := config.tensor_parallel_size) > base.spec.num_heads:
            raise ConfigError(
                f"tensor_parallel_size is {shards}, but the model has {base.spec.num_heads} heads"
            )
        paths = {
            "adapter_dir": config.adapter_dir and _absolute(config.adapter_dir),
            "lora_modules": {
                name: _absolute_if_folder(path) for name, path in config.lora_modules.items()
            },
        }
        state_dir = config.state_dir or tempfile.mkdtemp(prefix="lora-serve-state-")
        state_dir = state_dir if "://" in state_dir else _absolute(state_dir)
        return cls(
            config.model_copy(update=paths), base, state_dir, uuid.uuid4().hex, not config.state_dir
        )

    @property
    def limits(self) -> ModelLimits:
        return ModelLimits.of(self.base.spec, self.config.context_length(self.base.spec))


class TokenizerFolders:
    """Where this node has an adapter's own tokenizer, or for None the base model's."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup

    def __call__(self, adapter: AdapterInfo | None) -> Path:
        return self._store.tokenizer_folder(adapter.digest) if adapter else self._base_folder

    @cached_property
    def _base_folder(self) -> Path:
        return self._setup.base.folder(weights=False)

    @cached_property
    def _store(self) -> StoredFiles:
        return StoredFiles(store_location(self._setup.state_dir))


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _absolute_if_folder(path: str) -> str:
    return _absolute(path) if os.path.isdir(_absolute(path)) else path
