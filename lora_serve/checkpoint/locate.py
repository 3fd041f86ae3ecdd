"""Finding a base model in a folder or on the Hub, and reading its config."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lora_serve.checkpoint.families import FAMILIES
from lora_serve.checkpoint.spec import ModelSpec
from lora_serve.errors import ConfigError

_TEXT_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_WEIGHT_FILES = ["model.safetensors", "model-*.safetensors"]


@dataclass(frozen=True, slots=True)
class BaseModel:
    """A model that any node can find: a folder, or a Hub repository at one commit."""

    source: str
    commit: str | None
    spec: ModelSpec

    @classmethod
    def find(cls, model: str) -> "BaseModel":
        """Read the config of `model`. The weights are not fetched."""
        if (folder := Path(model).expanduser()).is_dir():
            return cls(str(folder.resolve()), None, read_spec(folder))
        repository, _, revision = model.partition("@")
        folder = _download(repository, revision or None, _TEXT_FILES)
        return cls(repository, folder.name, read_spec(folder))

    def folder(self, *, weights: bool) -> Path:
        """The model's files on this node, downloaded if they are missing."""
        if self.commit is None:
            return Path(self.source)
        return _download(self.source, self.commit, _TEXT_FILES + (_WEIGHT_FILES if weights else []))


def read_spec(folder: Path) -> ModelSpec:
    settings = _read_json(folder / "config.json")
    family = settings.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise ConfigError(f"architecture {family!r} is not supported; these are: {', '.join(FAMILIES)}")
    for architecture in settings.get("architectures") or ():
        if not architecture.endswith(("ForCausalLM", "LMHeadModel")):
            raise ConfigError(f"architecture {architecture!r} is not a causal language model")
    if quantisation := settings.get("quantization_config"):
        method = quantisation.get("quant_method", "unknown method")
        raise ConfigError(f"quantised checkpoints ({method}) are not supported; serve the original model")

    # Slow to import, and shards are handed the finished spec.
    from transformers import CONFIG_MAPPING

    try:
        config = CONFIG_MAPPING[family].from_dict(dict(settings))
    except Exception as error:  # transformers raises many kinds for a bad field
        raise ConfigError(f"{folder / 'config.json'} is not valid: {error}") from error
    generation = folder / "generation_config.json"
    ends = (_read_json(generation).get("eos_token_id") if generation.exists() else None, config.eos_token_id)
    end_tokens = [token for end in ends for token in (end if isinstance(end, list) else [end])]
    return FAMILIES[family](config, frozenset(token for token in end_tokens if token is not None))


def _read_json(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_bytes())
    except FileNotFoundError:
        hint = "; this is an adapter, not a model" if (path.parent / "adapter_config.json").exists() else ""
        raise ConfigError(f"{path.parent} has no {path.name}{hint}") from None
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from error
    if not isinstance(settings, dict):
        raise ConfigError(f"{path} must hold a JSON object")
    return settings


def _download(repository: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download, utils

    if not sys.stderr.isatty():
        utils.disable_progress_bars()
    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the Hub client's errors have no common base
        reason = str(error).strip().partition("\n")[0]
        raise ConfigError(f"{repository!r} is not a folder, and the Hub did not give it: {reason}") from error
