"""An adapter's own tokenizer, chat template and end tokens.

Trainers save the tokenizer beside every adapter, in bytes that differ from the base's even when
nothing changed. So both are loaded, and compared by what they do.
"""

import hashlib
import io
import tempfile
import threading
import zipfile
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from cachetools import LRUCache, cached

from lora_serve.adapters.peft.tokenizer_behaviour import (
    TokenizerBehaviour,
    find_behaviour,
    hash_json,
)
from lora_serve.adapters.peft.tokenizer_overlay import FileContents, overlay
from lora_serve.adapters.storage.files import (
    MODEL_CONFIG,
    TEMPLATE,
    AdapterFiles,
    is_tokenizer_file,
    list_folder,
)
from lora_serve.checkpoint.processor import (
    find_processor_template,
    has_processor,
    read_processor_template,
)

_NUM_CACHED_BEHAVIOURS = 1024


@dataclass(frozen=True, slots=True)
class OwnTokenizer:
    """An adapter's tokenizer that differs from the base model's in what it does."""

    behaviour: TokenizerBehaviour
    eos_token_id: int | None
    """None if it is the base tokenizer's."""
    archive: bytes
    """A zip of a whole tokenizer folder."""


def read_tokenizer_files(files: AdapterFiles, base_folder: Path) -> FileContents:
    """Read an adapter's tokenizer files. On a vision model, its processor's template counts too."""
    own = {name: files.read(name) for name in filter(is_tokenizer_file, files.text_names)}
    if not has_processor(base_folder):
        return own
    return _with_template(own, find_processor_template(files.read_json))


def own_tokenizer(own: FileContents, base_folder: Path) -> OwnTokenizer | None:
    """Lay the adapter's tokenizer files over the base's. Return None if they change nothing."""
    if not own:
        return None
    base = _base_files(base_folder)
    if own.items() <= base.items():
        return None
    archive = _zip(overlay(own, base))
    behaviour = _behaviour(archive)
    base_behaviour = _base_behaviour(base_folder)
    if behaviour.splits_special_tokens != base_behaviour.splits_special_tokens:
        signature = hash_json([behaviour.signature, "split_special_tokens"])
        behaviour = replace(behaviour, signature=signature)
    if behaviour.signature == base_behaviour.signature:
        return None
    has_own_eos = behaviour.eos_token_id != base_behaviour.eos_token_id
    return OwnTokenizer(behaviour, behaviour.eos_token_id if has_own_eos else None, archive)


def unzip(archive: bytes, folder: Path) -> None:
    """Unpack a tokenizer's archive. A member with any other name is skipped."""
    with zipfile.ZipFile(io.BytesIO(archive)) as files:
        files.extractall(folder, [name for name in files.namelist() if _is_archived(name)])


def _is_archived(name: str) -> bool:
    return is_tokenizer_file(name) or name == MODEL_CONFIG


@lru_cache(maxsize=4)
def _base_files(folder: Path) -> FileContents:
    names = filter(_is_archived, list_folder(folder))
    files = {name: (folder / name).read_bytes() for name in names if (folder / name).is_file()}
    return _with_template(files, read_processor_template(folder))


def _with_template(files: FileContents, template: str | None) -> FileContents:
    """Put a processor's template, if there is one, where a tokenizer looks first."""
    return {**files, TEMPLATE: template.encode(errors="replace")} if template else files


@lru_cache(maxsize=4)
def _base_behaviour(folder: Path) -> TokenizerBehaviour:
    return _behaviour(_zip(overlay({}, _base_files(folder))))


def _zip(files: FileContents) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(files):
            # A bare `ZipInfo` has no date, so equal files give equal bytes.
            archive.writestr(zipfile.ZipInfo(name), files[name])
    return buffer.getvalue()


@cached(
    LRUCache(_NUM_CACHED_BEHAVIOURS),
    key=lambda archive: hashlib.sha256(archive).digest(),
    lock=threading.Lock(),
)
def _behaviour(archive: bytes) -> TokenizerBehaviour:
    """Find what an archived tokenizer does.

    The answer is cached, since loading takes a second and one trainer's adapters share their files.
    """
    with tempfile.TemporaryDirectory() as folder:
        unzip(archive, Path(folder))
        return find_behaviour(Path(folder))
