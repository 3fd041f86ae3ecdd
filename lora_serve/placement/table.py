"""The table that the controller broadcasts: name -> adapter -> replicas and pins.

The controller publishes through a `TableLog`, and answers each poll with `log.since(version)`. A
receiver starts from `PlacementTable()` and applies those updates in order.
"""

from collections import Counter, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from immutables import Map

from lora_serve.adapters.versions import Binding
from lora_serve.identity import AdapterInfo, AdapterName, Digest
from lora_serve.placement.hash_slots import Affinity, HashSlots, ReplicaId, assign_hash_slots


class Version(NamedTuple):
    """Orders the tables, across restarts of the controller too."""

    epoch: int
    """Grows each time a controller starts."""
    number: int

    def next(self) -> "Version":
        return Version(self.epoch, self.number + 1)


NO_VERSION = Version(0, 0)
"""Precedes every published version."""
_NOTHING = Binding()


@dataclass(frozen=True, slots=True)
class Placement:
    """Where an adapter's requests go. A cold adapter has none, and goes to its home."""

    replicas: tuple[ReplicaId, ...]
    pinned: bool
    """Whether those replicas must not evict it."""
    by_operator: bool = False
    """An operator's pin holds even against an adapter that needs its room."""


@dataclass(frozen=True, slots=True)
class TableUpdate:
    """What changed between two versions, as plain data that can be sent."""

    base: Version | None
    """The version that it applies to. None means that it is a whole table, and applies to any."""
    version: Version
    hash_slots: HashSlots | None = None
    """None if the replicas have not changed."""
    bound: Mapping[AdapterName, Binding] = field(default_factory=dict)
    unbound: tuple[AdapterName, ...] = ()
    placed: Mapping[Digest, Placement] = field(default_factory=dict)
    unplaced: tuple[Digest, ...] = ()

    @property
    def may_change_placements(self) -> bool:
        return self.base is None or bool(self.placed or self.unplaced or self.unbound)


@dataclass(frozen=True)
class PlacementTable:
    """One version of the names, the replicas and the placements.

    It is immutable. Its maps are persistent, so the next table shares all that did not change.
    """

    version: Version = NO_VERSION
    hash_slots: HashSlots = field(default_factory=dict)
    names: Map[AdapterName, Binding] = field(default_factory=Map)
    placements: Map[Digest, Placement] = field(default_factory=Map)
    """Only of adapters that have a name, and only on live replicas."""
    _names_by_digest: Map[Digest, tuple[AdapterName, ...]] = field(default_factory=Map, repr=False)
    _history_counts: Map[Digest, int] = field(default_factory=Map, repr=False)
    """In how many names' histories each adapter is."""

    @cached_property
    def replicas(self) -> tuple[ReplicaId, ...]:
        return tuple(self.hash_slots)

    @cached_property
    def affinity(self) -> Affinity:
        return Affinity(self.hash_slots)

    def info(self, digest: Digest) -> AdapterInfo | None:
        """Look up an adapter that some name serves, as its active version or by its route."""
        names = self._names_by_digest.get(digest)
        served = self.names[names[0]].served if names else []
        return next((info for info in served if info.digest == digest), None)

    def keeps(self, digest: Digest) -> bool:
        """Whether a new request can still ask for an adapter, if only as `NAME@DIGEST`."""
        return digest in self._names_by_digest or digest in self._history_counts

    def names_of(self, digest: Digest) -> list[AdapterName]:
        return list(self._names_by_digest.get(digest, ()))

    def pins(self, replica: ReplicaId) -> list[AdapterInfo]:
        """List what the replica must not evict once it holds it."""
        return [info for info in self.prefetches(replica) if self.placements[info.digest].pinned]

    def operator_pins(self) -> frozenset[Digest]:
        return frozenset(
            digest for digest, placement in self.placements.items() if placement.by_operator
        )

    def prefetches(self, replica: ReplicaId) -> list[AdapterInfo]:
        """List what the replica should load: its pins first, and the widest spread first."""
        return list(self._adapters_by_replica.get(replica, ()))

    def whole(self) -> TableUpdate:
        """Make the update that turns any table into this one."""
        return TableUpdate(
            base=None,
            version=self.version,
            hash_slots=self.hash_slots,
            bound=dict(self.names.items()),
            placed=dict(self.placements.items()),
        )

    def apply(self, update: TableUpdate) -> "PlacementTable":
        """Make the next table, in time that grows with the update and not with the table.

        Raises `ValueError` if an update was skipped.
        """
        if update.base not in (None, self.version):
            raise ValueError(f"an update to {update.base} cannot apply to {self.version}")
        old = PlacementTable() if update.base is None else self

        names = old.names.mutate()
        for name in update.unbound:
            names.pop(name, None)
        names.update(update.bound)

        names_by_digest = old._names_by_digest.mutate()
        placements = old.placements.mutate()
        for digest, its_names in old._names_after(update).items():
            if its_names:
                names_by_digest[digest] = its_names
            else:
                del names_by_digest[digest]
                placements.pop(digest, None)
        for digest in update.unplaced:
            placements.pop(digest, None)
        placements.update(update.placed)

        return PlacementTable(
            version=update.version,
            hash_slots=old.hash_slots if update.hash_slots is None else update.hash_slots,
            names=names.finish(),
            placements=placements.finish(),
            _names_by_digest=names_by_digest.finish(),
            _history_counts=old._history_counts_after(update),
        )

    @cached_property
    def _adapters_by_replica(self) -> dict[ReplicaId, list[AdapterInfo]]:
        def urgency(digest: Digest) -> tuple[bool, int, Digest]:
            placement = self.placements[digest]
            return not placement.pinned, -len(placement.replicas), digest

        adapters: dict[ReplicaId, list[AdapterInfo]] = {}
        for digest in sorted(self.placements, key=urgency):
            if info := self.info(digest):
                for replica in self.placements[digest].replicas:
                    adapters.setdefault(replica, []).append(info)
        return adapters

    def _names_after(self, update: TableUpdate) -> dict[Digest, tuple[AdapterName, ...]]:
        """Work out the names that serve each digest which gains or loses one in `update`."""
        changed = {*update.unbound, *update.bound}
        gained: dict[Digest, list[AdapterName]] = {}
        for name in changed:
            for info in self.names.get(name, _NOTHING).served:
                gained[info.digest] = []
        for name, binding in update.bound.items():
            for info in binding.served:
                gained.setdefault(info.digest, []).append(name)

        names_after = {}
        for digest, new_names in gained.items():
            kept = [name for name in self.names_of(digest) if name not in changed]
            names_after[digest] = tuple(sorted({*new_names, *kept}))
        return names_after

    def _history_counts_after(self, update: TableUpdate) -> Map[Digest, int]:
        changes: Counter[Digest] = Counter()
        for name in {*update.unbound, *update.bound}:
            changes.subtract(old.info.digest for old in self.names.get(name, _NOTHING).versions)
            changes.update(new.info.digest for new in update.bound.get(name, _NOTHING).versions)
        counts = self._history_counts.mutate()
        for digest, change in changes.items():
            counts[digest] = counts.get(digest, 0) + change
            if not counts[digest]:
                del counts[digest]
        return counts.finish()


