"""Reads a checkpoint's `quantization_config`, or refuses it by name. It needs no torch.

The config only says which reader to use. The tensors say which modules are quantised: the lists of
skipped modules have four syntaxes, and their prefixes have drifted between releases.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, Field, PositiveInt, ValidationError, model_validator

from lora_serve.checkpoint.files import CONFIG
from lora_serve.errors import ConfigError

Method = Literal["bitsandbytes", "compressed-tensors", "fp8", "awq", "gptq"]

WHAT_WORKS = (
    "serve the original model, with --quantization int8, int4 or nf4 to save memory, or a "
    "checkpoint in bitsandbytes (4 or 8 bits), compressed-tensors (W4A16, W8A16, W8A8, FP8), "
    "block FP8, AWQ (gemm) or GPTQ (4 or 8 bits, without act-order)"
)

_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_WHOLE_ROW = -1
_GroupSize = Annotated[int, Field(ge=_WHOLE_ROW)]


@dataclass(frozen=True, slots=True)
class QuantizationSpec:
    """How a checkpoint is quantised, as far as its tensors cannot say."""

    method: Method
    scheme: str
    """What people call it, as in `nf4`, `gptq-int4` or `w4a16`."""
    group_sizes: frozenset[int] = frozenset()
    """The numbers of inputs that may share a scale, beside a whole row."""
    block_heights: frozenset[int] = frozenset()
    """The numbers of outputs that may share a scale, beside one and all."""
    zeros_are_one_less: bool = False
    """Whether each zero point is saved less 1, as in GPTQ's first format."""


def read_quantization(model_config: dict[str, Any]) -> QuantizationSpec | None:
    """Describe the quantisation that a model's `config.json` declares, if it declares any."""
    settings = _find_settings(model_config)
    if not settings:
        return None
    if not isinstance(settings, dict):
        raise ConfigError(f"the quantization_config of {CONFIG} must be a JSON object")
    method = settings.get("quant_method")
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):  # older ones name no method
        method = "bitsandbytes"
    if not isinstance(method, str) or method.lower() not in _PARSERS:
        raise unsupported(f"quant_method {method!r:.80}" if method else "no quant_method")
    try:
        return _PARSERS[method.lower()](settings)
    except ValidationError as error:
        problem = error.errors()[0]
        setting = ".".join(map(str, problem["loc"]))
        raise ConfigError(f"{CONFIG}: quantization_config.{setting}: {problem['msg']}") from None


def _find_settings(model_config: dict[str, Any]) -> Any:
    """Return the `quantization_config` of the model or of its decoder, as transformers does.

    llm-compressor's first releases called it `compression_config`.
    """
    decoder = model_config.get("text_config")
    of_decoder = decoder.get("quantization_config") if isinstance(decoder, dict) else None
    return (
        model_config.get("quantization_config")
        or of_decoder
        or model_config.get("compression_config")
    )


def unsupported(what: str) -> ConfigError:
    """Make the refusal of a quantised checkpoint that has `what`."""
    return ConfigError(f"a quantised checkpoint with {what} is not supported; {WHAT_WORKS}")


class _Settings(BaseModel, str_to_lower=True):
    """Some of a config's settings, in any case. One that is null or empty has its default."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, settings: Any) -> Any:
        if not isinstance(settings, dict):
            return settings
        return {name: value for name, value in settings.items() if value not in (None, {}, [])}


class _BnbConfig(_Settings):
    load_in_8bit: bool = False
    bnb_4bit_quant_type: str = "fp4"


def _bitsandbytes(settings: dict[str, Any]) -> QuantizationSpec:
    config = _BnbConfig.model_validate(settings)
    if config.load_in_8bit:
        return QuantizationSpec("bitsandbytes", "bnb-int8")
    _require("bnb_4bit_quant_type", config.bnb_4bit_quant_type, "nf4", "fp4")
    return QuantizationSpec("bitsandbytes", config.bnb_4bit_quant_type)


class _Fp8Config(_Settings):
    fmt: str = "e4m3"
    weight_block_size: tuple[PositiveInt, PositiveInt] = (128, 128)


def _fp8(settings: dict[str, Any]) -> QuantizationSpec:
    config = _Fp8Config.model_validate(settings)
    _require("FP8 of fmt", config.fmt, "e4m3")
    height, width = config.weight_block_size
    return QuantizationSpec("fp8", "fp8", frozenset((width,)), frozenset((height,)))


class _Override(_Settings):
    """What gptqmodel's `dynamic` may set for some modules."""

    bits: int = 4
    group_size: _GroupSize = _WHOLE_ROW


