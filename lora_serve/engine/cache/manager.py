"""The sequences' KV blocks and recurrent states, in every cache group."""

from array import array

from lora_serve.engine.cache.adapter_cache import AdapterCache
from lora_serve.engine.cache.page_allocator import PageAllocator
from lora_serve.engine.cache.prefix_cache import BlockKey, CachedBlock
from lora_serve.engine.cache.spec import BLOCK_SIZE, CacheGroup, num_blocks_for
from lora_serve.engine.cache.states import StateManager
from lora_serve.engine.capacity import Capacity
from lora_serve.engine.sequence import ScheduledSeq, Sequence


class CacheManager:
    """Fills and empties the sequences' block tables. It is all that the scheduler knows of them.

    A running sequence meets `match_prefix` once, then for each step `allocate`, `mark_submitted`
    and `commit`, and `free` at the end. Its next step may be submitted before a `commit`.
    """

    def __init__(
        self, capacity: Capacity, allocator: PageAllocator, adapter_cache: AdapterCache
    ) -> None:
        self._capacity = capacity
        self._allocator = allocator
        self._prefix_cache = allocator.prefix_cache
        self._adapter_cache = adapter_cache

        groups = list(enumerate(capacity.cache_groups))
        self._groups = {group_id: group for group_id, group in groups if not group.is_state}
        self._window_groups = {group_id: group for group_id, group in groups if group.window}
        state_groups = {group_id: group for group_id, group in groups if group.is_state}
        self._states = None
        if state_groups:
            self._states = StateManager(state_groups, allocator, adapter_cache)
        self._blocks_in_flight: dict[int, dict[bytes, Sequence]] = {}
        """The first block of each prefill chunk of the latest step, by its number and its hash."""

    def match_prefix(self, seq: Sequence) -> int:
        """Start the block tables from the longest cached prefix, and return its length."""
        num_kv_blocks = self._find_kv_hit(seq)
        num_blocks = self._shorten_to_snapshot(seq, num_kv_blocks)
        num_tokens = num_blocks * BLOCK_SIZE
        seq.block_tables = []
        for group_id, group in self._groups.items():
            first_block = group.first_live_block(num_tokens)
            pages = array("i")
            for block in range(first_block, num_blocks):
                cached = self._look_up(seq, group_id, block)
                assert cached
                pages.extend(cached.pages)
            self._allocator.share(pages)
            seq.block_tables.append(self._spare_entries(group, first_block) + pages)
        if self._states:
            self._states.start(seq, num_tokens, num_kv_blocks * BLOCK_SIZE)

        seq.num_committed_tokens = num_tokens
        seq.num_allocated_tokens = num_tokens
        return num_tokens

    def awaits_prefix(self, seq: Sequence) -> bool:
        """Tell whether a waiting sequence would get a longer hit once an earlier one is further.

        So the choices of one request, or a burst with one system prompt, compute their prefix once.
        """
        if not self._states:
            return self._awaits_block(seq)
        position = self._states.find_planned_snapshot(seq)
        if not position:
            return False
        return position > self._shorten_to_snapshot(seq, self._find_kv_hit(seq)) * BLOCK_SIZE

    def allocate(self, seq: Sequence, num_tokens: int) -> bool:
        """Make room for the sequence's first `num_tokens`, in every group or in none.

        A group with a window gets at most a window, and a chunk for each step in flight. It takes
        the rest in later calls, as the window moves on.
        """
        if num_tokens <= seq.num_allocated_tokens:
            return True

        nums_blocks = [
            min(num_blocks_for(num_tokens), self._last_reachable_block(seq, group) + 1)
            for group in self._groups.values()
        ]
        nums_missing_pages = [
            max(0, nums_blocks[group_id] * group.pages_per_block - len(seq.block_tables[group_id]))
            for group_id, group in self._groups.items()
        ]
        num_state_pages = self._states.num_missing_pages(seq) if self._states else 0
        if not self._adapter_cache.make_room_for_kv(sum(nums_missing_pages) + num_state_pages):
            return False

        for group_id, num_pages in enumerate(nums_missing_pages):
            seq.block_tables[group_id].extend(self._allocator.allocate(num_pages))
        if self._states:
            self._states.allocate(seq)
        num_blocks = min(nums_blocks, default=num_blocks_for(num_tokens))
        seq.num_allocated_tokens = num_blocks * BLOCK_SIZE
        return True

    def mark_submitted(self, batch: list[ScheduledSeq]) -> None:
        """Get ready for the step after this one. The batch's tokens must not yet count as fed."""
        if self._states:
            for seq, _ in batch:
                self._states.leave_snapshot(seq)
            return

        self._blocks_in_flight = {}
        for seq, num_tokens in batch:
            if num_tokens >= BLOCK_SIZE:
                block = (seq.num_computed_tokens + seq.num_in_flight_tokens) // BLOCK_SIZE
                if block < len(seq.token_ids) // BLOCK_SIZE:
                    writers = self._blocks_in_flight.setdefault(block, {})
                    writers.setdefault(seq.block_hash(block), seq)

    def commit(self, seq: Sequence) -> None:
        """Cache the blocks that a step has filled, and release those that no later step reads."""
        start = seq.num_committed_tokens
        end = seq.num_computed_tokens
        seq.num_committed_tokens = end
        if seq.outgoing_pages:
            self._free_outgoing(seq)
        if start // BLOCK_SIZE == end // BLOCK_SIZE and not self._window_groups:
            return  # as after most steps

        for block in range(start // BLOCK_SIZE, end // BLOCK_SIZE):
            self._cache_block(seq, block)

        for group_id, group in self._window_groups.items():
            first_block = group.first_live_block(start)
            num_blocks = group.first_live_block(end) - first_block
            if num_blocks:
                entries = _entries(group, first_block, num_blocks)
                block_table = seq.block_tables[group_id]
                self._allocator.free(block_table[entries])
                block_table[entries] = self._spare_entries(group, num_blocks)

        if self._states:
            if not seq.num_in_flight_tokens:
                self._free_outgoing(seq)
            self._states.commit(seq)
            if start // BLOCK_SIZE < end // BLOCK_SIZE:
                self._states.refresh(seq)

    def free(self, seq: Sequence) -> None:
        """Give back all the sequence's pages. Its full blocks stay in the prefix cache."""
        if self._states:
            self._states.stop(seq)
        self._allocator.free(self.held_pages(seq))
        seq.block_tables = []
        seq.outgoing_pages = []
        seq.num_committed_tokens = 0
        seq.num_allocated_tokens = 0

    def held_pages(self, seq: Sequence) -> list[int]:
        """Return the pages on which a running sequence holds a reference."""
        pages = list(seq.outgoing_pages)
        for group_id, group in self._groups.items():
            first_block = group.first_live_block(seq.num_committed_tokens)
            pages += seq.block_tables[group_id][first_block * group.pages_per_block :]
        if self._states:
            pages += self._states.held_pages(seq)
        return pages

    def _awaits_block(self, seq: Sequence) -> bool:
        """Tell whether the step in flight computes a block of this prompt for an earlier one."""
        for block, writers in self._blocks_in_flight.items():
            if block >= seq.first_needed_logits // BLOCK_SIZE:
                continue
            writer = writers.get(seq.block_hash(block))
            if writer and writer.num_in_flight_tokens and writer.arrival < seq.arrival:
                return True
        return False

    def _free_outgoing(self, seq: Sequence) -> None:
        self._allocator.free(seq.outgoing_pages)
        seq.outgoing_pages = []

    def _find_kv_hit(self, seq: Sequence) -> int:
        """Return the length in blocks of the longest prefix that every group of KV can serve."""
        num_blocks = seq.first_needed_logits // BLOCK_SIZE
        for group_id in self._groups.keys() - self._window_groups.keys():
            num_blocks = self._find_first_miss(seq, group_id, num_blocks)
        return self._shorten_to_whole_windows(seq, num_blocks)

    def _shorten_to_snapshot(self, seq: Sequence, num_blocks: int) -> int:
        """Return the longest part of a hit in KV from which the recurrent layers can go on too."""
        if not self._states:
            return num_blocks
        while True:
            snapshot = self._states.find_snapshot(seq, num_blocks)
            num_blocks = self._shorten_to_whole_windows(seq, snapshot)
            if num_blocks == snapshot:
                return num_blocks

    def _shorten_to_whole_windows(self, seq: Sequence, num_blocks: int) -> int:
        """Go back until all windows are cached. A shorter hit needs an earlier window."""
        while True:
            first_miss = min(
                (self._find_first_miss(seq, each, num_blocks) for each in self._window_groups),
                default=num_blocks,
            )
            if first_miss == num_blocks:
                return num_blocks
            num_blocks = first_miss

    def _find_first_miss(self, seq: Sequence, group_id: int, num_blocks: int) -> int:
        """Return the first block that a hit of `num_blocks` needs and lacks, or `num_blocks`."""
        first_block = self._groups[group_id].first_live_block(num_blocks * BLOCK_SIZE)
        for block in range(first_block, num_blocks):
            if not self._look_up(seq, group_id, block):
                return block
        return num_blocks

    def _look_up(self, seq: Sequence, group_id: int, block: int) -> CachedBlock | None:
        return self._prefix_cache.get(BlockKey(group_id, seq.block_hash(block)))

    def _cache_block(self, seq: Sequence, block: int) -> None:
        for group_id, group in self._groups.items():
            key = BlockKey(group_id, seq.block_hash(block))
            block_table = seq.block_tables[group_id]
            entries = _entries(group, block, 1)
            if self._states and (cached := self._prefix_cache.get(key)):
                # For want of a snapshot, this KV was computed again. The sequence holds the cached
                # copy from now on, or that could be evicted from under its own snapshots.
                self._allocator.share(cached.pages)
                seq.outgoing_pages += block_table[entries]
                block_table[entries] = array("i", cached.pages)
            else:
                self._prefix_cache.insert(CachedBlock(key, tuple(block_table[entries]), seq.digest))

    def _last_reachable_block(self, seq: Sequence, group: CacheGroup) -> int:
        first_block = group.first_live_block(seq.num_committed_tokens)
        return first_block + self._capacity.max_num_live_blocks(group) - 1

    def _spare_entries(self, group: CacheGroup, num_blocks: int) -> "array[int]":
        """Return the block table entries that stand for blocks which the window has left."""
        return array("i", [self._capacity.spare_page]) * (num_blocks * group.pages_per_block)


def _entries(group: CacheGroup, first_block: int, num_blocks: int) -> slice:
    """Return where a block table lists the pages of some consecutive blocks."""
    start = first_block * group.pages_per_block
    return slice(start, start + num_blocks * group.pages_per_block)
