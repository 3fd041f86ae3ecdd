"""Text to token ids and back, in this process."""

import hashlib
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from lora_serve.errors import ConfigError, RequestError

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a printable byte as itself, and the others in order from U+0100."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(0x100) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {
        chr(0x100 + i): byte for i, byte in enumerate(others)
    }


_BYTE_OF = _byte_level_alphabet()


class Vocabulary(Protocol):
    """What is known of each token. Every answer is quick."""

    special_ids: frozenset[int]
    longest_token: int
    """In characters. It bounds the text that can fit a context, without tokenising it."""

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds in the middle of a text. Nothing, for the padding rows of an embedding."""

    def loses_opening_space(self, token_id: int) -> bool:
        """Whether the token has no space when it opens a text, as in SentencePiece."""

    def token_id(self, token: str) -> int | None: ...


class LoadedVocabulary:
    """A `Vocabulary` with transformers' tokenizer behind it, which can also encode and decode."""

    def __init__(self, folder: Path) -> None:
        # Slow to import, and most users of this module are handed a finished tokenizer.
        from transformers import AutoTokenizer

        try:
            # With mistral-common installed, Mistral's own format would give a class that has no backend.
            loaded: Any = AutoTokenizer.from_pretrained(
                str(folder), trust_remote_code=False, local_files_only=True, mistral_format=False
            )
            self._backend: Any = loaded.backend_tokenizer
        except MemoryError:
            raise
        except Exception as error:  # transformers and tokenizers raise many kinds for a bad file
            reason = str(error).strip().partition("\n")[0][:500]
            raise ConfigError(f"cannot read the tokenizer in {folder}: {reason}") from error
        # A tokenizer saved after training often still carries the trainer's settings.
        self._backend.no_truncation()
        self._backend.no_padding()
        self.chat_templates: str | dict[str, str] | None = loaded.chat_template
        self.named_tokens: dict[str, str] = dict(loaded.special_tokens_map)

        added = self._backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self._anchor = self.encode("a", add_special_tokens=False)
        if not self._anchor:
            raise ConfigError(f"{folder} holds no tokenizer vocabulary")
        self._anchor_length = len(self.decode(self._anchor))
        self._bytes: dict[int, bytes] = {}
        self.longest_token: int = max(map(len, self.spellings()))

    @cached_property
    def digest(self) -> bytes:
        """Equal for two tokenizers only if they encode and decode alike."""
        return hashlib.sha256(self._backend.to_str().encode()).digest()

    def spellings(self) -> dict[str, int]:
        return self._backend.get_vocab()

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            # Unlike `encode`, the batch call lets go of the GIL.
            return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[
                0
            ].ids
        except (TypeError, UnicodeError):
            raise RequestError("the prompt is not valid Unicode text", "prompt") from None

    def decode(self, token_ids: Sequence[int]) -> str:
        return self._backend.decode_batch([token_ids], skip_special_tokens=False)[0]

    def token_id(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def token_bytes(self, token_id: int) -> bytes:
        try:
            return self._bytes[token_id]
        except KeyError:
            return self._bytes.setdefault(token_id, self._find_bytes(token_id))

    def loses_opening_space(self, token_id: int) -> bool:
        piece = self.token_bytes(token_id)
        return piece.startswith(b" ") and self.decode([token_id]) != piece.decode(errors="replace")

    def _find_bytes(self, token_id: int) -> bytes:
        # After another token, because SentencePiece drops the space that opens a text.
        text = self.decode([*self._anchor, token_id])[self._anchor_length :]
        if "\ufffd" in text:
            spelling = self._backend.id_to_token(token_id)
            if fallback := _FALLBACK_BYTE.fullmatch(spelling):
                return bytes.fromhex(fallback[1])
            if all(letter in _BYTE_OF for letter in spelling):
                return bytes(_BYTE_OF[letter] for letter in spelling)
        return text.encode()
