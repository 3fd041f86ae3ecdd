"""A whole reply, put together from the engine's outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from lora_serve.engine.request import FinishReason, Output, Token
from lora_serve.text.detokenizer import Detokenizer


@dataclass
class Completion:
    """What `LLM` returns for one prompt."""

    prompt_token_ids: Sequence[int]
    text: str = ""
    tokens: list[Token] = field(default_factory=list)
    """Each has an `id`, and if they were asked for a `logprob` and the `top` (id, logprob) pairs."""
    prompt_logprobs: Sequence[Token] = ()
    finish_reason: FinishReason | None = None
    cached_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0

    @property
    def token_ids(self) -> list[int]:
        return [token.id for token in self.tokens]


def extend(completion: Completion, output: Output, detokenizer: Detokenizer) -> None:
    """A stop string ends the completion, even in the middle of an output."""
    completion.prompt_logprobs = completion.prompt_logprobs or output.prompt_logprobs
    completion.cached_tokens += output.num_cached_tokens
    completion.drafted_tokens += output.num_draft_tokens
    completion.accepted_tokens += output.num_accepted_tokens
    for number, token in enumerate(output.tokens, 1):
        completion.tokens.append(token)
        if (output.finish_reason, number) != (
            "stop",
            len(output.tokens),
        ):  # an end token has no text
            completion.text += detokenizer.add(token.id)
        if detokenizer.stopped:
            completion.finish_reason = "stop"
            return
    if output.finish_reason:
        completion.text += detokenizer.flush()
        completion.finish_reason = output.finish_reason
