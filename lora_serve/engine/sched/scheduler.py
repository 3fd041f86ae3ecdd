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
from lora_serve.engine.capacity import MAX_NUM_SCORED_TOKENS, Capacity
from lora_serve.engine.plan import StepPlan
from lora_serve.engine.request import Request
from lora_serve.engine.sched.in_flight import StepInFlight, put_in_flight
from lora_serve.engine.sched.oversized import OversizedQueue
from lora_serve.engine.sched.policy import SchedulingPolicy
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
        self._is_draining = False
        self._blocked: Sequence | None = None
        """The waiting sequence whose turn it was last time, if it found no slot or no pages."""
        self._counters = counters
        self._oversized = OversizedQueue(self)
        self._rejected: list[Sequence] = []
        self._free_slots = list(reversed(range(capacity.max_num_seqs)))
        self._arrivals = count()
        self._token_budget = 0
        self._scored_token_budget = 0
        self._draft_budget = 0

    @property
    def waiting(self) -> Collection[Sequence]:
        return self.policy.waiting

    @property
    def has_free_slot(self) -> bool:
        return bool(self._free_slots)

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
        self._token_budget = self.capacity.max_num_batched_tokens
        self._scored_token_budget = MAX_NUM_SCORED_TOKENS
        self._draft_budget = self.num_spare_rows
        self._is_draining = False
        self._preempt_for_blocked()
        num_preemptions = self._counters.num_preemptions

        is_room_held = self._oversized.start_next()
        self._grow_running()
        if self._is_draining:
            return []
        batch = self._schedule_running()
        if is_room_held:
            return batch

        # After a pre-emption the pool is full, and whoever came in would be the next to go.
        if self._counters.num_preemptions == num_preemptions:
            batch += self._schedule_waiting()
        elif not self.running:
            return self.schedule()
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

    def drain(self) -> bool:
        """Schedule nothing this time if a step is in flight, and say whether one is.

        This comes before every pre-emption. The result may free room enough, and until it is in, a
        victim could give back nothing.
        """
        self._is_draining = bool(self.in_flight)
        return self._is_draining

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
        self.policy.grant_turn(seq)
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

    def max_num_drafts(self, seq: Sequence) -> int:
        """Return how many drafts may follow a sequence, within its length and its rotary table."""
        num_drafts = seq.request.max_tokens - seq.num_output_tokens - 1
        long_rope_len = self.capacity.long_rope_len
        if long_rope_len is None or seq.rope_offset:
            return num_drafts
        return min(num_drafts, long_rope_len - len(seq.token_ids))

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

    def _preempt_for_blocked(self) -> None:
        """Make room for the sequence that lacked it last time, if the policy says it is owed."""
        seq = self._blocked
        if seq is None or seq not in self.waiting:
            return
        victim = self.policy.pick_victim_for(seq, self.running)
        if victim and self.drain():
            return
        self._blocked = None
        if victim:
            self.policy.grant_turn(seq)
            self.preempt(victim)

    def _grow_running(self) -> None:
        """Give each running sequence blocks for its tokens. Pre-empt some if the pool is full."""
        growing = [seq for seq in self.running if len(seq.token_ids) >= seq.num_allocated_tokens]
        for seq in growing:
            while seq.is_running and not self.cache_manager.allocate(seq, seq.num_tokens_to_feed):
                if self.drain():
                    return
                self.preempt(self.policy.pick_victim(self.running))

    def _schedule_running(self) -> list[ScheduledSeq]:
        batch = []
        for seq in self.running:
            if num_tokens := self._spend_budget(seq):
                batch.append(ScheduledSeq(seq, num_tokens))
        return batch

    def _schedule_waiting(self) -> list[ScheduledSeq]:
        """Start sequences in the queue's order, passing those that await an adapter or a prefix."""
        batch = []
        # Adapters that must go once their sequences end. They take no later sequence, or steady
        # traffic would keep out for ever the adapter that needs their room.
        draining: list[CachedAdapter] = []

        for place, seq in enumerate(self.policy.in_order()):
            # With no slot to give, the first is still looked at, so that it gets ready for one.
            if not self._token_budget or (place and not self._free_slots):
                break
            if seq.digest in self._oversized.sizes:
                continue

            adapter = None
            if seq.digest:
                adapter = self.adapter_cache.adapters.get(seq.digest)
                if adapter is None and not draining:
                    in_the_way = self._load_adapter(seq, is_urgent=not place)
                    if in_the_way is None:
                        self._blocked = seq
                        break
                    draining = in_the_way
                if adapter is None or not adapter.is_ready or adapter in draining:
                    continue

            if self.cache_manager.awaits_prefix(seq):
                continue
            if not self._free_slots or not self.start(seq, adapter):
                self._blocked = seq
                break
            if num_tokens := self._spend_budget(seq):
                batch.append(ScheduledSeq(seq, num_tokens))
        return batch

    def _load_adapter(self, seq: Sequence, *, is_urgent: bool) -> list[CachedAdapter] | None:
        """Bring a waiting sequence's adapter one stage nearer to the pool.

        Returns the busy adapters that have to drain to make room for it, which are none while it
        is being read or copied. Returns None if no adapters would free enough, so KV has to go.
        """
        info = seq.request.adapter
        assert info
        size = self.adapter_loader.read(info, is_urgent=is_urgent)
        if size is None:  # It is still being read.
            return []

        victims = self.adapter_cache.victims_for_adapter(size.num_pages)
        if victims is None:
            return None
        if all(victim.is_idle for victim in victims):
            self.adapter_loader.begin_copy(info, victims)
            seq.has_caused_load = True
            victims = []
        self.policy.grant_turn(seq)
        return victims

    def _spend_budget(self, seq: Sequence) -> int:
        """Decide how many tokens a running sequence feeds, and take them from the step's budget."""
        seq_len = len(seq.token_ids)
        start = seq.num_computed_tokens + seq.num_in_flight_tokens
        if start == seq_len:  # Its next token is `PENDING`.
            if not self._token_budget or seq_len + 1 >= seq.max_len:
                return 0
            self._token_budget -= 1
            return 1

        num_tokens = seq_len - start
        if seq.grammar_masks is None:
            num_tokens -= 1  # Its last token leads to a sample, which has to wait for the mask.
        elif seq.draft_token_ids:
            num_draft_tokens = min(len(seq.draft_token_ids), self._draft_budget)
            if self.cache_manager.allocate(seq, seq_len + num_draft_tokens):
                num_tokens += num_draft_tokens
                self._draft_budget -= num_draft_tokens
        if num_tokens > self._token_budget:
            num_tokens = self._token_budget
        if seq.snapshot_positions:
            num_tokens = min(num_tokens, seq.snapshot_positions[0] - start)

        if seq.num_unscored_tokens:
            num_without_logits = max(0, seq.first_needed_logits - start)
            num_tokens = min(num_tokens, num_without_logits + self._scored_token_budget)
            self._scored_token_budget -= max(0, num_tokens - num_without_logits)

        self._token_budget -= num_tokens
        return num_tokens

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
