"""Which sequences run in the next step, and how many tokens each feeds.

There is no prefill phase and no decode phase. Each sequence's `num_computed_tokens` chases its
length, under one token budget for the step.
"""

import time
from collections.abc import Collection
from dataclasses import replace
from itertools import count

from lora_serve.engine.cache.adapter_cache import CachedAdapter
from lora_serve.engine.cache.adapter_loader import AdapterLoader
from lora_serve.engine.cache.manager import CacheManager
from lora_serve.engine.cache.page_allocator import PageAllocator
from lora_serve.engine.capacity import Capacity
from lora_serve.engine.plan import StepPlan
from lora_serve.engine.request import Request
from lora_serve.engine.sched.batch import Batch, num_tokens_left
from lora_serve.engine.sched.claims import Claims
from lora_serve.engine.sched.in_flight import StepInFlight, put_in_flight
from lora_serve.engine.sched.oversized import OversizedQueue
from lora_serve.engine.sched.policy import SchedulingPolicy
from lora_serve.engine.sched.starter import Starter
from lora_serve.engine.sequence import ScheduledSeq, Sequence
from lora_serve.engine.spec_decode.proposer import MedusaProposer
from lora_serve.engine.stats import Counters
from lora_serve.errors import RequestError


class Scheduler:
    """Moves sequences between `waiting` and `running`. It sees no tensors and starts no threads.

    A running sequence holds its blocks, a slot and a reference to its adapter. A waiting one
    holds nothing, and while its adapter is on its way it keeps nobody else waiting. One that ends
    while it is in a step goes on holding all that, until the step's result is in.
    """

    def __init__(
        self,
        capacity: Capacity,
        allocator: PageAllocator,
        adapter_loader: AdapterLoader,
        policy: SchedulingPolicy,
        counters: Counters,
    ) -> None:
        self.capacity = capacity
        self.policy = policy
        self.allocator = allocator
        self.adapter_loader = adapter_loader
        self.adapter_cache = adapter_loader.cache
        self.cache_manager = CacheManager(capacity, allocator, self.adapter_cache)
        self.seqs: dict[str, Sequence] = {}
        """By request id."""
        self.running: list[Sequence] = []
        self.in_flight: tuple[StepInFlight, ...] = ()
        """The oldest comes first. It is replaced and never changed, so any thread may read it."""
        self._is_skipping = False
        """Whether `skip_step` has been called during this `schedule`."""
        self._counters = counters
        self._oversized = OversizedQueue(self)
        self._starter = Starter(self)
        self._claims = Claims(self, policy.claim_rules) if policy.claim_rules else None
        self._rejected: list[Sequence] = []
        self._free_slots = list(reversed(range(capacity.max_num_seqs)))
        self._arrivals = count()

    @property
    def waiting(self) -> Collection[Sequence]:
        return self.policy.waiting

    @property
    def num_free_slots(self) -> int:
        return len(self._free_slots)

    @property
    def can_schedule(self) -> bool:
        """Whether a step may be scheduled before the next result is in."""
        if not self.in_flight:
            return True
        is_full = len(self.in_flight) >= self.capacity.max_in_flight
        return not (is_full or self.in_flight[-1].is_serial)

    @property
    def expected_batch_size(self) -> int:
        """How many sequences will run together, if the pool has room for those that wait."""
        return min(len(self.seqs), self.capacity.max_num_seqs)

    @property
    def num_spare_rows(self) -> int:
        """How many drafts a step may feed. Prompts keep half of what decoding leaves of it."""
        num_seqs = self.expected_batch_size
        num_spare_tokens = max(self.capacity.max_num_batched_tokens - num_seqs, 0)
        return min(self.capacity.max_num_sampled_rows - num_seqs, num_spare_tokens // 2)

    def schedule(self) -> list[ScheduledSeq]:
        """Choose the next batch: the running sequences first, and then waiting ones that fit."""
        self._is_skipping = False
        if self._claims:
            self._claims.preempt()
        num_preemptions = self._counters.num_preemptions
        is_room_held = self._oversized.start_next()
        self._grow_running()
        if self._is_skipping:
            return []
        if is_room_held:
            return self._fill_batch(may_start=False)

        # After a pre-emption the pool is full, and whoever came in would be the next to go.
        has_preempted = self._counters.num_preemptions > num_preemptions
        if has_preempted and not self.running:
            return self.schedule()
        batch = self._fill_batch(may_start=not has_preempted)
        self.adapter_loader.prefetch()

        is_in_use = self.running or self.in_flight
        if self.waiting and not (is_in_use or self.adapter_loader.is_busy or self._rejected):
            # The first in the queue cannot start, though it has the replica to itself.
            self.reject(next(self.policy.in_order()))
        return batch

    def begin_step(self, batch: list[ScheduledSeq], plan: StepPlan) -> None:
        """Count a batch as in flight. Its plan has been built, and goes to the workers next."""
        self.cache_manager.mark_submitted(batch)
        self.in_flight += (put_in_flight(batch, plan, self.capacity),)

    def end_step(self) -> StepInFlight:
        """Take the oldest step out of flight. `update_from_result` sees to its sequences."""
        step = self.in_flight[0]
        self.in_flight = self.in_flight[1:]
        return step

    def await_last_step(self) -> None:
        """Schedule nothing on top of the newest step in flight."""
        *earlier, last = self.in_flight
        self.in_flight = (*earlier, last._replace(is_serial=True))

    def skip_step(self) -> None:
        """Schedule nothing this time, so that the result of the step in flight comes in first.

        A pre-emption needs that. The result may free room enough, and until it is in, a victim
        could give back nothing.
        """
        self._is_skipping = True

    def add(self, request: Request) -> Sequence:
        """Queue a request, and start to read its adapter."""
        request = _fit_to_context(request, self.capacity.max_model_len)
        seq = Sequence(request, next(self._arrivals))
        seq.set_rope_offset(self.capacity.rope_offset_for(len(seq.token_ids)))
        self.seqs[request.id] = seq
        self.policy.enqueue(seq)
        self._counters.num_requests += 1
        if request.adapter:
            if request.adapter.digest in self.adapter_cache.adapters:
                self._counters.num_adapter_hits += 1
            self.adapter_loader.want(request.adapter)
        return seq

    def start(self, seq: Sequence, adapter: CachedAdapter | None) -> bool:
        """Make a waiting sequence a running one. False if there is no room for its blocks."""
        self.running.append(seq)
        seq.is_running = True
        seq.slot = self._free_slots.pop()
        seq.is_slot_filled = False
        seq.use_adapter(adapter)
        if adapter:  # first, or the room for its KV might be made by evicting this very adapter
            self.adapter_cache.acquire(adapter)
        seq.num_computed_tokens = self.cache_manager.match_prefix(seq)
        if not self.cache_manager.allocate(seq, len(seq.token_ids)):
            self._stop(seq)
            return False

        seq.has_caused_load = False
        self.policy.charge_start(seq)
        self.policy.dequeue(seq)
        if seq.num_cached_tokens is None:
            seq.started_at = time.monotonic()
            seq.num_cached_tokens = min(seq.num_computed_tokens, len(seq.request.prompt_token_ids))
            if adapter and adapter.num_draft_heads:
                seq.proposers.append(MedusaProposer())
        return True

    def advance(self, seq: Sequence, num_tokens: int) -> None:
        """Count the tokens that a step has computed. Rejected drafts are not among them."""
        seq.num_computed_tokens += num_tokens
        self.cache_manager.commit(seq)

    def switch_rope_if_long(self, seq: Sequence) -> None:
        """Send a sequence back to the queue if its new tokens have made it long under LongRoPE.

        All its positions change their table, so it is computed again, as in transformers.
        """
        rope_offset = self.capacity.rope_offset_for(len(seq.token_ids))
        if rope_offset != seq.rope_offset:
            self._stop(seq)
            seq.set_rope_offset(rope_offset)
            self.policy.enqueue(seq)

    def preempt(self, seq: Sequence) -> None:
        """Send a running sequence back to the queue. It will recompute what is no longer cached."""
        self._stop(seq)
        self.policy.enqueue(seq)
        self._counters.num_preemptions += 1

    def remove(self, seq: Sequence) -> None:
        """Forget a sequence, whether it finished, failed or was aborted."""
        del self.seqs[seq.request.id]
        if seq.is_running:
            self.running.remove(seq)
            seq.is_running = False
            self.release_if_landed(seq)
        else:
            self.policy.dequeue(seq)
            self._unwant_adapter(seq)
        self.policy.forget(seq)

    def release_if_landed(self, seq: Sequence) -> None:
        """Take back what a removed sequence held, unless a step in flight still uses that."""
        if not seq.num_in_flight_tokens:
            self._release(seq)
            self._unwant_adapter(seq)

    def reject(self, seq: Sequence) -> None:
        """Remove a sequence that the pool can never hold."""
        self.remove(seq)
        self._rejected.append(seq)

    def take_rejected(self) -> list[Sequence]:
        """Return the sequences that `schedule` has rejected since the last call."""
        rejected = self._rejected
        self._rejected = []
        return rejected

    def _grow_running(self) -> None:
        """Give each running sequence blocks for its tokens. Pre-empt some if the pool is full."""
        growing = [seq for seq in self.running if len(seq.token_ids) >= seq.num_allocated_tokens]
        for seq in growing:
            while seq.is_running and not self.cache_manager.allocate(seq, seq.num_tokens_to_feed):
                if self.in_flight:
                    self.skip_step()
                    return
                self.preempt(self.policy.pick_victim(self.running))

    def _fill_batch(self, *, may_start: bool) -> list[ScheduledSeq]:
        """Spend the step's tokens: on decoding, then on prompts under way, and then on new ones."""
        batch = Batch(self.cache_manager, self.capacity.max_num_batched_tokens, self.num_spare_rows)
        oversized = self._oversized.sizes
        stall = None
        prefilling = batch.add_decodes(self.running)
        if prefilling:
            # Others may pass the oldest prompt, or a long one would keep them waiting to its end.
            oldest, *later = prefilling
            may_pass = may_start and batch.is_filled_by(prefilling)
            with batch.keeping_half_for(oldest):
                if may_pass:
                    passing = self.policy.in_order(passing=prefilling)
                    stall = self._starter.start(passing, batch, oversized)
                for seq in sorted(later, key=num_tokens_left):
                    batch.add(seq)
            batch.add(oldest)
        if may_start:
            stall = self._starter.start(self.policy.in_order(), batch, oversized) or stall
        if stall and self._claims:
            self._claims.promote_claimant(stall, oversized)
        return batch.seqs

    def _stop(self, seq: Sequence) -> None:
        """End the run of a sequence that is in no step."""
        self.running.remove(seq)
        seq.is_running = False
        self._release(seq)

    def _release(self, seq: Sequence) -> None:
        """Take back a sequence's slot, its pages and its reference to its adapter."""
        assert not seq.num_in_flight_tokens
        self._free_slots.append(seq.slot)
        self.cache_manager.free(seq)
        seq.num_computed_tokens = 0
        if seq.adapter:
            self.adapter_cache.release(seq.adapter)
            seq.adapter = None

    def _unwant_adapter(self, seq: Sequence) -> None:
        if seq.digest:
            self.adapter_loader.unwant(seq.digest)


def _fit_to_context(request: Request, max_model_len: int) -> Request:
    """Fit a request to this replica, whose context may be shorter than the ingress assumed."""
    room = max_model_len - len(request.prompt_token_ids)
    if request.max_tokens <= room:
        return request
    if request.params.max_tokens is None and len(request.output_token_ids) < room:
        return replace(request, max_tokens=room)
    raise RequestError(
        f"the context holds {max_model_len} tokens, and this request needs more", "max_tokens"
    )
