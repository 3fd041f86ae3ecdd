"""Which files of a folder make up an adapter, and reading them as they all were at one moment."""

import json
import os
import stat
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from lora_serve.adapters import limits
from lora_serve.errors import AdapterError

T = TypeVar("T")

LORA_CONFIG = "adapter_config.json"
MODEL_CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt")
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_LORA_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "model.safetensors")
_MEDUSA_PICKLE = "medusa_lm_head.pt"
_TEXT_LIMITS = dict.fromkeys((LORA_CONFIG, MODEL_CONFIG, GENERATION_CONFIG), limits.CONFIG_BYTES)
_TEXT_LIMITS |= dict.fromkeys(TOKENIZER_FILES, limits.TOKENIZER_BYTES)

# Longer than a tick of the clock that stamps files, and than the pause between the files of one save.
_SETTLE_SECONDS = 0.05
_ATTEMPTS = 5


class Stamp(NamedTuple):
    size: int
    inode: int
    modified_ns: int
    changed_ns: int


def is_relevant(name: str) -> bool:
    is_weights = name.endswith(".safetensors") and not name.startswith(".")
    return is_weights or name in _TEXT_LIMITS or name in (*_LORA_WEIGHTS, _MEDUSA_PICKLE)


def stamps(folder: Path) -> dict[str, Stamp]:
    """The relevant files. Pipes and devices are left out, since reading one may never end."""
    found = {}
    with suppress(FileNotFoundError, NotADirectoryError):
        for name in sorted(filter(is_relevant, os.listdir(folder))):
            with suppress(FileNotFoundError):
                if stat.S_ISREG((status := os.stat(folder / name)).st_mode):
                    found[name] = Stamp(status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
    return found


class Files:
    """The files of one adapter that are to be read, chosen from their names and sizes."""

    def __init__(self, folder: Path, sizes: Mapping[str, int]) -> None:
        self.folder, self.sizes = folder, sizes

    def __contains__(self, name: str) -> bool:
        return name in self.sizes

    @property
    def texts(self) -> list[str]:
        return [name for name in self.sizes if name in _TEXT_LIMITS]

    def is_medusa(self) -> bool:
        return "medusa_num_heads" in self.json(MODEL_CONFIG)

    def weights(self) -> list[str]:
        """Of the folder, this needs only the `texts` to be there yet."""
        lora = [name for name in _LORA_WEIGHTS if name in self][:1] if LORA_CONFIG in self else []
        if not self.is_medusa():
            return lora
        heads = [name for name in self.sizes if name.endswith(".safetensors") and name not in lora]
        return lora + (heads or [name for name in self.sizes if name == _MEDUSA_PICKLE])

    def check_sizes(self, names: list[str]) -> None:
        weights = [name for name in names if name not in _TEXT_LIMITS]
        groups = [([name], _TEXT_LIMITS[name]) for name in names if name in _TEXT_LIMITS]
        for group, limit in [*groups, (weights, limits.WEIGHT_BYTES)]:
            if (size := sum(self.sizes[name] for name in group)) > limit:
                raise AdapterError(f"{', '.join(group)}: {size:,} bytes is over the limit of {limit:,}")

    def read(self, name: str) -> bytes:
        self.check_sizes([name])
        with open(self.folder / name, "rb") as file:
            data = file.read(self.sizes[name])
        if data.startswith(b"version https://git-lfs"):
            raise AdapterError(f"{name} is a Git LFS pointer; run `git lfs pull` to get the file")
        return data

    def json(self, name: str) -> dict[str, Any]:
        """An absent file has no settings."""
        return parse_json(name, self.read(name)) if name in self else {}


def download(sizes: Mapping[str, int], get: Callable[[list[str]], Path], source: str) -> Path:
    """Have `get` fetch the files that will be read: the configs first, since they say which weights are."""
    sizes = {name: size for name, size in sizes.items() if "/" not in name and is_relevant(name)}
    listed = Files(Path(), sizes)
    if not listed.texts:
        raise AdapterError(f"{source} holds no adapter")
    listed.check_sizes(listed.texts)
    files = Files(get(listed.texts), sizes)
    weights = files.weights()
    files.check_sizes(weights)
    return get(weights) if weights else files.folder


def parse_json(name: str, data: bytes) -> dict[str, Any]:
    if not data.strip():
        raise AdapterError(f"{name} is empty")
    try:
        settings = json.loads(data, object_pairs_hook=_without_conflicts)
    except (ValueError, RecursionError) as error:
        raise AdapterError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(settings, dict):
        raise AdapterError(f"{name} must hold a JSON object")
    return settings


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    settings = dict(pairs)
    for key, value in pairs:
        if settings[key] is not value and settings[key] != value:
            raise ValueError(f"{key!r} is given two values")
    return settings


def read_whole(folder: Path, read: Callable[[Files], T]) -> T:
    """What `read` makes of the folder, from an attempt during which no file changed."""
    try:
        for _ in range(_ATTEMPTS):
            before = stamps(folder)
            if not before and not folder.is_dir():
                raise AdapterError(f"{folder} is not a folder")
            _let_settle(before)
            try:
                result = read(Files(folder, {name: stamp.size for name, stamp in before.items()}))
            except (AdapterError, OSError):
                if stamps(folder) == before:
                    raise
            else:
                if stamps(folder) == before:
                    return result
    except OSError as error:
        raise AdapterError(f"cannot read {error.filename or folder}: {error.strerror}") from error
    raise AdapterError("its files keep changing; try again once they are written")


def _let_settle(found: Mapping[str, Stamp]) -> None:
    age = time.time() - max((stamp.changed_ns for stamp in found.values()), default=0) / 1e9
    if age < _SETTLE_SECONDS:
        time.sleep(_SETTLE_SECONDS - max(age, 0))
