"""The files of a base model's folder: which hold the weights, and why one cannot be read."""

import json
import os
from pathlib import Path
from typing import Any

from lora_serve.errors import ConfigError, OutageError, is_outage

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_OTHER_WEIGHTS = (".bin", ".gguf", ".h5", ".msgpack", ".pt", ".pth", ".safetensors")


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that must hold a JSON object."""
    try:
        settings = json.loads(path.read_bytes(), object_hook=_decode_float)
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise unreadable(path, error) from error
    if not isinstance(settings, dict):
        raise ConfigError(f"{path} must hold a JSON object")
    return settings


def preferred_weights(folder: Path) -> str:
    """Name the file that transformers tries first: the config's choice, or the single file."""
    name = read_json(folder / CONFIG).get("transformers_weights") or _WEIGHTS
    return _checked_name(name, folder / CONFIG)


def weight_names(folder: Path) -> list[str]:
    """Name the weight files that transformers would load, in its order.

    The folder may hold others, which an earlier save of the model left behind.
    """
    name = preferred_weights(folder)
    if name == _WEIGHTS and not os.path.lexists(folder / name) and os.path.lexists(folder / _INDEX):
        name = _INDEX
    if not name.endswith(".index.json"):
        return [name]
    weight_map = read_json(folder / name).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise ConfigError(f"{folder / name} has no weight_map; save the model again")
    return sorted({_checked_name(file, folder / name) for file in weight_map.values()})


def unreadable(path: Path, error: Exception) -> ConfigError:
    """Make the error for a file that failed to load, with the cause that libraries hide."""
    if is_outage(error):
        return OutageError(f"cannot read {path}: {error}")
    if os.path.islink(path) and not os.path.exists(path):
        advice = "copy a snapshot out of the Hub cache with `cp -L`"
        return ConfigError(
            f"{path} is a link to {os.readlink(path)}, which does not exist; {advice}"
        )
    if isinstance(error, FileNotFoundError):
        return ConfigError(f"{path} is missing{_why_missing(path)}")
    if _is_lfs_pointer(path):
        return ConfigError(f"{path} is a Git LFS pointer; run `git lfs pull` to get the file")
    message = f"cannot read {path}: {error}"
    if path.suffix == ".safetensors":
        message += "; if it was cut short, download or copy it again"
    return ConfigError(message)


def _decode_float(value: dict[str, Any]) -> Any:
    """Read transformers' spelling of a number that JSON lacks: {"__float__": "Infinity"}."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def _checked_name(name: object, listed_in: Path) -> str:
    """Refuse a weight file's name unless it is a safetensors file inside the folder."""
    if not isinstance(name, str) or not name.endswith((".safetensors", ".safetensors.index.json")):
        raise ConfigError(
            f"{listed_in} names {name!r:.80}, but the weights must be in safetensors files"
        )
    if os.path.isabs(name) or ".." in Path(name).parts:
        raise ConfigError(
            f"{listed_in} names {name!r:.80}, which is outside the folder; move the file into it"
        )
    return name


def _why_missing(path: Path) -> str:
    """Finish the sentence "`path` is missing" with the likely cause."""
    if path.name not in (CONFIG, _WEIGHTS):
        return "; download or copy the model again"
    if (path.parent / ADAPTER_CONFIG).exists():
        return "; this is an adapter, not a model"
    if path.name == CONFIG:
        return "; give the folder that save_pretrained wrote"
    others = sorted(other.name for other in path.parent.iterdir() if other.suffix in _OTHER_WEIGHTS)
    found = f" (the folder has {', '.join(others[:3])})" if others else ""
    advice = "the weights must be in safetensors files, as save_pretrained writes them"
    return f", and so is {_INDEX}{found}; {advice}"


def _is_lfs_pointer(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(64).startswith(b"version https://git-lfs")
    except OSError:
        return False
