"""How much one replica can hold and do. The shards measure it; the scheduler keeps within it."""

from dataclasses import dataclass
from typing import NamedTuple

BLOCK_TOKENS = 16
"""Positions in a KV page."""
MAX_SCORED_ROWS = 256
"""Prompt positions that get logits in one step. Each costs a row as wide as the vocabulary."""
ADAPTER_SHARE = 4
"""One page in this many belongs to the adapter budget."""


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class PoolFormat(NamedTuple):
    """How a replica's pools are laid out, as plain data. `model.packing.layout_of` makes it usable."""

    num_sites: int
    num_kv_elements: int
    weight_dtype: str
    kv_dtype: str


@dataclass(frozen=True, slots=True)
class Capacity:
    pages: int
    page_bytes: int
    max_model_len: int
    """The context that is served. Where the user set none, it may be below the model's own limit."""
    max_sequences: int
    max_step_tokens: int
    max_adapters: int | None = None

    @property
    def adapter_budget(self) -> int:
        """Pages that adapters never give up to KV. They may use more while KV does not need them."""
        return self.pages // ADAPTER_SHARE

    @property
    def max_kv_tokens(self) -> int:
        """The longest sequence that fits beside the adapter budget."""
        return (self.pages - self.adapter_budget) * BLOCK_TOKENS
