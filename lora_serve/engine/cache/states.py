"""The sequences' recurrent states, and the snapshots of them in the prefix cache.

A running sequence owns one block in each state group. Its block table names the block that the next
step reads, and then that own block, which the step writes. The two differ only for the one step
that goes on from a snapshot, so no state is ever copied.
"""

from array import array

from lora_serve.engine.cache.adapter_cache import AdapterCache
from lora_serve.engine.cache.page_allocator import PageAllocator
from lora_serve.engine.cache.prefix_cache import BlockKey, CachedBlock
from lora_serve.engine.cache.snapshots import choose_snapshot_positions
from lora_serve.engine.cache.spec import BLOCK_SIZE, CacheGroup
from lora_serve.engine.sequence import Sequence


class StateManager:
    """The part of the `CacheManager` that fills the block tables of the state groups."""

    def __init__(
        self, groups: dict[int, CacheGroup], allocator: PageAllocator, adapter_cache: AdapterCache
    ) -> None:
        self._groups = groups
        self._num_state_pages = sum(group.pages_per_block for group in groups.values())
        self._allocator = allocator
        self._prefix_cache = allocator.prefix_cache
        self._adapter_cache = adapter_cache
        self._seqs_with_plans: set[Sequence] = set()
        """The running sequences that have snapshots yet to take."""

    def find_snapshot(self, seq: Sequence, max_num_blocks: int) -> int:
        """Return the length in blocks of the longest prefix that has a snapshot, or 0."""
        for num_blocks in range(max_num_blocks, 0, -1):
            if self._has_snapshot(seq, num_blocks * BLOCK_SIZE):
                return num_blocks
        return 0

    def find_planned_snapshot(self, seq: Sequence) -> int:
        """Return the longest prefix at which an earlier request is about to take one, or 0."""
        positions = [
            position
            for other in self._seqs_with_plans
            if other.arrival < seq.arrival
            for position in other.snapshot_positions
            if position <= seq.first_needed_logits
            and _prefix_hash(seq, position) == _prefix_hash(other, position)
        ]
        return max(positions, default=0)

    def start(self, seq: Sequence, num_cached_tokens: int, num_kv_hit_tokens: int) -> None:
        """Hold the snapshot from which a sequence starts, if any, and plan those it will take."""
        for group_id in self._groups:
            pages = array("i")
            if num_cached_tokens:
                snapshot = self._look_up(seq, group_id, num_cached_tokens)
                assert snapshot
                pages.extend(snapshot.pages)
            self._allocator.share(pages)
            seq.block_tables.append(pages)

        seq.last_snapshot_position = num_cached_tokens
        seq.snapshot_positions = choose_snapshot_positions(
            len(seq.request.prompt_token_ids), num_cached_tokens, num_kv_hit_tokens
        )
        if seq.snapshot_positions:
            self._seqs_with_plans.add(seq)

    def num_missing_pages(self, seq: Sequence) -> int:
        """Return how many pages `allocate` would take. Only a starting sequence lacks any."""
        has_own_state = all(
            len(seq.block_tables[group_id]) > group.pages_per_block
            for group_id, group in self._groups.items()
        )
        return 0 if has_own_state else self._num_state_pages

    def allocate(self, seq: Sequence) -> None:
        """Give a sequence its own blocks, unless it has them. There must be room."""
        if not self.num_missing_pages(seq):
            return
        for group_id, group in self._groups.items():
            own = array("i", self._allocator.allocate(group.pages_per_block))
            snapshot = seq.block_tables[group_id]
            seq.block_tables[group_id] = (snapshot or own) + own

    def leave_snapshot(self, seq: Sequence) -> None:
        """Have later steps read the sequence's own state, now that one has been sent to fill it."""
        for group_id, group in self._groups.items():
            block_table = seq.block_tables[group_id]
            size = group.pages_per_block
            if block_table[0] != block_table[size]:
                seq.outgoing_pages += block_table[:size]
                block_table[:size] = block_table[size:]

    def commit(self, seq: Sequence) -> None:
        """Take a snapshot if a step has ended at a plan. The sequence is then in no later step."""
        if seq.snapshot_positions and seq.snapshot_positions[0] == seq.num_computed_tokens:
            self._take_snapshot(seq, seq.snapshot_positions.pop(0))
            if not seq.snapshot_positions:
                self._seqs_with_plans.remove(seq)

    def refresh(self, seq: Sequence) -> None:
        """Count a sequence's last snapshot as just used.

        It is idle while the reply is written, and would otherwise age long before its prefix's KV.
        """
        if not seq.last_snapshot_position:
            return
        for group_id in self._groups:
            if snapshot := self._look_up(seq, group_id, seq.last_snapshot_position):
                self._prefix_cache.touch(snapshot)

    def stop(self, seq: Sequence) -> None:
        """Drop the plans of a sequence whose pages are about to be freed."""
        self.refresh(seq)
        seq.snapshot_positions = []
        self._seqs_with_plans.discard(seq)

    def held_pages(self, seq: Sequence) -> list[int]:
        """Return the pages on which a running sequence holds a reference, each once."""
        pages = (page for group_id in self._groups for page in seq.block_tables[group_id])
        return list(dict.fromkeys(pages))

    def _take_snapshot(self, seq: Sequence, position: int) -> None:
        """Give the sequence's state to the prefix cache, if there is room for it to go on in."""
        if self._has_snapshot(seq, position):
            seq.last_snapshot_position = position
            return
        if not self._adapter_cache.make_room_for_kv(self._num_state_pages):
            return

        for group_id, group in self._groups.items():
            block_table = seq.block_tables[group_id]
            size = group.pages_per_block
            key = BlockKey(group_id, _prefix_hash(seq, position))
            self._prefix_cache.insert(CachedBlock(key, tuple(block_table[:size]), seq.digest))
            block_table[size:] = array("i", self._allocator.allocate(size))
        seq.last_snapshot_position = position

    def _has_snapshot(self, seq: Sequence, position: int) -> bool:
        return all(self._look_up(seq, group_id, position) for group_id in self._groups)

    def _look_up(self, seq: Sequence, group_id: int, position: int) -> CachedBlock | None:
        return self._prefix_cache.get(BlockKey(group_id, _prefix_hash(seq, position)))


def _prefix_hash(seq: Sequence, position: int) -> bytes:
    """Name the tokens before `position`, which is where a KV block ends."""
    return seq.block_hash(position // BLOCK_SIZE - 1)
