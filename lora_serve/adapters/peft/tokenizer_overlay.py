"""Lays an adapter's tokenizer files over the base model's, so that the adapter's choices win."""

import json
from collections.abc import Mapping
from typing import Any

from lora_serve.adapters.storage.files import (
    MODEL_CONFIG,
    TEMPLATE,
    VOCABULARY_FILES,
    is_named_template,
    parse_json,
)
from lora_serve.errors import AdapterError

FileContents = Mapping[str, bytes]
"""Each file's bytes, by name."""

ADDED_TOKENS = "added_tokens.json"
_CONFIG = "tokenizer_config.json"
_SPECIAL_TOKENS = "special_tokens_map.json"
# Settings that would make transformers import code, or read a file outside the folder.
_POINTERS = ("auto_map", "init_inputs", "vocab", "merges", "name_or_path", "custom_tokenizer")
# Settings that change how text is split. A whole tokenizer that leaves one out means its default.
_SPLITTING = (
    "add_bos_token",
    "add_eos_token",
    "add_prefix_space",
    "legacy",
    "split_special_tokens",
    "added_tokens_decoder",
)
# The old name and the new one of one list. transformers ignores the old where both are set.
_EXTRA_TOKENS = ("additional_special_tokens", "extra_special_tokens")


def overlay(own: FileContents, base: FileContents) -> dict[str, bytes]:
    """Make a whole tokenizer folder from the adapter's files and the base model's.

    Whatever of the base's transformers would prefer to the adapter's is left out.
    """
    for name, data in own.items():
        if name.endswith(".jinja") and not data.strip():
            raise AdapterError(f"{name} is empty; remove it to use the base model's template")
    own_config = parse_json(_CONFIG, own.get(_CONFIG, b"{}"))
    if not own_config.get("chat_template"):
        own_config.pop("chat_template", None)
    config = _inherited_config(own, own_config, base) | own_config
    files = _inherited_files(own, own_config, base) | dict(own)
    if TEMPLATE not in files and any(map(is_named_template, files)):
        # Any template in a file makes transformers ignore the config's, the default included.
        default = config.get("chat_template")
        if isinstance(default, str):
            files[TEMPLATE] = default.encode(errors="replace")
    files[_CONFIG] = _without_pointers(config)
    for name in files.keys() & {_SPECIAL_TOKENS, MODEL_CONFIG}:
        files[name] = _without_pointers(parse_json(name, files[name]))
    return {name: _without_bom(data) for name, data in files.items()}


def _without_bom(data: bytes) -> bytes:
    """Drop the byte order mark that some editors write. Bytes that are not UTF-8 are kept."""
    return data.decode("utf-8-sig", "surrogateescape").encode("utf-8", "surrogateescape")


def _inherited_config(
    own: FileContents, own_config: dict[str, Any], base: FileContents
) -> dict[str, Any]:
    """Return the settings of the base's tokenizer config that still apply."""
    config = parse_json(_CONFIG, base.get(_CONFIG, b"{}"))
    is_whole = _CONFIG in own and any(name in own for name in VOCABULARY_FILES)
    dropped = set(_SPLITTING if is_whole else ())
    if is_whole or own_config.keys() & _EXTRA_TOKENS:
        dropped.update(key for key in _EXTRA_TOKENS if isinstance(config.get(key), list))
    if own.keys() & {"tokenizer.json", ADDED_TOKENS, _SPECIAL_TOKENS}:
        dropped.add("added_tokens_decoder")
    return {key: value for key, value in config.items() if key not in dropped}


def _inherited_files(
    own: FileContents, own_config: dict[str, Any], base: FileContents
) -> dict[str, bytes]:
    """Return the base's files that still apply."""
    dropped: set[str] = set()
    if any(name in own and own[name] != base.get(name) for name in VOCABULARY_FILES):
        dropped |= {*VOCABULARY_FILES, ADDED_TOKENS}
    if "eos_token" in own_config:
        dropped.add(_SPECIAL_TOKENS)
    if "chat_template" in own_config:
        dropped.add(TEMPLATE)
    if _has_another_default_template(own, own_config, base):
        dropped.update(filter(is_named_template, base))
    files = {name: data for name, data in base.items() if name not in dropped}
    if _SPECIAL_TOKENS in files and own_config:
        special = parse_json(_SPECIAL_TOKENS, files[_SPECIAL_TOKENS])
        kept = {name: token for name, token in special.items() if name not in own_config}
        files[_SPECIAL_TOKENS] = json.dumps(kept).encode()
    return files


def _has_another_default_template(
    own: FileContents, own_config: dict[str, Any], base: FileContents
) -> bool:
    """Tell whether the adapter replaces the base's default chat template.

    The base's named templates go with its default. Beside another, they would mix two formats.
    """
    if TEMPLATE in own:
        return own[TEMPLATE] != base.get(TEMPLATE)
    if "chat_template" in own_config:
        return own_config["chat_template"] != base.get(TEMPLATE, b"").decode(errors="replace")
    return False


def _without_pointers(settings: dict[str, Any]) -> bytes:
    """Serialise a config, less the settings that point at code or at other files."""
    safe = {
        name: value
        for name, value in settings.items()
        if name not in _POINTERS and not name.endswith(("_file", "_files"))
    }
    return json.dumps(safe, sort_keys=True).encode()
