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


def open_url(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """Return a filesystem that never answers from an old listing, and the URL's path on it."""
    try:
        return fsspec.url_to_fs(url, use_listings_cache=False)
    except ImportError as error:
        raise ConfigError(
            f"cannot open {url}: {error} (the extras are lora-serve[s3] and [gcs])"
        ) from error
    except ValueError as error:
        raise ConfigError(f"cannot open {url}: {error}") from error


def open_location(location: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """Do as `open_url`, for a URL or a local folder."""
    if "://" in location:
        return open_url(location)
    # fsspec would give a meaning to "::" in a folder's name.
    return LocalFileSystem(), str(Path(location).expanduser().absolute())


class Storage:
    """Reads and writes whole files by name, safely across threads and processes.

    A reader sees a file's old bytes or its new ones, and a finished write survives a crash. Every
    method fails with `UnavailableError`.
    """

    def __init__(self, location: str) -> None:
        self.location = location
        self._fs, self._root = open_location(location)
        self._local_folder = Path(self._root) if isinstance(self._fs, LocalFileSystem) else None

    def read(self, name: str) -> bytes | None:
        """Return the file's bytes, or None if there is no such file."""
        with self._reporting("read", name), suppress(FileNotFoundError):
            return self._fs.cat_file(self._path(name))
        return None

    def size(self, name: str) -> int:
        """Return the file's length, or 0 if there is no such file."""
        with self._reporting("read", name), suppress(FileNotFoundError):
            return self._fs.size(self._path(name))
        return 0

    def write(self, name: str, data: bytes | bytearray) -> None:
        with self._reporting("write", name):
            if self._local_folder:
                _write_durably(self._local_folder / name, data)
            else:  # an object appears only once its upload is complete
                self._fs.pipe_file(self._path(name), data)

    def renew(self, name: str, data: bytes | bytearray) -> None:
        """Write a file that may be there already. An equal local copy only gets a new time."""
        if self._local_folder:
            with suppress(OSError):
                if _has_contents(self._local_folder / name, data):
                    os.utime(self._local_folder / name)
                    return
        self.write(name, data)

    def remove(self, name: str) -> None:
        with self._reporting("remove", name), suppress(FileNotFoundError):
            self._fs.rm_file(self._path(name))

    def names(self) -> set[str]:
        """List the finished files, and clear away what crashed writes have left."""
        names = set()
        with self._reporting("list", ""), suppress(FileNotFoundError):
            listing = self._fs.ls(self._root, detail=True)
            names = {item["name"].rpartition("/")[2] for item in listing if item["type"] == "file"}
        unfinished = {name for name in names if name.endswith(_PARTIAL)}
        for name in unfinished:
            self._remove_if_abandoned(name)
        return names - unfinished

    def _remove_if_abandoned(self, name: str) -> None:
        with self._reporting("remove", name), suppress(FileNotFoundError):
            age = time.time() - self._fs.modified(self._path(name)).timestamp()
            if age > _ABANDONED_AFTER_SECONDS:
                self._fs.rm_file(self._path(name))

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


def _has_contents(path: Path, data: bytes | bytearray) -> bool:
    """Compare a file with `data` by hash, so that the file is never in memory whole."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest() == hashlib.sha256(data).digest()


def _write_durably(path: Path, data: bytes | bytearray) -> None:
    """Write under a temporary name, sync the bytes, rename, and sync the new name."""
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
    """Create a folder and its parents, and sync each new name."""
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
