"""Reads the settings that the configs of several families spell alike."""

from collections.abc import Sequence
from typing import Any

from lora_serve.checkpoint.spec import RopeSpec
from lora_serve.errors import ConfigError


def require(config: Any, setting: str, *supported: object) -> None:
    """Refuse the model unless `setting` has one of the `supported` values."""
    value = getattr(config, setting)
    if value not in supported:
        choices = " or ".join(map(repr, supported))
        raise ConfigError(f"the model's {setting}={value!r} is not supported, only {choices}")


def declared(config: Any, setting: str, default: Any) -> Any:
    """Return `setting` if the config's class declares it, and otherwise `default`.

    A config keeps any stray key of its file as an attribute, but the model never acts on it.
    """
    return getattr(config, setting) if hasattr(type(config), setting) else default


def read_rope(parameters: dict[str, Any]) -> RopeSpec:
    """Translate a config's `rope_parameters`."""
    kind = parameters.get("rope_type", "default")
    theta = parameters["rope_theta"]
    if parameters.get("partial_rotary_factor", 1.0) != 1.0:
        raise ConfigError("the model's partial_rotary_factor is not supported")
    match kind:
        case "default":
            return RopeSpec(theta)
        case "linear":
            return RopeSpec(theta, kind, parameters["factor"])
        case "llama3":
            return RopeSpec(
                theta,
                kind,
                factor=parameters["factor"],
                low_frequency_factor=parameters["low_freq_factor"],
                high_frequency_factor=parameters["high_freq_factor"],
                original_length=parameters["original_max_position_embeddings"],
            )
    raise ConfigError(f"rope type {kind!r} is not supported; default, linear and llama3 are")


def read_windows(config: Any, layer_types: Sequence[str] | None = None) -> list[int | None]:
    """Return each layer's attention window. Without `layer_types`, every layer has the config's."""
    kinds = layer_types or ["sliding_attention"] * config.num_hidden_layers
    if others := set(kinds) - {"sliding_attention", "full_attention"}:
        raise ConfigError(f"the model's layer_types holds {min(others)!r}, which is not supported")
    return [config.sliding_window if kind == "sliding_attention" else None for kind in kinds]
