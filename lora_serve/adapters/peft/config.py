"""Reads `adapter_config.json`. Each setting is used, known to be harmless, or refused by name."""

import re
from collections.abc import Collection
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError

from lora_serve.adapters import limits
from lora_serve.adapters.storage.files import LORA_CONFIG
from lora_serve.errors import AdapterError

_METADATA = (
    "peft_type",
    "peft_version",
    "base_model_name_or_path",
    "revision",
    "auto_mapping",
)
_TRAINING_ONLY = (
    "lora_dropout",
    "inference_mode",
    "runtime_config",
    "velora_config",
    "monteclora_config",
    "megatron_config",
    "megatron_core",
    "merge_weights",
    "unsloth_training_method",
)
# `init_lora_weights` decides whether these matter.
_INIT_OPTIONS = ("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config")
_SHOWN_BY_THE_TENSORS = ("fan_in_fan_out", "layers_pattern")
_HARMLESS = frozenset(_METADATA + _TRAINING_ONLY + _INIT_OPTIONS + _SHOWN_BY_THE_TENSORS)

USE_ITS_OWN_CONFIG = "use the config that was saved with these weights"
_MERGE = "merge it into the base with PEFT and serve the result as a model"
_REFUSED = {
    "layer_replication": f"it adds layers to the model; {_MERGE}",
    "kasa_config": f"KaSA changes the base weights; {_MERGE}",
    "alora_invocation_tokens": "activated LoRA acts on part of a prompt only; train a plain LoRA",
    "arrow_config": "Arrow routes between adapters; serve them singly or as a weighted sum",
    "enable_lora": "it is the fused format of PEFT 0.2; merge it into the base with that version",
}
_INITS_THAT_KEEP_THE_BASE = ("true", "false", "gaussian", "orthogonal", "eva", "mica", "nora")
_CONVERTIBLE_INITS = ("pissa", "olora", "corda", "astra", "lora_ga")

Rank = Annotated[int, Field(ge=1, le=limits.RANK)]
Alpha = Annotated[float, Field(ge=-1e9, le=1e9, allow_inf_nan=False)]


class BlockDiagonal(BaseModel):
    """The settings of BD-LoRA, in which one factor of a module is block-diagonal."""

    model_config = ConfigDict(strict=True, extra="forbid")

    target_modules_bd_a: list[str] | None = None
    target_modules_bd_b: list[str] | None = None
    nblocks: PositiveInt = 1
    match_strict: bool = True


class LoraSettings(BaseModel):
    """The fields of PEFT's `LoraConfig` that bear on the result, with PEFT's meanings."""

    model_config = ConfigDict(strict=True, extra="ignore", frozen=True)

    r: Rank = 8
    lora_alpha: Alpha
    """PEFT would assume 8, which is rarely what a writer that left it out had used."""
    use_rslora: bool = False
    rank_pattern: dict[str, Rank] = {}
    alpha_pattern: dict[str, Alpha] = {}
    use_dora: bool = False
    use_bdlora: BlockDiagonal | None = None
    use_qalora: bool = False
    """PEFT acts on it only in GPTQ's linears. Elsewhere it trains a plain LoRA."""
    qalora_group_size: int = 16
    lora_bias: bool = False
    bias: Literal["none", "lora_only", "all"] = "none"
    init_lora_weights: bool | str = True
    target_modules: str | list[str] = []
    target_parameters: list[str] = []
    exclude_modules: str | list[str] = []
    layers_to_transform: int | list[int] = []
    modules_to_save: list[str] = []
    trainable_token_indices: list[NonNegativeInt] | dict[str, list[NonNegativeInt]] = []
    ensure_weight_tying: bool = False
    peft_version: str = ""
    task_type: Any = None


def parse_settings(config: dict[str, Any], ignored: Collection[str] = ()) -> LoraSettings:
    """Check a config. `ignored` excuses only unknown keys, never a setting with a known effect."""
    config = {name: value for name, value in config.items() if value not in (None, [], {}, "")}
    _require_peft_lora(config)
    # A switch that is off is no setting, whatever its type when on.
    config = {
        name: _with_whole_numbers(value) for name, value in config.items() if value is not False
    }
    for name in config:
        if name in _REFUSED:
            raise AdapterError(f"{name} is not supported: {_REFUSED[name]}")
        if name not in _HARMLESS and name not in LoraSettings.model_fields and name not in ignored:
            raise AdapterError(
                f"{LORA_CONFIG} has the unknown setting {name[:80]!r}; if it changes no result, "
                "remove it or list it in --ignore-adapter-settings"
            )
    try:
        settings = LoraSettings.model_validate(config)
    except ValidationError as error:
        problem = error.errors()[0]
        found = "" if problem["type"] == "missing" else f", not {problem['input']!r:.80}"
        raise AdapterError(f"{LORA_CONFIG}: {problem['loc'][0]}: {problem['msg']}{found}") from None
    _check_init(settings.init_lora_weights)
    if settings.use_dora and settings.lora_bias:
        raise AdapterError("use_dora and lora_bias cannot both be set")
    return settings


def _with_whole_numbers(value: Any) -> Any:
    """Turn 8.0 into 8, in a setting or in its dict of values, since some writers spell it so."""
    if isinstance(value, dict):
        return {key: _int_if_whole(item) for key, item in value.items()}
    return _int_if_whole(value)


def _int_if_whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _require_peft_lora(config: dict[str, Any]) -> None:
    """Refuse another library's config, a model's config, or another of PEFT's methods."""
    if "lora_parameters" in config or "fine_tune_type" in config:
        raise AdapterError("this is an mlx-lm adapter; convert it to PEFT's format")
    if "model_type" in config and not config.keys() & {"peft_type", "r", "lora_alpha"}:
        raise AdapterError(
            f"{LORA_CONFIG} is a model's config.json; restore the one that PEFT saved"
        )
    kind = str(config.get("peft_type", "LORA")).strip()
    if kind.upper() == "LORA":
        return
    if re.search(r"PeftType\.LORA\b", kind):  # an enum that was saved with str() or repr()
        raise AdapterError(
            f'peft_type is {kind[:80]!r}, which PEFT cannot read either; write "LORA"'
        )
    raise AdapterError(f"peft_type is {kind[:80]!r} and only LORA is served; if PEFT can, {_MERGE}")


def _check_init(init: bool | str) -> None:
    """Refuse an initialisation that changed the base weights, which the adapter then relies on."""
    name = str(init).lower()
    if name in _INITS_THAT_KEEP_THE_BASE:
        return
    if name.startswith(_CONVERTIBLE_INITS):
        advice = (
            "convert it to plain LoRA with "
            "save_pretrained(path_initial_model_for_weight_conversion=...)"
        )
    elif name == "loftq":
        advice = "if it was trained on the base that is served here, set init_lora_weights to true"
    else:
        raise AdapterError(
            f"init_lora_weights={name[:80]!r} is unknown, and may need a changed base model"
        )
    raise AdapterError(f"init_lora_weights={name[:80]!r} needs a changed base model; {advice}")
