"""The checks between a caller's tokens and a `Request`."""

import secrets
import uuid
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from lora_serve.checkpoint.spec import ModelSpec
from lora_serve.engine.request import Request
from lora_serve.engine.sampling_params import SamplingParams
from lora_serve.errors import ContextLengthError, RequestError
from lora_serve.identity import AdapterInfo

Task = Literal["generate", "classify"]
CLASSIFYING = SamplingParams(max_tokens=0, temperature=0)
"""The parameters of every request that classifies."""


@dataclass(frozen=True, slots=True)
class ModelLimits:
    """What a request must fit."""

    max_model_len: int
    vocab_size: int
    eos_token_ids: frozenset[int]
    checkpoint_scheme: str | None = None
    """How the model's files are quantised, which an adapter may not have been trained for."""

    @classmethod
    def of(cls, spec: ModelSpec, max_model_len: int) -> "ModelLimits":
        return cls(max_model_len, spec.vocab_size, spec.eos_token_ids, spec.quantization_scheme)


def admit(
    prompt: Sequence[int],
    params: SamplingParams,
    adapter: AdapterInfo | None,
    limits: ModelLimits,
    *,
    task: Task = "generate",
    request_id: str | None = None,
    choice: int = 0,
    cache_salt: str = "",
    prediction: Sequence[int] = (),
    clips_max_tokens: bool = False,
) -> Request:
    """Check a prompt against the model's limits, and make the engine's request for it.

    All that was left open is fixed here, so that the request gives the same tokens on any replica.
    """
    vocab_size = adapter.vocab_size if adapter else limits.vocab_size
    if not prompt:
        raise RequestError("prompt must hold at least one token", "prompt")
    require_task(adapter, task)
    if adapter and adapter.classifier:
        prompt = _without_padding(prompt, adapter.classifier.pad_token_id)
    room = limits.max_model_len - len(prompt)
    max_tokens = max(room, 1) if params.max_tokens is None else params.max_tokens
    if clips_max_tokens and room > 0:
        max_tokens = min(max_tokens, room)
    if max_tokens > room:
        if room > 0:
            raise ContextLengthError.of_reply(limits.max_model_len, len(prompt), max_tokens)
        raise ContextLengthError.of_prompt(limits.max_model_len, f"{len(prompt)} tokens", "prompt")
    if params.min_tokens > max_tokens:
        raise RequestError(
            f"min_tokens is {params.min_tokens}, but the reply may have only {max_tokens}",
            "min_tokens",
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


def require_task(adapter: AdapterInfo | None, task: Task) -> None:
    """Refuse to have a classifier generate, or any other model classify."""
    is_classifier = bool(adapter and adapter.classifier)
    if is_classifier and task == "generate":
        raise RequestError(
            "this adapter is a classifier, and cannot generate; use /classify or LLM.classify",
            "model",
        )
    if not is_classifier and task == "classify":
        model = "this adapter" if adapter else "the base model"
        raise RequestError(
            f"{model} generates text, and cannot classify; name an adapter that was trained as "
            "SEQ_CLS, with its score head",
            "model",
        )


def _without_padding(prompt: Sequence[int], pad_token_id: int | None) -> Sequence[int]:
    """Cut a prompt after the token that a classifier reads, which no later token can affect."""
    length = len(prompt)
    while length > 1 and prompt[length - 1] == pad_token_id:
        length -= 1
    return prompt[:length]


def _check_token_ids(token_ids: Collection[int], vocab_size: int, name: str) -> None:
    if token_ids and not 0 <= min(token_ids) <= max(token_ids) < vocab_size:
        raise RequestError(f"{name} holds a token id outside the vocabulary of {vocab_size}", name)
