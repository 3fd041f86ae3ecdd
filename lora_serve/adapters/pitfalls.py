"""Warns of what an adapter's author probably did not intend, though it is served as by PEFT."""

from collections.abc import Iterator
from typing import Any

from lora_serve.adapters.canonical import Adapter, Factors, Update
from lora_serve.adapters.storage.files import MODEL_CONFIG
from lora_serve.checkpoint.layer_spec import RopeSpec
from lora_serve.checkpoint.spec import ModelSpec

_LAYER_TYPES = ("sliding_attention", "full_attention")
# What the older configs of Qwen2-VL and Phi-3 call their kinds of rope.
_OTHER_NAMES = {"default": ("mrope",), "longrope": ("su", "yarn")}


def find_pitfalls(adapter: Adapter, model_config: dict[str, Any], spec: ModelSpec) -> Iterator[str]:
    """Yield a warning for each pitfall. `model_config` is the config.json beside the adapter."""
    updates = adapter.updates.values()
    all_factors = [update.factors for update in updates if update.factors]
    if all_factors and all(map(_is_zero, all_factors)):
        has_scale = any(factors.scale for factors in all_factors)
        cause = "every B or A is zero, as before training" if has_scale else "lora_alpha is 0"
        if any(map(_acts_beyond_factors, updates)):
            yield f"{cause}, so its factors add nothing"
        else:
            yield f"{cause}, so it gives the base model's output"

    if differences := _rope_differences(model_config, spec):
        yield (
            f"the {MODEL_CONFIG} beside it has {', '.join(differences)}; that is ignored, as in "
            "PEFT, so serve it on a base model with those rope settings if it was trained with them"
        )


def _is_zero(factors: Factors) -> bool:
    # The first row settles it for a trained adapter, without a pass over the rest.
    is_b_zero = not factors.b[0].any() and not factors.b.any()
    return not factors.scale or is_b_zero or not factors.a.any()


def _acts_beyond_factors(update: Update) -> bool:
    has_bias = update.bias is not None and bool(update.bias.any())
    return update.gain is not None or update.rows is not None or has_bias


def _rope_differences(config: dict[str, Any], spec: ModelSpec) -> list[str]:
    """List how each rope of `config` differs from the most similar of the base model's."""
    differences = []
    base_ropes = sorted(spec.ropes, key=repr)
    for rope in _configured_ropes(config):
        if comparisons := [_compare_rope(rope, base_rope) for base_rope in base_ropes]:
            closest = min(comparisons, key=len)
            differences += closest
    return differences


def _configured_ropes(config: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the settings of the decoder's ropes, from transformers 4's spelling or from 5's."""
    if isinstance(config.get("text_config"), dict):
        config = config["text_config"]
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    rope = rope if isinstance(rope, dict) else {}
    by_layer_type = [rope[name] for name in _LAYER_TYPES if isinstance(rope.get(name), dict)]
    return by_layer_type or [
        {"rope_theta": config.get("rope_theta")} | rope,
        {"rope_theta": config.get("rope_local_base_freq")},  # Gemma 3's sliding layers
    ]


def _compare_rope(rope: dict[str, Any], base: RopeSpec) -> list[str]:
    """Describe each setting of `rope` that is given and differs from the base's."""
    kind = rope.get("rope_type", rope.get("type"))
    if kind in _OTHER_NAMES.get(base.kind, ()):
        kind = base.kind
    settings = {
        "rope_type": (kind, base.kind),
        "rope_theta": (rope.get("rope_theta"), base.theta),
        "factor": (rope.get("factor"), base.factor),
    }
    return [
        f"{name} {value!r:.40} (base: {base_value!r})"
        for name, (value, base_value) in settings.items()
        if value not in (None, base_value)
    ]
