"""A model's tokenizer and chat template. Safe to share between threads."""

import inspect
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lora_serve.errors import ConfigError, RequestError

Json = Mapping[str, Any]

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a printable byte as itself, and the others in order from U+0100."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(0x100) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(0x100 + i): byte for i, byte in enumerate(others)}


_BYTE_OF = _byte_level_alphabet()


class Tokenizer:
    """Gives the ids that transformers gives, and the bytes that each token stands for."""

    def __init__(self, folder: Path) -> None:
        # Slow to import, and most users of this module are handed a finished tokenizer.
        from transformers import AutoTokenizer

        try:
            self._hf: Any = AutoTokenizer.from_pretrained(
                str(folder), trust_remote_code=False, local_files_only=True
            )
            self._backend: Any = self._hf.backend_tokenizer
        except Exception as error:  # transformers and tokenizers raise many kinds for a bad file
            reason = str(error).strip().partition("\n")[0]
            raise ConfigError(f"cannot read the tokenizer in {folder}: {reason}") from error
        # A tokenizer saved after training often still carries the trainer's settings.
        self._backend.no_truncation()
        self._backend.no_padding()

        added = self._backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self._anchor = self.encode("a", add_special_tokens=False)
        if not self._anchor:
            raise ConfigError(f"{folder} holds no tokenizer vocabulary")
        self._anchor_length = len(self.decode(self._anchor))
        self._bytes: dict[int, bytes] = {}
        self.longest_token: int = max(map(len, self._backend.get_vocab()))
        """In characters. It bounds the text that can fit a context, without tokenising it."""

    @property
    def named_tokens(self) -> dict[str, str]:
        """As in {"eos_token": "</s>"}."""
        return dict(self._hf.special_tokens_map)

    def chat_template(self, *, tools: bool = False) -> str | None:
        """Some models have a second template for conversations with tools."""
        templates = self._hf.chat_template
        if isinstance(templates, dict):
            return (templates.get("tool_use") if tools else None) or templates.get("default")
        return templates

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            # Unlike `encode`, the batch call lets go of the GIL.
            return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        except (TypeError, UnicodeError):
            raise RequestError("the prompt is not valid Unicode text", "prompt") from None

    def render_chat(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json] | None = None,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Json | None = None,
    ) -> str:
        """`variables` are for the template to read, as Qwen's `enable_thinking`."""
        template = self.chat_template(tools=bool(tools))
        if template is None:
            raise RequestError("this model has no chat template; send it a plain prompt", "messages")
        render = self._hf.apply_chat_template
        if variables and (reserved := variables.keys() & inspect.signature(render).parameters):
            raise RequestError(f"chat_template_kwargs cannot set {min(reserved)}", "chat_template_kwargs")
        try:
            return render(
                list(messages),
                tools=tools or None,
                chat_template=template,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                **(variables or {}),
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(f"the chat template refused the messages: {error}", "messages") from None

    def encode_chat(self, messages: Sequence[Json], tools: Sequence[Json] | None = None) -> list[int]:
        """The conversation, up to where the assistant's reply begins."""
        return self.encode(self.render_chat(messages, tools), add_special_tokens=False)

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        return self._backend.decode_batch([token_ids], skip_special_tokens=skip_special_tokens)[0]

    def token_id(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def token_text(self, token_id: int) -> str:
        return self.token_bytes(token_id).decode(errors="replace")

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds in the middle of a text. Nothing, for the padding rows of an embedding."""
        try:
            return self._bytes[token_id]
        except KeyError:
            return self._bytes.setdefault(token_id, self._find_bytes(token_id))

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
