"""Reads a trainer's folder into a validated adapter, or refuses it with the reason."""

import hashlib
import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lora_serve.adapters.canonical import Adapter, count_parameters
from lora_serve.adapters.convert.adapter import check_fit, convert
from lora_serve.adapters.convert.classifier import as_classifier
from lora_serve.adapters.convert.summing import features
from lora_serve.adapters.peft.config import LoraSettings, parse_settings
from lora_serve.adapters.peft.keys import MEDUSA, SCORE
from lora_serve.adapters.peft.naming import DecoderModules, Naming, Skipped, select_decoder
from lora_serve.adapters.peft.resolve import resolve_lora
from lora_serve.adapters.peft.tokenizer import OwnTokenizer, own_tokenizer, read_tokenizer_files
from lora_serve.adapters.pitfalls import find_pitfalls
from lora_serve.adapters.storage.files import (
    GENERATION_CONFIG,
    LORA_CONFIG,
    MODEL_CONFIG,
    AdapterFiles,
    list_folder,
    no_weights_error,
    read_consistently,
)
from lora_serve.adapters.storage.stored_adapter import StoredAdapter
from lora_serve.adapters.storage.tensors import RawTensor
from lora_serve.adapters.storage.weight_files import read_weights
from lora_serve.adapters.training_base import find_training_scheme
from lora_serve.checkpoint.weights import Weights
from lora_serve.errors import AdapterError
from lora_serve.identity import AdapterInfo, Digest

_MAX_SUBFOLDERS_SEARCHED = 1000


@dataclass(frozen=True, slots=True)
class ValidatedAdapter:
    """An adapter that can be served, in each of its forms."""

    info: AdapterInfo
    adapter: Adapter
    stored: StoredAdapter
    stored_bytes: bytearray
    """The store's file, which the digest is taken of. Most tensors of `adapter` are views of it."""
    tokenizer_archive: bytes | None
    naming: Naming
    skipped: Skipped
    warnings: tuple[str, ...] = ()
    """What its author probably did not intend, though it is served as PEFT would run it."""


@dataclass(frozen=True, slots=True)
class _FolderContents:
    """All that is taken from the folder."""

    stored: StoredAdapter
    stored_bytes: bytearray
    tokenizer: OwnTokenizer | None
    eos_token_ids: set[int]
    model_config: dict[str, Any]
    trained_on: str | None
    naming: Naming
    skipped: Skipped


def read_adapter(
    folder: Path, base: Weights, base_folder: Path, ignored_settings: Collection[str] = ()
) -> ValidatedAdapter:
    """Read and check an adapter. `ignored_settings` are unknown config keys that do no harm."""
    contents = read_consistently(
        folder, lambda files: _read_files(files, base, base_folder, ignored_settings)
    )
    stored = contents.stored
    tokenizer = contents.tokenizer
    adapter = convert(stored, base)

    beyond_base = contents.eos_token_ids - base.spec.eos_token_ids
    eos_token_ids = tuple(sorted(beyond_base.union(stored.eos_token_ids)))
    _check_vocabulary(adapter.vocab_size, eos_token_ids, tokenizer)

    unsummable_features = features(stored, adapter, base)
    info = AdapterInfo(
        digest=Digest(hashlib.sha256(contents.stored_bytes).hexdigest()),
        num_parameters=count_parameters(adapter),
        vocab_size=adapter.vocab_size,
        has_tokenizer=tokenizer is not None,
        eos_token_ids=eos_token_ids,
        unsummable=unsummable_features[0] if unsummable_features else None,
        classifier=stored.classifier,
        trained_on=contents.trained_on,
    )
    return ValidatedAdapter(
        info=info,
        adapter=adapter,
        stored=stored,
        stored_bytes=contents.stored_bytes,
        tokenizer_archive=tokenizer.archive if tokenizer else None,
        naming=contents.naming,
        skipped=contents.skipped,
        warnings=tuple(find_pitfalls(adapter, contents.model_config, base.spec)),
    )


def _read_files(
    files: AdapterFiles, base: Weights, base_folder: Path, ignored_settings: Collection[str]
) -> _FolderContents:
    """Check all that the small files and the headers can show, and only then read the tensors."""
    files.check_links()
    files.check_sizes(files.text_names)
    settings = _read_settings(files, ignored_settings)
    decoder = select_decoder(_open_tensors(files), base.spec)
    stored = _resolve(decoder, settings, files.is_medusa(), base)
    check_fit(stored, base.spec)
    model_config = files.read_json(MODEL_CONFIG)
    if SCORE in stored.modules:
        _check_classifier(settings, files)
        stored = as_classifier(stored, model_config, base.spec)

    tokenizer = own_tokenizer(read_tokenizer_files(files, base_folder), base_folder)
    eos_token_ids = _eos_token_ids(files.read_json(GENERATION_CONFIG), tokenizer)
    stored = replace(
        stored,
        eos_token_ids=tuple(sorted(eos_token_ids - base.spec.configured_eos_token_ids)),
        tokenizer=tokenizer.behaviour.signature if tokenizer else None,
    )
    stored_bytes, stored = stored.serialise()
    return _FolderContents(
        stored=stored,
        stored_bytes=stored_bytes,
        tokenizer=tokenizer,
        eos_token_ids=eos_token_ids,
        model_config=model_config,
        trained_on=find_training_scheme(files.read_json(LORA_CONFIG), model_config),
        naming=decoder.naming,
        skipped=decoder.skipped,
    )


