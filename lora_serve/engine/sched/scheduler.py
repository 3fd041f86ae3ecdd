"""Who runs in the next step. No phases: each sequence's computed count chases its length under one budget."""

from array import array
from bisect import insort
from dataclasses import replace
from itertools import count

from lora_serve.engine.cache.adapter_cache import AdapterCache, CachedAdapter
from lora_serve.engine.cache.adapter_loader import AdapterLoader, LoadCalls
from lora_serve.engine.cache.page_allocator import PageAllocator
from lora_serve.engine.capacity import BLOCK_SIZE, MAX_NUM_SCORED_TOKENS, Capacity, num_blocks_for
from lora_serve.engine.plan import ScheduledSeq
from lora_serve.engine.request import Request
from lora_serve.engine.sched.oversized import OversizedAdmission
from lora_serve.engine.sched.sequence import Sequence
from lora_serve.engine.stats import Counters, EngineStats
from lora_serve.errors import RequestError
from lora_serve.identity import Digest


class Scheduler:
    """First come, first served, except that a request whose adapter is on its way holds nobody up."""

    def __init__(self, capacity: Capacity, loader: LoadCalls) -> None:
        self.capacity = capacity
        self.counters = Counters()
        self.allocator = PageAllocator(capacity.num_pages)
        self.adapter_cache = AdapterCache(self.allocator, capacity, self._on_evict)
        self.adapter_loader = AdapterLoader(self.adapter_cache, loader, self.counters)
        self.sequences: dict[str, Sequence] = {}
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self._loader = loader
        self._oversized = OversizedAdmission(self)
        self._rejected: list[Sequence] = []
        self._free_slots = list(reversed(range(capacity.max_num_seqs)))
        self._arrivals = count()
        self._tokens_left = self._scored_left = 0

    def add(self, request: Request) -> Sequence:
        request = _within_context(request, self.capacity.max_model_len)
        sequence = self.sequences[request.id] = Sequence(request, next(self._arrivals))
        self.waiting.append(sequence)
        self.counters.num_requests += 1
        if request.adapter:
            self.counters.num_adapter_hits += request.adapter.digest in self.adapter_cache.adapters
            self.adapter_loader.want(request.adapter)
        return sequence

    def remove(self, sequence: Sequence) -> None:
        """The one way out, whether it finished, failed or was cancelled."""
        del self.sequences[sequence.request.id]
        if sequence.block_table:
            self._stop_running(sequence)
        else:
            self.waiting.remove(sequence)
        if sequence.digest:
            self.adapter_loader.unwant(sequence.digest)

    def schedule(self) -> list[ScheduledSeq]:
        self._tokens_left, self._scored_left = (
            self.capacity.max_num_batched_tokens,
            MAX_NUM_SCORED_TOKENS,
        )
        preemptions = self.counters.num_preemptions
        is_room_held = self._oversized.admit()
        chunks = self._continue_running()
        if is_room_held:
            return chunks
        # After a pre-emption the pool is full, and whoever came in would be the next to go.
        if self.counters.num_preemptions == preemptions:
            chunks += self._admit_waiting()
        elif not self.running:
            return self.schedule()
        self.adapter_loader.prefetch()
        if self.waiting and not (self.running or self.adapter_loader.is_busy or self._rejected):
            self.reject(self.waiting[0])  # it cannot start although it has the replica to itself
        return chunks

    def take_rejected(self) -> list[Sequence]:
        """The sequences that `schedule` has removed because the pool can never hold them."""
        rejected, self._rejected = self._rejected, []
        return rejected

    def reject(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self._rejected.append(sequence)

    def preempt(self, sequence: Sequence) -> None:
        self._stop_running(sequence)
        self._enqueue(sequence)
        self.counters.num_preemptions += 1

    def advance(self, sequence: Sequence, tokens: int) -> None:
        """Count accepted tokens as computed, and offer the blocks that they filled to the prefix cache."""
        filled = range(
            sequence.num_computed_tokens // BLOCK_SIZE,
            (sequence.num_computed_tokens + tokens) // BLOCK_SIZE,
        )
        sequence.num_computed_tokens += tokens
        sequence.is_in_slot = True
        for block in filled:
            self.allocator.cache(
                sequence.block_table[block], sequence.block_hash(block), sequence.digest
            )

    def retire(self, digest: Digest) -> None:
        """Free all that an unloaded adapter holds. Does nothing while a sequence still wants it."""
        resident = self.adapter_cache.adapters.get(digest)
        if digest in self.adapter_loader.wanted or (resident and not resident.is_ready):
            return
        if resident:
            self.adapter_cache.remove(resident)
        self.allocator.drop_prefixes(digest)
        self._loader.drop(resident.handle if resident else None, digest)

    def stats(self) -> EngineStats:
        page_bytes, residency = self.capacity.page_bytes, self.adapter_cache
        resident = frozenset(digest for digest, r in residency.adapters.items() if r.is_ready)
        return EngineStats(
            num_waiting=len(self.waiting),
            num_running=len(self.running),
            pool_bytes=self.capacity.num_pages * page_bytes,
            kv_bytes=(self.allocator.num_held - residency.num_pages) * page_bytes,
            adapter_bytes=residency.num_pages * page_bytes,
            adapter_budget_bytes=self.capacity.adapter_budget * page_bytes,
            resident=resident,
            pinned=resident.intersection(residency.pinned()),
            awaited=frozenset(sequence.digest for sequence in self.waiting if sequence.digest),
            counters=replace(self.counters),
        )

    def _continue_running(self) -> list[ScheduledSeq]:
        chunks = []
        for sequence in self.running:  # pre-emption shortens the list from its end
            if len(sequence.token_ids) > len(sequence.block_table) * BLOCK_SIZE and not self._grow(
                sequence
            ):
                break
            if rows := self._spend_budget(sequence):
                chunks.append((sequence, rows))
        return chunks

    def _grow(self, sequence: Sequence) -> bool:
        """Pre-empt the latest sequences until there is room. False if that took this one too."""
        while not self._reserve(sequence, len(sequence.token_ids)):
            victim = self.running[-1]
            self.preempt(victim)
            if victim is sequence:
                return False
        return True

    def _spend_budget(self, sequence: Sequence) -> int:
        length = len(sequence.token_ids)
        rows = length - sequence.num_computed_tokens
        if sequence.grammar_masks is None:
            rows -= 1  # its last token is sampled, which takes the grammar's mask
        elif sequence.draft_token_ids and self._reserve(
            sequence, length + len(sequence.draft_token_ids)
        ):
            rows += len(sequence.draft_token_ids)
        if rows > self._tokens_left:
            rows = self._tokens_left
        if sequence.num_unscored_tokens:
            plain_rows = sequence.first_needed_logits - sequence.num_computed_tokens
            rows = min(rows, plain_rows + self._scored_left)
            self._scored_left -= max(0, rows - plain_rows)
        self._tokens_left -= rows
        return rows

    def _admit_waiting(self) -> list[ScheduledSeq]:
        chunks = []
        draining: list[CachedAdapter] = []
        for sequence in list(self.waiting):
            if not self._tokens_left or len(self.running) >= self.capacity.max_num_seqs:
                break
            if sequence.digest in self._oversized.sizes:
                continue
            resident = None
            if info := sequence.request.adapter:
                resident = self.adapter_cache.adapters.get(info.digest)
                if resident is None and not draining:
                    footprint = self.adapter_loader.footprint(
                        info, urgent=sequence is self.waiting[0]
                    )
                    if footprint is None:
                        continue
                    if (
                        victims := self.adapter_cache.victims_for_adapter(footprint.num_pages)
                    ) is None:
                        break
                    if all(victim.is_idle for victim in victims):
                        self.adapter_loader.begin_copy(info, victims)
                        self._move_ahead(sequence)
                    else:
                        # They take no later request, or steady traffic would keep this one out for ever.
                        draining = victims
                if resident is None or not resident.is_ready or resident in draining:
                    continue
            if not self.start(sequence, resident):
                break
            if rows := self._spend_budget(sequence):
                chunks.append((sequence, rows))
        return chunks

    def _move_ahead(self, sequence: Sequence) -> None:
        """Or an earlier request, whose read was slower, could evict this one's adapter before its use."""
        self.waiting.remove(sequence)
        sequence.brought_adapter = True
        self._enqueue(sequence)

    def _enqueue(self, sequence: Sequence) -> None:
        insort(
            self.waiting,
            sequence,
            key=lambda waiting: (not waiting.brought_adapter, waiting.arrival),
        )

    def start(self, sequence: Sequence, resident: CachedAdapter | None) -> bool:
        """Move a waiting sequence into the batch. False if there is no room for its KV."""
        self.running.append(sequence)
        sequence.slot = self._free_slots.pop()
        sequence.is_in_slot = False
        sequence.adapter = resident
        if resident:
            self.adapter_cache.acquire(resident)
        sequence.block_table = array(
            "i", self.allocator.share_prefix(sequence.reusable_block_hashes())
        )
        sequence.num_computed_tokens = len(sequence.block_table) * BLOCK_SIZE
        if not self._reserve(sequence, len(sequence.token_ids)):
            self._stop_running(sequence)
            return False
        self.waiting.remove(sequence)
        sequence.brought_adapter = False
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = min(
                sequence.num_computed_tokens, len(sequence.request.prompt_token_ids)
            )
        return True

    def _stop_running(self, sequence: Sequence) -> None:
        """The one place that gives back a lease."""
        self.running.remove(sequence)
        self._free_slots.append(sequence.slot)
        self.allocator.free(sequence.block_table)
        if sequence.adapter:
            self.adapter_cache.release(sequence.adapter)
        sequence.block_table, sequence.num_computed_tokens, sequence.adapter = array("i"), 0, None

    def _reserve(self, sequence: Sequence, tokens: int) -> bool:
        missing = num_blocks_for(tokens) - len(sequence.block_table)
        if missing > 0:
            if not self.adapter_cache.make_room_for_kv(missing):
                return False
            sequence.block_table.extend(self.allocator.allocate(missing))
        return True

    def _on_evict(self, resident: CachedAdapter) -> None:
        self.counters.num_evictions += 1
        self._loader.drop(resident.handle, None)


def _within_context(request: Request, max_model_len: int) -> Request:
    """Fit a request to this replica, whose context may be shorter than the one it was admitted to."""
    room = max_model_len - len(request.prompt_token_ids)
    if request.max_tokens <= room:
        return request
    if request.params.max_tokens is None and len(request.output_token_ids) < room:
        return replace(request, max_tokens=room)
    raise RequestError(
        f"the context holds {max_model_len} tokens, and this request needs more", "max_tokens"
    )
