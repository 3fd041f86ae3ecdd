"""The results of `LLM`'s calls."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from lora_serve.engine.request import FinishReason, Output, Token
from lora_serve.text.output_processor import TextDelta


@dataclass
class Completion:
    """What `LLM` returns for one prompt."""

    prompt_token_ids: Sequence[int]
    text: str = ""
    tokens: list[Token] = field(default_factory=list)
    """Each has an `id` and, if they were asked for, a `logprob` and `top` (id, logprob) pairs."""
    prompt_logprobs: Sequence[Token] = ()
    finish_reason: FinishReason | None = None
    cached_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0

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


def extend(completion: Completion, output: Output, delta: TextDelta) -> None:
    """Add one of the engine's outputs, and the text that was made of it, to a completion."""
    completion.text += delta.text
    completion.tokens += delta.tokens
    completion.prompt_logprobs = completion.prompt_logprobs or output.prompt_logprobs
    completion.cached_tokens += output.num_cached_tokens
    completion.drafted_tokens += output.num_draft_tokens
    completion.accepted_tokens += output.num_accepted_tokens
    if delta.finish:
        completion.finish_reason = delta.finish.reason
