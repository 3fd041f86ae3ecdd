"""Turns demand into placements.

One round is `log.place(plan(log.table, demand.estimate(), size_of, budget, operator_pins))`. The
result depends on the last table only through its names and hash slots. Hysteresis is in the demand
instead, because a policy that favoured its last answer would settle differently when it ran more
often.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, islice

from lora_serve.identity import AdapterInfo, Digest
from lora_serve.placement.demand import Estimate
from lora_serve.placement.hash_slots import ReplicaId
from lora_serve.placement.table import Placement, PlacementTable

PIN_FRACTION = 0.5
"""The part of a replica's adapter budget that pins may take. The rest is for cold adapters."""
COPY_LOAD = 0.1
"""The part of a replica's fair load that one pinned copy should carry."""
EXCESS_LOAD = 0.3
"""The part of a replica's fair load that an unpinned adapter may bring beyond its copies."""
FEW_ARRIVALS = 2.5
"""Counts up to this say nothing about an adapter."""


@dataclass(frozen=True, slots=True)
class AdapterBudget:
    """What one replica can hold. Where replicas differ, give the smallest."""

    budget_bytes: int
    """For each shard."""
    max_loras: int | None = None

    @property
    def for_pins(self) -> "AdapterBudget":
        max_loras = None if self.max_loras is None else int(self.max_loras * PIN_FRACTION)
        return AdapterBudget(int(self.budget_bytes * PIN_FRACTION), max_loras)

    def holds(self, num_bytes: int, num_adapters: int) -> bool:
        is_within_cap = self.max_loras is None or num_adapters <= self.max_loras
        return is_within_cap and num_bytes <= self.budget_bytes

    def holds_all(self, sizes: Iterable[int]) -> bool:
        """Whether adapters of these sizes fit together. It reads no more sizes than it needs."""
        totals = enumerate(accumulate(sizes), start=1)
        return all(self.holds(num_bytes, num_adapters) for num_adapters, num_bytes in totals)


def pins_fit(sizes: Iterable[int], budget: AdapterBudget) -> bool:
    """Whether an operator may pin adapters of these sizes: those pinned so far, and the new one."""
    return budget.for_pins.holds_all(sizes)


def plan(
    table: PlacementTable,
    demand: Estimate,
    size_of: Callable[[AdapterInfo], int],
    budget: AdapterBudget,
    operator_pins: Iterable[Digest] = (),
) -> dict[Digest, Placement]:
    """Decide all placements on the table's replicas. `size_of` gives an adapter's bytes per shard.

    Digests that have no name in the table, such as weighted sums, are never placed.
    """
    num_replicas = len(table.replicas)
    if not num_replicas:
        return {}
    layout = _Layout(table, budget)
    for digest in sorted(set(operator_pins)):
        if info := table.info(digest):
            layout.pin_for_operator(digest, size_of(info))

    wanted = _most_wanted(table, demand)
    busy = list(_busy_adapters(wanted, demand, num_replicas))
    for info, load in busy:
        layout.put(info.digest, size_of(info), math.ceil(load / COPY_LOAD), pinned=True)
    # Where pins ran out, copies compete for room, so there are only as many as there must be.
    for info, load in busy:
        num_copies = max(math.ceil(load - EXCESS_LOAD), 1)
        layout.put(info.digest, size_of(info), num_copies, pinned=False)

    # Replicas evict by recency, which lets a stream of one-off adapters push out steady ones.
    in_demand = filter(None, map(table.info, demand.shares))
    if not budget.holds_all(map(size_of, in_demand)):
        for info in wanted:
            layout.pin_at_home(info.digest, size_of(info))
    return layout.placements


def _most_wanted(table: PlacementTable, demand: Estimate) -> list[AdapterInfo]:
    """List the named adapters with more than a few arrivals, the most wanted first.

    Ties go by digest, so that the order of arrival has no say.
    """
    shares = demand.shares
    digests = [digest for digest in shares if shares[digest] * demand.num_arrivals > FEW_ARRIVALS]
    digests.sort(key=lambda digest: (-shares[digest], digest))
    return list(filter(None, map(table.info, digests)))


def _busy_adapters(
    wanted: list[AdapterInfo], demand: Estimate, num_replicas: int
) -> Iterator[tuple[AdapterInfo, float]]:
    """Yield the adapters that are too much for one copy, each with its load in replicas' worth."""
    for info in wanted:
        # Both corrections fade with traffic. They keep the first requests from looking like load.
        own_arrivals = demand.shares[info.digest] * demand.num_arrivals - FEW_ARRIVALS
        all_arrivals = demand.num_arrivals + 2 * num_replicas
        load = num_replicas * own_arrivals / all_arrivals
        if load > COPY_LOAD:
            yield info, load


class _Room:
    """Counts what has been put on each replica, against one budget."""

    def __init__(self, budget: AdapterBudget) -> None:
        self._budget = budget
        self._num_bytes: Counter[ReplicaId] = Counter()
        self._num_adapters: Counter[ReplicaId] = Counter()

    def fits(self, replica: ReplicaId, size: int) -> bool:
        return self._budget.holds(self._num_bytes[replica] + size, self._num_adapters[replica] + 1)

    def take(self, replica: ReplicaId, size: int) -> None:
        self._num_bytes[replica] += size
        self._num_adapters[replica] += 1


class _Layout:
    """Collects the placements of one round. An adapter keeps the first one that fits."""

    def __init__(self, table: PlacementTable, budget: AdapterBudget) -> None:
        self.placements: dict[Digest, Placement] = {}
        self._table = table
        self._room = _Room(budget)
        self._pin_room = _Room(budget.for_pins)

    def put(self, digest: Digest, size: int, num_copies: int, *, pinned: bool) -> None:
        """Take the adapter's favourite replicas that have room: as many as asked for, or none."""
        ranked = self._table.affinity.ranked(digest)
        self._put_among(ranked, digest, size, min(num_copies, len(ranked)), pinned=pinned)

    def pin_for_operator(self, digest: Digest, size: int) -> None:
        """Pin an adapter on every replica."""
        self.put(digest, size, len(self._table.replicas), pinned=True)
        if digest in self.placements:
            self.placements[digest] = replace(self.placements[digest], by_operator=True)

    def pin_at_home(self, digest: Digest, size: int) -> None:
        """Pin an adapter on its home, where it is already. Anywhere else would cost a load."""
        home = self._table.affinity.ranked(digest)[0]
        self._put_among([home], digest, size, 1, pinned=True)

    def _put_among(
        self, ranked: list[ReplicaId], digest: Digest, size: int, num_copies: int, *, pinned: bool
    ) -> None:
        if digest in self.placements:
            return
        rooms = (self._room, self._pin_room) if pinned else (self._room,)
        roomy = (replica for replica in ranked if all(room.fits(replica, size) for room in rooms))
        chosen = tuple(islice(roomy, num_copies))
        if len(chosen) < num_copies:
            return
        self.placements[digest] = Placement(chosen, pinned)
        for room in rooms:
            for replica in chosen:
                room.take(replica, size)
