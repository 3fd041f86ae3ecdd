"""Tokens to text, one at a time."""

import codecs
from collections.abc import Sequence, Set

from lora_serve.text.stops import first_match, safe_length
from lora_serve.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_LONGEST_PARTIAL_CHARACTER = 3


class Detokenizer:
    """The text that a reply adds to its prompt. A token's cost does not depend on how many came before.

    Special tokens are left out, except those in `shown`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int] = (),
        stop: Sequence[str] = (),
        *,
        shown: Set[int] = frozenset(),
    ) -> None:
        self._tokenizer = tokenizer
        self._stop = sorted(stop)
        self._special = tokenizer.special_ids
        self._shown = shown
        self._opens_text = self._special.issuperset(prompt) and shown.isdisjoint(prompt)
        self._held = ""
        self.length = 0
        """Characters so far, those held back included."""
        self.stop_string: str | None = None
        """The one that ended the text. It is not part of it."""

        # A prompt given as ids may end inside a character, which the reply then completes.
        self._utf8 = _Utf8Decoder(errors="replace")
        for token_id in prompt[-_LONGEST_PARTIAL_CHARACTER:]:
            self._utf8.decode(tokenizer.token_bytes(token_id))

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def add(self, token_id: int) -> str:
        """New text that is safe to show: no split character, and nothing that may begin a stop string."""
        is_hidden = token_id in self._special and token_id not in self._shown
        if is_hidden or self.stop_string is not None:
            return ""
        piece = self._tokenizer.token_bytes(token_id)
        if self._opens_text and piece:
            self._opens_text = False
            if self._tokenizer.loses_opening_space(token_id):
                piece = piece.removeprefix(b" ")
        text = self._utf8.decode(piece)
        self.length += len(text)
        return self._release(self._held + text) if self._stop else text

    def flush(self) -> str:
        """What was held back, once no token follows."""
        rest, self._held = self._held + self._utf8.decode(b"", final=True), ""
        return "" if self.stopped else rest

    def _release(self, text: str) -> str:
        if match := first_match(text, self._stop, len(self._held)):
            end, self.stop_string = match
        else:
            end = safe_length(text, self._stop)
        self._held = text[end:]
        return text[:end]
