"""Whole files, written atomically, in a folder or under an fsspec URL."""

import hashlib
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem

from lora_serve.errors import ConfigError, UnavailableError

_PARTIAL = ".partial"
_ABANDONED_AFTER_SECONDS = 3600
_TIME_KEYS = ("mtime", "LastModified", "last_modified", "created")  # each filesystem has its own


def open_url(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """A filesystem that never answers from an old listing, and the path on it."""
    try:
        return fsspec.url_to_fs(url, use_listings_cache=False)
    except ImportError as error:
        raise ConfigError(
            f"cannot open {url}: {error} (the extras are lora-serve[s3] and [gcs])"
        ) from error
    except ValueError as error:
        raise ConfigError(f"cannot open {url}: {error}") from error


class Storage:
    """A reader sees a file's old bytes or its new ones, and a finished write survives a crash.

    Safe across threads and processes. Every method fails with `UnavailableError`.
    """

    def __init__(self, location: str) -> None:
        self.location = location
        self._folder: Path | None = None
        if "://" in location:
            self._fs, self._root = open_url(location)
        else:  # fsspec would give a meaning to "::" in the name
            self._fs, self._root = LocalFileSystem(), str(Path(location).expanduser().absolute())
        if isinstance(self._fs, LocalFileSystem):
            self._folder = Path(self._root)

    def read(self, name: str) -> bytes | None:
        with self._reporting("read", name), suppress(FileNotFoundError):
            return self._fs.cat_file(self._path(name))
        return None

    def write(self, name: str, data: bytes | bytearray) -> None:
        with self._reporting("write", name):
            if self._folder:
                _write_durably(self._folder / name, data)
            else:  # an object appears only once its upload is complete
                self._fs.pipe_file(self._path(name), data)

    def renew(self, name: str, data: bytes | bytearray) -> None:
        """Write a file that may be there already. A local copy with the same bytes just gets a new time."""
        if self._folder:
            with suppress(OSError):
                if _holds(self._folder / name, data):
                    return os.utime(self._folder / name)
        return self.write(name, data)

    def remove(self, name: str) -> None:
        with self._reporting("remove", name), suppress(FileNotFoundError):
            self._fs.rm_file(self._path(name))

    def times(self) -> dict[str, float]:
        """When each file was written, in seconds since the epoch. Clears away what crashed writes left."""
        times = {}
        with self._reporting("list", ""), suppress(FileNotFoundError):
            for entry in self._fs.ls(self._root, detail=True):
                if entry["type"] == "file":
                    written = next(entry[key] for key in _TIME_KEYS if key in entry)
                    name = entry["name"].rpartition("/")[2]
                    times[name] = written if isinstance(written, float) else written.timestamp()
        for name in [name for name in times if name.endswith(_PARTIAL)]:
            if times.pop(name) < time.time() - _ABANDONED_AFTER_SECONDS:
                self.remove(name)
        return times

    def _path(self, name: str) -> str:
        return f"{self._root.rstrip('/')}/{name}"

    @contextmanager
    def _reporting(self, verb: str, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each object store's client has its own kinds
            raise UnavailableError(
                f"cannot {verb} {self.location.rstrip('/')}/{name}: {error}"
            ) from error


def _holds(path: Path, data: bytes | bytearray) -> bool:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest() == hashlib.sha256(data).digest()


def _write_durably(path: Path, data: bytes | bytearray) -> None:
    _make_folder(path.parent)
    partial = path.with_name(f".{uuid.uuid4().hex}{_PARTIAL}")
    try:
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    _sync_folder(path.parent)


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync_folder(folder.parent)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
