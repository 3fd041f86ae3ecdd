"""Reads a config's `rope_parameters`, with the defaults that transformers gives them."""

import math
from dataclasses import replace
from typing import Any

from lora_serve.checkpoint.layer_spec import RopeSpec
from lora_serve.errors import ConfigError

_KINDS = ("default", "linear", "llama3", "yarn", "longrope", "proportional")


def read_rope(config: Any, layer_type: str | None = None, *, partial: bool = False) -> RopeSpec:
    """Return the rope of all layers, or of one type of layer if the family has one for each.

    `partial` says that the family's attention can leave some of a head's features unturned.
    """
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind = parameters.get("rope_type", "default")
    if kind not in _KINDS:
        raise ConfigError(f"rope type {kind!r} is not supported; these are: {', '.join(_KINDS)}")
    if kind == "longrope" and layer_type:
        raise ConfigError("rope type 'longrope' is not supported for only some of the layers")
    fraction = parameters.get("partial_rotary_factor", 1.0)
    is_supported = (partial or kind == "proportional") and 0 < fraction <= 1
    if fraction != 1 and not is_supported:
        raise ConfigError(f"the model's partial_rotary_factor={fraction} is not supported")

    rope = RopeSpec(parameters["rope_theta"], kind, rotary_fraction=fraction)
    match kind:
        case "linear":
            return replace(rope, factor=parameters["factor"])
        case "proportional":
            return replace(rope, factor=parameters.get("factor", 1.0))
        case "llama3":
            return replace(
                _stretched(rope, parameters, config),
                slow_turns=parameters["low_freq_factor"],
                fast_turns=parameters["high_freq_factor"],
            )
        case "yarn":
            return _yarn(_stretched(rope, parameters, config), parameters, config)
        case "longrope":
            return _longrope(_stretched(rope, parameters, config), parameters)
    return rope


def _stretched(rope: RopeSpec, parameters: dict[str, Any], config: Any) -> RopeSpec:
    original_length = parameters["original_max_position_embeddings"]
    factor = parameters.get("factor") or config.max_position_embeddings / original_length
    return replace(rope, factor=factor, original_length=original_length)


def _yarn(rope: RopeSpec, parameters: dict[str, Any], config: Any) -> RopeSpec:
    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(rope.factor, 1))

    amplitude = parameters.get("attention_factor")
    if amplitude is None and parameters.get("mscale") and parameters.get("mscale_all_dim"):
        amplitude = magnitude(parameters["mscale"]) / magnitude(parameters["mscale_all_dim"])
    return replace(
        rope,
        amplitude=magnitude(1) if amplitude is None else amplitude,
        slow_turns=parameters.get("beta_slow") or 1,
        fast_turns=parameters.get("beta_fast") or 32,
        # transformers looks for this one at the top, even where each type of layer has a rope.
        rounds_band=config.rope_parameters.get("truncate", True),
    )


def _longrope(rope: RopeSpec, parameters: dict[str, Any]) -> RopeSpec:
    amplitude = parameters.get("attention_factor")
    if amplitude is None:
        amplitude = math.sqrt(1 + math.log(max(rope.factor, 1)) / math.log(rope.original_length))
    return replace(
        rope,
        amplitude=amplitude,
        short_factors=tuple(parameters["short_factor"]),
        long_factors=tuple(parameters["long_factor"]),
    )
