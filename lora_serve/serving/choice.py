"""One choice of a generation, and the deltas that its engine outputs become."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from lora_serve.engine.request import Output, Request, Token
from lora_serve.serving.packed import PackedTokens
from lora_serve.text.output_processor import Finish, OutputProcessor
from lora_serve.text.parts import Part, ToolCall, calls_of, reasoning_of, text_of
from lora_serve.text.reply_parser import ReplyParser


class Delta(NamedTuple):
    """What a choice gained: from one of the engine's steps, or from all of them joined."""

    choice: "Choice"
    tokens: list[Token] | PackedTokens
    token_texts: Iterable[str]
    """The characters that each token completes, stop strings and tool calls included."""
    parts: Sequence[Part]
    """What the client is shown, in order. Neighbours of one kind are joined."""
    is_first: bool
    finish: Finish | None
    num_draft_tokens: int
    num_accepted_tokens: int

    @property
    def text(self) -> str:
        """The answer, without stop strings, reasoning and tool calls."""
        return text_of(self.parts)

    @property
    def reasoning(self) -> str:
        return reasoning_of(self.parts)

    @property
    def tool_calls(self) -> list[ToolCall]:
        return calls_of(self.parts)


class Choice:
    """One of the `n` replies to one prompt: its engine request, and its totals so far."""

    def __init__(
        self,
        index: int,
        request: Request,
        output_processor: OutputProcessor,
        reply_parser: ReplyParser,
    ) -> None:
        self.index = index
        """Its position among the choices of all the generation's prompts."""
        self.request = request
        self.prompt_logprobs = PackedTokens()
        """For the prompt's tokens after the first. Whole by the time of the first delta."""
        self.label_logits: Sequence[float] = ()
        """A classifier's result."""
        self.has_begun = False
        self.num_cached_tokens = 0
        self.num_output_tokens = 0
        self.num_reasoning_tokens = 0
        self.num_draft_tokens = 0
        self.num_accepted_tokens = 0
        self._num_characters = 0
        self._output_processor = output_processor
        self._reply_parser = reply_parser

    def advance(self, output: Output) -> Delta:
        """Take in the request's next output."""
        is_first = not self.has_begun
        if is_first:
            self.has_begun = True
            self.num_cached_tokens = output.num_cached_tokens
            self.label_logits = array("f", output.label_logits)

        tokens, token_texts, text, finish = self._output_processor.process(output)
        parts = self._reply_parser.add(text, finish)
        if finish:
            finish = self._reply_parser.describe_end(finish)
        self._count_reasoning_tokens(token_texts)

        # A stop string may have cut off drafts that the engine accepted.
        num_accepted_tokens = min(output.num_accepted_tokens, len(tokens))
        self.num_output_tokens += len(tokens)
        self.num_draft_tokens += output.num_draft_tokens
        self.num_accepted_tokens += num_accepted_tokens
        return Delta(
            self,
            tokens,
            token_texts,
            parts,
            is_first,
            finish,
            output.num_draft_tokens,
            num_accepted_tokens,
        )

    def _count_reasoning_tokens(self, token_texts: Sequence[str]) -> None:
        """Count the tokens up to the last one that begins inside the think block."""
        reasoning_length = self._reply_parser.reasoning_length
        for num_tokens, token_text in enumerate(token_texts, self.num_output_tokens + 1):
            if self._num_characters < reasoning_length:
                self.num_reasoning_tokens = num_tokens
            self._num_characters += len(token_text)

    def scored_prompt(self) -> Iterator[Token]:
        """Return the prompt's tokens with their log-probabilities. The first has none."""
        return chain([Token(self.request.prompt_token_ids[0])], self.prompt_logprobs)
