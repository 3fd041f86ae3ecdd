"""The table that the controller broadcasts: name -> adapter -> replicas and pins.

The controller publishes through a `TableLog` and answers each poll with `log.since(version)`. A receiver
starts from `PlacementTable()` and applies those updates in order.
"""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from immutables import Map

from lora_serve.identity import AdapterInfo, AdapterName, Digest
from lora_serve.placement.hash_slots import Affinity, ReplicaId, Seats, reseat


class Version(NamedTuple):
    epoch: int
    """Grows each time a controller starts."""
    n: int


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
    """What changed between two versions. Plain data, to be pickled."""

    base: Version | None
    """The version that it applies to. None means that it holds a whole table, and applies to any."""
    version: Version
    seats: Seats | None = None
    bound: Mapping[AdapterName, AdapterInfo | None] = field(default_factory=dict)
    unbound: tuple[AdapterName, ...] = ()
    placed: Mapping[Digest, Placement] = field(default_factory=dict)
    unplaced: tuple[Digest, ...] = ()


@dataclass(frozen=True)
class PlacementTable:
    """Immutable. Its maps are persistent, so the next table shares all that did not change."""

    version: Version = Version(0, 0)  # noqa: RUF009
    """The default precedes every published version."""
    seats: Seats = field(default_factory=dict)
    names: Map[AdapterName, AdapterInfo | None] = field(default_factory=Map)
    """None stands for a folder that is listed but not read yet."""
    placements: Map[Digest, Placement] = field(default_factory=Map)
    """Only of adapters that have a name, and only on live replicas."""
    _aliases: Map[Digest, tuple[AdapterName, ...]] = field(default_factory=Map, repr=False)

    @cached_property
    def replicas(self) -> tuple[ReplicaId, ...]:
        return tuple(self.seats)

    @cached_property
    def affinity(self) -> Affinity:
        return Affinity(self.seats)

    def info(self, digest: Digest) -> AdapterInfo | None:
        """None once no name is bound to the digest, which is when replicas may free it."""
        aliases = self._aliases.get(digest)
        return self.names[aliases[0]] if aliases else None

    def names_of(self, digest: Digest) -> list[AdapterName]:
        return list(self._aliases.get(digest, ()))

    def pins(self, replica: ReplicaId) -> list[AdapterInfo]:
        """What the replica must not evict once it holds it."""
        return [info for info in self.prefetches(replica) if self.placements[info.digest].pinned]

    def operator_pins(self) -> frozenset[Digest]:
        return frozenset(
            digest for digest, placement in self.placements.items() if placement.by_operator
        )

    def prefetches(self, replica: ReplicaId) -> list[AdapterInfo]:
        """What the replica should load: its pins first, the widest spread first."""
        return list(self._by_replica.get(replica, ()))

    @cached_property
    def _by_replica(self) -> dict[ReplicaId, list[AdapterInfo]]:
        adapters: dict[ReplicaId, list[AdapterInfo]] = {}
        by_urgency = sorted(
            (not p.pinned, -len(p.replicas), digest) for digest, p in self.placements.items()
        )
        for info in filter(None, (self.info(digest) for *_, digest in by_urgency)):
            for replica in self.placements[info.digest].replicas:
                adapters.setdefault(replica, []).append(info)
        return adapters

    def whole(self) -> TableUpdate:
        """The update that turns any table into this one."""
        names, placements = dict(self.names.items()), dict(self.placements.items())
        return TableUpdate(None, self.version, self.seats, bound=names, placed=placements)

    def apply(self, update: TableUpdate) -> "PlacementTable":
        """The next table, in time that grows with the update. Raises ValueError if one was skipped."""
        if update.base not in (None, self.version):
            raise ValueError(f"an update to {update.base} cannot apply to {self.version}")
        old = PlacementTable() if update.base is None else self
        names, aliases, placements = (
            old.names.mutate(),
            old._aliases.mutate(),
            old.placements.mutate(),
        )
        for name in update.unbound:
            names.pop(name, None)
        names.update(update.bound)
        for digest, its_names in old._aliases_after(update).items():
            if its_names:
                aliases[digest] = its_names
            else:
                del aliases[digest]
                placements.pop(digest, None)
        for digest in update.unplaced:
            placements.pop(digest, None)
        placements.update(update.placed)
        seats = old.seats if update.seats is None else update.seats
        return PlacementTable(
            update.version, seats, names.finish(), placements.finish(), aliases.finish()
        )

    def _aliases_after(self, update: TableUpdate) -> dict[Digest, tuple[AdapterName, ...]]:
        """The names of each digest that gains or loses one."""
        changed = {*update.unbound, *update.bound}
        gained: dict[Digest, list[AdapterName]] = {
            info.digest: [] for name in changed if (info := self.names.get(name))
        }
        for name, info in update.bound.items():
            if info:
                gained.setdefault(info.digest, []).append(name)
        return {
            digest: tuple(
                sorted(new + [name for name in self.names_of(digest) if name not in changed])
            )
            for digest, new in gained.items()
        }


class TableLog:
    """The controller's side: the current table, and the last updates for receivers that are behind.

    Each change returns the current table. One that changes nothing makes no new version.
    """

    def __init__(self, epoch: int, keep: int = 256) -> None:
        self.table = PlacementTable(Version(epoch, 1))
        self._updates: deque[TableUpdate] = deque(maxlen=keep)

    def bind(
        self, names: Mapping[AdapterName, AdapterInfo | None], unbind: Iterable[AdapterName] = ()
    ) -> PlacementTable:
        """Bind some names and drop others. An adapter that loses its last name loses its placement."""
        known = self.table.names
        bound = {
            name: info for name, info in names.items() if name not in known or known[name] != info
        }
        unbound = tuple(name for name in unbind if name in known and name not in names)
        if bound or unbound:
            self._publish(TableUpdate(*self._versions(), bound=bound, unbound=unbound))
        return self.table

    def set_replicas(self, live: Iterable[ReplicaId]) -> PlacementTable:
        """Set the live replicas. A newcomer has no pins until the next `place`."""
        return self._arrange(reseat(self.table.seats, live), self.table.placements)

    def place(self, placements: Mapping[Digest, Placement]) -> PlacementTable:
        """Replace all placements. Adapters and replicas that went while they were planned are left out."""
        return self._arrange(self.table.seats, placements)

    def since(self, version: Version) -> list[TableUpdate]:
        """What brings a receiver up to date: nothing, the updates that it missed, or the whole table."""
        missed = self.table.version.n - version.n
        if version.epoch != self.table.version.epoch or not 0 <= missed <= len(self._updates):
            return [self.table.whole()]
        return [self._updates[index] for index in range(-missed, 0)]

    def _arrange(self, seats: Seats, placements: Mapping[Digest, Placement]) -> PlacementTable:
        old = self.table
        new = {
            digest: replace(placement, replicas=live)
            for digest, placement in placements.items()
            if old.info(digest) and (live := tuple(r for r in placement.replicas if r in seats))
        }
        placed = {digest: now for digest, now in new.items() if old.placements.get(digest) != now}
        unplaced = tuple(digest for digest in old.placements if digest not in new)
        moved = None if seats == old.seats else seats
        if placed or unplaced or moved is not None:
            self._publish(TableUpdate(*self._versions(), moved, placed=placed, unplaced=unplaced))
        return self.table

    def _versions(self) -> tuple[Version, Version]:
        current = self.table.version
        return current, Version(current.epoch, current.n + 1)

    def _publish(self, update: TableUpdate) -> None:
        self.table = self.table.apply(update)
        self._updates.append(update)
