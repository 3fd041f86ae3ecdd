"""What goes into the engine and what comes out: tokens, never text."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from lora_serve.errors import LoraServeError, RequestError
from lora_serve.identity import AdapterInfo

MAX_TOP_LOGPROBS = 20


@dataclass(frozen=True, slots=True, kw_only=True)
class SamplingParams:
    """How to continue a prompt. The names and meanings are OpenAI's and vLLM's."""

    max_tokens: int | None = 16
    """None fills the context. 0 only scores the prompt."""
    temperature: float = 1.0
    top_k: int = 0
    """0 and -1 keep every token."""
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: tuple[str, ...] = ()
    """Matched where the tokens become text. The engine does not read it."""
    ignore_eos: bool = False
    logprobs: int | None = None
    """Report each new token's log-probability, with this many of the likeliest alternatives."""
    prompt_logprobs: int | None = None
    """The same for the prompt's tokens after the first."""
    grammar: str | None = None
    """An llguidance grammar that the reply must follow."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop))
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
                raise RequestError(f"{name} must be {bounds}, got {value}", name)
        if not all(-100 <= bias <= 100 for bias in self.logit_bias.values()):
            raise RequestError("logit_bias values must be between -100 and 100", "logit_bias")
        if "" in self.stop:
            raise RequestError("stop must not hold an empty string", "stop")


_RANGES = {
    "max_tokens": (0, math.inf),
    "temperature": (0, 100),
    "top_k": (-1, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
    "logprobs": (0, MAX_TOP_LOGPROBS),
    "prompt_logprobs": (0, MAX_TOP_LOGPROBS),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """One choice for one prompt, with all that its result depends on. `admit` builds it."""

    id: str
    prompt: tuple[int, ...]
    params: SamplingParams
    adapter: AdapterInfo | None
    seed: int
    max_tokens: int
    end_tokens: frozenset[int]
    choice: int = 0
    cache_salt: str = ""
    output: tuple[int, ...] = ()
    """What the client already has, when the request continues on another replica."""


class Token(NamedTuple):
    """Log-probabilities are the model's own: before bias, penalties, masks and temperature."""

    id: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()


FinishReason = Literal["stop", "length"]


class Output(NamedTuple):
    """What one step added to a request. The last one has a `finish_reason` or an `error`."""

    request_id: str
    tokens: tuple[Token, ...] = ()
    """Ends with the end token when the reason is "stop"."""
    finish_reason: FinishReason | None = None
    prompt_logprobs: tuple[Token, ...] = ()
    """For the prompt's tokens after the first. All come in the first output."""
    cached_tokens: int = 0
    """Prompt tokens that came from the prefix cache. Only in the first output."""
    drafted: int = 0
    accepted: int = 0
    error: LoraServeError | None = None

    @property
    def is_last(self) -> bool:
        return self.finish_reason is not None or self.error is not None
