"""Tells when an adapter was trained on a quantised base that is not the served one.

Such an adapter is served all the same, under the same digest. But it has learnt to make up for that
base's rounding, so on other weights it gives other text than it did in training.
"""

import re
from contextlib import suppress
from typing import Any, NamedTuple

from lora_serve.checkpoint.quantization.config import read_quantization
from lora_serve.errors import ConfigError

_DYNAMIC_NF4 = "unsloth-nf4"
# How publishers mark a repository's name. The first match counts.
_MARKS = {
    r"unsloth-bnb-4bit": _DYNAMIC_NF4,
    r"bnb.*fp4|fp4.*bnb": "fp4",
    r"nf4|bnb-?4bit|4bit-bnb": "nf4",
    r"bnb-?8bit|8bit-bnb": "bnb-int8",
    r"awq": "awq",
    r"gptq-(int4|4bit|w4a16)": "gptq-int4",
    r"gptq-(int8|8bit|w8a16)": "gptq-int8",
    r"gptq": "gptq",
    r"w4a16": "w4a16",
    r"w8a16": "w8a16",
    r"w8a8": "w8a8",
    r"fp8": "fp8",
}
# What a name says, with what the config of a checkpoint of that name would.
_REFINED = ((_DYNAMIC_NF4, "nf4"), ("gptq", "gptq-int4"), ("gptq", "gptq-int8"))
_MAX_NAME_LENGTH = 512


class ServedBase(NamedTuple):
    """What shows how the served base is quantised."""

    model: str
    """The folder or repository, as it was given."""
    checkpoint_scheme: str | None
    flag: str | None
    """`--quantization`"""


def find_training_scheme(lora_config: dict[str, Any], model_config: dict[str, Any]) -> str | None:
    """Name how the trainer's base was quantised, as `QuantizationSpec.scheme` would, if it shows.

    `model_config` is the config.json beside the adapter, where Axolotl saves the loaded model's.
    """
    with suppress(ConfigError):  # A format that is not served may still show in the name.
        if quantization := read_quantization(model_config):
            return quantization.scheme
    return _scheme_in_name(str(lora_config.get("base_model_name_or_path")))


def describe_mismatch(trained: str | None, served: ServedBase) -> str | None:
    """Say that the served base is not quantised as the trainer's was, and what would be."""
    scheme = served.checkpoint_scheme or served.flag
    if trained is None or trained == scheme or (trained, served.checkpoint_scheme) in _REFINED:
        return None
    # Names mislead: many a repository called AWQ or GPTQ holds compressed-tensors.
    if not served.flag and trained == _scheme_in_name(served.model.partition("@")[0]):
        return None
    if trained == "nf4":
        advice = "serve that checkpoint, or the original model with --quantization nf4"
    elif trained == _DYNAMIC_NF4:
        advice = "serve that checkpoint; --quantization nf4 also rounds the modules that it spares"
    else:
        advice = "serve that checkpoint, without --quantization"
    return (
        f"it was trained on a quantised base ({trained}), and the served one is "
        f"{scheme or 'not quantised'}, so its replies may differ from those in training; {advice}"
    )


def _scheme_in_name(model: str) -> str | None:
    """Read the mark in a repository's name, or in the last part of a path."""
    # A path into the Hub's cache goes on after the repository's name.
    path = model[-_MAX_NAME_LENGTH:].partition("/snapshots/")[0].rstrip("/\\")
    name = re.sub(r"[_.]", "-", re.split(r"[/\\]", path)[-1].lower())
    marked = (scheme for mark, scheme in _MARKS.items() if re.search(rf"\b({mark})\b", name))
    return next(marked, None)
