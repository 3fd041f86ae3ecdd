"""Finds which folders under --adapter-dir hold adapters, at a bounded cost for each scan."""

import os
import time
from collections import deque
from collections.abc import Set
from contextlib import suppress
from itertools import islice
from pathlib import Path

from lora_serve.adapters.storage.files import LORA_CONFIG, MODEL_CONFIG
from lora_serve.identity import AdapterName

_SECONDS_PER_SCAN = 0.25
_NUM_REVISITS_PER_SCAN = 256
_MAX_DEPTH = 4
"""The parts of a listed name, as in `team/project/run/checkpoint-100`."""
_MAX_ENTRIES = 20_000
"""How much is looked at within one subfolder of the root, which may be a tree of logs."""


class FolderListing:
    """Looks into the root's new subfolders first, and then again into the others in turn.

    A subfolder that no scan has had the time for is taken to be an adapter. Listing is only for
    show: a folder is served from its first use, whether or not it has been found.
    """

    def __init__(self) -> None:
        self._found: dict[AdapterName, list[AdapterName]] = {}
        """The adapters in each subfolder, in the order in which those were last looked into."""

    def update(self, root: Path, subfolders: Set[AdapterName]) -> set[AdapterName]:
        """Look into some of the root's subfolders, and return all the names that are known."""
        found = {name: inner for name, inner in self._found.items() if name in subfolders}
        due = [*(subfolders - found.keys()), *islice(found, _NUM_REVISITS_PER_SCAN)]
        deadline = time.monotonic() + _SECONDS_PER_SCAN
        for name in due:
            found.pop(name, None)
            found[name] = _adapters_in(root, name)
            if time.monotonic() > deadline:
                break
        self._found = found
        return {name for subfolder in subfolders for name in found.get(subfolder, [subfolder])}


def subfolders_of(root: Path) -> set[AdapterName]:
    with os.scandir(root) as entries:
        return {AdapterName(entry.name) for entry in entries if entry.is_dir() and _shows(entry)}


def _adapters_in(root: Path, subfolder: AdapterName) -> list[AdapterName]:
    """List the adapters at and below a subfolder, the shallowest first.

    Nothing below a link is listed, since a request for it would get the name of its real path.
    """
    max_depth = 1 if os.path.islink(root / subfolder) else _MAX_DEPTH
    adapters = []
    pending = deque([subfolder])
    num_entries_left = _MAX_ENTRIES
    while pending and num_entries_left:
        name = pending.popleft()
        with suppress(OSError), os.scandir(root / name) as listing:
            entries = list(islice(listing, num_entries_left))
            num_entries_left -= len(entries)
            if any(entry.name in (LORA_CONFIG, MODEL_CONFIG) for entry in entries):
                adapters.append(name)
            if name.count("/") + 1 < max_depth:
                inner = (entry for entry in entries if entry.is_dir(follow_symlinks=False))
                pending += (AdapterName(f"{name}/{entry.name}") for entry in filter(_shows, inner))
    return adapters


def _shows(entry: os.DirEntry[str]) -> bool:
    return entry.name.isprintable() and not entry.name.startswith(".")
