"""The supported architectures. Each is a function from a transformers config to a `ModelSpec`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lora_serve.checkpoint.families import gemma, gemma4, gpt2, granite, llama, phi3, qwen3_5
from lora_serve.checkpoint.spec import ModelSpec
from lora_serve.errors import ConfigError

_DECODERS: dict[str, Callable[[Any], ModelSpec]] = {
    "llama": llama.llama,
    "mistral": llama.mistral,
    "ministral3": llama.ministral3,
    "mixtral": llama.mixtral,
    "qwen2": llama.qwen2,
    "qwen3": llama.qwen3,
    "qwen3_moe": llama.qwen3_moe,
    "qwen3_5_text": qwen3_5.qwen3_5,
    "qwen3_5_moe_text": qwen3_5.qwen3_5_moe,
    "gemma": gemma.gemma,
    "gemma2": gemma.gemma2,
    "gemma3_text": gemma.gemma3,
    "gemma4_text": gemma4.gemma4,
    "gemma4_unified_text": gemma4.gemma4,
    "granite": granite.granite,
    "granitemoehybrid": granite.granite4,
    "phi3": phi3.phi3,
    "smollm3": llama.smollm3,
    "gpt2": gpt2.gpt2,
}
# The Qwen-VL decoders have three axes of position. For text those are equal: an ordinary rope.
_WRAPPED_DECODERS = _DECODERS | {
    "qwen2_vl_text": llama.qwen2,
    "qwen2_5_vl_text": llama.qwen2,
    "qwen3_vl_text": llama.qwen3,
}
WRAPPERS = (
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_5",
    "qwen3_5_moe",
    "gemma3",
    "gemma4",
    "gemma4_unified",
    "mistral3",
)
"""The vision models, of which the text decoder is served."""


def _text_decoder(config: Any) -> ModelSpec:
    text_config = config.text_config
    if text_config.model_type not in _WRAPPED_DECODERS:
        raise ConfigError(f"the model's text_config is a {text_config.model_type!r}: not supported")
    spec = _WRAPPED_DECODERS[text_config.model_type](text_config)
    return replace(
        spec,
        family=config.model_type,
        key_map=replace(spec.key_map, can_be_wrapped=True),
        tie_word_embeddings=config.tie_word_embeddings or spec.tie_word_embeddings,
        dtype=str(config.dtype or spec.dtype).removeprefix("torch."),
        # Gemma 3's wrapper computes the logits itself, and never caps them.
        logit_softcap=None if config.model_type == "gemma3" else spec.logit_softcap,
    )


FAMILIES = _DECODERS | dict.fromkeys(WRAPPERS, _text_decoder)
"""By the config's `model_type`."""
