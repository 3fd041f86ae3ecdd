"""Warns of what an adapter's author probably did not intend, though it is served as by PEFT."""

from collections.abc import Iterator
from typing import Any

from lora_serve.adapters.canonical import Adapter, Factors, Update
from lora_serve.adapters.storage.files import MODEL_CONFIG
from lora_serve.checkpoint.layer_spec import RopeSpec
from lora_serve.checkpoint.spec import ModelSpec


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

    for rope in spec.ropes:
        if differences := _rope_differences(model_config, rope):
            yield (
                f"the {MODEL_CONFIG} beside it has {differences}; that is ignored, as in PEFT, "
                "so serve it on a base model with those rope settings if it was trained with them"
            )


def _is_zero(factors: Factors) -> bool:
    # The first row settles it for a trained adapter, without a pass over the rest.
    is_b_zero = not factors.b[0].any() and not factors.b.any()
    return not factors.scale or is_b_zero or not factors.a.any()


def _acts_beyond_factors(update: Update) -> bool:
    has_bias = update.bias is not None and bool(update.bias.any())
    return update.gain is not None or update.rows is not None or has_bias


def _rope_differences(config: dict[str, Any], base: RopeSpec) -> str:
    """List the rope settings of `config` that are given and differ from the base model's.

    Both transformers 4's spelling and 5's are read.
    """
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    rope = rope if isinstance(rope, dict) else {}
    settings = {
        "rope_type": (rope.get("rope_type", rope.get("type")), base.kind),
        "rope_theta": (rope.get("rope_theta", config.get("rope_theta")), base.theta),
        "factor": (rope.get("factor"), base.factor),
    }
    return ", ".join(
        f"{name} {value!r:.40} (base: {base_value!r})"
        for name, (value, base_value) in settings.items()
        if value not in (None, base_value)
    )
