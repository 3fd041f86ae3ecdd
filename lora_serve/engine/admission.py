"""The checks between a caller's tokens and a `Request`."""

import secrets
import uuid
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from lora_serve.checkpoint.spec import ModelSpec
from lora_serve.engine.request import Request
from lora_serve.engine.sampling_params import SamplingParams
from lora_serve.errors import RequestError
from lora_serve.identity import AdapterInfo


@dataclass(frozen=True, slots=True)
class ModelLimits:
    """What a request must fit."""

    max_model_len: int
    vocab_size: int
    eos_token_ids: frozenset[int]

    @classmethod
    def of(cls, spec: ModelSpec, max_model_len: int) -> "ModelLimits":
        return cls(max_model_len, spec.vocab_size, spec.eos_token_ids)


def admit(
    prompt: Sequence[int],
    params: SamplingParams,
    adapter: AdapterInfo | None,
    limits: ModelLimits,
    *,
    request_id: str | None = None,
    choice: int = 0,
    cache_salt: str = "",
    prediction: Sequence[int] = (),
) -> Request:
    """Check a prompt against the model's limits, and make the engine's request for it.

    All that was left open is fixed here, so that the request gives the same tokens on any replica.
    """
    vocab_size = adapter.vocab_size if adapter else limits.vocab_size
    if not prompt:
        raise RequestError("prompt must hold at least one token", "prompt")
    room = limits.max_model_len - len(prompt)
    max_tokens = max(room, 1) if params.max_tokens is None else params.max_tokens
    if max_tokens > room:
        raise RequestError(
            f"the context holds {limits.max_model_len} tokens, "
            f"but the prompt has {len(prompt)} and max_tokens adds {max_tokens}",
            "max_tokens" if room > 0 else "prompt",
        )
    _check_token_ids(prompt, vocab_size, "prompt")
    _check_token_ids(params.logit_bias.keys(), vocab_size, "logit_bias")
    # A prediction is only a hint, so the part that cannot be used is dropped and not refused.
    predicted = [token for token in prediction[: limits.max_model_len] if 0 <= token < vocab_size]

    return Request(
        id=request_id or uuid.uuid4().hex,
        prompt_token_ids=tuple(prompt),
        params=params,
        adapter=adapter,
        seed=secrets.randbits(64) if params.seed is None else params.seed,
        max_tokens=max_tokens,
        eos_token_ids=limits.eos_token_ids.union(adapter.eos_token_ids if adapter else ()),
        choice=choice,
        cache_salt=cache_salt,
        prediction_token_ids=tuple(predicted),
    )


def _check_token_ids(token_ids: Collection[int], vocab_size: int, name: str) -> None:
    if token_ids and not 0 <= min(token_ids) <= max(token_ids) < vocab_size:
        raise RequestError(f"{name} holds a token id outside the vocabulary of {vocab_size}", name)
