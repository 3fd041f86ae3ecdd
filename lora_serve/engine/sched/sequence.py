"""A request as the scheduler tracks it."""

import hashlib
import struct
from array import array
from collections.abc import Iterator

from lora_serve.engine.cache.adapter_cache import CachedAdapter
from lora_serve.engine.capacity import BLOCK_SIZE
from lora_serve.engine.request import FinishReason, Request, Token


class Sequence:
    __slots__ = (
        "_block_keys",
        "adapter",
        "arrival",
        "block_table",
        "brought_adapter",
        "digest",
        "draft_token_ids",
        "grammar_masks",
        "has_penalties",
        "is_in_slot",
        "num_cached_tokens",
        "num_computed_tokens",
        "num_unscored_tokens",
        "prompt_logprobs",
        "request",
        "sampling",
        "slot",
        "token_ids",
    )

    def __init__(self, request: Request, arrival: int = 0) -> None:
        params = request.params
        self.request = request
        self.arrival = arrival
        self.brought_adapter = False
        """Whether it waits for an adapter that was given pages on its account."""
        self.digest = request.adapter.digest if request.adapter else None
        self.token_ids = array("i", request.prompt_token_ids + request.output_token_ids)
        self.num_computed_tokens = 0
        """How many tokens have their KV in `pages`. It chases `len(tokens)`."""
        self.block_table = array("i")
        self.adapter: CachedAdapter | None = None
        """The adapter on which it holds a lease, for as long as it runs."""
        self.draft_token_ids: list[int] = []
        self.grammar_masks: list[bytes] | None = None if params.grammar else []
        """The grammar's bitmasks for the next position and each draft's. None while they are computed."""
        self.num_cached_tokens: int | None = None
        self.prompt_logprobs: list[Token] = []
        scores_prompt = params.prompt_logprobs is not None and not request.output_token_ids
        self.num_unscored_tokens = len(request.prompt_token_ids) - 1 if scores_prompt else 0
        """Prompt tokens that still need a log-probability."""
        self.sampling = _pack_sampling(request)
        penalties = params.presence_penalty, params.frequency_penalty, params.repetition_penalty
        self.has_penalties = penalties != (0, 0, 1) or bool(params.logit_bias)
        self.slot = 0
        """Where the shards keep its tokens and penalties while it runs, if it has penalties."""
        self.is_in_slot = False
        self._block_keys = [
            hashlib.sha256(repr((self.digest, request.cache_salt)).encode()).digest()
        ]

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids) - len(self.request.prompt_token_ids)

    @property
    def first_needed_logits(self) -> int:
        """The earliest position whose logits are still needed. No cached block can stand in for it."""
        return len(self.token_ids) - 1 - self.num_unscored_tokens

    def block_hash(self, block: int) -> bytes:
        """Names a full block by its adapter, its salt and every token up to its end."""
        keys = self._block_keys
        for start in range((len(keys) - 1) * BLOCK_SIZE, (block + 1) * BLOCK_SIZE, BLOCK_SIZE):
            tokens = self.token_ids[start : start + BLOCK_SIZE]
            keys.append(hashlib.sha256(keys[-1] + tokens.tobytes()).digest())
        return keys[block + 1]

    def reusable_block_hashes(self) -> Iterator[bytes]:
        return map(self.block_hash, range(self.first_needed_logits // BLOCK_SIZE))

    def append(self, token: int) -> FinishReason | None:
        self.token_ids.append(token)
        if token in self.request.eos_token_ids and not self.request.params.ignore_eos:
            return "stop"
        return "length" if self.num_output_tokens >= self.request.max_tokens else None


SAMPLING_FIELDS = [
    ("stream", "<u8"),
    ("temperature", "<f4"),
    ("top_p", "<f4"),
    ("min_p", "<f4"),
    ("top_k", "<i4"),
    ("logprobs", "<i4"),
]
"""One record of `StepPlan.sampling`. `stream` seeds the random numbers; `logprobs` is -1 for none."""


def _pack_sampling(request: Request) -> bytes:
    params = request.params
    stream = hashlib.sha256(f"{request.seed}/{request.choice}".encode()).digest()[:8]
    logprobs = max(
        (n for n in (params.logprobs, params.prompt_logprobs) if n is not None), default=-1
    )
    top_k = min(max(params.top_k, 0), 2**31 - 1)
    return stream + struct.pack(
        "<fffii", params.temperature, params.top_p, params.min_p, top_k, logprobs
    )
