"""`LLM`: the engine in the caller's own process, without Ray."""

from lora_serve.llm.llm import LLM, Completion

__all__ = ["LLM", "Completion"]
