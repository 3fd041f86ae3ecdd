"""Which replica gets a request."""

import random
from collections.abc import Container, Mapping

from lora_serve.identity import Digest
from lora_serve.placement.seats import ReplicaId
from lora_serve.placement.table import PlacementTable

OVERLOAD_FACTOR = 1.25
OVERLOAD_MARGIN = 4
"""A replica is passed over once its load exceeds the mean by that factor and this many requests."""


class Router:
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
        loads = {replica: load.get(replica, 0) for replica in table.replicas if replica not in exclude}
        if not loads:
            return None
        if digest is None:
            return self._least_loaded(loads)

        limit = OVERLOAD_FACTOR * sum(loads.values()) / len(loads) + OVERLOAD_MARGIN
        if placement := table.placements.get(digest):
            placed = {r: loads[r] for r in placement.replicas if r in loads and loads[r] <= limit}
            if placed:
                return self._least_loaded(placed)

        # Always in the adapter's own order, so that all ingresses agree however stale their reports are.
        calm = [replica for replica, requests in loads.items() if requests <= limit]
        holders = [replica for replica in calm if digest in resident.get(replica, ())]
        return max(holders or calm, key=table.affinity.scorer(digest))

    def _least_loaded(self, loads: Mapping[ReplicaId, float]) -> ReplicaId:
        """Ties are broken at random, which spreads requests that come one at a time."""
        least = min(loads.values())
        return self._random.choice([replica for replica, requests in loads.items() if requests == least])
