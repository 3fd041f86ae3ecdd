"""Gets an adapter's files from its source: a folder, the Hub, or an object store."""

import os
import re
import tempfile
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal

from fsspec import AbstractFileSystem

from lora_serve.adapters.storage.files import (
    TEMPLATE_FOLDER,
    Stamp,
    download,
    is_adapter_file,
    stamp_files,
)
from lora_serve.adapters.storage.filesystem import open_url
from lora_serve.adapters.storage.hub import HubSource, current_commit, fetch_snapshot
from lora_serve.errors import AdapterError, ForbiddenError, LoraServeError, UnavailableError

_SCHEMES = ("s3://", "gs://")
_NUM_ATTEMPTS = 3

_Listing = dict[str, dict[str, Any]]
"""What fsspec says of each object, by its name within the adapter's prefix."""


def kind_of(source: str, adapter_dir: str | Path | None = None) -> Literal["folder", "hub", "url"]:
    """Tell what kind of place `source` names.

    `org/name`, or a path under it, is a folder if one exists in the working directory or in
    `adapter_dir`, and is otherwise on the Hub.
    """
    if "://" in source:
        return "url"
    on_hub = HubSource.parse(source)
    if on_hub is None:
        return "folder"
    names = (source, on_hub.repository) if on_hub.prefix else (source,)
    candidates = [os.path.join(root, name) for root in (".", adapter_dir or ".") for name in names]
    return "folder" if any(map(os.path.isdir, candidates)) else "hub"


@contextmanager
def fetch(source: str | Path) -> Iterator[Path]:
    """Provide a local folder with the adapter's files, for the length of the block.

    A `Path` is always taken as a folder.
    """
    if isinstance(source, Path) or (kind := kind_of(source)) == "folder":
        folder = os.path.expanduser(source)
        if not os.path.isdir(folder):
            raise AdapterError(f"{str(source)!r} is not a folder")
        yield Path(folder)
    elif kind == "hub":
        yield fetch_snapshot(_parse_hub_source(source))
    else:
        with tempfile.TemporaryDirectory(prefix="lora-serve-") as scratch:
            yield _fetch_objects(source, Path(scratch))


def hub_commit(source: str) -> str:
    """Return the commit that `fetch` would read now. Failures and the cache are handled alike."""
    return current_commit(_parse_hub_source(source))


def confine(path: str | Path, adapter_dir: str | Path | None) -> Path:
    """Return the real path of a folder, which must lie under `adapter_dir` with all its links.

    A refusal does not tell whether the folder exists.
    """
    if adapter_dir is None:
        raise ForbiddenError(
            "local adapters can only be loaded from --adapter-dir, which is not set"
        )
    root = Path(os.path.realpath(os.path.expanduser(adapter_dir)))
    try:
        candidates = [Path(os.path.realpath(start / path)) for start in (root, Path.cwd())]
    except ValueError:  # a NUL or a lone surrogate
        candidates = []
    inside = [candidate for candidate in candidates if candidate.is_relative_to(root)]
    if not inside:
        raise ForbiddenError(f"{str(path)!r} is outside --adapter-dir")
    folder = next(filter(os.path.isdir, inside), inside[0])
    for name in _stamps_if_readable(folder):
        if not Path(os.path.realpath(folder / name)).is_relative_to(root):
            raise ForbiddenError(
                f"{name} in {str(path)!r} is a link to a file outside --adapter-dir"
            )
    return folder


def fingerprint(folder: Path) -> Hashable:
    """Return a value that changes whenever a file of the adapter does, and is false if it has none.

    The registry stores its `repr`, so a change to that makes every folder be read again.
    """
    return tuple(_stamps_if_readable(folder).items())


def _stamps_if_readable(folder: Path) -> dict[str, Stamp]:
    try:
        return stamp_files(Path(folder))
    except (OSError, ValueError):
        return {}


def _parse_hub_source(source: str) -> HubSource:
    parsed = HubSource.parse(source)
    if parsed is None:
        raise AdapterError(f"{source!r} is not of the form org/name[/folder][@revision]")
    return parsed


def _fetch_objects(url: str, scratch: Path) -> Path:
    """Download an adapter from an object store, and start again if it changed meanwhile."""
    if not url.startswith(_SCHEMES) or re.search(r"::|[*?\[\s]", url):
        raise AdapterError(f"{url!r} is not a plain s3:// or gs:// URL")
    filesystem, prefix = open_url(url)
    prefix = prefix.rstrip("/")
    with _reporting(url):
        for attempt in range(_NUM_ATTEMPTS):
            folder = scratch / str(attempt)
            folder.mkdir()
            before = _list_objects(filesystem, prefix)
            sizes = {name: details["size"] for name, details in before.items()}
            download(sizes, partial(_get_objects, filesystem, prefix, folder), url)
            after = _list_objects(filesystem, prefix)
            if _only_adapter_files(after) == _only_adapter_files(before):
                return folder
    raise AdapterError(f"the files of {url} keep changing; try again once they are written")


def _list_objects(filesystem: AbstractFileSystem, prefix: str) -> _Listing:
    items = filesystem.ls(prefix, detail=True)
    templates = f"{prefix}/{TEMPLATE_FOLDER}"
    if any(item["name"].rstrip("/") == templates for item in items):
        items += filesystem.ls(templates, detail=True)
    files = [item for item in items if item["type"] == "file"]
    return {item["name"].removeprefix(f"{prefix}/"): item for item in files}


def _get_objects(
    filesystem: AbstractFileSystem, prefix: str, folder: Path, names: list[str]
) -> Path:
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        filesystem.get_file(f"{prefix}/{name}", str(folder / name))
    return folder


def _only_adapter_files(listing: _Listing) -> _Listing:
    return {name: details for name, details in listing.items() if is_adapter_file(name)}


@contextmanager
def _reporting(url: str) -> Iterator[None]:
    """Blame the adapter if it is missing or forbidden. Any other failure may pass."""
    try:
        yield
    except LoraServeError:
        raise
    except FileNotFoundError as error:
        raise AdapterError(f"{url} does not exist") from error
    except Exception as error:  # each client has its own kinds
        if _is_denial(error):
            raise AdapterError(
                f"access to {url} is denied; check the server's credentials"
            ) from error
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UnavailableError(f"cannot fetch {url}: {reason}") from error


def _is_denial(error: Exception) -> bool:
    """Tell whether an object store refused our credentials.

    s3fs raises `PermissionError`. gcsfs has a class of its own for a 401, and only a text for a
    403.
    """
    is_forbidden = isinstance(error, OSError) and str(error).startswith("Forbidden")
    return isinstance(error, PermissionError) or is_forbidden or getattr(error, "code", None) == 401
