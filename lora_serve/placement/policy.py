"""Demand in, placements out.

One round is `log.place(plan(log.table, demand.estimate(), size_of, capacity, operator_pins))`.
The result depends on the last table only through its names and seats. Hysteresis is in the demand instead,
because a policy that favoured its last answer would settle differently when it ran more often.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, islice

from lora_serve.identity import AdapterInfo, Digest
from lora_serve.placement.demand import Estimate
from lora_serve.placement.hash_slots import ReplicaId
from lora_serve.placement.table import Placement, PlacementTable

PIN_FRACTION = 0.5
"""The part of a replica's capacity that pins may take. The rest is for cold adapters."""
COPY_LOAD = 0.1
"""The part of a replica's fair load that one pinned copy should carry."""
EXCESS_LOAD = 0.3
"""The part of a replica's fair load that an unpinned adapter may bring beyond what its copies cover."""
FEW_ARRIVALS = 2.5
"""Counts up to this say nothing about an adapter."""


@dataclass(frozen=True, slots=True)
class AdapterBudget:
    """What one replica can hold. Where replicas differ, give the smallest."""

    budget_bytes: int
    """The adapter budget, per shard."""
    max_loras: int | None = None

    @property
    def for_pins(self) -> "AdapterBudget":
        max_loras = None if self.max_loras is None else int(self.max_loras * PIN_FRACTION)
        return AdapterBudget(int(self.budget_bytes * PIN_FRACTION), max_loras)

    def holds(self, size: int, count: int) -> bool:
        return size <= self.budget_bytes and (self.max_loras is None or count <= self.max_loras)

    def holds_all(self, sizes: Iterable[int]) -> bool:
        return all(self.holds(size, count) for count, size in enumerate(accumulate(sizes), start=1))


def pins_fit(sizes: Iterable[int], capacity: AdapterBudget) -> bool:
    """Whether an operator may pin adapters of these sizes: the ones pinned so far, and the new one."""
    return capacity.for_pins.holds_all(sizes)


def plan(
    table: PlacementTable,
    demand: Estimate,
    size_of: Callable[[AdapterInfo], int],
    capacity: AdapterBudget,
    operator_pins: Iterable[Digest] = (),
) -> dict[Digest, Placement]:
    """All placements for the table's replicas. `size_of` gives an adapter's bytes per shard.

    Digests that have no name in the table, such as weighted sums, are never placed.
    """
    if not table.replicas:
        return {}
    layout = _Layout(table, capacity)
    for digest in sorted(set(operator_pins)):
        if info := table.info(digest):
            layout.put(digest, size_of(info), len(table.replicas), pinned=True)
    layout.placements = {
        digest: replace(own, by_operator=True) for digest, own in layout.placements.items()
    }

    wanted = _most_wanted(table, demand)
    busy = list(_busy(wanted, demand, len(table.replicas)))
    for info, load in busy:
        layout.put(info.digest, size_of(info), math.ceil(load / COPY_LOAD), pinned=True)
    # Where pins ran out, copies compete with each other for room, so there are only as many as must be.
    for info, load in busy:
        layout.put(info.digest, size_of(info), max(math.ceil(load - EXCESS_LOAD), 1), pinned=False)
    # Replicas evict by recency, which lets a stream of one-off adapters push out steady ones.
    if not capacity.holds_all(
        size_of(info) for digest in demand.shares if (info := table.info(digest))
    ):
        for info in wanted:
            layout.pin_at_home(info.digest, size_of(info))
    return layout.placements


def _most_wanted(table: PlacementTable, demand: Estimate) -> list[AdapterInfo]:
    """Ties go by digest, so that the order of arrival has no say."""
    ranked = sorted(
        (-share, d) for d, share in demand.shares.items() if share * demand.arrivals > FEW_ARRIVALS
    )
    return [info for _, digest in ranked if (info := table.info(digest))]


def _busy(
    wanted: list[AdapterInfo], demand: Estimate, replicas: int
) -> Iterator[tuple[AdapterInfo, float]]:
    """Adapters that are too much for one copy, each with its load in replicas' worth."""
    for info in wanted:
        # Both corrections fade with traffic. They keep the first few requests from looking like much load.
        count = demand.shares[info.digest] * demand.arrivals - FEW_ARRIVALS
        if (load := replicas * count / (demand.arrivals + 2 * replicas)) > COPY_LOAD:
            yield info, load


class _Room:
    """What has been put on each replica, against one capacity."""

    def __init__(self, replicas: Iterable[ReplicaId], capacity: AdapterBudget) -> None:
        self._capacity = capacity
        self._used = dict.fromkeys(replicas, (0, 0))

    def fits(self, replica: ReplicaId, size: int) -> bool:
        used, count = self._used[replica]
        return self._capacity.holds(used + size, count + 1)

    def take(self, replica: ReplicaId, size: int) -> None:
        used, count = self._used[replica]
        self._used[replica] = (used + size, count + 1)


class _Layout:
    """Placements in the making. An adapter keeps the first one that fits."""

    def __init__(self, table: PlacementTable, capacity: AdapterBudget) -> None:
        self.placements: dict[Digest, Placement] = {}
        self._table = table
        self._room = _Room(table.replicas, capacity)
        self._pin_room = _Room(table.replicas, capacity.for_pins)

    def put(self, digest: Digest, size: int, copies: int, *, pinned: bool) -> None:
        """Take the adapter's favourite replicas that have room: as many as asked for, or none."""
        ranked = self._table.affinity.ranked(digest)
        self._put_among(ranked, digest, size, min(copies, len(ranked)), pinned)

    def pin_at_home(self, digest: Digest, size: int) -> None:
        """It is there already. Pinning it anywhere else would cost a load."""
        home = self._table.affinity.ranked(digest)[0]
        self._put_among([home], digest, size, 1, pinned=True)

    def _put_among(
        self, ranked: list[ReplicaId], digest: Digest, size: int, copies: int, pinned: bool
    ) -> None:
        rooms = (self._room, self._pin_room) if pinned else (self._room,)
        roomy = (replica for replica in ranked if all(room.fits(replica, size) for room in rooms))
        if digest in self.placements or len(chosen := tuple(islice(roomy, copies))) < copies:
            return
        self.placements[digest] = Placement(chosen, pinned)
        for room in rooms:
            for replica in chosen:
                room.take(replica, size)
