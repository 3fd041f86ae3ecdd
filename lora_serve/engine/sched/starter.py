"""Starts waiting sequences in the policy's order, and loads the adapters that they lack."""

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, NamedTuple

from lora_serve.engine.cache.adapter_cache import CachedAdapter
from lora_serve.engine.sched.batch import Batch
from lora_serve.engine.sequence import Sequence
from lora_serve.identity import Digest

if TYPE_CHECKING:
    from lora_serve.engine.sched.scheduler import Scheduler


class Stall(NamedTuple):
    """The queue has stopped for want of room: a slot, pages, or the place of an adapter."""

    draining: list[CachedAdapter]
    """Adapters that must go once their sequences end."""
    lacks_pages: Sequence | None = None
    """The sequence at which it stopped, if KV has to go for it."""


class Starter:
    """The part of the scheduler that takes sequences from the queue, but for oversized ones."""

    def __init__(self, scheduler: "Scheduler") -> None:
        self._scheduler = scheduler
        self._policy = scheduler.policy
        self._loader = scheduler.adapter_loader
        self._cache = scheduler.adapter_cache

    def start(
        self, queue: Iterable[Sequence], batch: Batch, oversized: Collection[Digest]
    ) -> Stall | None:
        """Start sequences while they fit, passing those that await an adapter or a prefix."""
        scheduler = self._scheduler
        # These take no later sequence, or steady traffic would keep out for ever the adapter that
        # needs their room.
        draining: list[CachedAdapter] = []
        # But one that has just come takes all that wait for it, or its load would serve only one.
        just_loaded: set[CachedAdapter | None] = set()
        num_copying = 0

        is_first = True
        for seq in queue:
            # With no slot to give, the first is still looked at, so that it gets ready for one.
            if not (scheduler.num_free_slots or is_first):
                return Stall(draining)
            if scheduler.num_free_slots and not batch.token_budget:
                break
            if seq.digest in oversized:
                continue

            adapter = self._cache.adapters.get(seq.digest) if seq.digest else None
            if seq.digest and adapter is None and not draining:
                # A load keeps its request's turn, so no more begin than there are slots for.
                may_copy = is_first or num_copying < scheduler.num_free_slots
                in_the_way = self._load_adapter(seq, is_urgent=is_first, may_copy=may_copy)
                if in_the_way is None:
                    return Stall(draining, lacks_pages=seq)
                draining = in_the_way
            is_first = False
            is_closed = adapter in draining and adapter not in just_loaded
            if seq.digest and (adapter is None or not adapter.is_ready or is_closed):
                num_copying += seq.has_caused_load
                continue
            if scheduler.cache_manager.awaits_prefix(seq):
                continue

            if not scheduler.num_free_slots:
                return Stall(draining)
            if seq.has_caused_load:
                just_loaded.add(adapter)
            if not scheduler.start(seq, adapter):
                return Stall(draining, lacks_pages=seq)
            batch.add(seq)
        return Stall(draining) if draining else None

    def _load_adapter(
        self, seq: Sequence, *, is_urgent: bool, may_copy: bool
    ) -> list[CachedAdapter] | None:
        """Bring a waiting sequence's adapter one stage nearer to the pool.

        Returns the busy adapters that have to drain to make room for it, which are none while it
        is being read or copied. Returns None if no adapters would free enough, so KV has to go.
        """
        info = seq.request.adapter
        assert info
        size = self._loader.read(info, is_urgent=is_urgent)
        if size is None or not may_copy:
            return []

        victims = self._cache.victims_for_adapter(size.num_pages)
        if victims is None:
            return None
        seq.has_caused_load = all(victim.is_idle for victim in victims)
        if seq.has_caused_load:
            self._loader.begin_copy(info, victims)
            victims = []
        self._policy.grant_turn(seq)
        return victims
