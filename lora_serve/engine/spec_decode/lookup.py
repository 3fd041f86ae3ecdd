"""Drafts that need no model: find the reply's last tokens in a source, and copy what follows them.

A source is kept as a string with one character for each token. `str.find` then needs no index,
and takes microseconds for thousands of tokens.
"""

import sys
from collections.abc import Iterable, Sequence
from itertools import cycle, islice

from lora_serve.engine.spec_decode.proposer import DraftLimits, Proposal

MAX_NUM_DRAFTS = 7
"""The longest proposal. With the token before it, that fits a decode graph and its attention."""
_MAX_NGRAM = 8
_MIN_ANCHOR_LEN = 4
"""A match this long is no accident, so after a departure the search begins where it ended."""
_FIRST_HIT_RATES = (0.0, 0.1, 0.3, 0.55, 0.75, 0.9)
"""How often a match goes on for one more token, by the bit length of its length: 0, 1, 2-3, ..."""
_LEARNING_RATE = 0.1


class _LookupProposer:
    """Follows a reply through a source, and finds its place again when the two part.

    Each guess is scored against the next token, whether or not it was drafted. So the proposer
    learns at no cost how far this request's matches can be trusted.
    """

    def __init__(self, source: str, num_known_tokens: int) -> None:
        self._source = source
        self._num_followed_tokens = num_known_tokens
        self._cursor = 0
        """Where in the source the next token is expected."""
        self._match_len = 0
        """How many tokens before the cursor equal the sequence's last. With 0 it is lost."""
        self._anchor = 0
        """Where in the source the last long match ended."""
        self._hit_rates = list(_FIRST_HIT_RATES)

    def propose(
        self, token_ids: Sequence[int], guesses: list[int], limits: DraftLimits
    ) -> Proposal:
        self._follow(_as_text(token_ids[self._num_followed_tokens :]))
        self._num_followed_tokens = len(token_ids)
        if not self._match_len:
            self._realign(_as_text(token_ids[-_MAX_NGRAM:]))

        drafts: list[int] = []
        chance = 1.0
        num_expected = 0.0
        for character in self._continuation(min(limits.max_num_tokens, MAX_NUM_DRAFTS)):
            chance *= self._hit_rates[_bucket(self._match_len + len(drafts))]
            if chance < limits.min_chance:
                break
            drafts.append(ord(character))
            num_expected += chance
        return Proposal(drafts, num_expected)

    def _continuation(self, num_tokens: int) -> Iterable[str]:
        return self._source[self._cursor : self._cursor + num_tokens]

    def _follow(self, new_text: str) -> None:
        """Move the cursor over the new tokens, or lose the match at the first that differs."""
        for character in new_text:
            if not self._match_len or self._cursor == len(self._source):
                self._match_len = 0
                return
            is_hit = self._source[self._cursor] == character
            bucket = _bucket(self._match_len)
            self._hit_rates[bucket] += _LEARNING_RATE * (is_hit - self._hit_rates[bucket])
            self._match_len = self._match_len + 1 if is_hit else 0
            self._cursor += 1
            if self._match_len >= _MIN_ANCHOR_LEN:
                self._anchor = self._cursor

    def _realign(self, recent: str) -> None:
        """Find the longest ending of `recent` that has a token after it in the source.

        Of several places it takes the first from the anchor on, or else the last before it.
        """
        end = len(self._source) - 1
        for length in range(1, len(recent) + 1):
            ngram = recent[-length:]
            start = self._source.find(ngram, max(self._anchor - length, 0), end)
            if start < 0:
                start = self._source.rfind(ngram, 0, min(self._anchor, end))
            if start < 0:
                return
            self._cursor = start + length
            self._match_len = length


class NgramProposer(_LookupProposer):
    """Drafts from a sequence's own prompt and reply."""

    def __init__(self) -> None:
        super().__init__("", num_known_tokens=0)

    def _continuation(self, num_tokens: int) -> Iterable[str]:
        # A match that runs into the sequence's end is a loop.
        return islice(cycle(super()._continuation(num_tokens)), num_tokens)

    def _follow(self, new_text: str) -> None:
        self._source += new_text
        super()._follow(new_text)


class PredictionProposer(_LookupProposer):
    """Drafts from the reply that the client expects."""

    def __init__(self, prediction_token_ids: Sequence[int], num_prompt_tokens: int) -> None:
        super().__init__(_as_text(prediction_token_ids), num_prompt_tokens)
        self._match_len = _MAX_NGRAM  # The client's word counts as much as a long match.


def _as_text(token_ids: Sequence[int]) -> str:
    return "".join([chr(token_id % (sys.maxunicode + 1)) for token_id in token_ids])


def _bucket(match_len: int) -> int:
    return min(match_len.bit_length(), len(_FIRST_HIT_RATES) - 1)
