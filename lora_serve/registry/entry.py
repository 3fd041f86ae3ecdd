"""What the registry holds under one name, and how each kind of change rewrites that.

The fields of the pydantic models are keys of `registry.json`.
"""

import time
from collections import defaultdict
from collections.abc import Set
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, WrapSerializer

from lora_serve.identity import AdapterInfo, AdapterName, Digest
from lora_serve.registry import rollback
from lora_serve.registry.rollback import Model, Traffic, Trail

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
    pushed_by: str | None = None
    """The tenant whose `max_stored_bytes` it counts against."""
    num_bytes: int = 0
    """What a pushed version takes in the store."""
    num_metadata_bytes: int = 0
    """What its labels and end tokens take in the registry."""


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
    trail: Trail = ()
    """Where one rollback after another would go. Its own versions there are in the history."""

    @property
    def digests(self) -> list[Digest]:
        return [version.info.digest for version in self.history]

    @property
    def active_digest(self) -> Digest | None:
        return self.record.info.digest if self.record else None

    @property
    def traffic(self) -> Traffic:
        if not self.route:
            return {Model(self.name, self.active_digest): 1.0} if self.record else {}
        weights: defaultdict[Model, float] = defaultdict(float)
        for target in self.route:
            own_active = self.active_digest if target.name == self.name else None
            if target.weight:
                weights[Model(target.name, target.digest or own_active)] += target.weight
        return dict(weights)

    def version(self, digest: Digest | None) -> StoredVersion | None:
        return next((version for version in self.history if version.info.digest == digest), None)

    def with_staged(self, version: StoredVersion) -> Self:
        """Add a pushed version to the history. One that was only read becomes a pushed one."""
        known = self.version(version.info.digest)
        if known is None:
            return replace(self, history=(version, *self.history))
        if known.pushed_by is not None:
            return self
        pushed = version.model_copy(update={"created": known.created, "source": known.source})
        return replace(self, history=self._history_with(pushed))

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
        after = type(self)(self.name, record, history, route)
        trail = rollback.after_change(
            self.name, self._trail_under(after), self.traffic, after.traffic
        )
        return replace(after, trail=trail)._keeping(set(after.digests))

    def with_route(self, route: tuple[StoredTarget, ...]) -> Self:
        after = replace(self, route=route)
        trail = rollback.after_route(self.name, self.trail, self.traffic, after.traffic)
        return replace(after, trail=trail)._keeping(set(self.digests))

    def without_version(self, digest: Digest) -> Self:
        return self._keeping(set(self.digests) - {digest})

    def without_source(self, routed: Set[Digest]) -> Self:
        """Drop what was read from a source that is gone, but for the `routed` versions."""
        pushed = {version.info.digest for version in self.history if version.pushed_by is not None}
        return replace(self, record=None, is_tombstoned=False)._keeping(pushed | routed)

    def trimmed(self, num_kept: int, routed: Set[Digest]) -> Self:
        """Keep `num_kept` versions, beside the active one and the `routed` ones.

        The one that a rollback needs comes first, and then the newest.
        """
        in_use = {self.active_digest, *routed}
        spare = [digest for digest in self.digests if digest not in in_use]
        if len(spare) <= num_kept:
            return self
        served = [old.digest for old in self.trail if old.name == self.name and old.digest in spare]
        ranked = sorted(spare, key=lambda digest: digest not in served[:1])
        kept = in_use.union(ranked[:num_kept])
        if num_kept:  # even where a rollback takes the only place, what was just staged stays
            kept.add(self.digests[0])
        return self._keeping(kept)

    def _keeping(self, digests: Set[Digest | None]) -> Self:
        """Drop all other versions, from the history and from the trail."""
        history = tuple(version for version in self.history if version.info.digest in digests)
        trail = tuple(old for old in self.trail if old.name != self.name or old.digest in digests)
        return replace(self, history=history, trail=trail if history or self.route else ())

    def _trail_under(self, after: Self) -> Trail:
        """Return the trail, moved along if a canary's stable side follows a source that changed."""
        old = Model(self.name, self.active_digest)
        new = Model(self.name, after.active_digest)
        has_followed = self.trail[:1] == (old,) and new in after.traffic and new not in self.traffic
        return (new, *self.trail) if has_followed else self.trail

    def _history_with(self, changed: StoredVersion) -> tuple[StoredVersion, ...]:
        digest = changed.info.digest
        return tuple(changed if old.info.digest == digest else old for old in self.history)
