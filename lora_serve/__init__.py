"""One base model, any number of LoRA adapters. The names here are the whole Python API."""

from typing import TYPE_CHECKING, Any

from lora_serve.engine.sampling_params import SamplingParams
from lora_serve.errors import LoraServeError

if TYPE_CHECKING:
    from lora_serve.llm import LLM, Classification, Completion

__all__ = ["LLM", "Classification", "Completion", "LoraServeError", "SamplingParams"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that processes that need no torch do not import it.
    if name in ("LLM", "Classification", "Completion"):
        from lora_serve import llm

        return getattr(llm, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
