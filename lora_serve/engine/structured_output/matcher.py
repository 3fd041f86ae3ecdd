"""Which tokens a grammar allows next. It may be slow, so it runs beside the step loop."""

import json
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakValueDictionary

from lora_serve.engine.request import Request
from lora_serve.errors import RequestError
from lora_serve.identity import AdapterInfo

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

TokenizerFolders = Callable[[AdapterInfo | None], Path]
"""Gives the folder of an adapter's own tokenizer, or of the base model's for None."""

_NO_FORCING = '%llguidance {"no_forcing": true}\n'
"""Without this, llguidance runs the tokenizer on any text that the grammar dictates."""


class GrammarMatcher:
    """Follows one request through its grammar. One thread at a time may use it."""

    def __init__(self, request: Request, vocab_size: int, folders: TokenizerFolders) -> None:
        self._request = request
        self._vocab_size = request.adapter.vocab_size if request.adapter else vocab_size
        self._folders = folders
        self._compiled: _Compiled | None = None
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
            if draft in self._request.eos_token_ids or not ahead.try_consume_tokens([draft]):
                break
            masks.append(ahead.compute_bitmask())
        return masks

    def _start(self) -> "LLMatcher":
        request = self._request
        base_folder = self._folders(None)
        has_own = request.adapter and request.adapter.has_tokenizer
        source = _Source(
            grammar=request.params.grammar or "",
            folder=self._folders(request.adapter) if has_own else base_folder,
            base_folder=base_folder,
            vocab_size=self._vocab_size,
            end_tokens=tuple(
                sorted(token for token in request.eos_token_ids if token < self._vocab_size)
            ),
        )
        with _compiled_lock:
            self._compiled = _compiled.setdefault(source, _Compiled(source))
        return self._compiled.new_matcher()


class _Source(NamedTuple):
    """All that a compiled grammar depends on."""

    grammar: str
    folder: Path
    base_folder: Path
    vocab_size: int
    end_tokens: tuple[int, ...]


class _Compiled:
    """One compilation, for as long as any guide follows the grammar. A copy is far smaller and quicker."""

    def __init__(self, source: _Source) -> None:
        self._source = source
        self._lock = threading.Lock()
        self._matcher: LLMatcher | None = None

    def new_matcher(self) -> "LLMatcher":
        with self._lock:
            if self._matcher is None:
                self._matcher = _compile(self._source)
            return self._matcher.deep_copy()


_compiled: WeakValueDictionary[_Source, _Compiled] = WeakValueDictionary()
_compiled_lock = threading.Lock()
_tokenizer_lock = threading.Lock()


def _compile(source: _Source) -> "LLMatcher":
    from llguidance import LLMatcher

    grammar = source.grammar
    with _tokenizer_lock:  # building one holds the GIL anyway, and a burst must build it once
        tokenizer = _tokenizer(source.folder, source.vocab_size, source.end_tokens)
        is_trusted = source.folder == source.base_folder or _rules(source.folder) == _rules(
            source.base_folder
        )
    # An adapter's own normaliser or regular expressions could take any time and memory.
    if not is_trusted and not grammar.lstrip().startswith("{"):
        grammar = _NO_FORCING + grammar
    matcher = LLMatcher(tokenizer, grammar, log_level=0)
    if not matcher.is_error():
        matcher.compute_bitmask()  # the copies inherit the lexer's states
    return matcher


@lru_cache(maxsize=8)
def _tokenizer(folder: Path, vocab_size: int, end_tokens: tuple[int, ...]) -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer(_description(folder), n_vocab=vocab_size, eos_token=list(end_tokens) or None)


@lru_cache(maxsize=1024)
def _rules(folder: Path) -> int:
    """A hash of how the tokenizer treats a text, apart from its vocabulary."""
    parts = json.loads(_description(folder))
    rules = [parts.get("normalizer"), parts.get("pre_tokenizer"), parts["model"].get("type")]
    return hash(json.dumps(rules, sort_keys=True))


def _description(folder: Path) -> str:
    if (file := folder / "tokenizer.json").exists():
        return file.read_text(encoding="utf-8")
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, mistral_format=False).backend_tokenizer.to_str()
