"""The results of `LLM`'s calls."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from lora_serve.engine.request import FinishReason, Token
from lora_serve.text.tokenizer import Json


@dataclass
class Completion:
    """What `LLM` returns for one reply."""

    prompt_token_ids: Sequence[int]
    text: str = ""
    tokens: list[Token] = field(default_factory=list)
    """Each has an `id` and, if they were asked for, a `logprob` and `top` (id, logprob) pairs."""
    prompt_logprobs: Sequence[Token] = ()
    finish_reason: FinishReason | None = None
    cached_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    tool_calls: list[Json] = field(default_factory=list)
    """The whole calls that `text` holds, in the shape of an assistant message's `tool_calls`."""

    @property
    def token_ids(self) -> list[int]:
        return [token.id for token in self.tokens]


@dataclass
class Classification:
    """What `LLM.classify` returns for one prompt."""

    prompt_token_ids: Sequence[int]
    """Without any padding at the end."""
    label: str | None
    """The name of the likeliest label, if the adapter names its labels."""
    probs: list[float]
    """A probability for each label, or without `use_activation` a logit."""
    cached_tokens: int = 0
