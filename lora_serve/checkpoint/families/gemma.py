"""Gemma 1, 2 and 3: a scaled embedding, a GELU gate, and norms that multiply by 1 + weight."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lora_serve.checkpoint.families.assemble import assemble
from lora_serve.checkpoint.families.llama import LLAMA_KEYS
from lora_serve.checkpoint.families.rope import read_rope
from lora_serve.checkpoint.families.settings import (
    TANH_GELUS,
    read_attention,
    read_windows,
    require,
)
from lora_serve.checkpoint.key_map import KeyMap
from lora_serve.checkpoint.layer_spec import AttentionSpec, LayerSpec, MlpSpec
from lora_serve.checkpoint.spec import ModelSpec, Role

# Llama's name for the MLP's norm is here that of a norm of the attention's output.
GEMMA2_KEYS = LLAMA_KEYS.with_names(
    {
        Role.ATTENTION_OUTPUT_NORM: "post_attention_layernorm",
        Role.MLP_NORM: "pre_feedforward_layernorm",
        Role.MLP_OUTPUT_NORM: "post_feedforward_layernorm",
    }
)
GEMMA3_KEYS = replace(GEMMA2_KEYS, can_be_wrapped=True)


def gemma(config: Any) -> ModelSpec:
    require(config, "hidden_act", *TANH_GELUS)
    layer = LayerSpec(read_attention(config, read_rope(config)), _mlp(config))
    return _gemma_like(config, [layer] * config.num_hidden_layers, LLAMA_KEYS)


def gemma2(config: Any) -> ModelSpec:
    attention = read_attention(config, read_rope(config))
    attention = replace(attention, softcap=config.attn_logit_softcapping)
    return _with_output_norms(config, [attention] * config.num_hidden_layers, GEMMA2_KEYS)


def gemma3(config: Any) -> ModelSpec:
    # Its config still has `attn_logit_softcapping`, which the model never applies.
    attentions = [
        replace(read_attention(config, read_rope(config, layer_type)), has_qk_norm=True)
        for layer_type in config.layer_types
    ]
    return _with_output_norms(config, attentions, GEMMA3_KEYS)


def _with_output_norms(
    config: Any, attentions: Sequence[AttentionSpec], key_map: KeyMap
) -> ModelSpec:
    """Build what Gemma 2 and 3 share: four norms to a layer, windows, and capped logits."""
    require(config, "hidden_activation", *TANH_GELUS)
    scale = config.query_pre_attn_scalar**-0.5
    windows = read_windows(config, config.layer_types)
    layers = [
        LayerSpec(
            replace(attention, scale=scale, window=window), _mlp(config), has_output_norms=True
        )
        for attention, window in zip(attentions, windows, strict=True)
    ]
    spec = _gemma_like(config, layers, key_map)
    return replace(spec, logit_softcap=config.final_logit_softcapping)


def _gemma_like(config: Any, layers: Sequence[LayerSpec], key_map: KeyMap) -> ModelSpec:
    require(config, "use_bidirectional_attention", False, None)
    spec = assemble(config, layers, key_map, "rms_norm", config.rms_norm_eps, norm_weight_offset=1)
    return replace(spec, embedding_multiplier=config.hidden_size**0.5, overflows_float16=True)


def _mlp(config: Any) -> MlpSpec:
    return MlpSpec(config.intermediate_size, "geglu_tanh")