class TableLog:
    """Holds the controller's current table, and the last updates for receivers that are behind.

    Each change returns the current table. One that changes nothing makes no new version.
    """

    def __init__(self, epoch: int, num_kept_updates: int = 256) -> None:
        self.table = PlacementTable(Version(epoch, 1))
        self._updates: deque[TableUpdate] = deque(maxlen=num_kept_updates)

    def bind(
        self, names: Mapping[AdapterName, Binding], unbind: Iterable[AdapterName] = ()
    ) -> PlacementTable:
        """Bind some names and drop others. An adapter loses its placement with its last name."""
        known = self.table.names
        bound = {
            name: info for name, info in names.items() if name not in known or known[name] != info
        }
        unbound = tuple(name for name in unbind if name in known and name not in names)
        if bound or unbound:
            version = self.table.version
            self._publish(TableUpdate(version, version.next(), bound=bound, unbound=unbound))
        return self.table

    def set_replicas(self, live: Iterable[ReplicaId]) -> PlacementTable:
        """Set the live replicas. A newcomer has no pins until the next `place`."""
        hash_slots = assign_hash_slots(self.table.hash_slots, live)
        return self._arrange(hash_slots, self.table.placements)

    def place(self, placements: Mapping[Digest, Placement]) -> PlacementTable:
        """Replace all placements, less the adapters and replicas that went during the planning."""
        return self._arrange(self.table.hash_slots, placements)

    def since(self, version: Version) -> list[TableUpdate]:
        """List what brings a receiver up to date: the updates it missed, or the whole table."""
        num_missed = self.table.version.number - version.number
        is_same_epoch = version.epoch == self.table.version.epoch
        if is_same_epoch and 0 <= num_missed <= len(self._updates):
            return [self._updates[index] for index in range(-num_missed, 0)]
        return [self.table.whole()]

    def _arrange(
        self, hash_slots: HashSlots, placements: Mapping[Digest, Placement]
    ) -> PlacementTable:
        """Publish the difference between the current replicas and placements and these."""
        old = self.table
        new = {}
        for digest, placement in placements.items():
            live = tuple(replica for replica in placement.replicas if replica in hash_slots)
            if live and old.info(digest):
                new[digest] = replace(placement, replicas=live)

        update = TableUpdate(
            base=old.version,
            version=old.version.next(),
            hash_slots=None if hash_slots == old.hash_slots else hash_slots,
            placed={
                digest: now for digest, now in new.items() if old.placements.get(digest) != now
            },
            unplaced=tuple(digest for digest in old.placements if digest not in new),
        )
        if update.placed or update.unplaced or update.hash_slots is not None:
            self._publish(update)
        return self.table

    def _publish(self, update: TableUpdate) -> None:
        self.table = self.table.apply(update)
        self._updates.append(update)
