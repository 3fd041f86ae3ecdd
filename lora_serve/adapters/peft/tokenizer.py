"""An adapter's own tokenizer, chat template and end tokens.

Trainers save the tokenizer beside every adapter, in bytes that differ from the base's even when nothing
changed. So both are loaded, and compared by what they do.
"""

import hashlib
import io
import tempfile
import threading
import zipfile
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from lora_serve.adapters.peft.tokenizer_behaviour import Behaviour, find_behaviour, hash_json
from lora_serve.adapters.peft.tokenizer_overlay import Texts, overlay
from lora_serve.adapters.storage.files import MODEL_CONFIG, is_tokenizer_file, list_folder

_REMEMBERED = 1024


@dataclass(frozen=True, slots=True)
class OwnTokenizer:
    behaviour: Behaviour
    end_token: int | None
    """None if it is the base tokenizer's."""
    archive: bytes
    """A zip of a whole tokenizer folder."""


_behaviours: dict[bytes, Behaviour] = {}
_lock = threading.Lock()


def own_tokenizer(own: Texts, base_folder: Path) -> OwnTokenizer | None:
    """None if the adapter's tokenizer files change nothing."""
    if not own:
        return None
    base = _base_files(base_folder)
    if own.items() <= base.items():
        return None
    archive = _zip(overlay(own, base))
    behaviour = _behaviour(archive)
    base_behaviour = _base_behaviour(base_folder)
    if behaviour.splits_special_tokens != base_behaviour.splits_special_tokens:
        behaviour = replace(
            behaviour, signature=hash_json([behaviour.signature, "split_special_tokens"])
        )
    if behaviour.signature == base_behaviour.signature:
        return None
    end_token = None if behaviour.end_token == base_behaviour.end_token else behaviour.end_token
    return OwnTokenizer(behaviour, end_token, archive)


def unzip(archive: bytes, folder: Path) -> None:
    with zipfile.ZipFile(io.BytesIO(archive)) as files:
        files.extractall(folder, [name for name in files.namelist() if _is_archived(name)])


def _is_archived(name: str) -> bool:
    return is_tokenizer_file(name) or name == MODEL_CONFIG


@lru_cache(maxsize=4)
def _base_files(folder: Path) -> Texts:
    names = filter(_is_archived, list_folder(folder))
    return {name: (folder / name).read_bytes() for name in names if (folder / name).is_file()}


@lru_cache(maxsize=4)
def _base_behaviour(folder: Path) -> Behaviour:
    return _behaviour(_zip(overlay({}, _base_files(folder))))


def _zip(files: Texts) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(files):
            archive.writestr(
                zipfile.ZipInfo(name), files[name]
            )  # undated, so equal files give equal bytes
    return buffer.getvalue()


def _behaviour(archive: bytes) -> Behaviour:
    """Remembered, because loading takes about a second and one trainer's adapters share their files."""
    key = hashlib.sha256(archive).digest()
    if behaviour := _behaviours.get(key):
        return behaviour
    with tempfile.TemporaryDirectory() as folder:
        unzip(archive, Path(folder))
        behaviour = find_behaviour(Path(folder))
    with _lock:
        if len(_behaviours) >= _REMEMBERED:
            del _behaviours[next(iter(_behaviours))]
        _behaviours[key] = behaviour
    return behaviour