class _PackedConfig(_Settings):
    """The settings of AWQ and GPTQ, which the same libraries write."""

    # The second names are those of AutoAWQ's quant_config.json.
    bits: int = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: _GroupSize = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    dynamic: dict[str, _Override] = {}
    desc_act: bool = False
    pack_dtype: str = "int32"
    rotation: Any = None
    adapter: Any = None

    def check(self, name: str, *supported_bits: int) -> None:
        for bits in (self.bits, *(override.bits for override in self.dynamic.values())):
            _require(f"{name} of bits", bits, *supported_bits)
        _require(f"{name} of pack_dtype", self.pack_dtype, "int32")
        _require(f"{name} and a rotation", self.rotation, None)
        _require(f"{name} and an adapter of its own", self.adapter, None)

    @property
    def group_sizes(self) -> frozenset[int]:
        sizes = (self.group_size, *(override.group_size for override in self.dynamic.values()))
        return frozenset(size for size in sizes if size > 0)


def _awq(settings: dict[str, Any]) -> QuantizationSpec:
    config = _PackedConfig.model_validate(settings)
    config.check("AWQ", 4)
    version = settings.get("version") or settings.get("format") or "gemm"
    _require("AWQ of version", str(version).lower(), "gemm")
    if settings.get("backend") == "llm-awq":
        raise unsupported("AWQ of backend 'llm-awq'")
    return QuantizationSpec("awq", "awq", config.group_sizes)


def _gptq(settings: dict[str, Any]) -> QuantizationSpec:
    config = _PackedConfig.model_validate(settings)
    config.check("GPTQ", 4, 8)
    layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    layout = "marlin" if settings.get("is_marlin_format") else str(layout).lower()
    _require("GPTQ of checkpoint_format", layout, "gptq", "gptq_v2")
    # With one group, or with static ones, act-order leaves no trace in the file.
    if config.desc_act and config.group_size != _WHOLE_ROW and not _has_static_groups(settings):
        raise unsupported("GPTQ in act-order (desc_act)")
    scheme = f"gptq-int{config.bits}"
    return QuantizationSpec("gptq", scheme, config.group_sizes, zeros_are_one_less=layout == "gptq")


def _has_static_groups(settings: dict[str, Any]) -> bool:
    meta = settings.get("meta")
    is_in_meta = isinstance(meta, dict) and meta.get("static_groups")
    return bool(is_in_meta or settings.get("static_groups"))


class _CompressedNumbers(_Settings):
    """How compressed-tensors quantises the weights, or the inputs, of a group of modules."""

    num_bits: int = Field(8, ge=1, le=32)
    """Bounded, since it goes into the scheme, which the registry keeps for a stranger's adapter."""
    type: str = "int"
    strategy: str | None = None
    group_size: _GroupSize | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    actorder: str | bool | None = None


class _CompressedGroup(_Settings):
    weights: _CompressedNumbers | None = None
    input_activations: _CompressedNumbers | None = None
    format: str | None = None


class _CompressedConfig(_Settings):
    config_groups: dict[str, _CompressedGroup]
    format: str = "dense"


def _compressed_tensors(settings: dict[str, Any]) -> QuantizationSpec:
    sparsity = settings.get("sparsity_config")
    # One of the format "dense" only says how many of the weights happen to be zero.
    if sparsity and not (isinstance(sparsity, dict) and sparsity.get("format") == "dense"):
        raise unsupported("compressed-tensors and a sparsity_config that is not dense")
    for setting in ("transform_config", "kv_cache_scheme"):
        if settings.get(setting):
            raise unsupported(f"compressed-tensors and a {setting}")
    config = _CompressedConfig.model_validate(settings)
    schemes = set()
    group_sizes = set()
    block_heights = set()
    for group in config.config_groups.values():
        weights = group.weights
        if weights is None:
            continue
        layout = group.format or config.format
        _require("compressed-tensors of format", layout, *_COMPRESSED_FORMATS)
        _check_compressed_weights(weights)
        schemes.add(_compressed_scheme(weights, group.input_activations))
        if weights.block_structure:
            block_heights.add(weights.block_structure[0])
            group_sizes.add(weights.block_structure[1])
        if weights.group_size and weights.group_size > 0:
            group_sizes.add(weights.group_size)
    if not schemes:
        raise unsupported("compressed-tensors that quantise no weight")
    scheme = "+".join(sorted(schemes))
    return QuantizationSpec(
        "compressed-tensors", scheme, frozenset(group_sizes), frozenset(block_heights)
    )


def _check_compressed_weights(weights: _CompressedNumbers) -> None:
    kind = f"{weights.type}{weights.num_bits}"
    _require("compressed-tensors weights of type", kind, "int4", "int8", "float8")
    strategies = (None, "tensor", "channel", "group", "block")
    _require("compressed-tensors of strategy", weights.strategy, *strategies)
    if weights.actorder in (True, "group", "dynamic"):
        raise unsupported("compressed-tensors in act-order (actorder: group)")


def _compressed_scheme(weights: _CompressedNumbers, inputs: _CompressedNumbers | None) -> str:
    if weights.type == "float":
        return "fp8"
    return f"w{weights.num_bits}a{inputs.num_bits if inputs else 16}"


def _require(what: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise unsupported(f"{what} {value!r:.80}")


_PARSERS: dict[str, Callable[[dict[str, Any]], QuantizationSpec]] = {
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "awq": _awq,
    "gptq": _gptq,
}
