"""The supported architectures. Each is a function from a transformers config to a `ModelSpec`."""

from collections.abc import Callable
from typing import Any

from lora_serve.checkpoint.families import gpt2, llama
from lora_serve.checkpoint.spec import ModelSpec

FAMILIES: dict[str, Callable[[Any], ModelSpec]] = {
    "llama": llama.llama,
    "mistral": llama.mistral,
    "mixtral": llama.mixtral,
    "qwen2": llama.qwen2,
    "qwen3": llama.qwen3,
    "qwen3_moe": llama.qwen3_moe,
    "gpt2": gpt2.gpt2,
}
"""By the config's `model_type`."""
