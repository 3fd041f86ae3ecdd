"""Which files of a folder make up an adapter, and reading them as they all were at one moment."""

import json
import os
import re
import stat
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

from lora_serve.adapters import limits
from lora_serve.errors import AdapterError

T = TypeVar("T")

LORA_CONFIG = "adapter_config.json"
MODEL_CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "tekken.json")
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
TEMPLATE_FOLDER = "additional_chat_templates"
"""It holds the chat templates other than the default, as NAME.jinja. No other subfolder is read."""
_NAMED_TEMPLATE = re.compile(rf"{TEMPLATE_FOLDER}/\w[\w .-]*\.jinja")
_LORA_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "model.safetensors")
_MEDUSA_PICKLE = "medusa_lm_head.pt"
_WEIGHT_SUFFIXES = (
    ".safetensors",
    ".safetensors.index.json",
    ".bin",
    ".pt",
    ".pth",
    ".ckpt",
    ".gguf",
)
_TRAINER_STATE = ("optimizer", "scheduler", "rng_state", "scaler", "training_args", ".")
_LFS_POINTER = b"version https://git-lfs"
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


def is_named_template(name: str) -> bool:
    return _NAMED_TEMPLATE.fullmatch(name) is not None


def is_tokenizer_file(name: str) -> bool:
    return name in TOKENIZER_FILES or is_named_template(name)


def is_relevant(name: str) -> bool:
    """Whether an adapter may have a file of this name, which is a path from its folder."""
    is_weights = name.endswith(".safetensors") and not name.startswith(".") and "/" not in name
    return is_weights or _is_text(name) or name in (*_LORA_WEIGHTS, _MEDUSA_PICKLE)


def _is_text(name: str) -> bool:
    return name in _TEXT_LIMITS or is_named_template(name)


def list_folder(folder: Path) -> list[str]:
    """The names in a folder and in its subfolder of templates, in order."""
    names = []
    with suppress(FileNotFoundError, NotADirectoryError):
        names += os.listdir(folder)
        if TEMPLATE_FOLDER in names:
            names += [f"{TEMPLATE_FOLDER}/{name}" for name in os.listdir(folder / TEMPLATE_FOLDER)]
    return sorted(names)


def stamps(folder: Path) -> dict[str, Stamp]:
    """The relevant files. Pipes and devices are left out, since reading one may never end."""
    found = {}
    for name in filter(is_relevant, list_folder(folder)):
        with suppress(FileNotFoundError):
            status = os.stat(folder / name)
            if stat.S_ISREG(status.st_mode):
                found[name] = Stamp(
                    status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns
                )
    return found


class Files:
    """The files of one adapter that are to be read, chosen from their names and sizes."""

    def __init__(self, folder: Path, sizes: Mapping[str, int]) -> None:
        self.folder = folder
        self.sizes = sizes
        self._open_files = ExitStack()

    def __contains__(self, name: str) -> bool:
        return name in self.sizes

    @property
    def texts(self) -> list[str]:
        return list(filter(_is_text, self.sizes))

    def is_medusa(self) -> bool:
        return "medusa_num_heads" in self.json(MODEL_CONFIG)

    def weights(self) -> list[str]:
        """Of the folder, this needs only the `texts` to be there yet."""
        lora = [name for name in _LORA_WEIGHTS if name in self][:1] if LORA_CONFIG in self else []
        if not self.is_medusa():
            return lora
        heads = [name for name in self.sizes if name.endswith(".safetensors") and name not in lora]
        return lora + (heads or [name for name in self.sizes if name == _MEDUSA_PICKLE])

    def check_links(self) -> None:
        """Refuse a link to nothing in place of a file that is read, since skipping it changes the result."""
        absent = [
            name for name in list_folder(self.folder) if is_relevant(name) and name not in self
        ]
        broken = [name for name in absent if not os.path.exists(self.folder / name)]
        if not broken:
            return
        texts = list(filter(_is_text, broken))
        with_broken = Files(self.folder, {**self.sizes, **dict.fromkeys(broken, 0)})
        for name in texts or with_broken.weights():
            if name in broken:
                advice = "copy a snapshot out of the Hub cache with `cp -L`"
                raise AdapterError(f"{name} is a link to a file that does not exist; {advice}")

    def check_sizes(self, names: list[str]) -> None:
        templates = list(filter(is_named_template, names))
        if len(templates) > limits.NAMED_TEMPLATES:
            raise AdapterError(
                f"{TEMPLATE_FOLDER} has more than {limits.NAMED_TEMPLATES} templates"
            )
        groups = [([name], _TEXT_LIMITS[name]) for name in names if name in _TEXT_LIMITS]
        groups.append((templates, limits.TOKENIZER_BYTES))
        groups.append(([name for name in names if not _is_text(name)], limits.WEIGHT_BYTES))
        for group, limit in groups:
            size = sum(self.sizes[name] for name in group)
            if size > limit:
                raise AdapterError(
                    f"{', '.join(group)}: {size:,} bytes is over the limit of {limit:,}"
                )

    def open(self, name: str) -> BinaryIO:
        """Open a file, which stays open until `close`."""
        file = self._open_files.enter_context((self.folder / name).open("rb"))
        _check_pointer(name, file.read(len(_LFS_POINTER)))
        file.seek(0)
        return file

    def close(self) -> None:
        self._open_files.close()

    def read(self, name: str) -> bytes:
        self.check_sizes([name])
        with open(self.folder / name, "rb") as file:
            data = file.read(self.sizes[name])
        _check_pointer(name, data)
        return data

    def json(self, name: str) -> dict[str, Any]:
        """An absent file has no settings."""
        return parse_json(name, self.read(name)) if name in self else {}


def _check_pointer(name: str, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise AdapterError(f"{name} is a Git LFS pointer; run `git lfs pull` to get the file")


def no_weights_error(names: Collection[str]) -> AdapterError:
    """The refusal of a folder with a config and these `names`, none of which is a weights file's."""
    others = [
        name
        for name in sorted(names)
        if name.endswith(_WEIGHT_SUFFIXES)
        and not name.startswith(_TRAINER_STATE)
        and name not in _LORA_WEIGHTS
    ]
    if not others:
        return AdapterError("it has a config but no weights, such as adapter_model.safetensors")
    return AdapterError(
        f"no weights are read from {', '.join(map(repr, others[:3])):.300}; they must be in one file, "
        "named adapter_model.safetensors, or adapter_model.bin if it is torch.save's"
    )


def download(sizes: Mapping[str, int], get: Callable[[list[str]], Path], source: str) -> Path:
    """Have `get` fetch the files that will be read: the configs first, since they say which weights are."""
    relevant = {name: size for name, size in sizes.items() if is_relevant(name)}
    listed = Files(Path(), relevant)
    if LORA_CONFIG not in listed and MODEL_CONFIG not in listed:
        inner = [
            name.rpartition("/")[0] for name in sorted(sizes) if name.endswith(f"/{LORA_CONFIG}")
        ]
        hint = f", but its folder {inner[-1]!r} does" if inner else ""
        raise AdapterError(f"{source} holds no adapter{hint}")
    listed.check_sizes(listed.texts)
    files = Files(get(listed.texts), relevant)
    weights = files.weights()
    if not weights and LORA_CONFIG in files:
        raise no_weights_error([name for name in sizes if "/" not in name])
    files.check_sizes(weights)
    return get(weights)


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
            sizes = {name: stamp.size for name, stamp in before.items()}
            try:
                with closing(Files(folder, sizes)) as files:
                    result = read(files)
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
