"""Validated adapters by digest, so that a source that later changes or vanishes cannot change a result."""

import hashlib
import json
import re
import tempfile
import threading
from pathlib import Path

from lora_serve.adapters.canonical import Adapter
from lora_serve.adapters.convert import add_up, convert
from lora_serve.adapters.reader import read_adapter
from lora_serve.adapters.source import Source
from lora_serve.adapters.storage import Storage
from lora_serve.adapters.tokenizer import unzip
from lora_serve.checkpoint.weights import Weights
from lora_serve.errors import AdapterError, ConfigError
from lora_serve.identity import AdapterInfo, Digest

FORMAT = 1
_FORMAT_FILE = "store.json"
_TENSORS, _TOKENIZER = ".safetensors", ".tokenizer.zip"
_STORED = re.compile(r"([0-9a-f]{64})(\.safetensors|\.tokenizer\.zip)")


class AdapterStore:
    """A file's name fixes its meaning and writes are atomic, so threads and processes can share it."""

    def __init__(self, location: str) -> None:
        """`location` is a folder or an fsspec URL."""
        self._storage = Storage(location)
        self._lock = threading.Lock()
        self._unpacked: tempfile.TemporaryDirectory[str] | None = None
        self._check_format()

    def add(self, folder: Path, base: Weights, base_folder: Path) -> AdapterInfo:
        """Validate the adapter in `folder` and keep a copy. Adding it again makes the copy young again."""
        validated = read_adapter(Path(folder), base, Path(base_folder))
        digest = validated.info.digest
        if validated.tokenizer_archive:
            self._storage.renew(digest + _TOKENIZER, validated.tokenizer_archive)
        self._storage.renew(digest + _TENSORS, validated.packed)
        return validated.info

    def load(self, info: AdapterInfo, base: Weights) -> Adapter:
        """Some tensors of the result may be the base's own, so none may be written to."""
        if info.parts:
            return add_up([(self._load(digest, base), scale) for digest, scale in info.parts])
        return self._load(info.digest, base)

    def tokenizer_folder(self, digest: Digest) -> Path:
        """A whole tokenizer, for an adapter with `has_tokenizer`. The folder lives as long as this object."""
        archive = self._read(digest + _TOKENIZER)
        with self._lock:
            self._unpacked = self._unpacked or tempfile.TemporaryDirectory(prefix="lora-serve-tokenizers-")
            # Adapters with the same tokenizer get the same folder.
            folder = Path(self._unpacked.name, hashlib.sha256(archive).hexdigest())
            if not folder.exists():
                unzip(archive, partial := folder.with_suffix(".partial"))
                partial.rename(folder)
        return folder

    def digests(self) -> dict[Digest, float]:
        """When each adapter was last added, in seconds since the epoch."""
        by_age = sorted(self._storage.times().items(), key=lambda item: item[1])
        return {Digest(found[1]): written for name, written in by_age if (found := _STORED.fullmatch(name))}

    def remove(self, digest: Digest) -> None:
        self._storage.remove(digest + _TENSORS)
        self._storage.remove(digest + _TOKENIZER)

    def _load(self, digest: Digest, base: Weights) -> Adapter:
        name = digest + _TENSORS
        return convert(Source.from_bytes(f"the store's {name}", self._read(name)), base)

    def _read(self, name: str) -> bytes:
        if (data := self._storage.read(name)) is None:
            raise AdapterError(f"the store no longer holds {name}; load the adapter again")
        return data

    def _check_format(self) -> None:
        expected = json.dumps({"format": FORMAT}).encode()
        if (found := self._storage.read(_FORMAT_FILE)) is None:
            self._storage.write(_FORMAT_FILE, expected)
        elif found.strip() != expected:
            raise ConfigError(
                f"the adapter store in {self._storage.location} says {found[:80].decode(errors='replace')}, "
                f"and this version reads format {FORMAT}; use another state directory"
            )
