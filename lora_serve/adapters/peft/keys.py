"""What each tensor is, under any of the names that trainers give it."""

import re
from collections.abc import Mapping
from enum import StrEnum
from functools import lru_cache

from lora_serve.adapters.storage.tensors import DTYPES, RawTensor
from lora_serve.errors import AdapterError


class TensorKind(StrEnum):
    """What one of a module's tensors is. The values are hashed into digests, so they stay."""

    A = "lora_A"
    B = "lora_B"
    LORA_BIAS = "lora_bias"
    MAGNITUDE = "lora_magnitude_vector"
    TOKENS = "trainable_tokens"
    WEIGHT = "weight"
    """The adapter's own copy of the module's weight."""
    BASE_WEIGHT = "base_weight"
    """A copy that PEFT loads into the base model, so that a tied module gets it too."""
    BIAS = "bias"


FACTORS = frozenset((TensorKind.A, TensorKind.B))
COPIES = frozenset((TensorKind.WEIGHT, TensorKind.BASE_WEIGHT))

ModuleTensors = dict[str, RawTensor]
"""One module's tensors, by `TensorKind`."""

MEDUSA = "medusa_head"
"""The path that Medusa's modules are under."""
SCORE = "score"
"""The path of a classifier's head, in every family."""

_MAX_KEY_LENGTH = 512
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_PREFIX = re.compile(r"^(module\.)*(base_model\.model\.)*")
# Training aids, and the bias that a module of `modules_to_save` had before it was replaced.
_UNUSED = re.compile(r"\.(lora_velora_embed|lora_monteclora_sampler|original_module\.bias)\b")
_NAME = r"(\.(?!weight$|bias$)[^.]+)?"  # the adapter's name within PEFT, most often "default"
_ENDINGS = {
    TensorKind.A: rf"lora_A{_NAME}\.weight|lora_embedding_A{_NAME}",
    TensorKind.B: rf"lora_B{_NAME}\.weight|lora_embedding_B{_NAME}",
    TensorKind.LORA_BIAS: rf"lora_B{_NAME}\.bias",
    TensorKind.MAGNITUDE: rf"lora_magnitude_vector{_NAME}(\.weight)?",
    TensorKind.TOKENS: rf"token_adapter\.trainable_tokens_delta{_NAME}",
    TensorKind.BASE_WEIGHT: r"((token_adapter\.)?base_layer|original_module)\.weight",
    TensorKind.WEIGHT: rf"(modules_to_save{_NAME}\.)?weight",
    TensorKind.BIAS: rf"(base_layer\.|modules_to_save{_NAME}\.)?bias",
}
_ANY_ENDING = "|".join(f"(?P<{kind.name}>{ending})" for kind, ending in _ENDINGS.items())
_KEY = re.compile(rf"(?P<path>.+?)\.({_ANY_ENDING})")


def group_by_module(tensors: Mapping[str, RawTensor]) -> dict[str, ModuleTensors]:
    """Sort a file's tensors by module and kind. Refuse any that has no meaning or no values."""
    modules: dict[str, ModuleTensors] = {}
    for key in sorted(tensors):
        parsed = _parse_key(key)
        if parsed is None:
            continue
        path, kind = parsed
        raw = tensors[key]
        if raw.dtype not in DTYPES:
            raise AdapterError(f"{key} is {raw.dtype}; save it as float32, bfloat16 or float16")
        if not raw.data:
            raise AdapterError(
                f"{key} has size 0; gather the DeepSpeed or FSDP shards before saving"
            )
        module_tensors = modules.setdefault(path, {})
        if module_tensors.setdefault(kind, raw) != raw:
            raise AdapterError(f"{path}.{kind} is saved twice, with different values")
    return modules


def is_as_peft_saves_it(key: str) -> bool:
    """Tell whether the key has PEFT's prefix once, and no wrapper's name."""
    prefix = _PREFIX.match(key)
    return prefix is not None and prefix[0] == "base_model.model." and not _WRAPPERS.search(key)


def bare_key(key: str) -> str:
    """Return the key without PEFT's prefix, and without the names of training wrappers."""
    return _PREFIX.sub("", _WRAPPERS.sub("", key))


@lru_cache(maxsize=1 << 16)  # adapters of one model share their keys
def _parse_key(key: str) -> tuple[str, TensorKind] | None:
    """Return the module's path and the tensor's kind, or None if inference never reads it."""
    if len(key) > _MAX_KEY_LENGTH or not (key.isascii() and key.isprintable()):
        raise AdapterError(f"{key[:80]!a} is not the name of a tensor")
    if _UNUSED.search(key):
        return None
    if key.endswith((".lora_a", ".lora_b", ".lora_a.weight", ".lora_b.weight")):
        raise AdapterError(f"{key} is mlx-lm's or torchtune's own format; convert it to PEFT's")
    match = _KEY.fullmatch(bare_key(key))
    if not match:
        raise AdapterError(f"{key} is no kind of tensor that can be served")
    path = match["path"]
    if path[0].isdigit():  # a file of Medusa heads alone numbers them from its root
        path = f"{MEDUSA}.{path}"
    return path, next(kind for kind in TensorKind if match[kind.name])
