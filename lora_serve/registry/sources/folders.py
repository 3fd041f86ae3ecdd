"""Lists and watches the adapters' folders under --adapter-dir."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from lora_serve.adapters.storage.fetch import confine, fingerprint
from lora_serve.errors import ConfigError, ForbiddenError
from lora_serve.identity import AdapterName
from lora_serve.registry.sources.listing import FolderListing, subfolders_of


class Scan(NamedTuple):
    """What one look at the folders found.

    A watched name that is in neither `fingerprints` nor `removed` is merely missing.
    """

    names: set[AdapterName]
    """Of the folders that hold an adapter, or may."""
    fingerprints: dict[AdapterName, str]
    """Of the watched folders that are there."""
    removed: set[AdapterName]
    """Watched folders that are gone from storage that is plainly still there."""


class AdapterFolders:
    """Lists and finds the subfolders, and tells one that was removed from storage that is away."""

    def __init__(self, adapter_dir: str | None) -> None:
        self.root = Path(os.path.realpath(os.path.expanduser(adapter_dir))) if adapter_dir else None
        if self.root and not self.root.is_dir():
            raise ConfigError(f"adapter_dir {adapter_dir!r} is not a folder")
        self._listing = FolderListing()
        # The device and inode of the root, and its folders, when it last had any.
        self._last_identity: tuple[int, int] | None = None
        self._last_names: set[AdapterName] = set()

    def scan(self, watched: Collection[AdapterName]) -> Scan | None:
        """Look at the root and the `watched` folders. None while it is unreadable or unmounted."""
        if self.root is None:
            return Scan(set(), {}, set(watched))
        try:
            identity = _identity(self.root)
            names = subfolders_of(self.root)
            adapter_names = self._listing.update(self.root, names)
            fingerprints = {}
            for name in watched:
                if found := self.fingerprint(name):
                    fingerprints[name] = found
            missing = (name for name in watched if name not in fingerprints)
            removed = {name for name in missing if self._is_removed(self.root, name, names)}
            if _identity(self.root) != identity:
                return None
        except OSError:
            return None
        if names:
            self._last_identity = identity
            self._last_names = names
        elif self._last_identity not in (None, identity):  # another, empty folder is in its place
            return None
        return Scan(adapter_names, fingerprints, removed)

    def name_of(self, path: str) -> AdapterName | None:
        """Find the name of the folder that a request gave by its name or by its path."""
        if self.root is None or not path.isprintable():
            return None
        if "/" not in path:
            is_visible = bool(path) and not path.startswith(".")
            return AdapterName(path) if is_visible and os.path.isdir(self.root / path) else None
        try:
            folder = confine(path, self.root)
        except ForbiddenError:
            return None
        # A link may have led to a folder whose own name is no text.
        name = AdapterName(str(folder.relative_to(self.root)))
        holds_adapter = folder != self.root and fingerprint(folder)
        return name if holds_adapter and name.isprintable() else None

    def path(self, name: str) -> Path:
        return confine(name, self.root)

    def is_at(self, name: AdapterName, source: str | Path) -> bool:
        """Whether `source` is the real path of the folder of this name."""
        return self.root is not None and Path(os.path.realpath(self.root / name)) == source

    def fingerprint(self, name: AdapterName) -> str | None:
        """Return a text that changes whenever the folder's files do, or None if it is gone."""
        if self.root is None:
            return None
        folder = self.root / name
        stamps = fingerprint(folder)
        return repr(stamps) if stamps or os.path.isdir(folder) else None

    def _is_removed(self, root: Path, name: AdapterName, names: set[AdapterName]) -> bool:
        """Whether a missing folder was removed, as opposed to being on storage that is away.

        A broken link, or a parent that has lost all it held, may be a mount that will come back.
        """
        parent, _, own_name = name.rpartition("/")
        if not parent:
            is_storage_there = bool(names) or self._last_names == {name}
            return is_storage_there and not os.path.lexists(root / name)
        if not os.path.isdir(root / parent):
            return self._is_removed(root, AdapterName(parent), names)
        siblings = os.listdir(root / parent)
        return bool(siblings) and own_name not in siblings


def _identity(folder: Path) -> tuple[int, int]:
    status = folder.stat()
    return status.st_dev, status.st_ino
