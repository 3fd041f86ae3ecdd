"""Makes room for a waiting sequence that is owed service, at the cost of those that run.

When the queue stalls, the policy's rules may name a *claimant*. That one goes to the front, and
before each step it takes victims for what it lacks: a slot, pages, or the place of an adapter.
"""

from collections import defaultdict
from collections.abc import Collection
from typing import TYPE_CHECKING

from lora_serve.engine.cache.adapter_cache import CachedAdapter
from lora_serve.engine.sched.fair_share.claim_rules import ClaimRules
from lora_serve.engine.sched.starter import Stall
from lora_serve.engine.sequence import Sequence
from lora_serve.identity import Digest

if TYPE_CHECKING:
    from lora_serve.engine.sched.scheduler import Scheduler


class Claims:
    """The part of the scheduler that pre-empts for the sake of fairness."""

    def __init__(self, scheduler: "Scheduler", rules: ClaimRules) -> None:
        self._scheduler = scheduler
        self._rules = rules
        self._loader = scheduler.adapter_loader
        self._cache = scheduler.adapter_cache
        self._claimant: Sequence | None = None
        """Who takes victims before the next step."""
        self._lacks_pages = False
        """Whether the queue stalled because the pool had no pages for that claimant."""
        self._refused: set[Sequence] = set()
        """Claimants that no victim would help. A step tries only one, so the next skips these."""

    def promote_claimant(self, stall: Stall, oversized: Collection[Digest]) -> None:
        """Put the next claimant at the front of a stalled queue, if that can help it."""
        seq = self._rules.pick_claimant(self._scheduler.running, excluding=self._refused)
        if seq and (seq.digest in oversized or not self._can_help(seq, stall)):
            self._refused.add(seq)
            return
        self._refused.clear()
        if seq:
            self._rules.put_first(seq)
            self._claimant = seq
            self._lacks_pages = seq is stall.lacks_pages

    def preempt(self) -> None:
        """Pre-empt for the claimant of the last step, unless its room has come by itself."""
        scheduler = self._scheduler
        seq = self._claimant
        victims = self._victims_for(seq) if seq and seq in scheduler.waiting else []
        if victims and scheduler.in_flight:
            scheduler.skip_step()
            return
        self._claimant = None
        for victim in victims:
            self._rules.note_preemption(victim)
            scheduler.preempt(victim)

    def _can_help(self, seq: Sequence, stall: Stall) -> bool:
        """Tell whether pre-empting for a sequence could bring its start any nearer."""
        info = seq.request.adapter
        if info and info.digest not in self._cache.adapters:
            if self._loader.read(info, is_urgent=True) is None:
                return False
            return not self._needs_busy_adapters(seq) or bool(self._users_to_preempt(seq))
        if info and self._cache.adapters[info.digest] in stall.draining:
            return False
        return bool(stall.lacks_pages) or not self._scheduler.num_free_slots

    def _victims_for(self, seq: Sequence) -> list[Sequence]:
        """Choose victims for the next thing that a claimant lacks. Its adapter comes first."""
        if self._needs_busy_adapters(seq):
            return self._users_to_preempt(seq)
        adapter = self._cache.adapters.get(seq.digest) if seq.digest else None
        is_loading = seq.digest and not (adapter and adapter.is_ready)
        lacks_slot = not (self._scheduler.num_free_slots or is_loading)
        if not (lacks_slot or self._lacks_pages):
            return []
        victim = self._rules.pick_victim_for(seq, self._scheduler.running)
        return [victim] if victim else []

    def _needs_busy_adapters(self, seq: Sequence) -> bool:
        """Tell whether a sequence's adapter can only have the place of some that are in use."""
        if not seq.digest or seq.digest in self._cache.adapters:
            return False
        in_the_way = self._cache.victims_for_adapter(self._loader.num_pages_of(seq.digest))
        return not all(adapter.is_idle for adapter in in_the_way or ())

    def _users_to_preempt(self, seq: Sequence) -> list[Sequence]:
        """Return all users of enough adapters to make room for a sequence's own, or else none."""
        assert seq.digest
        running = self._scheduler.running
        users: dict[CachedAdapter, list[Sequence]] = defaultdict(list)
        for other in running:
            if other.adapter:
                users[other.adapter].append(other)
        busy = self._rules.pick_adapters_for(seq, running, users)
        victims = self._cache.victims_for_adapter(self._loader.num_pages_of(seq.digest), busy)
        return [user for adapter in victims or () for user in users[adapter]]
