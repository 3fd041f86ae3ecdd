"""Rendezvous hashing: each adapter has its own order of preference among the replicas.

The hash is of a replica's seat, not its id. So a replacement inherits exactly the adapters of the replica
that it replaces, and two clusters of one size lay the same adapters out in the same way.
"""

import hashlib
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import numpy as np

from lora_serve.identity import Digest

ReplicaId: TypeAlias = str

Seats: TypeAlias = Mapping[ReplicaId, int]
"""The live replicas, each with a small number that it keeps for life."""


def reseat(seats: Seats, live: Iterable[ReplicaId]) -> Seats:
    """Survivors keep their seats, and newcomers take the lowest vacant ones."""
    replicas = set(live)
    kept = {replica: seat for replica, seat in seats.items() if replica in replicas}
    vacant = sorted(set(range(len(replicas))) - set(kept.values()))
    taken = kept | dict(zip(sorted(replicas - kept.keys()), vacant, strict=False))
    return {replica: taken[replica] for replica in sorted(taken, key=taken.__getitem__)}


class Affinity:
    """Ranks the replicas for an adapter, alike in every process."""

    def __init__(self, seats: Seats) -> None:
        self._replicas = np.array(list(seats), dtype=object)
        self._salts = np.array(
            [_hash(f"seat {seat}") | 1 for seat in seats.values()], dtype=np.uint64
        )

    def ranked(self, digest: Digest) -> list[ReplicaId]:
        """The adapter's home, then the replicas that stand in for it, in turn."""
        scores = self._salts * np.uint64(
            _hash(digest)
        )  # Wraps around, which is what mixes the two.
        return self._replicas[scores.argsort()].tolist()


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
