"""Which tokens a grammar allows next. It may be slow, so it runs beside the step loop."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from lora_serve.engine.request import Request
from lora_serve.errors import RequestError
from lora_serve.identity import AdapterInfo

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

TokenizerFolders = Callable[[AdapterInfo | None], Path]
"""Gives the folder of an adapter's own tokenizer, or of the base model's for None."""


class Guide:
    """Follows one request through its grammar. One thread at a time may use it."""

    def __init__(self, request: Request, vocab_size: int, folders: TokenizerFolders) -> None:
        self._request = request
        self._vocab_size = request.adapter.vocab_size if request.adapter else vocab_size
        self._folders = folders
        self._matcher: LLMatcher | None = None

    def masks(self, accepted: Sequence[int], drafts: Sequence[int]) -> list[bytes]:
        """Take in new tokens. Return the next bitmask, and one more for each draft until one is barred."""
        matcher = self._matcher = self._matcher or self._start()
        matcher.consume_tokens(list(accepted))
        masks = [matcher.compute_bitmask()]
        if matcher.is_error():
            reason = matcher.get_error().partition("\n")[0]
            raise RequestError(f"the grammar cannot be followed: {reason}", "response_format")
        ahead = matcher.deep_copy() if drafts else matcher
        for draft in drafts:
            if draft in self._request.end_tokens or not ahead.try_consume_tokens([draft]):
                break
            masks.append(ahead.compute_bitmask())
        return masks

    def _start(self) -> "LLMatcher":
        from llguidance import LLMatcher

        request = self._request
        folder = self._folders(request.adapter if request.adapter and request.adapter.has_tokenizer else None)
        ends = tuple(sorted(token for token in request.end_tokens if token < self._vocab_size))
        tokenizer = _tokenizer(folder, self._vocab_size, ends)
        return LLMatcher(tokenizer, request.params.grammar or "", log_level=0)


@lru_cache(maxsize=8)
def _tokenizer(folder: Path, vocab_size: int, end_tokens: tuple[int, ...]) -> "LLTokenizer":
    from llguidance import LLTokenizer

    if (file := folder / "tokenizer.json").exists():
        description = file.read_text(encoding="utf-8")
    else:
        from transformers import AutoTokenizer

        description = AutoTokenizer.from_pretrained(folder).backend_tokenizer.to_str()
    return LLTokenizer(description, n_vocab=vocab_size, eos_token=list(end_tokens) or None)
