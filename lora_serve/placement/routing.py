"""Which replica gets a request."""

import random
from collections.abc import Container, Iterable, Mapping

from lora_serve.identity import Digest
from lora_serve.placement.hash_slots import ReplicaId
from lora_serve.placement.table import PlacementTable

OVERLOAD = 1.5
"""How many times the mean load a replica may carry before it is worth loading its adapter elsewhere."""
MARGIN = 4
"""Requests added to every limit, so that a nearly idle cluster never pays a load for balance."""


class ReplicaRouter:
    """One per ingress. Give each its own seed, so that they do not all break ties alike."""

    def __init__(self, seed: int = 0) -> None:
        self._random = random.Random(seed)

    def choose(
        self,
        table: PlacementTable,
        digest: Digest | None,
        resident: Mapping[ReplicaId, Container[Digest]],
        load: Mapping[ReplicaId, float],
        exclude: Container[ReplicaId] = (),
    ) -> ReplicaId | None:
        """The replica for a request, or None if the table has none that is not excluded.

        `digest` is None for the base model, and need not be in the table. `resident` is what each replica
        last reported, and may be stale. `load` is its running and waiting requests, and must include those
        that this ingress has sent since the report. A replica missing from either is taken as empty.
        """
        loads = {
            replica: load.get(replica, 0) for replica in table.replicas if replica not in exclude
        }
        if not loads:
            return None
        if digest is None:
            return self._least_loaded(loads, loads, limit=float("inf"))

        mean = sum(loads.values()) / len(loads)
        overload = OVERLOAD * mean + MARGIN
        placement = table.placements.get(digest)
        placed = placement.replicas if placement else ()
        holders = (replica for replica, digests in resident.items() if digest in digests)
        for candidates in (placed, holders):
            if (chosen := self._least_loaded(candidates, loads, overload)) is not None:
                return chosen
        # It must be loaded wherever it goes, so avoiding a busy home costs nothing.
        return next(
            r for r in table.affinity.ranked(digest) if r in loads and loads[r] <= mean + MARGIN
        )

    def _least_loaded(
        self, candidates: Iterable[ReplicaId], loads: Mapping[ReplicaId, float], limit: float
    ) -> ReplicaId | None:
        """Ties are broken at random, which spreads requests that come one at a time."""
        calm = [replica for replica in candidates if replica in loads and loads[replica] <= limit]
        if not calm:
            return None
        least = min(loads[replica] for replica in calm)
        return self._random.choice([replica for replica in calm if loads[replica] == least])
