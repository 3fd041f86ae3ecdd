"""One step's batch while it is being chosen: who is in it, and what is left of its budgets."""

from collections.abc import Iterator
from contextlib import contextmanager

from lora_serve.engine.cache.manager import CacheManager
from lora_serve.engine.capacity import MAX_NUM_SCORED_TOKENS
from lora_serve.engine.sequence import ScheduledSeq, Sequence

_MAX_SHORT_CHUNK = 16
"""A sequence with no more tokens left to feed is scheduled with those that decode."""


def num_tokens_left(seq: Sequence) -> int:
    """Count a running sequence's known tokens that no step has been given."""
    return len(seq.token_ids) - seq.num_computed_tokens - seq.num_in_flight_tokens


class Batch:
    """Gives each sequence that is added as many tokens as it wants, and the budgets allow."""

    def __init__(self, cache_manager: CacheManager, token_budget: int, draft_budget: int) -> None:
        self.seqs: list[ScheduledSeq] = []
        self.token_budget = token_budget
        self._draft_budget = draft_budget
        self._scored_token_budget = MAX_NUM_SCORED_TOKENS
        self._cache_manager = cache_manager

    def add_decodes(self, running: list[Sequence]) -> list[Sequence]:
        """Add the sequences that decode, and return those that are in the middle of a prompt."""
        prefilling = []
        for seq in running:
            num_left = num_tokens_left(seq)
            is_plain = num_left == 1 and not (seq.needs_tokens_on_host or seq.draft_token_ids)
            # With none left, its next token is `PENDING`, and is fed unless it will be the last.
            if is_plain or (not num_left and len(seq.token_ids) + 1 < seq.max_len):
                if self.token_budget:
                    self.token_budget -= 1
                    self.seqs.append(ScheduledSeq(seq, 1))
            elif num_left > _MAX_SHORT_CHUNK:
                prefilling.append(seq)
            elif num_left:
                self.add(seq)
        return prefilling

    def is_filled_by(self, prefilling: list[Sequence]) -> bool:
        """Tell whether the rest of these prompts would take all the tokens that are left."""
        return sum(map(num_tokens_left, prefilling)) >= self.token_budget > 0

    @contextmanager
    def keeping_half_for(self, seq: Sequence) -> Iterator[None]:
        """Within the block, hold back half of what is left, or as much of that as `seq` needs."""
        num_kept = min(num_tokens_left(seq), (self.token_budget + 1) // 2)
        num_scored_kept = min(seq.num_unscored_tokens, self._scored_token_budget // 2)
        self.token_budget -= num_kept
        self._scored_token_budget -= num_scored_kept
        yield
        self.token_budget += num_kept
        self._scored_token_budget += num_scored_kept

    def add(self, seq: Sequence) -> None:
        """Add a running sequence's next known tokens, and any drafts after them."""
        seq_len = len(seq.token_ids)
        start = seq.num_computed_tokens + seq.num_in_flight_tokens
        num_tokens = seq_len - start
        if seq.grammar_masks is None:
            num_tokens -= 1  # Its last token leads to a sample, which has to wait for the mask.
        elif seq.draft_token_ids:
            num_draft_tokens = min(len(seq.draft_token_ids), self._draft_budget)
            if self._cache_manager.allocate(seq, seq_len + num_draft_tokens):
                num_tokens += num_draft_tokens
                self._draft_budget -= num_draft_tokens
        num_tokens = min(num_tokens, self.token_budget)
        if seq.snapshot_positions:
            num_tokens = min(num_tokens, seq.snapshot_positions[0] - start)

        if seq.num_unscored_tokens:
            num_without_logits = max(0, seq.first_needed_logits - start)
            num_tokens = min(num_tokens, num_without_logits + self._scored_token_budget)
            self._scored_token_budget -= max(0, num_tokens - num_without_logits)

        if num_tokens:
            self.token_budget -= num_tokens
            self.seqs.append(ScheduledSeq(seq, num_tokens))
