"""Admission for requests whose adapters are too large for the adapter budget.

Such a request may need most of the pool, so it cannot simply hold the head of the queue until that is free:
everybody would wait for the longest running stream. Later requests pass it instead. Once the earlier ones
leave room enough, it takes that room back from the later ones, so it waits no longer for having let them by.
"""

from collections.abc import Collection
from typing import TYPE_CHECKING

from lora_serve.engine.cache.adapter_cache import CachedAdapter
from lora_serve.engine.capacity import num_blocks_for
from lora_serve.engine.sched.sequence import Sequence
from lora_serve.identity import Digest

if TYPE_CHECKING:
    from lora_serve.engine.sched.scheduler import Scheduler


class OversizedAdmission:
    """Runs at the start of each step, before any sequence has been given tokens."""

    def __init__(self, scheduler: "Scheduler") -> None:
        self.sizes: dict[Digest, int] = {}
        """The pages of each oversized adapter that a waiting request wants."""
        self._scheduler = scheduler
        self._residency = scheduler.adapter_cache
        self._capacity = scheduler.capacity

    def admit(self) -> bool:
        """Start what can start, and reject what never could. True while room is held for one that loads."""
        scheduler = self._scheduler
        self.sizes = self._find_oversized() if scheduler.waiting else {}
        if not self.sizes:
            return False
        is_its_turn = True
        is_holding = False
        for sequence in list(scheduler.waiting):
            if sequence.digest not in self.sizes:
                is_its_turn = is_its_turn and sequence.brought_adapter
            elif not self._fits_beside(
                sequence, self._pins(sequence, self._residency.operator_pins)
            ):
                scheduler.reject(sequence)
            elif (
                is_its_turn
                and not is_holding
                and len(scheduler.running) < self._capacity.max_num_seqs
            ):
                is_holding = self._claim_room(sequence)
        return is_holding

    def _find_oversized(self) -> dict[Digest, int]:
        residents = self._residency.adapters
        pinned = self._residency.pinned()
        num_unpinned_pages = self._capacity.adapter_budget - sum(
            len(residents[pin].pages) for pin in pinned
        )
        loads = self._scheduler.adapter_loader
        if loads.most_pages <= num_unpinned_pages:
            return {}
        sizes = {
            digest: loads.num_pages_of(digest) for digest in loads.wanted if digest not in pinned
        }
        return {
            digest: num_pages
            for digest, num_pages in sizes.items()
            if num_pages > num_unpinned_pages
        }

    def _claim_room(self, sequence: Sequence) -> bool:
        """Free what the sequence needs, if earlier ones allow it. True if it must wait for a copy to end."""
        scheduler = self._scheduler
        info = sequence.request.adapter
        assert info
        if not scheduler.adapter_loader.num_pages_of(
            info.digest
        ):  # an earlier claim has just evicted it
            return False
        # The controller's pins are a cache's guess. They give way if nothing else would ever make room.
        pins = self._pins(sequence, self._residency.pins)
        if not self._fits_beside(sequence, pins):
            pins = self._pins(sequence, self._residency.operator_pins)
        earlier = [other for other in scheduler.running if other.arrival < sequence.arrival]
        kept = pins | {other.adapter for other in earlier if other.adapter}
        if not self._fits_beside(
            sequence, kept, len({page for other in earlier for page in other.block_table})
        ):
            return False

        while not self._has_room(sequence):
            if not self._free_some(sequence, kept):
                return True
        resident = self._residency.adapters.get(info.digest)
        if resident is None:
            scheduler.adapter_loader.begin_copy(info, ())
        elif resident.is_ready:
            scheduler.start(sequence, resident)
            return False
        return True

    def _pins(self, sequence: Sequence, among: Collection[Digest]) -> set[CachedAdapter]:
        residents = self._residency.adapters
        return {
            residents[pin]
            for pin in self._residency.pinned()
            if pin in among and pin != sequence.digest
        }

    def _fits_beside(
        self, sequence: Sequence, adapters: set[CachedAdapter], num_kv_pages: int = 0
    ) -> bool:
        assert sequence.digest
        others = [adapter for adapter in adapters if adapter.info.digest != sequence.digest]
        num_taken = num_kv_pages + sum(len(adapter.pages) for adapter in others)
        num_needed = self.sizes[sequence.digest] + num_blocks_for(len(sequence.token_ids))
        has_slot = self._capacity.max_loras is None or len(others) < self._capacity.max_loras
        return has_slot and num_taken + num_needed <= self._capacity.num_pages

    def _has_room(self, sequence: Sequence) -> bool:
        assert sequence.digest
        num_needed = num_blocks_for(len(sequence.token_ids))
        if sequence.digest not in self._residency.adapters:
            if self._residency.excess_adapters():
                return False
            num_needed += self.sizes[sequence.digest]
        return num_needed <= self._scheduler.allocator.num_available

    def _free_some(self, sequence: Sequence, kept: set[CachedAdapter]) -> bool:
        """Evict an idle adapter, or else pre-empt the latest arrival. False if only copies are in the way."""
        for digest, resident in self._residency.adapters.items():
            if resident.is_idle and resident not in kept and digest != sequence.digest:
                self._residency.evict(resident)
                return True
        latest = max(self._scheduler.running, key=lambda other: other.arrival, default=sequence)
        if latest.arrival <= sequence.arrival:
            return False
        self._scheduler.preempt(latest)
        return True
