"""Where adapters come from: a folder, the Hub, or an object store."""

import os
import re
import tempfile
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from lora_serve.adapters.storage.files import TEMPLATE_FOLDER, download, is_relevant, stamps
from lora_serve.adapters.storage.filesystem import open_url
from lora_serve.adapters.storage.hub import HubSource, current_commit, fetch_snapshot
from lora_serve.errors import AdapterError, ForbiddenError, LoraServeError, UnavailableError

_SCHEMES = ("s3://", "gs://")
_ATTEMPTS = 3


def kind_of(path: str, adapter_dir: str | Path | None = None) -> Literal["folder", "hub", "url"]:
    """`org/name`, or a path under it, is a folder if one exists in the working directory or `adapter_dir`."""
    if "://" in path:
        return "url"
    source = HubSource.parse(path)
    if source is None:
        return "folder"
    local_names = (path, source.repository) if source.prefix else (path,)
    roots = (".", adapter_dir or ".")
    is_folder = any(
        os.path.isdir(os.path.join(root, name)) for root in roots for name in local_names
    )
    return "folder" if is_folder else "hub"


def hub_commit(source: str) -> str:
    """The commit that `fetch` would read for a Hub source now. It fails, or uses the cache, as that does."""
    return current_commit(_hub_source(source))


def _hub_source(path: str) -> HubSource:
    source = HubSource.parse(path)
    if source is None:
        raise AdapterError(f"{path!r} is not of the form org/name[/folder][@revision]")
    return source


@contextmanager
def fetch(path: str | Path) -> Iterator[Path]:
    """A local folder with the adapter's files, for the length of the block. A `Path` is always a folder."""
    if isinstance(path, Path) or (kind := kind_of(path)) == "folder":
        if not os.path.isdir(folder := os.path.expanduser(path)):
            raise AdapterError(f"{str(path)!r} is not a folder")
        yield Path(folder)
    elif kind == "hub":
        yield fetch_snapshot(_hub_source(path))
    else:
        with tempfile.TemporaryDirectory(prefix="lora-serve-") as scratch:
            yield _from_object_store(path, Path(scratch))


def confine(path: str | Path, adapter_dir: str | Path | None) -> Path:
    """The real path of a folder under `adapter_dir`. A refusal does not tell whether the folder exists."""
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
    for name, *_ in _stamps_if_readable(folder):
        if not Path(os.path.realpath(folder / name)).is_relative_to(root):
            raise ForbiddenError(
                f"{name} in {str(path)!r} is a link to a file outside --adapter-dir"
            )
    return folder


def fingerprint(folder: Path) -> Hashable:
    """Changes whenever a file of the adapter does. It is empty, and so false, if there is none."""
    return _stamps_if_readable(folder)


def _stamps_if_readable(folder: Path) -> tuple[tuple[str, Hashable], ...]:
    try:
        return tuple(stamps(Path(folder)).items())
    except (OSError, ValueError):
        return ()


def _from_object_store(url: str, scratch: Path) -> Path:
    if not url.startswith(_SCHEMES) or re.search(r"::|[*?\[\s]", url):
        raise AdapterError(f"{url!r} is not a plain s3:// or gs:// URL")
    filesystem, root = open_url(url)
    root = root.rstrip("/")

    def listing() -> dict[str, dict[str, Any]]:
        entries = filesystem.ls(root, detail=True)
        templates = f"{root}/{TEMPLATE_FOLDER}"
        if any(entry["name"].rstrip("/") == templates for entry in entries):
            entries += filesystem.ls(templates, detail=True)
        return {
            entry["name"].removeprefix(f"{root}/"): entry
            for entry in entries
            if entry["type"] == "file"
        }

    def get(names: list[str]) -> Path:
        for name in names:
            (folder / name).parent.mkdir(exist_ok=True)
            filesystem.get_file(f"{root}/{name}", str(folder / name))
        return folder

    with _reporting(url):
        for attempt in range(_ATTEMPTS):
            folder = scratch / str(attempt)
            folder.mkdir()
            before = listing()
            download({name: entry["size"] for name, entry in before.items()}, get, url)
            if _relevant(listing()) == _relevant(before):
                return folder
    raise AdapterError(f"the files of {url} keep changing; try again once they are written")


def _relevant(listing: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    return {name: entry for name, entry in listing.items() if is_relevant(name)}


@contextmanager
def _reporting(path: str) -> Iterator[None]:
    try:
        yield
    except LoraServeError:
        raise
    except FileNotFoundError as error:
        raise AdapterError(f"{path} does not exist") from error
    except Exception as error:  # each client has its own kinds
        if _is_denial(error):
            raise AdapterError(
                f"access to {path} is denied; check the server's credentials"
            ) from error
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UnavailableError(f"cannot fetch {path}: {reason}") from error


def _is_denial(error: Exception) -> bool:
    """s3fs raises `PermissionError`. gcsfs has a class of its own for a 401, and only a text for a 403."""
    is_forbidden = isinstance(error, OSError) and str(error).startswith("Forbidden")
    return isinstance(error, PermissionError) or is_forbidden or getattr(error, "code", None) == 401
