"""What an adapter's author probably did not intend, though it is served just as PEFT would run it."""

from collections.abc import Iterator
from typing import Any

from lora_serve.adapters.canonical import Adapter, Factors
from lora_serve.adapters.storage.files import MODEL_CONFIG
from lora_serve.checkpoint.spec import RopeSpec


def find_pitfalls(
    adapter: Adapter, model_config: dict[str, Any], rotary: RopeSpec | None
) -> Iterator[str]:
    """`model_config` is the config.json beside the adapter, and `rotary` is the base model's."""
    factors = [update.factors for update in adapter.updates.values() if update.factors]
    if factors and all(map(_is_zero, factors)):
        cause = "every B or A is zero, as before training"
        if not any(factor.scale for factor in factors):
            cause = "lora_alpha is 0"
        does_more = any(
            update.gain is not None
            or update.rows
            or (update.bias is not None and update.bias.any())
            for update in adapter.updates.values()
        )
        effect = "its factors add nothing" if does_more else "it gives the base model's output"
        yield f"{cause}, so {effect}"
    if rotary and (differences := _rope_differences(model_config, rotary)):
        yield (
            f"the {MODEL_CONFIG} beside it has {differences}; that is ignored, as in PEFT, "
            "so serve it on a base model with those rope settings if it was trained with them"
        )


def _is_zero(factors: Factors) -> bool:
    # The first row settles it for a trained adapter, without a pass over the rest.
    is_b_zero = not factors.b[0].any() and not factors.b.any()
    return not factors.scale or is_b_zero or not factors.a.any()


def _rope_differences(config: dict[str, Any], rotary: RopeSpec) -> str:
    """Both transformers 4's spelling and 5's are read. A setting that is left out differs from nothing."""
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    rope = rope if isinstance(rope, dict) else {}
    pairs = {
        "rope_type": (rope.get("rope_type", rope.get("type")), rotary.kind),
        "rope_theta": (rope.get("rope_theta", config.get("rope_theta")), rotary.theta),
        "factor": (rope.get("factor"), rotary.factor),
    }
    return ", ".join(
        f"{name} {own!r:.40} (base: {base!r})"
        for name, (own, base) in pairs.items()
        if own not in (None, base)
    )