def _read_settings(files: AdapterFiles, ignored_settings: Collection[str]) -> LoraSettings | None:
    """Read the LoRA's config. Only a folder of Medusa heads may lack one."""
    if LORA_CONFIG in files:
        return parse_settings(files.read_json(LORA_CONFIG), ignored_settings)
    if not files.is_medusa():
        raise AdapterError(_explain_missing_config(files))
    return None


def _resolve(
    decoder: DecoderModules, settings: LoraSettings | None, is_medusa: bool, base: Weights
) -> StoredAdapter:
    """Match the configs with the tensors, which may be a LoRA's, Medusa heads, or both."""
    modules = decoder.modules
    lora_paths = [path for path in modules if not path.startswith(MEDUSA)]
    if is_medusa and len(lora_paths) == len(modules):
        raise AdapterError(f"{MODEL_CONFIG} has medusa_num_heads, but there are no Medusa tensors")
    if settings and not lora_paths:
        raise _no_effect(decoder.skipped, f"there is an {LORA_CONFIG}, but no LoRA tensors")
    if lora_paths and not settings:
        raise AdapterError(
            f"{lora_paths[0]} is no Medusa tensor, and there is no {LORA_CONFIG}; "
            "is it a full model?"
        )

    stored = StoredAdapter(modules, scales={})
    if settings:
        stored = resolve_lora(modules, decoder.naming, settings, base)
    if not stored.modules:
        raise _no_effect(decoder.skipped, "it holds no tensor that changes the base model")
    return stored


def _check_classifier(settings: LoraSettings | None, files: AdapterFiles) -> None:
    """Refuse an adapter that has a `score` for another purpose than to classify sequences."""
    if settings and settings.task_type == "TOKEN_CLS":
        raise AdapterError("task_type is TOKEN_CLS, and only whole sequences are classified")
    if files.is_medusa():
        raise AdapterError(f"it has both {SCORE} and Medusa heads, and no model runs both")


def _no_effect(skipped: Skipped, otherwise: str) -> AdapterError:
    """Make the refusal of an adapter that would give the base model's output."""
    if skipped.num_in_tower:
        return AdapterError(
            "it adapts only the vision or audio tower, and only text is served, so it would give "
            "the base model's output"
        )
    if skipped.num_unused:
        return AdapterError(
            "it adapts only the keys and values of layers that share another's, which never run, "
            "so it would give the base model's output"
        )
    return AdapterError(otherwise)


def _open_tensors(files: AdapterFiles) -> dict[str, RawTensor]:
    """List the tensors of all the weight files."""
    names = files.weight_names()
    if not names:
        raise no_weights_error(list_folder(files.folder))
    files.check_sizes(names)
    tensors: dict[str, RawTensor] = {}
    for name in names:
        for key, raw in read_weights(files, name).items():
            if tensors.setdefault(key, raw) != raw:
                raise AdapterError(f"{key} is saved in two files, with different values")
    return tensors


def _explain_missing_config(files: AdapterFiles) -> str:
    """Say what a folder without an adapter's config probably is."""
    if "model_type" in files.read_json(MODEL_CONFIG):
        return "this is a full model, not an adapter; serve it as the base model"
    names = list_folder(files.folder)
    if any(name.startswith("adapter_") and name.endswith(".pt") for name in names):
        return "this is torchtune's own format; use the folder that it saves for PEFT"
    for name in reversed(names[:_MAX_SUBFOLDERS_SEARCHED]):
        if os.path.isfile(files.folder / name / LORA_CONFIG):
            return f"there is no {LORA_CONFIG} here, but its subfolder {name!r} has one"
    return f"there is no {LORA_CONFIG}, nor a {MODEL_CONFIG} with medusa_num_heads"


def _eos_token_ids(generation_config: dict[str, Any], tokenizer: OwnTokenizer | None) -> set[int]:
    """Gather the EOS tokens of the adapter's generation config and of its own tokenizer."""
    setting = generation_config.get("eos_token_id")
    listed = setting if isinstance(setting, list) else [setting]
    token_ids = [token_id for token_id in listed if token_id is not None]
    if not all(type(token_id) is int and token_id >= 0 for token_id in token_ids):
        raise AdapterError(
            f"{GENERATION_CONFIG}: eos_token_id must be a token id or a list of them"
        )
    if tokenizer and tokenizer.eos_token_id is not None:
        token_ids.append(tokenizer.eos_token_id)
    return set(token_ids)


def _check_vocabulary(
    vocab_size: int, eos_token_ids: tuple[int, ...], tokenizer: OwnTokenizer | None
) -> None:
    """Refuse an adapter that has no embedding for a token which every chat would meet.

    Any other token without one, such as an added padding token, is harmless.
    """
    largest_in_prompts = tokenizer.behaviour.min_vocab_size - 1 if tokenizer else 0
    largest = max([largest_in_prompts, *eos_token_ids])
    if largest >= vocab_size:
        raise AdapterError(
            f"its start or end tokens or its chat template use token {largest}, but it has "
            f"embeddings for {vocab_size} tokens; save it with save_embedding_layers=True"
        )
