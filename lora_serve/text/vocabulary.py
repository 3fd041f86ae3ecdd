"""A tokenizer's vocabulary, and the tokenizer that is loaded in this process to provide it."""

import hashlib
from array import array
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from lora_serve.checkpoint.processor import read_processor_template
from lora_serve.errors import ConfigError, RequestError

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"


class Vocabulary(Protocol):
    """What is known of each token. Every answer is quick."""

    special_ids: frozenset[int]
    max_token_length: int
    """In characters. It bounds the text that can fit a context, without tokenising it."""

    def token_bytes(self, token_id: int) -> bytes:
        """Return what the token adds in the middle of a text: nothing, for an unused id."""

    def loses_opening_space(self, token_id: int) -> bool:
        """Return whether the token drops its space when it opens a text, as in SentencePiece."""

    def token_id(self, token: str) -> int | None:
        """Return the id of a tag such as `<tool_call>`, if that is one token."""


class LoadedVocabulary:
    """A `Vocabulary` with transformers' tokenizer behind it, which can also encode and decode."""

    def __init__(self, folder: Path) -> None:
        loaded = _load(folder)
        self.chat_templates: str | dict[str, str] | None = loaded.chat_template
        if template := read_processor_template(folder):
            named = self.chat_templates if isinstance(self.chat_templates, dict) else None
            self.chat_templates = named | {"default": template} if named else template
        self.named_tokens: dict[str, str] = dict(loaded.special_tokens_map)
        self._backend: Any = loaded.backend_tokenizer
        # A tokenizer saved after training often still carries the trainer's settings.
        self._backend.no_truncation()
        self._backend.no_padding()

        self._lead_ids = self.encode("a", add_special_tokens=False)
        """Decoded before a token, to put that token in the middle of a text."""
        if not self._lead_ids:
            raise ConfigError(f"{folder} holds no tokenizer vocabulary")
        self._lead_length = len(self.decode(self._lead_ids))
        self._bytes: dict[int, bytes] = {}
        added = self._backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self.max_token_length: int = max(map(len, self.spellings()))

    @cached_property
    def digest(self) -> bytes:
        """A hash that is equal for two tokenizers only if they encode and decode alike."""
        return hashlib.sha256(self._backend.to_str().encode()).digest()

    def spellings(self) -> dict[str, int]:
        """Return each token's id, by the token as the tokenizer's files spell it."""
        return self._backend.get_vocab()

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Tokenise a text. The batch call lets go of the GIL, which the single one does not."""
        try:
            (encoding,) = self._backend.encode_batch_fast(
                [text], add_special_tokens=add_special_tokens
            )
        except (TypeError, UnicodeError):
            raise RequestError("the prompt is not valid Unicode text", "prompt") from None
        return encoding.ids

    def token_offsets(self, text: str, *, add_special_tokens: bool) -> "array[int]":
        """Return where each token begins in `text` as it was given, before any normaliser."""
        (encoding,) = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)
        offsets = array("I")
        last_end = 0
        for (start, end), sequence_id in zip(encoding.offsets, encoding.sequence_ids, strict=True):
            if sequence_id is None:  # The tokenizer added it, before the text or after.
                offsets.append(len(text) if last_end else 0)
                continue
            # Some tokenizers leave a token's leading space out of its span.
            gap = text[last_end:start]
            offsets.append(start - (len(gap) - len(gap.rstrip())))
            last_end = end
        return offsets

    def decode(self, token_ids: Sequence[int]) -> str:
        """Return the tokens' text, special tokens included."""
        return self._backend.decode_batch([token_ids], skip_special_tokens=False)[0]

    def token_id(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def token_bytes(self, token_id: int) -> bytes:
        if token_id not in self._bytes:
            self._bytes[token_id] = self._decode_token(token_id)
        return self._bytes[token_id]

    def loses_opening_space(self, token_id: int) -> bool:
        piece = self.token_bytes(token_id)
        return piece.startswith(b" ") and self.decode([token_id]) != piece.decode(errors="replace")

    def _decode_token(self, token_id: int) -> bytes:
        """Return a token's text from tokenizers, or its bytes from llguidance if it is not text.

        Neither library covers every token. tokenizers replaces a part of a character with U+FFFD.
        llguidance knows only the decoders that have such parts, and not Metaspace or WordPiece.
        """
        text = self.decode([*self._lead_ids, token_id])[self._lead_length :]
        spelling = self._backend.id_to_token(token_id)
        is_text = _REPLACEMENT not in text or _REPLACEMENT in spelling
        return text.encode() if is_text else _raw_bytes(spelling, self._backend.decoder)


def _load(folder: Path) -> Any:
    """Load a folder's tokenizer with transformers, which is slow to import."""
    from transformers import AutoTokenizer

    try:
        # With mistral-common installed, Mistral's own format would give a class with no backend.
        loaded: Any = AutoTokenizer.from_pretrained(
            str(folder), trust_remote_code=False, local_files_only=True, mistral_format=False
        )
        if not loaded.is_fast:
            raise TypeError(f"{type(loaded).__name__} is not backed by the tokenizers library")
    except MemoryError:
        raise
    except Exception as error:  # transformers and tokenizers raise many kinds for a bad file
        reason = str(error).strip().partition("\n")[0][:500]
        raise ConfigError(f"cannot read the tokenizer in {folder}: {reason}") from error
    return loaded


def _raw_bytes(spelling: str, decoder: Any) -> bytes:
    """Return the bytes that a token such as `<0xE2>` stands for.

    llguidance gets a vocabulary of this one token, since over a whole one it holds the GIL for a
    third of a second or more.
    """
    from llguidance import LLTokenizer
    from tokenizers import Tokenizer, models

    one_token = Tokenizer(models.BPE({spelling: 0}, []))
    one_token.decoder = decoder
    table = LLTokenizer(one_token.to_str(), slices=[])
    # llguidance marks special tokens with a leading 0xFF, and so drops a real one too.
    marker = b"\xff" if table.is_special_token(0) else b""
    return marker + table.decode_bytes([0])
