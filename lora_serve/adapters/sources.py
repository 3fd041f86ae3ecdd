"""Where adapters come from: a folder, the Hub, or an object store."""

import os
import re
import tempfile
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from lora_serve.adapters.files import LORA_CONFIG, MODEL_CONFIG, Files, is_relevant, stamps
from lora_serve.adapters.storage import open_url
from lora_serve.errors import AdapterError, ForbiddenError, LoraServeError, UnavailableError

_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*(@(?!.*\.\.)\w[\w./-]*)?", re.ASCII)
_SCHEMES = ("s3://", "gs://")
_HUB_TIMEOUT_SECONDS = 20
_ATTEMPTS = 3


def kind_of(path: str, adapter_dir: str | Path | None = None) -> Literal["folder", "hub", "url"]:
    """`org/name` is a folder if one exists, in the working directory or in `adapter_dir`."""
    if "://" in path:
        return "url"
    is_folder = any(os.path.isdir(os.path.join(root, path)) for root in (".", adapter_dir or "."))
    return "hub" if _REPOSITORY.fullmatch(path) and not is_folder else "folder"


@contextmanager
def fetch(path: str | Path) -> Iterator[Path]:
    """A local folder with the adapter's files, for the length of the block. A `Path` is always a folder."""
    if isinstance(path, Path) or (kind := kind_of(path)) == "folder":
        if not os.path.isdir(folder := os.path.expanduser(path)):
            raise AdapterError(f"{str(path)!r} is not a folder")
        yield Path(folder)
    elif kind == "hub":
        yield _from_hub(path)
    else:
        with tempfile.TemporaryDirectory(prefix="lora-serve-") as scratch:
            yield _from_object_store(path, Path(scratch))


def confine(path: str | Path, adapter_dir: str | Path | None) -> Path:
    """The real path of a folder under `adapter_dir`. A refusal does not tell whether the folder exists."""
    if adapter_dir is None:
        raise ForbiddenError("local adapters can only be loaded from --adapter-dir, which is not set")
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
            raise ForbiddenError(f"{name} in {str(path)!r} is a link to a file outside --adapter-dir")
    return folder


def fingerprint(folder: Path) -> Hashable:
    """Changes whenever a file of the adapter does. It is empty, and so false, if there is none."""
    return _stamps_if_readable(folder)


def _stamps_if_readable(folder: Path) -> tuple[tuple[str, Hashable], ...]:
    try:
        return tuple(stamps(Path(folder)).items())
    except (OSError, ValueError):
        return ()


def _download(sizes: dict[str, int], get: Callable[[list[str]], Path], path: str) -> Path:
    """The configs first, since they say which weights are needed."""
    sizes = {name: size for name, size in sizes.items() if "/" not in name and is_relevant(name)}
    listed = Files(Path(), sizes)
    if not listed.texts:
        raise AdapterError(f"{path} holds no adapter")
    listed.check_sizes(listed.texts)
    files = Files(get(listed.texts), sizes)
    files.check_sizes(weights := files.weights())
    return get(weights) if weights else files.folder


def _from_hub(path: str) -> Path:
    from huggingface_hub import HfApi, errors, hf_hub_download, try_to_load_from_cache

    repository, _, revision = path.partition("@")
    absent = errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError

    def get(names: list[str]) -> Path:
        # All from one commit, so that a push in between cannot mix two versions.
        files = [hf_hub_download(repository, name, revision=info.sha) for name in names]
        return Path(files[0]).parent

    with _reporting(path):
        try:
            info = HfApi().model_info(
                repository, revision=revision or None, files_metadata=True, timeout=_HUB_TIMEOUT_SECONDS
            )
        except absent as error:
            raise AdapterError(f"{path!r} is no folder, and the Hub lacks it or denies access") from error
        except errors.OfflineModeIsEnabled:
            for config in LORA_CONFIG, MODEL_CONFIG:
                cached = try_to_load_from_cache(repository, config, revision=revision or None)
                if isinstance(cached, str):
                    return Path(cached).parent
            reason = "HF_HUB_OFFLINE is set, and it is not cached"
            raise AdapterError(f"{path!r} is no folder, {reason}") from None
        return _download({file.rfilename: file.size or 0 for file in info.siblings or ()}, get, path)


def _from_object_store(url: str, scratch: Path) -> Path:
    if not url.startswith(_SCHEMES) or re.search(r"::|[*?\[\s]", url):
        raise AdapterError(f"{url!r} is not a plain s3:// or gs:// URL")
    filesystem, root = open_url(url)
    root = root.rstrip("/")

    def listing() -> dict[str, dict[str, Any]]:
        entries = {e["name"].removeprefix(f"{root}/"): e for e in filesystem.ls(root, detail=True)}
        return {
            name: entry for name, entry in entries.items() if entry["type"] == "file" and is_relevant(name)
        }

    def get(names: list[str]) -> Path:
        for name in names:
            filesystem.get_file(f"{root}/{name}", str(folder / name))
        return folder

    with _reporting(url):
        for attempt in range(_ATTEMPTS):
            (folder := scratch / str(attempt)).mkdir()
            before = listing()
            _download({name: entry["size"] for name, entry in before.items()}, get, url)
            if listing() == before:
                return folder
    raise AdapterError(f"the files of {url} keep changing; try again once they are written")


@contextmanager
def _reporting(path: str) -> Iterator[None]:
    try:
        yield
    except LoraServeError:
        raise
    except FileNotFoundError as error:
        raise AdapterError(f"{path} does not exist") from error
    except Exception as error:  # each client has its own kinds
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, PermissionError) or status in (401, 403):
            raise AdapterError(f"access to {path} is denied") from error
        reason = str(error).strip().partition("\n")[0]
        raise UnavailableError(f"cannot fetch {path}: {reason}") from error
