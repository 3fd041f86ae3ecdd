"""What the kernels are told about a step. Tensors are int32, and on the pool's device.

Activations have one row for each token. Inside a mixture of experts they have one for each pair of
a token and an expert.

A backend may remember the addresses in a `LoRAMapping` or an `AttentionMetadata` for as long as it
lives. So both are compared by identity, and their tensors may be overwritten but not resized.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from lora_kernels.pool import Pool, ceil_div

KEY, START, COUNT = range(3)
SPAN_WORDS = 3
DESCRIPTOR, SITE_SHIFT = range(2)
LORA_WORDS = 2
SOURCE_BLOCK, TARGET_BLOCK = range(2)
REPETITION, FREQUENCY, PRESENCE = range(3)
NUM_STRENGTHS = 3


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
    """Says where each token stands in its sequence, and where that keeps its KV and its state."""

    pool: Pool
    positions: Tensor
    """[num_tokens] A sequence's tokens are adjacent, and have consecutive positions."""
    rope_positions: Tensor
    """[num_tokens] Each token's row of the rotary tables: its position, except under LongRoPE."""
    token_seq_indices: Tensor
    """[num_tokens] The sequence of each token."""
    query_start_loc: Tensor
    """[num_seqs + 1] Sequence i has the tokens from `query_start_loc[i]` up to the next start."""
    state_lens: Tensor
    """[num_seqs] How many of a sequence's tokens go into the state that it keeps: at least one, if
    it has any. The rest are drafts."""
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
    softcap: float | None = None
    """If set, a scaled score s becomes softcap * tanh(s / softcap)."""
    shares_kv: bool = False
    """Whether `place` is an earlier layer's. Then `qkv` is only q, and nothing is stored."""


class StatePlace(NamedTuple):
    """Where one layer's recurrent state lies in a block of its cache group.

    Each value head has a *cell* of `state_cell_bytes`, whose contents are the backend's own affair.
    Head h has cell c = first_cell + h, which is cell c % cells_per_page of the block's page
    c // cells_per_page.

    A sequence's block table in that group has two blocks. A step reads SOURCE_BLOCK, unless the
    sequence starts at position 0, and writes TARGET_BLOCK. They are usually the same pages.
    """

    group: int
    pages_per_block: int
    first_cell: int
    cells_per_page: int


class DeltaNetLayer(NamedTuple):
    """One shard's part of one gated delta-net layer. Its tensors are float32."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_weight: Tensor
    """[conv_width, channels of q, k and v] The last row weighs the present token."""
    decay_rate: Tensor
    """[num_value_heads] exp(A_log)"""
    dt_bias: Tensor
    """[num_value_heads]"""
    place: StatePlace

    @property
    def cell_bytes(self) -> int:
        return state_cell_bytes(self.key_dim, self.value_dim, self.conv_weight.shape[0])


def state_cell_bytes(key_dim: int, value_dim: int, conv_width: int) -> int:
    """Return the room for one value head's state, and for the convolution's earlier inputs.

    Those are the inputs of its own q, k and v, so that heads share nothing. All is float32, and
    each row may be padded to a multiple of 16.
    """
    padded_key_dim = ceil_div(key_dim, 16) * 16
    padded_value_dim = ceil_div(value_dim, 16) * 16
    num_conv_inputs = (conv_width - 1) * (2 * padded_key_dim + padded_value_dim)
    return 4 * (key_dim * padded_value_dim + num_conv_inputs)


class Routing(NamedTuple):
    """The experts that a router chose for each token, best first."""

    expert_ids: Tensor
    """[num_tokens, top_k]"""
    weights: Tensor
    """[num_tokens, top_k] Float32."""


class PenaltyMetadata(NamedTuple):
    """The rows of the logits that have penalties or biases, and the tokens that they count.

    The first six tensors have an item for each such row.
    """

    rows: Tensor
    slots: Tensor
    """Its row of `histories`."""
    seq_lens: Tensor
    """How many tokens of that history it sees."""
    prompt_lens: Tensor
    bias_starts: Tensor
    """Where its part of `biased_token_ids` and `biases` starts. No token is there twice."""
    bias_counts: Tensor
    strengths: Tensor
    """[num_rows, 3] Its REPETITION, FREQUENCY and PRESENCE penalties, in float64."""
    histories: Tensor
    """[num_slots, the longest sequence] Tokens by position."""
    biased_token_ids: Tensor
    biases: Tensor
    """Float32."""
    max_seq_len: int
    max_bias_count: int


class Filters(NamedTuple):
    """The rows of the probabilities that ask for top-k, top-p or min-p, and what each asks."""

    rows: Tensor
    top_k: Tensor
    """From 1 to the size of the vocabulary, which keeps every token."""
    top_p: Tensor
    """Float32, as is the next."""
    min_p: Tensor
