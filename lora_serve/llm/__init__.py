"""`LLM`: the engine in the caller's own process, without Ray."""

from lora_serve.llm.completion import Classification, Completion
from lora_serve.llm.llm import LLM

__all__ = ["LLM", "Classification", "Completion"]
