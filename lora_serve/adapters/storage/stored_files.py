"""The store's files, each checked against its digest whenever it is read. It needs no torch."""

import hashlib
import io
import json
import re
import tempfile
import threading
import zipfile
from pathlib import Path

from lora_serve.adapters.peft.tokenizer import unzip
from lora_serve.adapters.storage.filesystem import Storage
from lora_serve.errors import AdapterError, ConfigError
from lora_serve.identity import Digest

FORMAT = 1
_FORMAT_FILE = "store.json"
_TENSORS = ".safetensors"
_TOKENIZER = ".tokenizer.zip"
_STORED = re.compile(r"([0-9a-f]{64})(\.safetensors|\.tokenizer\.zip)")

# An archive ends with the length of its comment, and then the comment. Ours is a SHA-256 in hex.
_NO_COMMENT = (0).to_bytes(2, "little")
_SEAL_HEADER = (64).to_bytes(2, "little")
_SEAL_BYTES = len(_SEAL_HEADER) + 64
_ZIP_BYTES_PER_ARCHIVE = 22
_ZIP_BYTES_PER_MEMBER = 76


class DamagedCopyError(AdapterError):
    """A stored file is missing or has changed. Storing the adapter again repairs it."""


class StoredFiles:
    """Reads and writes adapters' files by digest.

    Threads and processes can share the store: a name fixes a file's meaning, and writes are atomic.
    """

    def __init__(self, location: str) -> None:
        """`location` is a folder or an fsspec URL."""
        self._storage = Storage(location)
        self._lock = threading.Lock()
        self._unpacked: tempfile.TemporaryDirectory[str] | None = None
        self._check_format()

    def write(
        self, digest: Digest, tensors: bytes | bytearray, tokenizer_archive: bytes | None
    ) -> None:
        """Store an adapter's files, in place of any that are damaged."""
        if tokenizer_archive:
            self._storage.renew(digest + _TOKENIZER, _sealed(digest, tokenizer_archive))
        self._storage.renew(digest + _TENSORS, tensors)

    def read_tensors(self, digest: Digest) -> bytes:
        """Read an adapter's safetensors file, and check it against the digest."""
        name = digest + _TENSORS
        data = self._read(name)
        if hashlib.sha256(data).hexdigest() != digest:
            raise _damaged(name)
        return data

    def tokenizer_folder(self, digest: Digest) -> Path:
        """Unpack an adapter's own tokenizer into a folder that lives as long as this object."""
        archive = self._read_archive(digest)
        with self._lock:
            if self._unpacked is None:
                self._unpacked = tempfile.TemporaryDirectory(prefix="lora-serve-tokenizers-")
            # Adapters with the same tokenizer get the same folder.
            folder = Path(self._unpacked.name, hashlib.sha256(archive).hexdigest())
            if not folder.exists():
                partial = folder.with_suffix(".partial")
                unzip(archive, partial)
                partial.rename(folder)
        return folder

    def digests(self) -> set[Digest]:
        """List the adapters that have any file in the store."""
        matches = map(_STORED.fullmatch, self._storage.names())
        return {Digest(match[1]) for match in matches if match}

    def size_of(self, digest: Digest) -> int:
        return self._storage.size(digest + _TENSORS) + self._storage.size(digest + _TOKENIZER)

    def remove(self, digest: Digest) -> None:
        self._storage.remove(digest + _TENSORS)
        self._storage.remove(digest + _TOKENIZER)

    def _read_archive(self, digest: Digest) -> bytes:
        """Read and check a tokenizer's archive, and return it without its seal."""
        name = digest + _TOKENIZER
        stored = self._read(name)
        archive = stored[:-_SEAL_BYTES] + _NO_COMMENT
        if _sealed(digest, archive) == stored:
            return archive
        if _is_whole_and_unsealed(stored):
            return stored
        raise _damaged(name)

    def _read(self, name: str) -> bytes:
        data = self._storage.read(name)
        if data is None:
            raise DamagedCopyError(f"the store no longer holds {name}; load the adapter again")
        return data

    def _check_format(self) -> None:
        """Mark a new store with this version's format, and refuse a store of another."""
        expected = json.dumps({"format": FORMAT}).encode()
        found = self._storage.read(_FORMAT_FILE)
        if found is None:
            self._storage.write(_FORMAT_FILE, expected)
        elif found.strip() != expected:
            shown = found[:80].decode(errors="replace")
            raise ConfigError(
                f"{self._storage.location}/{_FORMAT_FILE} says {shown!r}, "
                f"and this version reads format {FORMAT}; use another state directory"
            )


def _damaged(name: str) -> DamagedCopyError:
    return DamagedCopyError(f"the store's {name} is damaged; load the adapter again to repair it")


def _sealed(digest: Digest, archive: bytes) -> bytes:
    """Give an archive a comment that ties its bytes to the adapter.

    The digest covers what a tokenizer does, and not the files that it came in.
    """
    seal = hashlib.sha256(digest.encode() + archive).hexdigest()
    return archive.removesuffix(_NO_COMMENT) + _SEAL_HEADER + seal.encode()


def _is_whole_and_unsealed(archive: bytes) -> bool:
    """Tell whether an archive's members pass their CRCs, and explain its every byte.

    The first release stored archives without a seal.
    """
    try:
        with zipfile.ZipFile(io.BytesIO(archive)) as files:
            num_bytes = _ZIP_BYTES_PER_ARCHIVE
            for member in files.infolist():
                # The name is in the member's own header, and again in the directory.
                num_bytes += _ZIP_BYTES_PER_MEMBER + 2 * len(member.filename) + member.file_size
            return num_bytes == len(archive) and files.testzip() is None
    except Exception:  # a damaged header can raise nearly anything
        return False
