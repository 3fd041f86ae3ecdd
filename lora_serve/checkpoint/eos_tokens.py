"""Finds the tokens that end a base model's replies."""

import codecs
import os
from pathlib import Path
from typing import Any, NamedTuple

from lora_serve.checkpoint.files import CONFIG, read_json
from lora_serve.errors import ConfigError

_GENERATION_CONFIG = "generation_config.json"
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "tekken.json",
    "tiktoken.model",
)


class EosTokens(NamedTuple):
    """A model's EOS token ids, in the two senses that `ModelSpec` keeps."""

    served: frozenset[int]
    """Those that end a reply."""
    configured: frozenset[int]
    """Those of the two configs alone, with the default that the family's config class fills in."""


def read_eos_tokens(folder: Path, config: Any) -> EosTokens:
    """Gather the EOS tokens of the model's config, its generation config and its tokenizer.

    All three count, since a fine-tune often updates only one of them.
    """
    served = _listed_in(folder / CONFIG)
    if (folder / _GENERATION_CONFIG).exists():
        served |= _listed_in(folder / _GENERATION_CONFIG)
    configured = served | _as_set(getattr(config, "eos_token_id", None), folder / CONFIG)

    tokenizer = _load_tokenizer(folder)
    if tokenizer is not None:
        if tokenizer.eos_token_id in range(config.vocab_size):
            served |= {tokenizer.eos_token_id}
        # The config class's default is a guess, which is wrong where that id is a piece of text.
        added_tokens = tokenizer.added_tokens_decoder
        special_ids = {token_id for token_id, token in added_tokens.items() if token.special}
        served |= configured & special_ids
    return EosTokens(served, configured)


def _listed_in(path: Path) -> frozenset[int]:
    return _as_set(read_json(path).get("eos_token_id"), path)


def _as_set(setting: Any, path: Path) -> frozenset[int]:
    """Read an `eos_token_id`, which may be one id, a list of them, or None."""
    token_ids = setting if isinstance(setting, list) else [setting]
    if not all(token_id is None or type(token_id) is int for token_id in token_ids):
        raise ConfigError(f"{path}: eos_token_id must be a token id or a list of them")
    return frozenset(token_id for token_id in token_ids if token_id is not None)


def _load_tokenizer(folder: Path) -> Any:
    """Load the tokenizer, or return None where transformers would make up an empty one."""
    from transformers import AutoTokenizer

    if not any(os.path.lexists(folder / name) for name in _VOCABULARY_FILES):
        return None
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
    except Exception as error:  # transformers and tokenizers raise many kinds for a bad file
        for path in (folder / CONFIG, *sorted(folder.glob("*token*.json"))):
            _require_plain_json(path)
        reason = str(error).strip().partition("\n")[0]
        raise ConfigError(f"cannot read the tokenizer in {folder}: {reason}") from error


def _require_plain_json(path: Path) -> None:
    """Refuse a file that transformers cannot parse. Its own errors omit the file or the cause."""
    read_json(path)
    if path.read_bytes().startswith(_BYTE_ORDER_MARKS):
        raise ConfigError(
            f"{path} starts with a byte order mark, which transformers cannot read; "
            "save it as UTF-8 without one"
        )
