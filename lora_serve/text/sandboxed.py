"""Tokenizers in a sandbox: an adapter's own, and any tokenizer for a long text.

A tokenizer's normaliser, regular expressions and decoder can take any time and memory. Loading one
holds the GIL for seconds, and even an honest one takes 300 bytes for each byte of text.
"""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from lora_serve.errors import ConfigError, LoraServeError, RequestError
from lora_serve.sandbox.messages import Call
from lora_serve.sandbox.sandbox import Job, Sandbox, SandboxSettings, pack
from lora_serve.sandbox.tokenizers import (
    MAX_LOAD_SECONDS,
    MAX_TOKENIZER_MEMORY_BYTES,
    loaders,
    server,
)
from lora_serve.text.vocabulary import LoadedVocabulary

T = TypeVar("T")

MAX_ENCODE_SECONDS = 10
MAX_DECODED_LENGTH = 32 << 20
"""In characters."""
MAX_TOKEN_BYTES = 16 << 10
"""The text of one token of an adapter's tokenizer."""
MAX_VOCABULARY_BYTES = 32 << 20
"""The text of all its tokens, with 8 bytes for each id."""
NUM_LOADED_TOKENIZERS = 16
_MAX_TAG_LENGTH = 64

_encoders = Sandbox(
    server,
    SandboxSettings(
        cpu_seconds=MAX_ENCODE_SECONDS,
        memory_bytes=MAX_TOKENIZER_MEMORY_BYTES,
        num_processes=NUM_LOADED_TOKENIZERS,
        max_per_owner=1,
    ),
)


@dataclass
class TokenTable:
    """A `Vocabulary` as plain data, so that replies are decoded without the tokenizer."""

    special_ids: frozenset[int]
    max_token_length: int
    pieces: bytes
    starts: "array[int]"
    """Where each token begins in `pieces`, and where the last one ends."""
    opens_without_space: bytes
    """A flag for each token."""
    tag_ids: dict[str, int]
    """The tokens that are spelt like `<tool_call>` or `[ARGS]`."""

    def token_bytes(self, token_id: int) -> bytes:
        if token_id + 1 >= len(self.starts):
            return b""
        return self.pieces[self.starts[token_id] : self.starts[token_id + 1]]

    def loses_opening_space(self, token_id: int) -> bool:
        return bool(self.opens_without_space[token_id])

    def token_id(self, token: str) -> int | None:
        return self.tag_ids.get(token)


class Description(NamedTuple):
    """All that is needed of a tokenizer, apart from encoding and decoding whole texts."""

    chat_templates: str | dict[str, str] | None
    named_tokens: dict[str, str]
    digest: bytes
    table: TokenTable | None
    """None if it encodes and decodes as the base model's does."""


def describe(folder: Path, base_digest: bytes) -> Job[Description]:
    """Start to load the tokenizer in `folder`, and to tabulate it if it is not the base model's."""
    payload = pack(_describe, folder, base_digest)
    job: Job[Description] = Job(
        payload, owner=folder, subject="loading its tokenizer", param="model"
    )
    return loaders.submit(job)


def encode(folder: Path, text: str, add_special_tokens: bool, param: str) -> Job["array[int]"]:
    """Start to tokenise a text with the tokenizer in `folder`."""
    payload = pack(_encode, folder, text, add_special_tokens)
    return _submit(folder, payload, "tokenising the text", param)


def token_offsets(folder: Path, text: str, add_special_tokens: bool) -> Job["array[int]"]:
    """Start to find where each token of a text begins, with the tokenizer in `folder`."""
    payload = pack(_token_offsets, folder, text, add_special_tokens)
    return _submit(folder, payload, "tokenising the text", "prompt")


def decode(folder: Path, token_ids: Sequence[int]) -> Job[str]:
    """Start to decode tokens with the tokenizer in `folder`."""
    payload = pack(_decode, folder, token_ids)
    return _submit(folder, payload, "decoding the tokens", "tokens")


def _submit(folder: Path, payload: bytes, subject: str, param: str) -> Job[Any]:
    load = Call(pack(_prepare, folder), MAX_LOAD_SECONDS, MAX_TOKENIZER_MEMORY_BYTES)
    return _encoders.submit(Job(payload, owner=folder, subject=subject, param=param, setup=load))


# The rest runs in the sandbox's processes.

_loaded = lru_cache(maxsize=1)(LoadedVocabulary)


def _prepare(folder: Path) -> None:
    _loaded(folder)


def _encode(folder: Path, text: str, add_special_tokens: bool) -> "array[int]":
    def work() -> list[int]:
        return _loaded(folder).encode(text, add_special_tokens=add_special_tokens)

    return array("I", _explaining_failure(work, RequestError))


def _token_offsets(folder: Path, text: str, add_special_tokens: bool) -> "array[int]":
    def work() -> "array[int]":
        return _loaded(folder).token_offsets(text, add_special_tokens=add_special_tokens)

    return _explaining_failure(work, RequestError)


def _decode(folder: Path, token_ids: Sequence[int]) -> str:
    text = _explaining_failure(lambda: _loaded(folder).decode(token_ids), RequestError)
    if len(text) > MAX_DECODED_LENGTH:
        raise RequestError(
            f"the tokens make over {MAX_DECODED_LENGTH} characters; send fewer", "tokens"
        )
    return text


def _describe(folder: Path, base_digest: bytes) -> Description:
    def work() -> Description:
        loaded = LoadedVocabulary(folder)
        table = None if loaded.digest == base_digest else _tabulate(loaded)
        return Description(loaded.chat_templates, loaded.named_tokens, loaded.digest, table)

    return _explaining_failure(work, ConfigError)


def _tabulate(loaded: LoadedVocabulary) -> TokenTable:
    spellings = loaded.spellings()
    num_ids = max(spellings.values()) + 1
    pieces = bytearray()
    starts = array("I", [0])
    for token_id in range(num_ids):
        piece = loaded.token_bytes(token_id)
        pieces += piece
        starts.append(len(pieces))
        if len(piece) > MAX_TOKEN_BYTES:
            raise ConfigError(f"token {token_id} of its tokenizer has over {MAX_TOKEN_BYTES} bytes")
        if len(pieces) + 8 * num_ids > MAX_VOCABULARY_BYTES:
            raise ConfigError(
                f"the tokens of its tokenizer have over {MAX_VOCABULARY_BYTES} bytes in all"
            )
    tag_ids = {spelling: token_id for spelling, token_id in spellings.items() if _is_tag(spelling)}
    return TokenTable(
        special_ids=loaded.special_ids,
        max_token_length=loaded.max_token_length,
        pieces=bytes(pieces),
        starts=starts,
        opens_without_space=bytes(map(loaded.loses_opening_space, range(num_ids))),
        tag_ids=tag_ids,
    )


def _is_tag(spelling: str) -> bool:
    return spelling[:1] + spelling[-1:] in ("<>", "[]") and len(spelling) <= _MAX_TAG_LENGTH


def _explaining_failure(work: Callable[[], T], kind: type[LoraServeError]) -> T:
    """Do `work`, and report a failure of the tokenizer as an error of this `kind`."""
    try:
        return work()
    except (LoraServeError, MemoryError):
        raise
    except BaseException as error:
        # A regular expression that backtracks too far ends in Rust's panic, which is no Exception.
        raise kind(
            f"the model's tokenizer failed, perhaps for want of memory: {error!s:.500}"
        ) from None
