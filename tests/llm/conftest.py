from tests.tiny_fixtures import lora, model

__all__ = ["lora", "model"]
