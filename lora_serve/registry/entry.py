"""What the registry holds under one name, and how each kind of change rewrites that.

The fields of the pydantic models are keys of `registry.json`.
"""

import time
from collections.abc import Set
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, WrapSerializer

from lora_serve.identity import AdapterInfo, AdapterName, Digest

_STORED_INFO_KEYS = {
    "digest": "digest",
    "num_parameters": "parameters",
    "vocab_size": "vocab_size",
    "has_tokenizer": "has_tokenizer",
    "eos_token_ids": "end_tokens",
    "unsummable": "unsummable",
    "parts": "parts",
    "classifier": "classifier",
    "trained_on": "trained_on",
}
"""Each field of `AdapterInfo`, with its key in the file. The keys belong to the format."""
_OPTIONAL_KEYS = ("classifier", "trained_on")


def _fields_from_stored(info: Any) -> Any:
    if not isinstance(info, dict):
        return info
    return {field: info[key] for field, key in _STORED_INFO_KEYS.items() if key in info}


def _stored_from_fields(info: AdapterInfo, dump: Any) -> dict[str, Any]:
    stored = {_STORED_INFO_KEYS[field]: value for field, value in dump(info).items()}
    return {key: value for key, value in stored.items() if value or key not in _OPTIONAL_KEYS}


_StoredInfo = Annotated[
    AdapterInfo, BeforeValidator(_fields_from_stored), WrapSerializer(_stored_from_fields)
]


class Record(BaseModel, frozen=True):
    """A name's active version, and where that came from."""

    info: _StoredInfo
    source: str
    """Empty for a push, whose files are gone."""
    origin: Literal["loaded", "pushed", "flag", "folder", "hub"]
    """By the load route, by a push, by --lora-modules, or by a first use."""
    pinned: bool = False
    fingerprint: str = ""
    """What a followed source was when it was read: a folder's file stamps, or a Hub commit."""

    @property
    def follows_folder(self) -> bool:
        """Whether changes to the folder of its name are served, as after a load from there."""
        return self.origin == "folder" or (self.origin == "loaded" and bool(self.fingerprint))


class StoredVersion(BaseModel, frozen=True):
    """One adapter in a name's history."""

    info: _StoredInfo
    created: int = Field(default_factory=lambda: int(time.time()))
    source: str = ""
    previous: Digest | None = None
    """The version whose traffic it took over, and which a rollback from it returns to."""
    pushed_by: str | None = None
    """The tenant whose `max_stored_bytes` it counts against."""
    num_bytes: int = 0
    """What a pushed version takes in the store."""


class StoredTarget(BaseModel, frozen=True):
    """One target of a route."""

    name: AdapterName | None
    """None for the base model, whose name is only a setting."""
    digest: Digest | None = None
    weight: float


@dataclass(frozen=True, slots=True)
class Entry:
    """One name's share of the registry. Each change makes a new entry."""

    name: AdapterName
    record: Record | None = None
    history: tuple[StoredVersion, ...] = ()
    """The newest first. It holds the active version, and every one that a route names."""
    route: tuple[StoredTarget, ...] = ()
    is_tombstoned: bool = False

    @property
    def digests(self) -> list[Digest]:
        return [version.info.digest for version in self.history]

    @property
    def active_digest(self) -> Digest | None:
        return self.record.info.digest if self.record else None

    @property
    def rollback_digest(self) -> Digest | None:
        """The version that ends a canary or an alias, or else the one that served before."""
        stable = self._stable_version()
        if stable is None:
            return self.active_digest
        if len(self._live_targets()) > 1:
            return stable.info.digest
        return stable.previous if stable.previous in self.digests else None

    def version(self, digest: Digest | None) -> StoredVersion | None:
        return next((version for version in self.history if version.info.digest == digest), None)

    def with_staged(self, version: StoredVersion) -> Self:
        """Add a version to the history, unless it is there."""
        if version.info.digest in self.digests:
            return self
        return replace(self, history=(version, *self.history))

    def with_active(self, record: Record, *, keeps_route: bool) -> Self:
        """Make a record's adapter the active version. If that is a change, it is the newest."""
        digest = record.info.digest
        version = StoredVersion(info=record.info, source=record.source)
        if known := self.version(digest):
            changes: dict[str, Any] = {"info": record.info, "source": record.source or known.source}
            if digest != self.active_digest:
                changes["created"] = version.created
            version = known.model_copy(update=changes)

        if digest == self.active_digest:
            history = self._history_with(version)
        else:
            history = (version, *self.without_version(digest).history)
        route = self.route if keeps_route else ()
        return self._succeeded_by(type(self)(self.name, record, history, route))

    def with_route(self, route: tuple[StoredTarget, ...]) -> Self:
        return self._succeeded_by(replace(self, route=route))

    def without_version(self, digest: Digest) -> Self:
        history = tuple(version for version in self.history if version.info.digest != digest)
        return replace(self, history=history)

    def without_source(self, routed: Set[Digest]) -> Self:
        """Drop what was read from a source that is gone, but for the `routed` versions."""
        history = tuple(
            version
            for version in self.history
            if version.pushed_by is not None or version.info.digest in routed
        )
        return type(self)(self.name, None, history, self.route)

    def trimmed(self, num_kept: int, routed: Set[Digest]) -> Self:
        """Keep the newest `num_kept` versions, beside the active one and the `routed` ones."""
        spare = [
            digest
            for digest in self.digests
            if digest != self.active_digest and digest not in routed
        ]
        dropped = set(spare[num_kept:])
        history = tuple(version for version in self.history if version.info.digest not in dropped)
        return replace(self, history=history)

    def _live_targets(self) -> list[StoredTarget]:
        return [target for target in self.route if target.weight]

    def _stable_version(self) -> StoredVersion | None:
        """Return the oldest of the name's own versions that get its traffic."""
        serving = {self.active_digest}
        if self.route:
            own = (target for target in self._live_targets() if target.name == self.name)
            serving = {target.digest or self.active_digest for target in own}
        oldest_first = reversed(self.history)
        return next((version for version in oldest_first if version.info.digest in serving), None)

    def _succeeded_by(self, after: Self) -> Self:
        """Return `after`. If its traffic has moved on to a newer version, note from which."""
        old = self._stable_version()
        new = after._stable_version()
        if old is None or new is None:
            return after
        if after.digests.index(new.info.digest) >= after.digests.index(old.info.digest):
            return after
        successor = new.model_copy(update={"previous": old.info.digest})
        return replace(after, history=after._history_with(successor))

    def _history_with(self, changed: StoredVersion) -> tuple[StoredVersion, ...]:
        digest = changed.info.digest
        return tuple(changed if old.info.digest == digest else old for old in self.history)
