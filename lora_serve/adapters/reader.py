"""From a folder to a validated adapter."""

import hashlib
import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from lora_serve.adapters.canonical import Adapter
from lora_serve.adapters.convert.adapter import check_fit, convert, count_parameters, features
from lora_serve.adapters.peft import resolve as lora
from lora_serve.adapters.peft.config import parse_settings
from lora_serve.adapters.peft.keys import MEDUSA, ModuleTensors, group_by_module
from lora_serve.adapters.peft.tokenizer import OwnTokenizer, own_tokenizer
from lora_serve.adapters.pitfalls import find_pitfalls
from lora_serve.adapters.storage.files import (
    GENERATION_CONFIG,
    LORA_CONFIG,
    MODEL_CONFIG,
    Files,
    is_tokenizer_file,
    list_folder,
    no_weights_error,
    read_whole,
)
from lora_serve.adapters.storage.stored_adapter import StoredAdapter
from lora_serve.adapters.storage.tensors import Raw
from lora_serve.adapters.storage.weight_files import read_weights
from lora_serve.checkpoint.weights import Weights
from lora_serve.errors import AdapterError
from lora_serve.identity import AdapterInfo, Digest


@dataclass(frozen=True, slots=True)
class Validated:
    info: AdapterInfo
    adapter: Adapter
    source: StoredAdapter
    packed: bytearray
    """The source's bytes, which the digest is taken of. Most tensors of `adapter` are views of them."""
    tokenizer_archive: bytes | None
    warnings: tuple[str, ...] = ()
    """What its author probably did not intend, though it is served as PEFT would run it."""


@dataclass(frozen=True, slots=True)
class _Contents:
    """All that is taken from the folder."""

    source: StoredAdapter
    packed: bytearray
    tokenizer: OwnTokenizer | None
    end_tokens: set[int]
    model_config: dict[str, Any]


def read_adapter(
    folder: Path, base: Weights, base_folder: Path, ignored_settings: Collection[str] = ()
) -> Validated:
    """Read and check an adapter. `ignored_settings` are unknown keys of its config that do no harm."""
    read = partial(
        _read_files, base=base, base_folder=base_folder, ignored_settings=ignored_settings
    )
    contents = read_whole(folder, read)
    source, tokenizer = contents.source, contents.tokenizer
    adapter = convert(source, base)
    end_tokens = tuple(
        sorted({*source.eos_token_ids, *(contents.end_tokens - base.spec.eos_token_ids)})
    )
    _check_vocabulary(adapter.vocab_size, end_tokens, tokenizer)
    info = AdapterInfo(
        digest=Digest(hashlib.sha256(contents.packed).hexdigest()),
        num_parameters=count_parameters(adapter),
        vocab_size=adapter.vocab_size,
        has_tokenizer=tokenizer is not None,
        eos_token_ids=end_tokens,
        unsummable=next(iter(features(source, adapter, base)), None),
    )
    warnings = tuple(find_pitfalls(adapter, contents.model_config, base.spec.layers[0].mixer.rope))
    return Validated(
        info, adapter, source, contents.packed, tokenizer.archive if tokenizer else None, warnings
    )


def _read_files(
    files: Files, base: Weights, base_folder: Path, ignored_settings: Collection[str]
) -> _Contents:
    """Check all that the small files and the headers can show, and only then read the tensors."""
    files.check_links()
    files.check_sizes(files.texts)
    source = _resolve(files, base, ignored_settings)
    check_fit(source, base.spec)
    tokenizer_files = {name: files.read(name) for name in files.texts if is_tokenizer_file(name)}
    tokenizer = own_tokenizer(tokenizer_files, base_folder)
    end_tokens = _end_tokens(files.json(GENERATION_CONFIG), tokenizer)
    source = replace(
        source,
        eos_token_ids=tuple(sorted(end_tokens - base.spec.configured_eos_token_ids)),
        tokenizer=tokenizer.behaviour.signature if tokenizer else None,
    )
    packed, source = source.pack()
    return _Contents(source, packed, tokenizer, end_tokens, files.json(MODEL_CONFIG))


def _resolve(files: Files, base: Weights, ignored_settings: Collection[str]) -> StoredAdapter:
    settings = (
        parse_settings(files.json(LORA_CONFIG), ignored_settings) if LORA_CONFIG in files else None
    )
    is_medusa = files.is_medusa()
    if not settings and not is_medusa:
        raise AdapterError(_what_it_is(files))
    modules = _open_modules(files)
    others = [path for path in modules if not path.startswith(MEDUSA)]
    if is_medusa and len(others) == len(modules):
        raise AdapterError(f"{MODEL_CONFIG} has medusa_num_heads, but there are no Medusa tensors")
    if settings and not others:
        raise AdapterError(f"there is an {LORA_CONFIG}, but no LoRA tensors")
    if others and not settings:
        raise AdapterError(
            f"{others[0]} is no Medusa tensor, and there is no {LORA_CONFIG}; is it a full model?"
        )
    source = lora.resolve(modules, settings, base) if settings else StoredAdapter(modules, {})
    if not source.modules:
        raise AdapterError("it holds no tensor that changes the base model")
    return source


def _open_modules(files: Files) -> dict[str, ModuleTensors]:
    names = files.weights()
    if not names:
        raise no_weights_error(list_folder(files.folder))
    files.check_sizes(names)
    tensors: dict[str, Raw] = {}
    for name in names:
        for key, raw in read_weights(files, name).items():
            if tensors.setdefault(key, raw) != raw:
                raise AdapterError(f"{key} is saved in two files, with different values")
    return group_by_module(tensors)


def _what_it_is(files: Files) -> str:
    if "model_type" in files.json(MODEL_CONFIG):
        return "this is a full model, not an adapter; serve it as the base model"
    names = list_folder(files.folder)
    if any(name.startswith("adapter_") and name.endswith(".pt") for name in names):
        return "this is torchtune's own format; use the folder that it saves for PEFT"
    if inner := [
        name for name in names[:1000] if os.path.isfile(files.folder / name / LORA_CONFIG)
    ]:
        return f"there is no {LORA_CONFIG} here, but its subfolder {inner[-1]!r} has one"
    return f"there is no {LORA_CONFIG}, nor a {MODEL_CONFIG} with medusa_num_heads"


def _end_tokens(generation: dict[str, Any], tokenizer: OwnTokenizer | None) -> set[int]:
    listed = generation.get("eos_token_id")
    tokens = [
        *(listed if isinstance(listed, list) else [listed]),
        tokenizer.end_token if tokenizer else None,
    ]
    if not all(token is None or (type(token) is int and token >= 0) for token in tokens):
        raise AdapterError(
            f"{GENERATION_CONFIG}: eos_token_id must be a token id or a list of them"
        )
    return {token for token in tokens if token is not None}


def _check_vocabulary(
    size: int, end_tokens: tuple[int, ...], tokenizer: OwnTokenizer | None
) -> None:
    """A token without a row is harmless, as an added padding token is, unless every chat would meet it."""
    largest = max([*end_tokens, tokenizer.behaviour.needs - 1 if tokenizer else 0])
    if largest >= size:
        raise AdapterError(
            f"its start or end tokens or its chat template use token {largest}, but it has embeddings for "
            f"{size} tokens; save it with save_embedding_layers=True"
        )
