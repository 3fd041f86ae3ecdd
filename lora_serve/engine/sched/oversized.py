"""Starts the requests whose adapters are too large for the adapter budget.

Such a request may need most of the pool. If it held the head of the queue until that is free,
everybody would wait for the longest running stream. So later requests pass it. Once the earlier
ones leave room enough, it takes that room back from the later ones, and so it waits no longer for
having let them by. The policy may protect a later one, which then counts as earlier.
"""

from collections.abc import Collection
from typing import TYPE_CHECKING

from lora_serve.engine.cache.adapter_cache import CachedAdapter
from lora_serve.engine.sequence import Sequence
from lora_serve.identity import Digest

if TYPE_CHECKING:
    from lora_serve.engine.sched.scheduler import Scheduler


class OversizedQueue:
    """The part of the scheduler that starts oversized sequences, before tokens are given out."""

    def __init__(self, scheduler: "Scheduler") -> None:
        self.sizes: dict[Digest, int] = {}
        """The number of pages of each oversized adapter that a sequence wants."""
        self._scheduler = scheduler
        self._loader = scheduler.adapter_loader
        self._cache = scheduler.adapter_cache
        self._capacity = scheduler.capacity

    def start_next(self) -> bool:
        """Start the oversized sequences that can start, and reject those that never could.

        Returns True while room is held for one whose adapter is loading. No other may start then.
        """
        scheduler = self._scheduler
        self.sizes = self._find_oversized() if scheduler.waiting else {}
        if not self.sizes:
            return False

        is_its_turn = True
        is_room_held = False
        for seq in list(scheduler.policy.in_order()):
            if seq.digest not in self.sizes:
                is_its_turn = is_its_turn and self._may_pass(seq)
                continue
            if not self._fits_beside(seq, self._other_pins(seq, self._cache.operator_pins)):
                scheduler.reject(seq)
            elif is_its_turn and scheduler.num_free_slots and not is_room_held:
                is_room_held = self._make_room(seq)
        return is_room_held

    def _may_pass(self, seq: Sequence) -> bool:
        """Tell whether a sequence is further up the queue only because its adapter was loaded.

        A claimant is not, or its victims would take back the room that they have just given it.
        """
        rules = self._scheduler.policy.claim_rules
        return seq.has_caused_load and not (rules and seq is rules.claimant)

    def _find_oversized(self) -> dict[Digest, int]:
        """Return the wanted adapters that do not fit the part of the budget that pins leave."""
        pinned = self._cache.pinned()
        num_pinned_pages = sum(len(self._cache.adapters[digest].pages) for digest in pinned)
        num_unpinned_pages = self._capacity.adapter_budget - num_pinned_pages
        if self._loader.max_num_pages <= num_unpinned_pages:
            return {}

        sizes = {}
        for digest in self._loader.wanted:
            num_pages = self._loader.num_pages_of(digest)
            if digest not in pinned and num_pages > num_unpinned_pages:
                sizes[digest] = num_pages
        return sizes

    def _make_room(self, seq: Sequence) -> bool:
        """Free what a sequence needs, if earlier ones allow it. True if it must wait for a copy."""
        scheduler = self._scheduler
        info = seq.request.adapter
        assert info
        if not self._loader.num_pages_of(info.digest):  # It was just evicted for an earlier one.
            return False

        # The controller's pins are only a guess. They give way if nothing else would make room.
        pins = self._other_pins(seq, self._cache.pins)
        if not self._fits_beside(seq, pins):
            pins = self._other_pins(seq, self._cache.operator_pins)

        may_displace = scheduler.policy.may_displace
        earlier = [other for other in scheduler.running if not may_displace(seq, other)]
        kept_adapters = pins | {other.adapter for other in earlier if other.adapter}
        kept_kv = {page for other in earlier for page in scheduler.cache_manager.held_pages(other)}
        if not self._fits_beside(seq, kept_adapters, num_kv_pages=len(kept_kv)):
            return False

        while not self._has_room(seq):
            if scheduler.in_flight:
                scheduler.skip_step()
                return True
            if not self._free_some(seq, kept_adapters):
                return True

        adapter = self._cache.adapters.get(info.digest)
        if adapter is None:
            self._loader.begin_copy(info, victims=())
            scheduler.policy.grant_turn(seq)
            return True
        if not adapter.is_ready:
            return True
        scheduler.start(seq, adapter)
        return False

    def _other_pins(self, seq: Sequence, among: Collection[Digest]) -> set[CachedAdapter]:
        """Return the pinned adapters `among` some, but for the sequence's own."""
        return {
            self._cache.adapters[digest]
            for digest in self._cache.pinned()
            if digest in among and digest != seq.digest
        }

    def _fits_beside(
        self, seq: Sequence, adapters: set[CachedAdapter], num_kv_pages: int = 0
    ) -> bool:
        """Tell whether a sequence would fit a pool that held only these adapters and this KV."""
        assert seq.digest
        others = [adapter for adapter in adapters if adapter.info.digest != seq.digest]
        if self._capacity.max_loras is not None and len(others) >= self._capacity.max_loras:
            return False
        num_taken = num_kv_pages + sum(len(adapter.pages) for adapter in others)
        num_needed = self.sizes[seq.digest] + self._capacity.num_pages_for(len(seq.token_ids))
        return num_taken + num_needed <= self._capacity.num_pages

    def _has_room(self, seq: Sequence) -> bool:
        """Tell whether a sequence and its adapter fit the pool as it is."""
        assert seq.digest
        num_needed = self._capacity.num_pages_for(len(seq.token_ids))
        if seq.digest not in self._cache.adapters:
            if self._cache.num_excess_adapters():
                return False
            num_needed += self.sizes[seq.digest]
        return num_needed <= self._scheduler.allocator.num_available

    def _free_some(self, seq: Sequence, kept_adapters: set[CachedAdapter]) -> bool:
        """Evict an idle adapter, or else pre-empt the latest arrival.

        Returns False if only adapters that are being copied are in the way.
        """
        for digest, adapter in self._cache.adapters.items():
            if adapter.is_idle and adapter not in kept_adapters and digest != seq.digest:
                self._cache.evict(adapter)
                return True

        scheduler = self._scheduler
        later = [other for other in scheduler.running if scheduler.policy.may_displace(seq, other)]
        if not later:
            return False
        scheduler.preempt(max(later, key=lambda other: other.arrival))
        return True
