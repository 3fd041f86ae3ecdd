"""Gives each adapter its own order of preference among the replicas, by rendezvous hashing.

The hash is of a replica's hash slot, not its id. So a replacement inherits exactly the adapters of
the replica that it replaces, and two clusters of one size lay the same adapters out alike.
"""

import hashlib
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import numpy as np

from lora_serve.identity import Digest

ReplicaId: TypeAlias = str

HashSlots: TypeAlias = Mapping[ReplicaId, int]
"""The live replicas, each with a small number that it keeps for life."""

_SALT = "seat {slot}"
"""Any text would do, but another one would give every adapter a new home."""


def assign_hash_slots(old: HashSlots, live: Iterable[ReplicaId]) -> HashSlots:
    """Give each live replica a slot: survivors keep theirs, and newcomers take the lowest free."""
    replicas = set(live)
    slots = {replica: slot for replica, slot in old.items() if replica in replicas}
    newcomers = sorted(replicas - slots.keys())
    free_slots = sorted(set(range(len(replicas))) - set(slots.values()))
    slots.update(zip(newcomers, free_slots, strict=False))
    return dict(sorted(slots.items(), key=lambda item: item[1]))


class Affinity:
    """Ranks the replicas for an adapter, alike in every process."""

    def __init__(self, hash_slots: HashSlots) -> None:
        self._replicas = np.array(list(hash_slots), dtype=object)
        odd_salts = [_hash(_SALT.format(slot=slot)) | 1 for slot in hash_slots.values()]
        self._salts = np.array(odd_salts, dtype=np.uint64)

    def ranked(self, digest: Digest) -> list[ReplicaId]:
        """List the replicas in the adapter's order of preference. The first is its home."""
        # The product wraps around, which is what mixes the two hashes.
        scores = self._salts * np.uint64(_hash(digest))
        return self._replicas[scores.argsort()].tolist()


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
