"""From the engine's outputs for one request to the text of its reply, and the way that it ends."""

from collections.abc import Set
from dataclasses import dataclass
from typing import NamedTuple

from lora_serve.engine.request import FinishReason, Output, Request, Token
from lora_serve.text.detokenizer import Detokenizer
from lora_serve.text.stops import StopChecker
from lora_serve.text.vocabulary import Vocabulary


@dataclass(frozen=True, slots=True, kw_only=True)
class TextOptions:
    """The settings of a reply's text that the engine does not need."""

    skip_special_tokens: bool = True
    include_stop_string: bool = False


class Finish(NamedTuple):
    """Why a reply ended. With the reason "stop", one of the next two fields says at what."""

    reason: FinishReason
    end_token_id: int | None = None
    stop_string: str | None = None
    awaits_results: bool = False
    """Whether it stopped after tool calls that are all whole, which the client should now run."""
    has_cut_call: bool = False
    """Whether it ended inside its last call, whose arguments are then no whole JSON."""

    @property
    def is_cut(self) -> bool:
        """Whether a limit or a stop string has ended the reply, and not the model."""
        return self.end_token_id is None


class TextDelta(NamedTuple):
    """What one of the engine's outputs adds to a reply."""

    tokens: list[Token]
    """Up to the one that ends the reply. The engine's later tokens are dropped."""
    token_texts: list[str]
    """The characters that each token completes, whatever stop strings do. An end token has none."""
    text: str
    """What may be shown now: no part of a stop string, and nothing that may yet become one."""
    finish: Finish | None


class OutputProcessor:
    """Turns one request's outputs into text, and ends the reply at an end token or a stop string.

    The engine knows no stop strings, so the caller aborts the request once a delta has a `finish`.
    `shown_special_ids` and `opens_message` are for the `Detokenizer`.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        request: Request,
        options: TextOptions,
        shown_special_ids: Set[int] = frozenset(),
        *,
        opens_message: bool = False,
    ) -> None:
        if not options.skip_special_tokens:
            shown_special_ids = vocabulary.special_ids
        self._detokenizer = Detokenizer(
            vocabulary,
            request.prompt_token_ids,
            shown_special_ids=shown_special_ids,
            opens_message=opens_message,
        )
        self._stop_checker = StopChecker(request.params.stop, request.params.min_tokens)
        self._eos_token_ids = frozenset() if request.params.ignore_eos else request.eos_token_ids
        self._stop_token_ids = request.params.stop_token_ids
        self._options = options

    def process(self, output: Output) -> TextDelta:
        """Take in the request's next output."""
        tokens = []
        token_texts = []
        text = ""
        finish = Finish(output.finish_reason) if output.finish_reason else None
        for token in output.tokens:
            tokens.append(token)
            if token.id in self._eos_token_ids or token.id in self._stop_token_ids:
                token_texts.append("")
                finish = Finish("stop", end_token_id=token.id)
                break
            token_text = self._detokenizer.add(token.id)
            token_texts.append(token_text)
            text += self._stop_checker.add(token_text)
            if self._stop_checker.stop_string is not None:
                finish = Finish("stop", stop_string=self._stop_checker.stop_string)
                break

        if finish:
            unfinished_character = self._detokenizer.flush()
            if token_texts:
                token_texts[-1] += unfinished_character
            if finish.stop_string is None:
                text += self._stop_checker.flush() + unfinished_character
            elif self._options.include_stop_string:
                text += finish.stop_string
        return TextDelta(tokens, token_texts, text, finish)
