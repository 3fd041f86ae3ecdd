"""Chooses the replica for a request."""

import random
from collections.abc import Container, Iterable, Mapping

from lora_serve.identity import Digest
from lora_serve.placement.hash_slots import ReplicaId
from lora_serve.placement.table import PlacementTable

OVERLOAD = 1.5
"""How many times the mean load a replica may carry before its adapters are loaded elsewhere."""
MARGIN = 4
"""Requests added to every limit, so that a nearly idle cluster never pays a load for balance."""
LASTING_WEIGHT = 4
"""How much a replica's lasting excess counts beside its present load."""
LASTING_SAMPLES = 48
"""About how many samples that excess averages. With n replicas, every nth request takes one."""
MAX_LASTING = 0.2
"""The most excess that counts, as a part of the mean load. So in an idle cluster none does."""


class _LastingExcess:
    """Tracks how far each replica's load has been above the mean, as a moving average.

    The present load is mostly chance, which hides that some replicas are home to more traffic.
    """

    def __init__(self) -> None:
        self._excess: dict[ReplicaId, float] = {}
        self._num_unsampled = 0

    def observe(self, loads: Mapping[ReplicaId, float], mean_load: float) -> None:
        """Count a request, and sample the loads once there has been one for each replica."""
        self._num_unsampled += 1
        if self._num_unsampled < len(loads):
            return
        self._num_unsampled = 0
        last = self._excess
        self._excess = {}
        for replica, load in loads.items():
            excess = last.get(replica, 0)
            self._excess[replica] = excess + (load - mean_load - excess) / LASTING_SAMPLES

    def penalty(self, replica: ReplicaId, mean_load: float) -> float:
        """Return the requests to add to a replica's load when it is compared with others."""
        bound = MAX_LASTING * mean_load
        excess = self._excess.get(replica, 0)
        return LASTING_WEIGHT * min(max(excess, -bound), bound)


class ReplicaRouter:
    """Routes one ingress's requests. Give each its own seed, so that they break ties apart."""

    def __init__(self, seed: int = 0) -> None:
        self._random = random.Random(seed)
        self._lasting = _LastingExcess()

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
        mean_load = sum(loads.values()) / len(loads)
        self._lasting.observe(loads, mean_load)
        if digest is None:
            return self._least_busy(loads, loads, mean_load)

        placement = table.placements.get(digest)
        placed = placement.replicas if placement else ()
        holders = (replica for replica, digests in resident.items() if digest in digests)
        for candidates in (placed, holders):
            chosen = self._least_busy(candidates, loads, mean_load)
            if chosen is not None:
                return chosen

        # The adapter must be loaded wherever it goes, so avoiding a busy home costs nothing.
        ranked = (replica for replica in table.affinity.ranked(digest) if replica in loads)
        return next(replica for replica in ranked if loads[replica] <= mean_load + MARGIN)

    def _least_busy(
        self, candidates: Iterable[ReplicaId], loads: Mapping[ReplicaId, float], mean_load: float
    ) -> ReplicaId | None:
        """Choose the least busy of the candidates that are usable and not overloaded, if any is.

        Ties are broken at random, which spreads requests that come one at a time.
        """
        max_load = OVERLOAD * mean_load + MARGIN
        scores = {
            replica: loads[replica] + self._lasting.penalty(replica, mean_load)
            for replica in candidates
            if replica in loads and loads[replica] <= max_load
        }
        if not scores:
            return None
        least = min(scores.values())
        return self._random.choice([replica for replica in scores if scores[replica] == least])
