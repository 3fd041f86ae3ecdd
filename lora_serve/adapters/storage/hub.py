"""Adapters on the Hugging Face Hub, and in its cache when the Hub cannot be asked."""

import logging
import re
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar
from urllib.parse import quote

from lora_serve.adapters.storage.files import AdapterFiles, download, stamp_files
from lora_serve.errors import AdapterError, LoraServeError, UnavailableError

T = TypeVar("T")

logger = logging.getLogger(__name__)

# No name starts with a dot, and the revision holds no "..", so neither leads out of the cache.
_NAME = r"\w[\w.-]*"
_SOURCE = re.compile(
    rf"(?P<repository>{_NAME}/{_NAME})"
    rf"(?P<folder>(/{_NAME})*)"
    r"(@(?P<revision>(?!.*\.\.)\w[\w./-]*))?",
    re.ASCII,
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_TIMEOUT_SECONDS = 20
_RETRY_SECONDS = (0.5, 1.5)


class HubSource(NamedTuple):
    """`org/name[/folder][@revision]`, taken apart."""

    text: str
    repository: str
    prefix: str
    """What the names of the adapter's files start with: nothing, or its folder and a slash."""
    revision: str

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """Take `text` apart, or return None if it has another form."""
        found = _SOURCE.fullmatch(text)
        if not found:
            return None
        prefix = f"{found['folder']}/".removeprefix("/")
        return cls(text, found["repository"], prefix, found["revision"] or "main")


class _Listing(NamedTuple):
    """What a source's revision means now."""

    commit: str
    sizes: dict[str, int] | None
    """The files under the source's folder. None if the commit is taken from the cache."""


def current_commit(source: HubSource) -> str:
    return _list_files(source).commit


def fetch_snapshot(source: HubSource) -> Path:
    """Download the adapter into the Hub's cache, and return its folder there.

    All the files are from one commit, whatever is pushed meanwhile.
    """
    commit, sizes = _list_files(source)
    folder = _snapshot_folder(source, commit)
    if sizes is None:
        return folder

    def get(names: list[str]) -> Path:
        for name in names:
            if not (folder / name).exists():
                _download_file(source, commit, name)
        return folder

    with _reporting(source):
        download(sizes, get, source.text)
    _remember_commit(source, commit)
    return folder


def _list_files(source: HubSource) -> _Listing:
    """Ask the Hub for the source's commit and files. In an outage, use the cached commit."""
    from huggingface_hub import HfApi, constants

    if constants.HF_HUB_OFFLINE:
        if commit := _cached_commit(source):
            return _Listing(commit, None)
        raise AdapterError(
            f"{source.text!r} is no folder, HF_HUB_OFFLINE is set, and it is not cached"
        )
    ask = partial(
        HfApi().model_info,
        source.repository,
        revision=source.revision,
        files_metadata=True,
        timeout=_TIMEOUT_SECONDS,
    )
    try:
        with _reporting(source):
            info: Any = _retrying(ask)
    except UnavailableError as error:
        commit = _cached_commit(source)
        if commit is None:
            raise
        logger.warning("%s; using the cached commit %s", error, commit)
        return _Listing(commit, None)
    sizes = {
        file.rfilename.removeprefix(source.prefix): file.size or 0
        for file in info.siblings or ()
        if file.rfilename.startswith(source.prefix)
    }
    if source.prefix and not sizes:
        raise AdapterError(
            f"{source.repository} has no folder {source.prefix!r} at {source.revision}"
        )
    return _Listing(info.sha, sizes)


def _download_file(source: HubSource, commit: str, name: str) -> None:
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

    # Ask first, because a download waits out an outage or a rate limit, which can take minutes.
    url = hf_hub_url(source.repository, source.prefix + name, revision=commit)
    _retrying(partial(get_hf_file_metadata, url, timeout=_TIMEOUT_SECONDS))
    hf_hub_download(source.repository, source.prefix + name, revision=commit)


def _retrying(call: Callable[[], T]) -> T:
    """Call again, briefly, while the Hub says that it is busy or broken."""
    from huggingface_hub.errors import HfHubHTTPError

    for seconds in _RETRY_SECONDS:
        try:
            return call()
        except HfHubHTTPError as error:
            if error.response.status_code != 429 and error.response.status_code < 500:
                raise
        time.sleep(seconds)
    return call()


@contextmanager
def _reporting(source: HubSource) -> Iterator[None]:
    """Blame the adapter only for a definite answer. Any other failure may pass."""
    from huggingface_hub import errors

    try:
        yield
    except LoraServeError:
        raise
    except errors.GatedRepoError as error:
        advice = "accept its terms on the Hub, and set HF_TOKEN to that account's token"
        raise AdapterError(f"{source.repository} is gated; {advice}") from error
    except errors.RevisionNotFoundError as error:
        raise AdapterError(f"{source.repository} has no revision {source.revision!r}") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        reason = "the Hub lacks it or denies access; a private repository needs HF_TOKEN"
        raise AdapterError(f"{source.text!r} is no folder, and {reason}") from error
    except Exception as error:  # the client's errors have no common base
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code in (401, 403):
            raise AdapterError(f"access to {source.text} is denied; check HF_TOKEN") from error
        reason = str(cause or error).strip().partition("\n")[0]
        raise UnavailableError(f"cannot fetch {source.text}: {reason}") from error


def _cache_folder(source: HubSource) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, f"models--{source.repository.replace('/', '--')}")


def _snapshot_folder(source: HubSource, commit: str) -> Path:
    return _cache_folder(source) / "snapshots" / commit / source.prefix


def _own_ref(source: HubSource) -> Path:
    """Return the file that remembers this source's commit.

    The Hub's own ref will not do: one repository's folders are fetched at different commits.
    """
    name = quote(f"{source.prefix}@{source.revision}", safe="")
    return _cache_folder(source) / "refs" / "lora-serve" / name


def _remember_commit(source: HubSource, commit: str) -> None:
    """Record what the revision meant, which a download by commit does not."""
    if source.revision == commit:
        return
    ref = _own_ref(source)
    partial_ref = ref.with_name(uuid.uuid4().hex)
    with suppress(OSError):  # the cache may be read-only
        ref.parent.mkdir(parents=True, exist_ok=True)
        partial_ref.write_text(commit)
        partial_ref.replace(ref)


def _cached_commit(source: HubSource) -> str | None:
    """Find the commit that the source was last known to mean, of those with cached weights."""
    commits = [source.revision]
    with suppress(OSError):
        refs = [_own_ref(source), _cache_folder(source) / "refs" / source.revision]
        refs = [ref for ref in refs if ref.is_file()]
        refs.sort(key=lambda ref: ref.stat().st_mtime_ns, reverse=True)
        commits += [ref.read_text().strip() for ref in refs]
    for commit in filter(_COMMIT.fullmatch, commits):
        folder = _snapshot_folder(source, commit)
        sizes = {name: stamp.size for name, stamp in stamp_files(folder).items()}
        if AdapterFiles(folder, sizes).weight_names():
            return commit
    return None
