"""Starts waiting sequences in the policy's order, and has room made for those that lack it."""

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from lora_serve.engine.cache.adapter_cache import CachedAdapter
from lora_serve.engine.sched.batch import Batch
from lora_serve.engine.sequence import Sequence
from lora_serve.identity import Digest

if TYPE_CHECKING:
    from lora_serve.engine.sched.scheduler import Scheduler


class Starter:
    """The part of the scheduler that takes sequences from the queue, but for oversized ones."""

    def __init__(self, scheduler: "Scheduler") -> None:
        self._scheduler = scheduler
        self._policy = scheduler.policy
        self._loader = scheduler.adapter_loader
        self._cache = scheduler.adapter_cache
        self._blocked: Sequence | None = None
        """The sequence whose turn it was last time, if it found no slot or no pages."""

    def start(self, queue: Iterable[Sequence], batch: Batch, oversized: Collection[Digest]) -> None:
        """Start sequences while they fit, passing those that await an adapter or a prefix."""
        scheduler = self._scheduler
        # Adapters that must go once their sequences end. They take no later sequence, or steady
        # traffic would keep out for ever the adapter that needs their room.
        draining: list[CachedAdapter] = []

        is_first = True
        for seq in queue:
            # With no slot to give, the first is still looked at, so that it gets ready for one.
            if not (batch.token_budget if scheduler.has_free_slot else is_first):
                return
            if seq.digest in oversized:
                continue

            adapter = self._cache.adapters.get(seq.digest) if seq.digest else None
            if seq.digest and adapter is None and not draining:
                in_the_way = self._load_adapter(seq, is_urgent=is_first)
                if in_the_way is None:
                    self._blocked = seq
                    return
                draining = in_the_way
            is_first = False
            if seq.digest and (adapter is None or not adapter.is_ready or adapter in draining):
                continue
            if scheduler.cache_manager.awaits_prefix(seq):
                continue

            if not scheduler.has_free_slot or not scheduler.start(seq, adapter):
                self._blocked = seq
                return
            batch.add(seq)

    def preempt_for_blocked(self) -> None:
        """Make room for the sequence that lacked it last time, if the policy says it is owed."""
        scheduler = self._scheduler
        seq = self._blocked
        self._blocked = None
        if seq is None or seq not in scheduler.waiting:
            return
        victim = self._policy.pick_victim_for(seq, scheduler.running)
        if victim is None:
            return
        if scheduler.drain():
            self._blocked = seq
            return
        self._policy.grant_turn(seq)
        scheduler.preempt(victim)

    def _load_adapter(self, seq: Sequence, *, is_urgent: bool) -> list[CachedAdapter] | None:
        """Bring a waiting sequence's adapter one stage nearer to the pool.

        Returns the busy adapters that have to drain to make room for it, which are none while it
        is being read or copied. Returns None if no adapters would free enough, so KV has to go.
        """
        info = seq.request.adapter
        assert info
        size = self._loader.read(info, is_urgent=is_urgent)
        if size is None:  # It is still being read.
            return []

        victims = self._cache.victims_for_adapter(size.num_pages)
        if victims is None:
            return None
        if all(victim.is_idle for victim in victims):
            self._loader.begin_copy(info, victims)
            seq.has_caused_load = True
            victims = []
        self._policy.grant_turn(seq)
        return victims
