"""Granite: Llama with multipliers on the embedding, the scores, the branches and the logits."""

from dataclasses import replace
from typing import Any

from lora_serve.checkpoint.families.assemble import assemble
from lora_serve.checkpoint.families.llama import LLAMA_KEYS
from lora_serve.checkpoint.families.rope import read_rope
from lora_serve.checkpoint.families.settings import SILUS, read_attention, require
from lora_serve.checkpoint.key_map import KeyMap
from lora_serve.checkpoint.layer_spec import LayerSpec, MlpSpec, RopeSpec
from lora_serve.checkpoint.spec import ModelSpec, Role
from lora_serve.errors import ConfigError

GRANITE4_KEYS = LLAMA_KEYS.with_names(
    {
        Role.GATE: "shared_mlp.input_linear",
        Role.UP: "shared_mlp.input_linear",
        Role.DOWN: "shared_mlp.output_linear",
    }
)


def granite(config: Any) -> ModelSpec:
    mlp = MlpSpec(config.intermediate_size, "swiglu", has_bias=config.mlp_bias)
    return _granite_like(config, read_rope(config), mlp, LLAMA_KEYS)


def granite4(config: Any) -> ModelSpec:
    """Granite 4.0, in the sizes that have neither Mamba layers nor experts."""
    if "linear_attention" in config.layer_types:
        raise ConfigError("the model's layer_types has Mamba layers, which are not supported")
    require(config, "num_local_experts", 0)
    rope = read_rope(config) if config.position_embedding_type == "rope" else None
    mlp = MlpSpec(config.shared_intermediate_size, "swiglu")
    return _granite_like(config, rope, mlp, GRANITE4_KEYS)


def _granite_like(config: Any, rope: RopeSpec | None, mlp: MlpSpec, key_map: KeyMap) -> ModelSpec:
    require(config, "hidden_act", *SILUS)
    attention = replace(read_attention(config, rope), scale=config.attention_multiplier)
    layer = LayerSpec(attention, mlp, residual_multiplier=config.residual_multiplier)
    layers = [layer] * config.num_hidden_layers
    return replace(
        assemble(config, layers, key_map, "rms_norm", config.rms_norm_eps),
        embedding_multiplier=config.embedding_multiplier,
        logit_multiplier=1 / config.logits_scaling,
    )
