"""One sequence of a request, and the text that its tokens make."""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

from lora_serve.engine.request import FinishReason, Output, Request
from lora_serve.serving.packed_tokens import PackedTokens, Tokens
from lora_serve.text import output_processor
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
        self.met_stop_string = False
        self._text_length = 0
        text_options = output_processor.TextOptions(
            stop_token_ids=options.stop_tokens, include_stop_string=options.include_stop_string
        )
        self._processor = output_processor.OutputProcessor(
            tokenizer.vocabulary, request, text_options, options.shown_special_tokens
        )

    def advance(self, output: Output) -> Delta:
        """Take in one step's output."""
        is_first = not self.has_begun
        if is_first:
            self.has_begun = True
            self.num_cached_tokens = output.num_cached_tokens
        tokens, token_texts, text, finish = self._processor.process(output)
        reason = finish.reason if finish else None
        self.met_stop_string = bool(finish and finish.stop_string)
        offsets = []
        for token_text in token_texts:
            offsets.append(self._text_length)
            self._text_length += len(token_text)
        num_accepted = min(output.num_accepted_tokens, len(tokens))
        self.num_generated += len(tokens)
        self.num_drafted += output.num_draft_tokens
        self.num_accepted += num_accepted
        return Delta(
            self, text, tokens, offsets, is_first, reason, output.num_draft_tokens, num_accepted
        )
