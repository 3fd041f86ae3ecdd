"""Incremental detokenisation: tokens to text, one at a time."""

import codecs
from collections.abc import Sequence, Set

from lora_serve.text.vocabulary import Vocabulary

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_MAX_PARTIAL_CHARACTER_BYTES = 3


class Detokenizer:
    """Gives the text that each token of a reply adds to its prompt.

    Special tokens are left out, except those in `shown_special_ids`. With `opens_message`, the
    reply is a text of its own, and so drops the space that SentencePiece puts before a first word.

    It feeds the tokens' bytes to Python's UTF-8 decoder, so a token's cost does not depend on
    those before it. tokenizers' `DecodeStream` takes quadratic time over a run of invalid bytes or
    of skipped special tokens, which a client can ask for with `logit_bias`. It would also run an
    adapter's own decoder outside the sandbox.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt_token_ids: Sequence[int] = (),
        *,
        shown_special_ids: Set[int] = frozenset(),
        opens_message: bool = False,
    ) -> None:
        self._vocabulary = vocabulary
        self._special_ids = vocabulary.special_ids
        self._shown_special_ids = shown_special_ids
        self._opens_text = opens_message or all(map(self._is_hidden, prompt_token_ids))

        # A prompt given as ids may end inside a character, which the reply then completes.
        self._utf8 = _Utf8Decoder(errors="replace")
        for token_id in prompt_token_ids[-_MAX_PARTIAL_CHARACTER_BYTES:]:
            self._utf8.decode(vocabulary.token_bytes(token_id))

    def add(self, token_id: int) -> str:
        """Return the characters that this token completes."""
        if self._is_hidden(token_id):
            return ""
        piece = self._vocabulary.token_bytes(token_id)
        if self._opens_text and piece:
            self._opens_text = False
            if self._vocabulary.loses_opening_space(token_id):
                piece = piece.removeprefix(b" ")
        return self._utf8.decode(piece)

    def flush(self) -> str:
        """Return U+FFFD if the last token left a character unfinished."""
        return self._utf8.decode(b"", final=True)

    def _is_hidden(self, token_id: int) -> bool:
        return token_id in self._special_ids and token_id not in self._shown_special_ids
