"""Chooses the replica for a request."""

import math
import random
from collections.abc import Container, Iterable, Mapping

from lora_serve.identity import Digest
from lora_serve.placement.hash_slots import ReplicaId
from lora_serve.placement.table import PlacementTable

OVERLOAD = 1.5
"""How many times the mean load a replica may carry before its adapters are loaded elsewhere."""
MARGIN = 4
"""Requests added to every limit, so that a nearly idle cluster never pays a load for balance."""


class ReplicaRouter:
    """Routes one ingress's requests. Give each its own seed, so that they break ties apart."""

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
        """Choose the replica for a request, or None if the table has none that is not excluded.

        `digest` is None for the base model, and need not be in the table. `resident` is what each
        replica last reported to be in its pool, and may be stale. `load` is its running and waiting
        requests, and must include those that this ingress has sent since the report. A replica
        that is missing from either is taken as empty.
        """
        loads = {
            replica: load.get(replica, 0) for replica in table.replicas if replica not in exclude
        }
        if not loads:
            return None
        if digest is None:
            return self._least_loaded(loads, loads, max_load=math.inf)

        mean_load = sum(loads.values()) / len(loads)
        placement = table.placements.get(digest)
        placed = placement.replicas if placement else ()
        holders = (replica for replica, digests in resident.items() if digest in digests)
        for candidates in (placed, holders):
            chosen = self._least_loaded(candidates, loads, OVERLOAD * mean_load + MARGIN)
            if chosen is not None:
                return chosen

        # The adapter must be loaded wherever it goes, so avoiding a busy home costs nothing.
        ranked = (replica for replica in table.affinity.ranked(digest) if replica in loads)
        return next(replica for replica in ranked if loads[replica] <= mean_load + MARGIN)

    def _least_loaded(
        self, candidates: Iterable[ReplicaId], loads: Mapping[ReplicaId, float], max_load: float
    ) -> ReplicaId | None:
        """Pick the least loaded candidate within `max_load`, if there is one.

        Ties are broken at random, which spreads requests that come one at a time.
        """
        usable = [
            replica for replica in candidates if replica in loads and loads[replica] <= max_load
        ]
        if not usable:
            return None
        least = min(loads[replica] for replica in usable)
        return self._random.choice([replica for replica in usable if loads[replica] == least])
