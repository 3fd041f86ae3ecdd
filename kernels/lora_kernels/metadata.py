"""What the kernels are told about a step. Tensors are int32, and on the pool's device.

Activations have one row for each token. Inside a mixture of experts they have one for each pair of
a token and an expert.

A backend may remember the addresses in a `LoRAMapping` or an `AttentionMetadata` for as long as it
lives. So both are compared by identity, and their tensors may be overwritten but not resized.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from lora_kernels.pool import Pool

KEY, START, COUNT = range(3)
SPAN_WORDS = 3
DESCRIPTOR, SITE_SHIFT = range(2)
LORA_WORDS = 2


class Segments(NamedTuple):
    """Rows grouped by a key, which names their adapter or their expert.

    A segment of one row is BGMV's work, and a longer one SGMV's.
    """

    rows: Tensor
    """[num_rows] Row numbers, ordered by key."""
    spans: Tensor
    """[num_segments, 3] Each segment's KEY, and its START and COUNT in `rows`. Those with a count
    of 0 are padding."""


@dataclass(frozen=True, eq=False)
class LoRAMapping:
    """Says which adapter each row uses, and where that adapter lies in the pool."""

    pool: Pool
    loras: Tensor
    """[num_loras, 2] The page of each adapter's DESCRIPTOR, and a SITE_SHIFT that is added to site
    indices. Only experts use the shift."""
    token_lora_indices: Tensor
    """[num_rows] An index into `loras`, or -1 for the base model."""
    segments: Segments
    """The same rows, keyed by that index."""
    max_rank: int
    """No site of any of the adapters has a higher rank."""


class Projection(NamedTuple):
    """Up to three consecutive sites whose outputs lie side by side, such as q, k and v."""

    first_site: int
    widths: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class AttentionMetadata:
    """Says where each token stands in its sequence, and where that sequence keeps its KV."""

    pool: Pool
    positions: Tensor
    """[num_tokens] A sequence's tokens are adjacent, and have consecutive positions."""
    token_seq_indices: Tensor
    """[num_tokens] The sequence of each token."""
    query_start_loc: Tensor
    """[num_seqs + 1] Sequence i has the tokens from `query_start_loc[i]` up to the next start."""
    block_tables: Tensor
    """The block tables of every cache group and sequence, end to end."""
    block_table_starts: Tensor
    """[num_groups, num_seqs] Where each of those tables starts."""
    max_query_len: int
    """No sequence has more tokens in this step."""
    max_seq_len: int
    """Every position is below this."""

    @property
    def num_seqs(self) -> int:
        return self.block_table_starts.shape[1]


class KVPlace(NamedTuple):
    """Where one layer's KV lies in each block of its cache group.

    Position p of sequence i is in the page

        block_tables[block_table_starts[group, i] + p // BLOCK_SIZE * pages_per_block + page]

    among the 2 * num_kv_heads * BLOCK_SIZE * head_dim elements from byte `offset` on. Their order
    is the backend's own. The offset is a multiple of BLOCK_SIZE elements.
    """

    group: int
    pages_per_block: int
    page: int
    offset: int


class AttentionLayer(NamedTuple):
    """One shard's part of one layer's attention."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    window: int | None
    """How many positions a token attends to, its own included. None means all."""
    place: KVPlace


class Routing(NamedTuple):
    """The experts that a router chose for each token, best first."""

    expert_ids: Tensor
    """[num_tokens, top_k]"""
    weights: Tensor
    """[num_tokens, top_k] Float32."""
