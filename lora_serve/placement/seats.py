"""Rendezvous hashing: each adapter has its own order of preference among the replicas.

The hash is of a replica's seat, not its id. So a replacement inherits exactly the adapters of the replica
that it replaces, and two clusters of one size lay the same adapters out in the same way.
"""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

from lora_serve.identity import Digest

ReplicaId: TypeAlias = str

Seats: TypeAlias = Mapping[ReplicaId, int]
"""The live replicas, each with a small number that it keeps for life."""

_WORD = 2**64 - 1


def reseat(seats: Seats, live: Iterable[ReplicaId]) -> Seats:
    """Survivors keep their seats, and newcomers take the lowest vacant ones."""
    replicas = set(live)
    kept = {replica: seat for replica, seat in seats.items() if replica in replicas}
    vacant = sorted(set(range(len(replicas))) - set(kept.values()))
    taken = kept | dict(zip(sorted(replicas - kept.keys()), vacant, strict=False))
    return {replica: taken[replica] for replica in sorted(taken, key=taken.__getitem__)}


class Affinity:
    """Scores replicas for an adapter, alike in every process. The best one is the adapter's home."""

    def __init__(self, seats: Seats) -> None:
        self._salts = {replica: _hash(f"seat {seat}") | 1 for replica, seat in seats.items()}

    def scorer(self, digest: Digest) -> Callable[[ReplicaId], int]:
        key, salts = _hash(digest), self._salts
        return lambda replica: salts[replica] * key & _WORD

    def ranked(self, digest: Digest) -> list[ReplicaId]:
        return sorted(self._salts, key=self.scorer(digest), reverse=True)


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
