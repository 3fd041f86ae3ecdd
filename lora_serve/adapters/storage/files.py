"""Chooses the files of a folder that make up an adapter, and reads them all as of one moment."""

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
from lora_serve.checkpoint.processor import PROCESSOR_FILES
from lora_serve.errors import AdapterError

T = TypeVar("T")

LORA_CONFIG = "adapter_config.json"
MODEL_CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TEMPLATE = "chat_template.jinja"
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "tekken.json")
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    TEMPLATE,
)
TEMPLATE_FOLDER = "additional_chat_templates"
"""Holds the chat templates other than the default, as NAME.jinja. No other subfolder is read."""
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
_TEXT_LIMITS |= dict.fromkeys(PROCESSOR_FILES, limits.CONFIG_BYTES)
_TEXT_LIMITS |= dict.fromkeys(TOKENIZER_FILES, limits.TOKENIZER_BYTES)

# Longer than a tick of the clock that stamps files, and than the pause between a save's files.
_SETTLE_SECONDS = 0.05
_NUM_ATTEMPTS = 5


class Stamp(NamedTuple):
    """What changes when a file is written. The registry stores its `repr`, names included."""

    size: int
    inode: int
    modified_ns: int
    changed_ns: int


def is_named_template(name: str) -> bool:
    return _NAMED_TEMPLATE.fullmatch(name) is not None


def is_tokenizer_file(name: str) -> bool:
    return name in TOKENIZER_FILES or is_named_template(name)


def is_adapter_file(name: str) -> bool:
    """Tell whether an adapter may have a file of this name, which is a path from its folder."""
    is_weights = name.endswith(".safetensors") and not name.startswith(".") and "/" not in name
    return is_weights or _is_text(name) or name in (*_LORA_WEIGHTS, _MEDUSA_PICKLE)


def _is_text(name: str) -> bool:
    return name in _TEXT_LIMITS or is_named_template(name)


def list_folder(folder: Path) -> list[str]:
    """List the names in a folder and in its subfolder of templates, in order."""
    names = []
    with suppress(FileNotFoundError, NotADirectoryError):
        names += os.listdir(folder)
        if TEMPLATE_FOLDER in names:
            names += [f"{TEMPLATE_FOLDER}/{name}" for name in os.listdir(folder / TEMPLATE_FOLDER)]
    return sorted(names)


def stamp_files(folder: Path) -> dict[str, Stamp]:
    """Stamp an adapter's files. Pipes and devices are left out, since reading one may never end."""
    stamps = {}
    for name in filter(is_adapter_file, list_folder(folder)):
        with suppress(FileNotFoundError):
            status = os.stat(folder / name)
            if stat.S_ISREG(status.st_mode):
                stamps[name] = Stamp(
                    status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns
                )
    return stamps


class AdapterFiles:
    """Chooses which of an adapter's files to read, from their names and sizes, and reads them."""

    def __init__(self, folder: Path, sizes: Mapping[str, int]) -> None:
        self.folder = folder
        self.sizes = sizes
        self._open_files = ExitStack()

    def __contains__(self, name: str) -> bool:
        return name in self.sizes

    @property
    def text_names(self) -> list[str]:
        """The configs and the tokenizer's files: all but the weights."""
        return list(filter(_is_text, self.sizes))

    def is_medusa(self) -> bool:
        return "medusa_num_heads" in self.read_json(MODEL_CONFIG)

    def weight_names(self) -> list[str]:
        """Choose the weight files. Only the text files need to be in the folder yet."""
        lora = []
        if LORA_CONFIG in self:
            lora = [name for name in _LORA_WEIGHTS if name in self][:1]
        if not self.is_medusa():
            return lora
        heads = [name for name in self.sizes if name.endswith(".safetensors") and name not in lora]
        if not heads and _MEDUSA_PICKLE in self:
            heads = [_MEDUSA_PICKLE]
        return lora + heads

    def check_links(self) -> None:
        """Refuse a broken link in place of a file that is read: skipping it changes the result."""
        listed = filter(is_adapter_file, list_folder(self.folder))
        absent = [name for name in listed if name not in self]
        broken = [name for name in absent if not os.path.exists(self.folder / name)]
        if not broken:
            return
        broken_texts = list(filter(_is_text, broken))
        as_if_whole = AdapterFiles(self.folder, {**self.sizes, **dict.fromkeys(broken, 0)})
        for name in broken_texts or as_if_whole.weight_names():
            if name in broken:
                advice = "copy a snapshot out of the Hub cache with `cp -L`"
                raise AdapterError(f"{name} is a link to a file that does not exist; {advice}")

    def check_sizes(self, names: list[str]) -> None:
        """Hold the files to their limits. Named templates count together, and so do weights."""
        templates = list(filter(is_named_template, names))
        if len(templates) > limits.NAMED_TEMPLATES:
            raise AdapterError(
                f"{TEMPLATE_FOLDER} has more than {limits.NAMED_TEMPLATES} templates"
            )
        for name in names:
            if name in _TEXT_LIMITS:
                self._check_total_size([name], _TEXT_LIMITS[name])
        self._check_total_size(templates, limits.TOKENIZER_BYTES)
        self._check_total_size([name for name in names if not _is_text(name)], limits.WEIGHT_BYTES)

    def open(self, name: str) -> BinaryIO:
        """Open a file, which stays open until `close`."""
        file = self._open_files.enter_context((self.folder / name).open("rb"))
        _refuse_lfs_pointer(name, file.read(len(_LFS_POINTER)))
        file.seek(0)
        return file

    def close(self) -> None:
        self._open_files.close()

    def read(self, name: str) -> bytes:
        self.check_sizes([name])
        with open(self.folder / name, "rb") as file:
            data = file.read(self.sizes[name])
        _refuse_lfs_pointer(name, data)
        return data

    def read_json(self, name: str) -> dict[str, Any]:
        """Read a config. An absent file has no settings."""
        return parse_json(name, self.read(name)) if name in self else {}

    def _check_total_size(self, names: list[str], limit: int) -> None:
        size = sum(self.sizes[name] for name in names)
        if size > limit:
            raise AdapterError(f"{', '.join(names)}: {size:,} bytes is over the limit of {limit:,}")


