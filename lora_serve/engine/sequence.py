"""A request as the scheduler tracks it."""

import hashlib
import time
from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from lora_serve.engine.cache.adapter_cache import CachedAdapter
from lora_serve.engine.cache.spec import BLOCK_SIZE
from lora_serve.engine.plan import pack_sampling
from lora_serve.engine.request import FinishReason, Request, Token
from lora_serve.engine.sampling_params import has_penalties
from lora_serve.engine.spec_decode.proposer import Proposer
from lora_serve.identity import Digest


@dataclass(eq=False, repr=False, slots=True)
class Sequence:
    """One request's tokens so far, and what it holds while it runs."""

    request: Request
    arrival: int = 0
    """Counts up with each request that the scheduler gets."""

    # Each step reads these, so they are worked out from the request only once.
    digest: Digest | None = field(init=False)
    num_labels: int = field(init=False)
    max_len: int = field(init=False)
    """Its length once it has all the tokens that it may have."""
    min_len: int = field(init=False)
    """Its length before it may sample an end token, or 0 without `min_tokens`."""
    end_token_ids: frozenset[int] = field(init=False)
    packed_sampling: bytes = field(init=False)
    has_penalties: bool = field(init=False)

    arrived_at: float = field(init=False)
    started_at: float = 0.0
    """When it first ran. This and the next only explain its latency, and decide nothing."""
    load_seconds: float = 0.0
    """How long its adapter has been read or copied while it waited."""
    has_caused_load: bool = False
    """Whether it waits for an adapter that was given pages on its account."""

    token_ids: "array[int]" = field(init=False)
    draft_token_ids: list[int] = field(default_factory=list)
    """Speculative tokens, which the next step verifies."""
    proposers: list[Proposer] = field(default_factory=list)
    num_computed_tokens: int = 0
    """How many tokens are in the pool, as KV and in its state. It chases `len(token_ids)`."""
    num_in_flight_tokens: int = 0
    """How many more are fed by steps whose results are not yet in."""
    pending_row: int = 0
    """The row of logits from which the latest of those steps samples its next token."""
    num_cached_tokens: int | None = None
    """How much of the prompt the prefix cache gave at the first start."""
    rope_offset: int = 0
    """Where its rotary table starts. Only a long sequence under LongRoPE has another."""

    is_running: bool = False
    adapter: CachedAdapter | None = None
    """The adapter on which it holds a reference, for as long as it runs."""
    needs_tokens_on_host: bool = field(init=False)
    """Whether a step can feed its token only once the host knows it, and never as `PENDING`."""
    slot: int = 0
    """Where the workers keep its tokens and penalties while it runs, if it has penalties."""
    is_slot_filled: bool = False

    # `CacheManager` alone writes these six.
    block_tables: "list[array[int]]" = field(default_factory=list)
    """For each cache group: the pages of block 0, then those of block 1, and so on."""
    outgoing_pages: list[int] = field(default_factory=list)
    """Pages that have left those tables, but that a step in flight still reads."""
    num_allocated_tokens: int = 0
    """How many tokens the block tables of all groups reach."""
    num_committed_tokens: int = 0
    """`num_computed_tokens` when blocks were last cached and released."""
    snapshot_positions: list[int] = field(default_factory=list)
    """After how many tokens its recurrent state is yet to be cached. A chunk ends at each."""
    last_snapshot_position: int = 0
    """The same for the latest snapshot that it has started from or taken, or 0."""

    grammar_masks: list[bytes] | None = field(init=False)
    """The bitmasks for the next position and for each draft's. None while they are computed."""
    prompt_logprobs: list[Token] = field(default_factory=list)
    num_unscored_tokens: int = field(init=False)
    """How many prompt tokens still need a log-probability."""
    _hash_chain: list[bytes] = field(init=False)

    def __post_init__(self) -> None:
        request = self.request
        params = request.params
        self.digest = request.adapter.digest if request.adapter else None
        self.num_labels = request.classifier.num_labels if request.classifier else 0
        self.max_len = len(request.prompt_token_ids) + request.max_tokens
        self.min_len = len(request.prompt_token_ids) + params.min_tokens if params.min_tokens else 0
        eos_token_ids = frozenset() if params.ignore_eos else request.eos_token_ids
        self.end_token_ids = eos_token_ids.union(params.stop_token_ids)
        self.packed_sampling = pack_sampling(request)
        self.has_penalties = has_penalties(params)

        self.arrived_at = time.monotonic()
        self.token_ids = array("i", request.prompt_token_ids + request.output_token_ids)
        self.needs_tokens_on_host = bool(params.grammar)
        self.grammar_masks = None if params.grammar else []
        scores_prompt = params.prompt_logprobs is not None and not request.output_token_ids
        self.num_unscored_tokens = len(request.prompt_token_ids) - 1 if scores_prompt else 0
        self._hash_chain = [self._hash_namespace()]

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids) - len(self.request.prompt_token_ids)

    @property
    def num_tokens_to_feed(self) -> int:
        """Its length, with the token that a step in flight samples, unless that is its last."""
        seq_len = len(self.token_ids)
        is_sampling = self.num_computed_tokens + self.num_in_flight_tokens == seq_len
        return seq_len + 1 if is_sampling and seq_len + 1 < self.max_len else seq_len

    @property
    def first_needed_logits(self) -> int:
        """The earliest position whose logits are still needed. No cached block can replace it."""
        return len(self.token_ids) - 1 - self.num_unscored_tokens

    def use_adapter(self, adapter: CachedAdapter | None) -> None:
        self.adapter = adapter
        if adapter and (adapter.num_draft_heads or adapter.adapts_embedding):
            self.needs_tokens_on_host = True

    def set_rope_offset(self, rope_offset: int) -> None:
        """Change to another rotary table. All its KV then differs, and so do its blocks' hashes."""
        assert not self.is_running
        self.rope_offset = rope_offset
        self._hash_chain = [self._hash_namespace()]

    def block_hash(self, block: int) -> bytes:
        """Name a full block by the adapter, tenant, salt, rotary table and all tokens so far."""
        chain = self._hash_chain
        while len(chain) <= block + 1:
            start = (len(chain) - 1) * BLOCK_SIZE
            token_ids = self.token_ids[start : start + BLOCK_SIZE]
            chain.append(hashlib.sha256(chain[-1] + token_ids.tobytes()).digest())
        return chain[block + 1]

    def append_token(self, token_id: int) -> FinishReason | None:
        """Add a sampled token, and say why it is the last, if it is."""
        self.token_ids.append(token_id)
        if token_id in self.end_token_ids:
            return "stop"
        if len(self.token_ids) >= self.max_len:
            return "length"
        return None

    def _hash_namespace(self) -> bytes:
        request = self.request
        namespace = repr((self.digest, request.tenant, request.cache_salt, self.rope_offset))
        return hashlib.sha256(namespace.encode()).digest()


class ScheduledSeq(NamedTuple):
    """A sequence's part in one step."""

    seq: Sequence
    num_tokens: int
    """How many it feeds: its tokens after those computed or in flight, and then its drafts."""
