"""One sequence of a request, and the text that its tokens make."""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

from lora_serve.engine.request import FinishReason, Output, Request
from lora_serve.serving.packed_tokens import PackedTokens, Tokens
from lora_serve.text.detokenizer import Detokenizer
from lora_serve.text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True, kw_only=True)
class TextOptions:
    stop_tokens: Set[int] = frozenset()
    shown_special_tokens: Set[int] = frozenset()
    include_stop_string: bool = False


class Delta(NamedTuple):
    """What a choice gained: from one step, or from all of them."""

    choice: "Choice"
    text: str
    tokens: Tokens
    offsets: Sequence[int]
    """Where each token begins in the choice's whole text."""
    is_first: bool
    finish_reason: FinishReason | None
    num_drafted: int
    num_accepted: int


class Choice:
    """One sequence, and its totals so far."""

    def __init__(
        self, index: int, request: Request, tokenizer: Tokenizer, options: TextOptions
    ) -> None:
        self.index = index
        self.request = request
        self.prompt_logprobs = PackedTokens()
        """For the prompt's tokens after the first. Whole by the time of the first delta."""
        self.has_begun = False
        self.num_cached_tokens = 0
        self.num_generated = 0
        self.num_drafted = 0
        self.num_accepted = 0
        self._options = options
        self._text = Detokenizer(
            tokenizer,
            request.prompt_token_ids,
            request.params.stop,
            shown=options.shown_special_tokens,
        )

    @property
    def met_stop_string(self) -> bool:
        return self._text.stopped

    def advance(self, output: Output) -> Delta:
        """Take in one step's output. Tokens after the one that completes a stop string are dropped."""
        is_first = not self.has_begun
        if is_first:
            self.has_begun = True
            self.num_cached_tokens = output.num_cached_tokens
        text = ""
        tokens, offsets = [], []
        reason = output.finish_reason
        for token in output.tokens:
            tokens.append(token)
            offsets.append(self._text.length)
            is_end = self._is_end(token.id)
            if not is_end:
                text += self._text.add(token.id)
            if is_end or self._text.stopped:
                reason = "stop"
                break
        if reason:
            text += self._text.flush()
            if self._options.include_stop_string:
                text += self._text.stop_string or ""
        num_accepted = min(output.num_accepted_tokens, len(tokens))
        self.num_generated += len(tokens)
        self.num_drafted += output.num_draft_tokens
        self.num_accepted += num_accepted
        return Delta(
            self, text, tokens, offsets, is_first, reason, output.num_draft_tokens, num_accepted
        )

    def _is_end(self, token_id: int) -> bool:
        if token_id in self.request.eos_token_ids and not self.request.params.ignore_eos:
            return True
        return token_id in self._options.stop_tokens
