"""A request as the scheduler tracks it."""

import hashlib
import time
from array import array
from typing import NamedTuple

from lora_serve.engine.cache.adapter_cache import CachedAdapter
from lora_serve.engine.cache.spec import BLOCK_SIZE
from lora_serve.engine.plan import pack_sampling
from lora_serve.engine.request import FinishReason, Request, Token
from lora_serve.engine.sampling_params import has_penalties
from lora_serve.engine.spec_decode.proposer import Proposer


class Sequence:
    """One request's tokens so far, and what it holds while it runs."""

    def __init__(self, request: Request, arrival: int = 0) -> None:
        params = request.params
        self.request = request
        self.arrival = arrival
        """Counts up with each request that the scheduler gets."""
        self.digest = request.adapter.digest if request.adapter else None
        self.num_labels = request.classifier.num_labels if request.classifier else 0
        self.arrived_at = time.monotonic()
        self.started_at = 0.0
        """When it first ran. This and the next only explain its latency, and decide nothing."""
        self.load_seconds = 0.0
        """How long its adapter has been read or copied while it waited."""
        self.has_caused_load = False
        """Whether it waits for an adapter that was given pages on its account."""

        self.token_ids = array("i", request.prompt_token_ids + request.output_token_ids)
        self.draft_token_ids: list[int] = []
        """Speculative tokens, which the next step verifies."""
        self.proposers: list[Proposer] = []
        self.num_computed_tokens = 0
        """How many tokens are in the pool, as KV and in its state. It chases `len(token_ids)`."""
        self.num_in_flight_tokens = 0
        """How many more are fed by steps whose results are not yet in."""
        self.pending_row = 0
        """The row of logits from which the latest of those steps samples its next token."""
        self.max_len = len(request.prompt_token_ids) + request.max_tokens
        """Its length once it has all the tokens that it may have."""
        self.num_cached_tokens: int | None = None
        """How much of the prompt the prefix cache gave at the first start."""
        self.rope_offset = 0
        """Where its rotary table starts. Only a long sequence under LongRoPE has another."""

        self.is_running = False
        self.adapter: CachedAdapter | None = None
        """The adapter on which it holds a reference, for as long as it runs."""
        self.needs_tokens_on_host = bool(params.grammar)
        """Whether a step can feed its token only once the host knows it, and never as `PENDING`."""
        self.slot = 0
        """Where the workers keep its tokens and penalties while it runs, if it has penalties."""
        self.is_slot_filled = False

        # `CacheManager` alone writes these six.
        self.block_tables: list[array[int]] = []
        """For each cache group: the pages of block 0, then those of block 1, and so on."""
        self.outgoing_pages: list[int] = []
        """Pages that have left those tables, but that a step in flight still reads."""
        self.num_allocated_tokens = 0
        """How many tokens the block tables of all groups reach."""
        self.num_committed_tokens = 0
        """`num_computed_tokens` when blocks were last cached and released."""
        self.snapshot_positions: list[int] = []
        """After how many tokens its recurrent state is yet to be cached. A chunk ends at each."""
        self.last_snapshot_position = 0
        """The same for the latest snapshot that it has started from or taken, or 0."""

        self.packed_sampling = pack_sampling(request)
        self.has_penalties = has_penalties(params)
        self.grammar_masks: list[bytes] | None = None if params.grammar else []
        """The bitmasks for the next position and for each draft's. None while they are computed."""

        self.prompt_logprobs: list[Token] = []
        scores_prompt = params.prompt_logprobs is not None and not request.output_token_ids
        self.num_unscored_tokens = len(request.prompt_token_ids) - 1 if scores_prompt else 0
        """How many prompt tokens still need a log-probability."""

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
        request = self.request
        if token_id in request.eos_token_ids and not request.params.ignore_eos:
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
