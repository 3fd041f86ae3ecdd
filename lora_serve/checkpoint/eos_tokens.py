"""The tokens that end a base model's replies."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from lora_serve.checkpoint.files import CONFIG, read_json
from lora_serve.errors import ConfigError

_GENERATION_CONFIG = "generation_config.json"
_VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "tekken.json",
    "tiktoken.model",
)


class EosTokens(NamedTuple):
    served: frozenset[int]
    configured: frozenset[int]
    """By the two configs alone, with the default that the family's config class fills in."""


def read_eos_tokens(folder: Path, config: Any) -> EosTokens:
    """Those of both configs, and the tokenizer's, since a fine-tune often updates only one of the three."""
    served = _listed_in(folder / CONFIG)
    if (folder / _GENERATION_CONFIG).exists():
        served |= _listed_in(folder / _GENERATION_CONFIG)
    configured = served | _as_set(config.eos_token_id, folder / CONFIG)
    if (tokenizer := _load_tokenizer(folder)) is not None:
        if tokenizer.eos_token_id in range(config.vocab_size):
            served |= {tokenizer.eos_token_id}
        # The class's default is a guess, which is wrong where that id is a piece of text.
        special = {
            token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special
        }
        served |= configured & special
    return EosTokens(served, configured)


def _listed_in(path: Path) -> frozenset[int]:
    return _as_set(read_json(path).get("eos_token_id"), path)


def _as_set(listed: Any, path: Path) -> frozenset[int]:
    tokens = listed if isinstance(listed, list) else [listed]
    if not all(token is None or type(token) is int for token in tokens):
        raise ConfigError(f"{path}: eos_token_id must be a token id or a list of them")
    return frozenset(token for token in tokens if token is not None)


def _load_tokenizer(folder: Path) -> Any:
    """None without a vocabulary, where transformers would make up an empty one."""
    from transformers import AutoTokenizer

    if not any(os.path.lexists(folder / name) for name in _VOCABULARY_FILES):
        return None
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
    except Exception as error:  # transformers and tokenizers raise many kinds for a bad file
        for path in sorted(folder.glob("*token*.json")):
            read_json(path)  # its error names the file, which theirs does not
        reason = str(error).strip().partition("\n")[0]
        raise ConfigError(f"cannot read the tokenizer in {folder}: {reason}") from error
