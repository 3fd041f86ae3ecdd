"""Reads the settings that the configs of several families spell alike."""

from collections.abc import Collection, Sequence
from typing import Any

from lora_serve.checkpoint.layer_spec import AttentionSpec, RopeSpec
from lora_serve.errors import ConfigError

# transformers' names for the two activations that the kernels have.
SILUS = ("silu", "swish")
TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")


def require(config: Any, setting: str, *supported: object) -> None:
    """Refuse the model unless `setting` has one of the `supported` values."""
    value = getattr(config, setting)
    if value not in supported:
        choices = " or ".join(map(repr, supported))
        raise ConfigError(f"the model's {setting}={value!r} is not supported, only {choices}")


def require_layer_types(layer_types: Sequence[str], supported: Collection[str]) -> None:
    """Refuse the model unless each of its layers has one of the `supported` types."""
    if others := set(layer_types).difference(supported):
        raise ConfigError(f"the model's layer_types holds {min(others)!r}, which is not supported")


def declared(config: Any, setting: str, default: Any) -> Any:
    """Return `setting` if the config's class declares it, and otherwise `default`.

    A config keeps any stray key of its file as an attribute, but the model never acts on it.
    """
    return getattr(config, setting) if hasattr(type(config), setting) else default


def check_per_layer_config(config: Any) -> None:
    """Refuse settings that differ from layer to layer, other than the two of Gemma 4's heads."""
    is_gemma4 = config.model_type in ("gemma4_text", "gemma4_unified_text")
    applied = {"head_dim", "num_key_value_heads"} if is_gemma4 else set()
    if others := set(config.per_layer_attributes or ()) - applied:
        raise ConfigError(
            f"the model's per_layer_config sets {min(others)}, which is not supported"
        )


def read_attention(config: Any, rope: RopeSpec | None) -> AttentionSpec:
    """Return Llama's attention, at the config's sizes."""
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    has_bias = declared(config, "attention_bias", False)
    return AttentionSpec(
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        scale=head_dim**-0.5,
        rope=rope,
        has_qkv_bias=has_bias,
        has_output_bias=has_bias,
    )


def read_windows(config: Any, layer_types: Sequence[str] | None = None) -> list[int | None]:
    """Return each layer's attention window. Without `layer_types`, every layer has the config's."""
    kinds = layer_types or ["sliding_attention"] * config.num_hidden_layers
    require_layer_types(kinds, ("sliding_attention", "full_attention"))
    window = getattr(config, "sliding_window", None)
    return [window if kind == "sliding_attention" else None for kind in kinds]
