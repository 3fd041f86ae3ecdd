"""From a folder to a validated adapter."""

import hashlib
import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from lora_serve.adapters import lora
from lora_serve.adapters.canonical import Adapter
from lora_serve.adapters.convert import convert, count_parameters, features
from lora_serve.adapters.files import (
    GENERATION_CONFIG,
    LORA_CONFIG,
    MODEL_CONFIG,
    TOKENIZER_FILES,
    Files,
    read_whole,
)
from lora_serve.adapters.keys import MEDUSA, Parts, group_by_module
from lora_serve.adapters.settings import LoraSettings, parse_settings
from lora_serve.adapters.source import Source
from lora_serve.adapters.tensors import Raw, read_weights
from lora_serve.adapters.tokenizer import OwnTokenizer, own_tokenizer
from lora_serve.checkpoint.weights import Weights
from lora_serve.errors import AdapterError
from lora_serve.identity import AdapterInfo, Digest


@dataclass(frozen=True, slots=True)
class Validated:
    info: AdapterInfo
    adapter: Adapter
    source: Source
    packed: bytes
    """The source's bytes, which the digest is taken of."""
    tokenizer_archive: bytes | None
    warnings: tuple[str, ...] = ()
    """What its author probably did not intend, though it is served as PEFT would run it."""


@dataclass(frozen=True, slots=True)
class _Contents:
    settings: LoraSettings | None
    modules: dict[str, Parts]
    tokenizer_files: dict[str, bytes]
    generation: dict[str, Any]


def read_adapter(
    folder: Path, base: Weights, base_folder: Path, ignored_settings: Collection[str] = ()
) -> Validated:
    """Read and check an adapter. `ignored_settings` are unknown keys of its config that do no harm."""
    contents = read_whole(folder, partial(_read_files, ignored_settings=ignored_settings))
    if contents.settings:
        source = lora.resolve(contents.modules, contents.settings, base)
    elif stray := [path for path in contents.modules if not path.startswith(MEDUSA)]:
        raise AdapterError(
            f"{stray[0]} is no Medusa tensor, and there is no {LORA_CONFIG}; is it a full model?"
        )
    else:
        source = Source(contents.modules, {})
    if not source.modules:
        raise AdapterError("it holds no tensor that changes the base model")
    tokenizer = own_tokenizer(contents.tokenizer_files, base_folder)
    own_ends = _end_tokens(contents.generation, tokenizer)
    hashed_ends = own_ends - base.spec.configured_end_tokens
    end_tokens = tuple(sorted(hashed_ends | (own_ends - base.spec.end_tokens)))
    signature = tokenizer.behaviour.signature if tokenizer else None
    source = replace(source, end_tokens=tuple(sorted(hashed_ends)), tokenizer=signature)
    packed = source.to_bytes()
    adapter = convert(source, base)
    _check_vocabulary(adapter.vocab_size, end_tokens, tokenizer)
    info = AdapterInfo(
        digest=Digest(hashlib.sha256(packed).hexdigest()),
        parameters=count_parameters(adapter),
        vocab_size=adapter.vocab_size,
        has_tokenizer=tokenizer is not None,
        end_tokens=end_tokens,
        unsummable=next(iter(features(source, adapter, base)), None),
    )
    return Validated(info, adapter, source, packed, tokenizer.archive if tokenizer else None)


def _read_files(files: Files, ignored_settings: Collection[str]) -> _Contents:
    settings = parse_settings(files.json(LORA_CONFIG), ignored_settings) if LORA_CONFIG in files else None
    is_medusa = files.is_medusa()
    if not settings and not is_medusa:
        raise AdapterError(_what_it_is(files))
    if not (names := files.weights()):
        raise AdapterError("it has a config but no weights, such as adapter_model.safetensors")
    files.check_sizes(names)
    tensors: dict[str, Raw] = {}
    for name in names:
        for key, raw in read_weights(files, name).items():
            if tensors.setdefault(key, raw) != raw:
                raise AdapterError(f"{key} is saved in two files, with different values")
    modules = group_by_module(tensors)
    heads = sum(path.startswith(MEDUSA) for path in modules)
    if is_medusa and not heads:
        raise AdapterError(f"{MODEL_CONFIG} has medusa_num_heads, but there are no Medusa tensors")
    if settings and heads == len(modules):
        raise AdapterError(f"there is an {LORA_CONFIG}, but no LoRA tensors")
    tokenizer_files = {name: files.read(name) for name in TOKENIZER_FILES if name in files}
    return _Contents(settings, modules, tokenizer_files, files.json(GENERATION_CONFIG))


def _what_it_is(files: Files) -> str:
    if "model_type" in files.json(MODEL_CONFIG):
        return "this is a full model, not an adapter; serve it as the base model"
    names = sorted(os.listdir(files.folder))
    if any(name.startswith("adapter_") and name.endswith(".pt") for name in names):
        return "this is torchtune's own format; use the folder that it saves for PEFT"
    if inner := [name for name in names[:1000] if os.path.isfile(files.folder / name / LORA_CONFIG)]:
        return f"there is no {LORA_CONFIG} here, but its subfolder {inner[-1]!r} has one"
    return f"there is no {LORA_CONFIG}, nor a {MODEL_CONFIG} with medusa_num_heads"


def _end_tokens(generation: dict[str, Any], tokenizer: OwnTokenizer | None) -> set[int]:
    listed = generation.get("eos_token_id")
    tokens = [*(listed if isinstance(listed, list) else [listed]), tokenizer.end_token if tokenizer else None]
    if not all(token is None or (type(token) is int and token >= 0) for token in tokens):
        raise AdapterError(f"{GENERATION_CONFIG}: eos_token_id must be a token id or a list of them")
    return {token for token in tokens if token is not None}


def _check_vocabulary(size: int, end_tokens: tuple[int, ...], tokenizer: OwnTokenizer | None) -> None:
    """A token without a row is harmless, as an added padding token is, unless every chat would meet it."""
    largest = max([*end_tokens, tokenizer.behaviour.needs - 1 if tokenizer else 0])
    if largest >= size:
        raise AdapterError(
            f"its end tokens or chat template use token {largest}, but it has embeddings for {size} tokens; "
            "save it with save_embedding_layers=True"
        )
