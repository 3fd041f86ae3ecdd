"""Tokens and their texts in arrays. As Python objects they take ten times the memory."""

import math
from array import array
from collections.abc import Iterable, Iterator

from lora_serve.engine.request import Token

_BYTES_PER_TOKEN = 13
_BYTES_PER_ALTERNATIVE = 12
_BYTES_PER_TEXT = 4


class PackedTokens:
    """A list of `Token`s that can be added to and iterated over."""

    def __init__(self) -> None:
        self._ids = array("i")
        self._logprobs = array("d")
        """NaN for a token that has none."""
        self._num_alternatives = array("B")
        self._top_ids = array("i")
        self._top_logprobs = array("d")

    def extend(self, tokens: Iterable[Token]) -> int:
        """Add tokens, and return the number of bytes that they take."""
        num_bytes = 0
        for token_id, logprob, top in tokens:
            self._ids.append(token_id)
            self._logprobs.append(math.nan if logprob is None else logprob)
            self._num_alternatives.append(len(top))
            if top:
                top_ids, top_logprobs = zip(*top, strict=True)
                self._top_ids.extend(top_ids)
                self._top_logprobs.extend(top_logprobs)
            num_bytes += _BYTES_PER_TOKEN + _BYTES_PER_ALTERNATIVE * len(top)
        return num_bytes

    def __len__(self) -> int:
        return len(self._ids)

    def __iter__(self) -> Iterator[Token]:
        start = 0
        columns = zip(self._ids, self._logprobs, self._num_alternatives, strict=True)
        for token_id, logprob, num_alternatives in columns:
            end = start + num_alternatives
            top = tuple(zip(self._top_ids[start:end], self._top_logprobs[start:end], strict=True))
            yield Token(token_id, None if math.isnan(logprob) else logprob, top)
            start = end


class PackedTexts:
    """A list of short strings that can be added to and iterated over."""

    def __init__(self) -> None:
        self._utf8 = bytearray()
        self._ends = array("I")

    def extend(self, texts: Iterable[str]) -> int:
        """Add strings, and return the number of bytes that they take."""
        num_bytes = 0
        for text in texts:
            utf8 = text.encode()
            self._utf8 += utf8
            self._ends.append(len(self._utf8))
            num_bytes += _BYTES_PER_TEXT + len(utf8)
        return num_bytes

    def __iter__(self) -> Iterator[str]:
        start = 0
        for end in self._ends:
            yield self._utf8[start:end].decode()
            start = end