def _refuse_lfs_pointer(name: str, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise AdapterError(f"{name} is a Git LFS pointer; run `git lfs pull` to get the file")


def no_weights_error(names: Collection[str]) -> AdapterError:
    """Make the refusal of a folder that has a config and these `names`, but no weights to read."""
    unread = [
        name
        for name in sorted(names)
        if name.endswith(_WEIGHT_SUFFIXES)
        and not name.startswith(_TRAINER_STATE)
        and name not in _LORA_WEIGHTS
    ]
    if not unread:
        return AdapterError("it has a config but no weights, such as adapter_model.safetensors")
    examples = ", ".join(map(repr, unread[:3]))
    return AdapterError(
        f"no weights are read from {examples:.300}; they must be in one file, "
        "named adapter_model.safetensors, or adapter_model.bin if it is torch.save's"
    )


def download(sizes: Mapping[str, int], get: Callable[[list[str]], Path], source: str) -> Path:
    """Fetch those of a remote source's files that will be read, and return their folder.

    `get` fetches some files by name and returns the folder. The configs come first, since they
    say which weights are needed.
    """
    adapter_sizes = {name: size for name, size in sizes.items() if is_adapter_file(name)}
    remote = AdapterFiles(Path(), adapter_sizes)
    if LORA_CONFIG not in remote and MODEL_CONFIG not in remote:
        configs = [name for name in sizes if name.endswith(f"/{LORA_CONFIG}")]
        hint = f", but its folder {os.path.dirname(max(configs))!r} does" if configs else ""
        raise AdapterError(f"{source} holds no adapter{hint}")
    remote.check_sizes(remote.text_names)

    files = AdapterFiles(get(remote.text_names), adapter_sizes)
    weight_names = files.weight_names()
    if not weight_names and LORA_CONFIG in files:
        raise no_weights_error([name for name in sizes if "/" not in name])
    files.check_sizes(weight_names)
    return get(weight_names)


def parse_json(name: str, data: bytes) -> dict[str, Any]:
    """Parse a file that must hold a JSON object, in which no key has two values."""
    if not data.strip():
        raise AdapterError(f"{name} is empty")
    try:
        settings = json.loads(data, object_pairs_hook=_dict_without_conflicts)
    except (ValueError, RecursionError) as error:
        raise AdapterError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(settings, dict):
        raise AdapterError(f"{name} must hold a JSON object")
    return settings


def _dict_without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    settings = dict(pairs)
    for key, value in pairs:
        if settings[key] is not value and settings[key] != value:
            raise ValueError(f"{key!r} is given two values")
    return settings


def read_consistently(folder: Path, read: Callable[[AdapterFiles], T]) -> T:
    """Call `read` until no file changes during the call, and return or raise what it did then.

    A trainer may be saving into the folder, and a mixture of two saves is neither adapter.
    """
    try:
        for _ in range(_NUM_ATTEMPTS):
            before = stamp_files(folder)
            if not before and not folder.is_dir():
                raise AdapterError(f"{folder} is not a folder")
            _let_settle(before)
            sizes = {name: stamp.size for name, stamp in before.items()}
            try:
                with closing(AdapterFiles(folder, sizes)) as files:
                    result = read(files)
            except (AdapterError, OSError):
                if stamp_files(folder) == before:
                    raise
            else:
                if stamp_files(folder) == before:
                    return result
    except OSError as error:
        raise AdapterError(f"cannot read {error.filename or folder}: {error.strerror}") from error
    raise AdapterError("its files keep changing; try again once they are written")


def _let_settle(stamps: Mapping[str, Stamp]) -> None:
    """Wait until the newest file is old enough that another write would change its stamp."""
    newest_ns = max((stamp.changed_ns for stamp in stamps.values()), default=0)
    age = time.time() - newest_ns / 1e9
    if age < _SETTLE_SECONDS:
        time.sleep(_SETTLE_SECONDS - max(age, 0))
