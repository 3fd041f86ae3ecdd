"""How much one replica can hold and do. The shards measure it; the scheduler keeps within it."""

from dataclasses import dataclass
from typing import NamedTuple

BLOCK_SIZE = 16
"""Positions in a KV page."""
MAX_NUM_SCORED_TOKENS = 256
"""Prompt positions that get logits in one step. Each costs a row as wide as the vocabulary."""
ADAPTER_SHARE = 4
"""One page in this many belongs to the adapter budget."""


def num_blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


class PoolFormat(NamedTuple):
    """How a replica's pools are laid out, as plain data. `model.packing.layout_of` makes it usable."""

    num_sites: int
    page_bytes: int
    adapter_dtype: str
    kv_dtype: str


@dataclass(frozen=True, slots=True)
class Capacity:
    num_pages: int
    page_bytes: int
    max_model_len: int
    """The context that is served. Where the user set none, it may be below the model's own limit."""
    max_num_seqs: int
    max_num_batched_tokens: int
    max_loras: int | None = None

    @property
    def adapter_budget(self) -> int:
        """Pages that adapters never give up to KV. They may use more while KV does not need them."""
        return self.num_pages // ADAPTER_SHARE

    @property
    def max_kv_tokens(self) -> int:
        """The longest sequence that fits beside the adapter budget."""
        return (self.num_pages - self.adapter_budget) * BLOCK_SIZE
