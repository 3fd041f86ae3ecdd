"""Tokens in arrays. As Python objects, one with 20 alternatives takes ten times the memory."""

import math
from array import array
from collections.abc import Iterable, Iterator

from lora_serve.engine.request import Token


class PackedTokens:
    """A list of `Token`s that can be added to and iterated over."""

    def __init__(self, tokens: Iterable[Token] = ()) -> None:
        self.ids = array("i")
        self._logprobs = array("d")
        """NaN for a token that has none."""
        self._num_alternatives = array("B")
        self._top_ids = array("i")
        self._top_logprobs = array("d")
        self.extend(tokens)

    @property
    def num_bytes(self) -> int:
        return 13 * len(self.ids) + 12 * len(self._top_ids)

    def extend(self, tokens: Iterable[Token]) -> None:
        for token_id, logprob, top in tokens:
            self.ids.append(token_id)
            self._logprobs.append(math.nan if logprob is None else logprob)
            self._num_alternatives.append(len(top))
            if top:
                top_ids, top_logprobs = zip(*top, strict=True)
                self._top_ids.extend(top_ids)
                self._top_logprobs.extend(top_logprobs)

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[Token]:
        start = 0
        for token_id, logprob, count in zip(
            self.ids, self._logprobs, self._num_alternatives, strict=True
        ):
            end = start + count
            top = tuple(zip(self._top_ids[start:end], self._top_logprobs[start:end], strict=True))
            yield Token(token_id, None if math.isnan(logprob) else logprob, top)
            start = end


Tokens = list[Token] | PackedTokens
