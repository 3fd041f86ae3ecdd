"""How a caller asks for a prompt to be continued, and the checks of what was asked."""

import math
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lora_serve.engine.coercion import as_float, as_integer, describe
from lora_serve.errors import RequestError

MAX_TOP_LOGPROBS = 20
MAX_BANNED_TOKEN_IDS = 256
"""`stop_token_ids` beside `min_tokens`. Until that length, every step is told all of them."""


@dataclass(frozen=True, slots=True, kw_only=True)
class SamplingParams:
    """How to continue a prompt. The names and meanings are OpenAI's and vLLM's."""

    n: int = 1
    """How many replies `LLM` gives to the prompt. To the engine each is a request of its own."""
    max_tokens: int | None = 16
    """None fills the context. 0 only scores the prompt."""
    min_tokens: int = 0
    """Among this many first tokens, none is an end token, and none completes a stop string."""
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
    stop_token_ids: Collection[int] = frozenset()
    """More end tokens. `ignore_eos` does not apply to these."""
    ignore_eos: bool = False
    logprobs: int | None = None
    """Report each new token's log-probability, with this many of the likeliest alternatives."""
    prompt_logprobs: int | None = None
    """The same for the prompt's tokens after the first."""
    grammar: str | None = None
    """An llguidance grammar that the reply must follow."""

    def __post_init__(self) -> None:
        """Check each field, and give it the exact type that it is declared with."""
        checked: dict[str, object] = {
            name: _in_range(name, getattr(self, name)) for name in _RANGES
        }
        checked["logit_bias"] = _checked_biases(self.logit_bias)
        checked["stop"] = _checked_stops(self.stop)
        checked["stop_token_ids"] = _checked_stop_token_ids(self.stop_token_ids)
        checked["ignore_eos"] = _checked_flag(self.ignore_eos, "ignore_eos")
        if self.grammar is not None:
            checked["grammar"] = _checked_text(self.grammar, "grammar")
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if self.min_tokens and len(self.stop_token_ids) > MAX_BANNED_TOKEN_IDS:
            raise RequestError(
                f"with min_tokens, stop_token_ids may hold at most {MAX_BANNED_TOKEN_IDS} ids",
                "stop_token_ids",
            )


def has_penalties(params: SamplingParams) -> bool:
    """Tell whether a penalty or a bias changes the logits."""
    return bool(
        params.presence_penalty
        or params.frequency_penalty
        or params.repetition_penalty != 1
        or params.logit_bias
    )


class _Range(NamedTuple):
    """The type and the inclusive bounds of a numeric field."""

    convert: Callable[[object, str], float]
    low: float
    high: float
    is_optional: bool = False


_RANGES = {
    "n": _Range(as_integer, 1, math.inf),
    "max_tokens": _Range(as_integer, 0, math.inf, is_optional=True),
    "min_tokens": _Range(as_integer, 0, math.inf),
    "temperature": _Range(as_float, 0, 100),
    "top_k": _Range(as_integer, -1, math.inf),
    "top_p": _Range(as_float, 0, 1),
    "min_p": _Range(as_float, 0, 1),
    "presence_penalty": _Range(as_float, -2, 2),
    "frequency_penalty": _Range(as_float, -2, 2),
    "repetition_penalty": _Range(as_float, 0.01, 100),
    "seed": _Range(as_integer, -math.inf, math.inf, is_optional=True),
    "logprobs": _Range(as_integer, 0, MAX_TOP_LOGPROBS, is_optional=True),
    "prompt_logprobs": _Range(as_integer, 0, MAX_TOP_LOGPROBS, is_optional=True),
}


def _in_range(name: str, value: object) -> float | None:
    convert, low, high, is_optional = _RANGES[name]
    if value is None and is_optional:
        return None
    number = convert(value, name)
    if not low <= number <= high:  # NaN fails too
        bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise RequestError(f"{name} must be {bounds}, got {number}", name)
    return number


def _checked_biases(biases: object) -> dict[int, float]:
    """Return a copy, since the caller could change the original while the request runs."""
    if biases is None:
        return {}
    if not isinstance(biases, Mapping):
        raise RequestError(
            f"logit_bias must map token ids to numbers, got {describe(biases)}", "logit_bias"
        )
    try:
        checked = {
            as_integer(key, "a key"): as_float(bias, "a value") for key, bias in biases.items()
        }
    except RequestError as error:
        raise RequestError(f"in logit_bias, {error}", "logit_bias") from None
    if not all(-100 <= bias <= 100 for bias in checked.values()):
        raise RequestError("logit_bias values must be between -100 and 100", "logit_bias")
    return checked


def _checked_stops(stops: object) -> tuple[str, ...]:
    if stops is None:
        return ()
    try:
        each = [stops] if isinstance(stops, str) else list(stops)  # type: ignore[call-overload]
    except TypeError:
        raise RequestError(
            f"stop must be a string or a list, got {describe(stops)}", "stop"
        ) from None
    checked = tuple(_checked_text(stop, "stop") for stop in each)
    if "" in checked:
        raise RequestError("stop must not hold an empty string", "stop")
    return checked


def _checked_stop_token_ids(token_ids: Any) -> frozenset[int]:
    """Accept any integers. One that is outside the vocabulary is never met."""
    if token_ids is None:
        return frozenset()
    with suppress(TypeError, RequestError):
        return frozenset(as_integer(token_id, "an id") for token_id in token_ids)
    raise RequestError("stop_token_ids must be a list of token ids", "stop_token_ids")


def _checked_text(text: object, name: str) -> str:
    if not isinstance(text, str):
        raise RequestError(f"{name} must be text, got {describe(text)}", name)
    try:
        return text.encode().decode()
    except UnicodeError:
        raise RequestError(f"{name} is not valid Unicode text", name) from None


def _checked_flag(flag: object, name: str) -> bool:
    """Accept a bool, 0, 1 or None. Truthiness would take "false" for true."""
    with suppress(RequestError):
        if flag is None or as_float(flag, name) in (0, 1):
            return bool(flag)
    raise RequestError(f"{name} must be True or False, got {describe(flag)}", name)
