"""What each tensor is, under any of the names that trainers give it."""

import re
from collections.abc import Mapping
from enum import StrEnum
from functools import lru_cache

from lora_serve.adapters.storage.tensors import DTYPES, Raw
from lora_serve.errors import AdapterError


class Part(StrEnum):
    A = "lora_A"
    B = "lora_B"
    LORA_BIAS = "lora_bias"
    MAGNITUDE = "lora_magnitude_vector"
    TOKENS = "trainable_tokens"
    WEIGHT = "weight"
    """The adapter's own copy of the module's weight."""
    BASE_WEIGHT = "base_weight"
    """A copy that PEFT loads into the base model, so that a module tied to this one gets it too."""
    BIAS = "bias"


ModuleTensors = dict[str, Raw]
"""One module's tensors, by `Part`."""

MEDUSA = "medusa_head"
"""The path that Medusa's modules are under."""

_MAX_KEY_LENGTH = 512
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_PREFIX = re.compile(r"^(module\.)*(base_model\.model\.)*")
# Training aids, and the bias that a module of `modules_to_save` had before it was replaced.
_UNUSED = re.compile(r"\.(lora_velora_embed|lora_monteclora_sampler|original_module\.bias)\b")
_NAME = r"(\.(?!weight$|bias$)[^.]+)?"  # the adapter's name within PEFT, most often "default"
_ENDINGS = {
    Part.A: rf"lora_A{_NAME}\.weight|lora_embedding_A{_NAME}",
    Part.B: rf"lora_B{_NAME}\.weight|lora_embedding_B{_NAME}",
    Part.LORA_BIAS: rf"lora_B{_NAME}\.bias",
    Part.MAGNITUDE: rf"lora_magnitude_vector{_NAME}(\.weight)?",
    Part.TOKENS: rf"token_adapter\.trainable_tokens_delta{_NAME}",
    Part.BASE_WEIGHT: r"((token_adapter\.)?base_layer|original_module)\.weight",
    Part.WEIGHT: rf"(modules_to_save{_NAME}\.)?weight",
    Part.BIAS: rf"(base_layer\.|modules_to_save{_NAME}\.)?bias",
}
_KEY = re.compile(
    r"(?P<path>.+?)\.(" + "|".join(f"(?P<{p.name}>{e})" for p, e in _ENDINGS.items()) + ")"
)


def group_by_module(tensors: Mapping[str, Raw]) -> dict[str, ModuleTensors]:
    modules: dict[str, ModuleTensors] = {}
    for key in sorted(tensors):
        if not (parsed := _parse(key)):
            continue
        (path, part), raw = parsed, tensors[key]
        if raw.dtype not in DTYPES:
            raise AdapterError(f"{key} is {raw.dtype}; save it as float32, bfloat16 or float16")
        if not raw.data:
            raise AdapterError(
                f"{key} has size 0; gather the DeepSpeed or FSDP shards before saving"
            )
        if modules.setdefault(path, {}).setdefault(part, raw) != raw:
            raise AdapterError(f"{path}.{part} is saved twice, with different values")
    return modules


def is_as_peft_saves_it(key: str) -> bool:
    """Whether the key has PEFT's prefix once, and no wrapper's name."""
    prefix = _PREFIX.match(key)
    return prefix is not None and prefix[0] == "base_model.model." and not _WRAPPERS.search(key)


@lru_cache(maxsize=1 << 16)  # adapters of one model share their keys
def _parse(key: str) -> tuple[str, Part] | None:
    """The module's path and the part, or None for a tensor that inference never reads."""
    if len(key) > _MAX_KEY_LENGTH or not (key.isascii() and key.isprintable()):
        raise AdapterError(f"{key[:80]!a} is not the name of a tensor")
    if _UNUSED.search(key):
        return None
    if key.endswith((".lora_a", ".lora_b", ".lora_a.weight", ".lora_b.weight")):
        raise AdapterError(f"{key} is mlx-lm's or torchtune's own format; convert it to PEFT's")
    found = _KEY.fullmatch(_PREFIX.sub("", _WRAPPERS.sub("", key)))
    if not found:
        raise AdapterError(f"{key} is no kind of tensor that can be served")
    path = f"{MEDUSA}.{found['path']}" if found["path"][0].isdigit() else found["path"]
    return path, next(part for part in Part if found[part.name])
