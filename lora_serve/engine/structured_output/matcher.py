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
        self._compiled: _CompiledGrammar | None = None
        self._matcher: LLMatcher | None = None

    def masks(self, new_token_ids: Sequence[int], draft_token_ids: Sequence[int]) -> list[bytes]:
        """Consume new tokens, and return the bitmask for the next one.

        One more mask follows for each draft, up to the first that the grammar bars or fails at.
        """
        if self._matcher is None:
            self._matcher = self._start()
        matcher = self._matcher
        matcher.consume_tokens(list(new_token_ids))
        masks = [matcher.compute_bitmask()]
        if matcher.is_error():
            reason = matcher.get_error().partition("\n")[0]
            raise RequestError(f"the grammar cannot be followed: {reason}", "response_format")

        ahead = matcher.deep_copy() if draft_token_ids else matcher
        for draft in draft_token_ids:
            if draft in self._request.eos_token_ids or not ahead.try_consume_tokens([draft]):
                break
            mask = ahead.compute_bitmask()
            if ahead.is_error():  # That mask allows only an end token, which would hide the error.
                break
            masks.append(mask)
        return masks

    def _start(self) -> "LLMatcher":
        request = self._request
        base_folder = self._folders(None)
        has_own_tokenizer = request.adapter and request.adapter.has_tokenizer
        eos_token_ids = [token for token in request.eos_token_ids if token < self._vocab_size]
        key = _GrammarKey(
            grammar=request.params.grammar or "",
            folder=self._folders(request.adapter) if has_own_tokenizer else base_folder,
            base_folder=base_folder,
            vocab_size=self._vocab_size,
            eos_token_ids=tuple(sorted(eos_token_ids)),
        )
        with _compiled_lock:
            self._compiled = _compiled.setdefault(key, _CompiledGrammar(key))
        return self._compiled.new_matcher()


class _GrammarKey(NamedTuple):
    """All that a compiled grammar depends on."""

    grammar: str
    folder: Path
    base_folder: Path
    vocab_size: int
    eos_token_ids: tuple[int, ...]


class _CompiledGrammar:
    """One compilation of a grammar, kept for as long as any request follows it.

    Each request gets a copy, which is far smaller and quicker to make than a compilation.
    """

    def __init__(self, key: _GrammarKey) -> None:
        self._key = key
        self._lock = threading.Lock()
        self._matcher: LLMatcher | None = None

    def new_matcher(self) -> "LLMatcher":
        with self._lock:
            if self._matcher is None:
                self._matcher = _compile(self._key)
            return self._matcher.deep_copy()


_compiled: WeakValueDictionary[_GrammarKey, _CompiledGrammar] = WeakValueDictionary()
_compiled_lock = threading.Lock()
_tokenizer_lock = threading.Lock()


def _compile(key: _GrammarKey) -> "LLMatcher":
    from llguidance import LLMatcher

    grammar = key.grammar
    with _tokenizer_lock:  # building one holds the GIL anyway, and a burst must build it once
        tokenizer = _tokenizer(key.folder, key.vocab_size, key.eos_token_ids)
        is_base = key.folder == key.base_folder
        is_trusted = is_base or _hash_rules(key.folder) == _hash_rules(key.base_folder)
    # An adapter's own normaliser or regular expressions could take any time and memory.
    if not is_trusted and not grammar.lstrip().startswith("{"):
        grammar = _NO_FORCING + grammar
    matcher = LLMatcher(tokenizer, grammar, log_level=0)
    if not matcher.is_error():
        matcher.compute_bitmask()  # the copies inherit the lexer's states
    return matcher


@lru_cache(maxsize=8)
def _tokenizer(folder: Path, vocab_size: int, eos_token_ids: tuple[int, ...]) -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer(
        _tokenizer_json(folder), n_vocab=vocab_size, eos_token=list(eos_token_ids) or None
    )


@lru_cache(maxsize=1024)
def _hash_rules(folder: Path) -> int:
    """Hash how the tokenizer treats a text, apart from its vocabulary."""
    parts = json.loads(_tokenizer_json(folder))
    rules = [parts.get("normalizer"), parts.get("pre_tokenizer"), parts["model"].get("type")]
    return hash(json.dumps(rules, sort_keys=True))


def _tokenizer_json(folder: Path) -> str:
    """Return a tokenizer in the one format that llguidance reads."""
    file = folder / "tokenizer.json"
    if file.exists():
        return file.read_text(encoding="utf-8")

    # Only transformers converts other formats. Importing it slows the steps for seconds.
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, mistral_format=False).backend_tokenizer.to_str()
