"""Gemma 4: heads of two sizes, layers that share KV, an embedding for each layer, and experts.

Its norms have plain weights again. `gemma4_unified` is the same without the last two.
"""

from dataclasses import replace
from typing import Any

from lora_serve.checkpoint.families.assemble import assemble
from lora_serve.checkpoint.families.gemma import GEMMA3_KEYS
from lora_serve.checkpoint.families.rope import read_rope
from lora_serve.checkpoint.families.settings import (
    TANH_GELUS,
    declared,
    read_attention,
    read_windows,
    require,
)
from lora_serve.checkpoint.key_map import ExpertKeys
from lora_serve.checkpoint.layer_spec import LayerSpec, MlpSpec, MoESpec, SharedExpertSpec
from lora_serve.checkpoint.spec import ModelSpec, Role
from lora_serve.errors import ConfigError

GEMMA4_KEYS = replace(
    GEMMA3_KEYS.with_names(
        {
            Role.PER_LAYER_EMBEDDING: "embed_tokens_per_layer",
            Role.PER_LAYER_INPUT: "per_layer_model_projection",
            Role.PER_LAYER_INPUT_NORM: "per_layer_projection_norm",
            Role.PER_LAYER_GATE: "per_layer_input_gate",
            Role.PER_LAYER_OUTPUT: "per_layer_projection",
            Role.PER_LAYER_OUTPUT_NORM: "post_per_layer_input_norm",
            Role.SHARED_EXPERT_OUTPUT_NORM: "post_feedforward_layernorm_1",
            Role.EXPERTS_NORM: "pre_feedforward_layernorm_2",
            Role.EXPERTS_OUTPUT_NORM: "post_feedforward_layernorm_2",
            Role.ROUTER_SCALE: "router.scale",
            Role.EXPERT_SCALES: "router.per_expert_scale",
            Role.LAYER_SCALE: "layer_scalar",
        }
    ),
    experts=ExpertKeys(block="", router="router.proj", stacked_block=""),
)


def gemma4(config: Any) -> ModelSpec:
    require(config, "hidden_activation", *TANH_GELUS)
    # "vision" lets an image's tokens see one another, and leaves text causal.
    require(config, "use_bidirectional_attention", None, "vision")
    if declared(config, "hidden_size_per_layer_input", 0):
        require(config, "vocab_size_per_layer_input", config.vocab_size)

    windows = read_windows(config, config.layer_types)
    layers = [_layer(config, index, window) for index, window in enumerate(windows)]
    key_map = GEMMA4_KEYS
    if config.attention_k_eq_v:
        full_layers = frozenset(index for index, window in enumerate(windows) if window is None)
        key_map = replace(key_map, layers_with_k_as_v=full_layers)
    return replace(
        assemble(config, layers, key_map, "rms_norm", config.rms_norm_eps),
        embedding_multiplier=config.hidden_size**0.5,
        logit_softcap=config.final_logit_softcapping,
        overflows_float16=True,
    )


def _layer(config: Any, index: int, window: int | None) -> LayerSpec:
    rope = read_rope(config, config.layer_types[index])
    kv_source_layer = _find_kv_source(config, index)
    attention = replace(
        read_attention(config.per_layer_config[index], rope),
        scale=1.0,
        window=window,
        has_qk_norm=True,
        has_v_norm=True,
        kv_source_layer=kv_source_layer,
    )
    is_double_wide = config.use_double_wide_mlp and kv_source_layer is not None
    return LayerSpec(
        mixer=attention,
        mlp=_mlp(config, config.intermediate_size * (2 if is_double_wide else 1)),
        has_output_norms=True,
        per_layer_input_size=declared(config, "hidden_size_per_layer_input", 0),
        has_output_scale=True,
    )


def _find_kv_source(config: Any, index: int) -> int | None:
    """Return the layer whose KV a sharing layer reads: the last of its type that has its own."""
    num_own_kv_layers = config.num_hidden_layers - config.num_kv_shared_layers
    if index < num_own_kv_layers:
        return None
    layer_type = config.layer_types[index]
    for source in reversed(range(num_own_kv_layers)):
        if config.layer_types[source] == layer_type:
            return source
    raise ConfigError(f"the model's num_kv_shared_layers leaves no {layer_type} layer with KV")


def _mlp(config: Any, dense_size: int) -> MlpSpec:
    if not declared(config, "enable_moe_block", False):
        return MlpSpec(dense_size, "geglu_tanh")
    moe = MoESpec(
        num_experts=config.num_experts,
        top_k=config.top_k_experts,
        renormalise=True,
        shared_expert=SharedExpertSpec(dense_size, "normed"),
    )
    return MlpSpec(config.moe_intermediate_size, "geglu_tanh", moe=moe)
