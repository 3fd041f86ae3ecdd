"""How much one replica can hold and do. The workers measure it; the scheduler keeps within it."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Literal, NamedTuple

from lora_serve.engine.cache.spec import BLOCK_SIZE, CacheGroup, num_blocks_for

MAX_NUM_SCORED_TOKENS = 256
"""Prompt tokens that get logits in one step. Each costs a row as wide as the vocabulary."""
ADAPTER_SHARE = 4
"""One page in this many belongs to the adapter budget."""


class PoolFormat(NamedTuple):
    """How a replica's pools are laid out, as plain data. It is enough to size an adapter."""

    num_sites: int
    page_bytes: int
    adapter_dtype: str
    kv_dtype: str


@dataclass(frozen=True, slots=True)
class Capacity:
    """The size of a replica's pool, and the limits of one step."""

    num_pages: int
    page_bytes: int
    max_model_len: int
    """The context that is served. Where the user set none, it may be below the model's limit."""
    max_num_seqs: int
    max_num_batched_tokens: int
    max_loras: int | None = None
    cache_groups: tuple[CacheGroup, ...] = (CacheGroup(),)
    long_rope_len: int | None = None
    """Under LongRoPE, a sequence with more tokens than this is long.

    All its positions then use the long rotary table, which follows the short one's `long_rope_len`
    rows.
    """
    max_in_flight: int = 1
    """With 2, the next step is scheduled and launched while one runs. With 1, steps take turns."""
    step_overhead: int = 4
    """A step's fixed time, mostly that of reading the weights, in units of one more token's."""
    speculative: Literal["ngram"] | None = None
    """The drafts that every request gets."""
    processed_logprobs: bool = False
    """Whether a sampled token's log-probabilities are those of the distribution it came from."""

    @property
    def spare_page(self) -> int:
        """The page past the last one. It is never allocated, and what it holds is never used."""
        return self.num_pages

    @property
    def has_state(self) -> bool:
        """Whether the model has recurrent layers."""
        return self.cache_groups[-1].is_state

    @property
    def max_num_sampled_rows(self) -> int:
        """The most rows of logits that a step samples, for sequences and their drafts.

        They fit in the memory that the warm-up needed, for its decode step or to score a prompt.
        """
        return max(self.max_num_seqs, MAX_NUM_SCORED_TOKENS // 4)

    @property
    def adapter_budget(self) -> int:
        """Pages that adapters never give up to KV. They may use more while KV needs none."""
        return self.num_pages // ADAPTER_SHARE

    @property
    def max_kv_tokens(self) -> int:
        """The longest sequence, up to `max_model_len`, that fits beside the adapter budget."""
        lengths = range(1, self.max_model_len + 1)
        return bisect_right(lengths, self.num_pages - self.adapter_budget, key=self.num_pages_for)

    @property
    def kv_capacity_tokens(self) -> int:
        """How many tokens fit beside the adapter budget, in sequences of `max_model_len`."""
        num_kv_pages = self.num_pages - self.adapter_budget
        return num_kv_pages * self.max_model_len // self.num_pages_for(self.max_model_len)

    def rope_offset_for(self, num_tokens: int) -> int:
        """Return where the rotary table of a sequence with `num_tokens` starts."""
        if self.long_rope_len is None or num_tokens <= self.long_rope_len:
            return 0
        return self.long_rope_len

    def num_pages_for(self, num_tokens: int) -> int:
        """Return the most pages that a sequence holds on its way to `num_tokens`.

        Of states it holds two at most: its own, and the snapshot from which it goes on.
        """
        return sum(
            min(
                group.table_len(num_tokens), self.max_num_live_blocks(group) * group.pages_per_block
            )
            for group in self.cache_groups
        )

    def max_num_live_blocks(self, group: CacheGroup) -> int:
        """Return the most blocks of `group` that one sequence's steps in flight read or write."""
        if group.is_state:
            return 2
        if group.window is None:
            return num_blocks_for(self.max_model_len)
        num_tokens = group.window - 1 + self.max_in_flight * self.max_num_batched_tokens
        # The first of these tokens may be the last of its block.
        return num_blocks_for(num_tokens + BLOCK_SIZE - 1)
