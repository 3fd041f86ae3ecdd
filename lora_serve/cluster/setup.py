"""What every actor of one application is started with."""

import os
import tempfile
import uuid
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from lora_serve.adapters.storage.stored_files import StoredFiles
from lora_serve.checkpoint.fingerprint import Fingerprint, take_fingerprint
from lora_serve.checkpoint.locate import ModelLocation
from lora_serve.cluster.outages import OUTAGE_SECONDS
from lora_serve.config import ServerConfig
from lora_serve.engine.admission import ModelLimits
from lora_serve.errors import ConfigError
from lora_serve.identity import AdapterInfo
from lora_serve.registry.records import store_location
from lora_serve.serving.tenants.directory import TenantDirectory
from lora_serve.text.template_file import read_chat_template


@dataclass(frozen=True)
class Setup:
    """The server's settings, with paths that mean the same in every process."""

    config: ServerConfig
    base: ModelLocation
    state_dir: str
    run: str
    """New each time that the application is deployed, and the same across its actors' restarts."""
    is_state_temporary: bool = False
    chat_template: str | None = None
    """The text of `config.chat_template`, whose file other nodes need not have."""
    has_launcher: bool = False
    """Whether `lora-serve serve` deployed it, and not a Serve config."""

    @classmethod
    def of(cls, config: ServerConfig, *, has_launcher: bool = False) -> "Setup":
        """Find the base model, and check all that can be checked without an actor."""
        chat_template = config.chat_template and read_chat_template(config.chat_template)
        base = ModelLocation.find(config.model)
        _check_settings(config, base)
        absolute_paths = {
            "adapter_dir": config.adapter_dir and _absolute(config.adapter_dir),
            "keys_file": config.keys_file and _absolute(config.keys_file),
            "lora_modules": {
                name: _absolute_if_folder(path) for name, path in config.lora_modules.items()
            },
        }
        config = config.model_copy(update=absolute_paths)
        if config.keys_file:
            TenantDirectory(config)  # refuses a broken file
        state_dir = config.state_dir or tempfile.mkdtemp(prefix="lora-serve-state-")
        return cls(
            config=config,
            base=base,
            state_dir=state_dir if "://" in state_dir else _absolute(state_dir),
            run=uuid.uuid4().hex,
            is_state_temporary=not config.state_dir,
            chat_template=chat_template,
            has_launcher=has_launcher,
        )

    @property
    def model_id(self) -> str:
        """The base's folder, or its repository and commit, and how its weights are rounded.

        Peers must agree on it, so that no stream moves to a replica that would give other text.
        """
        config = self.config
        commit = f"@{self.base.commit}" if self.base.commit else ""
        rounding = f"dtype {config.dtype}, quantization {config.quantization}"
        return f"{self.base.source}{commit} ({rounding})"

    @property
    def patience_seconds(self) -> float:
        """How long an actor waits out an outage as it starts. A launcher reports one at once."""
        return 0 if self.has_launcher else OUTAGE_SECONDS

    @property
    def limits(self) -> ModelLimits:
        return ModelLimits.of(self.base.spec, self.config.context_length(self.base.spec))

    def fingerprint_base(self, known: Fingerprint) -> Fingerprint:
        """Hash this node's copy of the base model. Weights that `known` covers are not read."""
        return take_fingerprint(self.base.folder(weights=True), self.base.spec, known)


class TokenizerFolders:
    """Finds an adapter's own tokenizer on this node, or for None the base model's."""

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


def _check_settings(config: ServerConfig, base: ModelLocation) -> None:
    config.check_against(base.spec)
    tp_size = config.tensor_parallel_size
    num_heads = base.spec.max_tp_size
    if tp_size > num_heads:
        raise ConfigError(f"tensor_parallel_size is {tp_size}, but the model has {num_heads} heads")
    try:
        config.base_name.encode()  # it labels the traffic in every report of an ingress
    except UnicodeEncodeError:
        raise ConfigError(
            f"the name {config.base_name!r} is not valid Unicode text; set served_model_name"
        ) from None


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _absolute_if_folder(path: str) -> str:
    return _absolute(path) if os.path.isdir(_absolute(path)) else path
