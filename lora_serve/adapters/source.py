"""An adapter as the store keeps it: the trainer's tensors under uniform names, with its config resolved."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from lora_serve.adapters import tensors
from lora_serve.adapters.keys import Parts
from lora_serve.errors import AdapterError


@dataclass(frozen=True, slots=True)
class Source:
    """It holds all that changes the result and nothing else, so its bytes are the adapter's identity."""

    modules: Mapping[str, Parts]
    """By the module's path in the `ModelSpec`, or that of a stack of experts or of a Medusa block."""
    scales: Mapping[str, float]
    """For each module with factors."""
    token_ids: Mapping[str, list[int]] = field(default_factory=dict)
    """For each module with trainable tokens, the rows that they replace."""
    end_tokens: tuple[int, ...] = ()
    tokenizer: str | None = None
    """A hash of what its tokenizer does, if that differs from the base's."""

    def to_bytes(self) -> bytes:
        flat = {f"{path}.{part}": raw for path, parts in self.modules.items() for part, raw in parts.items()}
        names = "scales", "token_ids", "end_tokens", "tokenizer"
        return tensors.pack(flat, {name: getattr(self, name) for name in names})

    @classmethod
    def from_bytes(cls, name: str, data: bytes) -> "Source":
        modules: dict[str, Parts] = {}
        for key, raw in sorted(tensors.parse(name, data).items()):
            path, _, part = key.rpartition(".")
            modules.setdefault(path, {})[part] = raw
        settings = tensors.parse_settings(data)
        return cls(modules, **settings | {"end_tokens": tuple(settings["end_tokens"])})


def take(path: str, parts: Parts, part: str, *shape: int) -> Tensor:
    """A tensor that must be there and have this shape."""
    if (raw := parts.get(part)) is None:
        raise AdapterError(f"{path}.{part} is missing")
    if raw.shape != shape:
        raise AdapterError(
            f"{path}.{part} has shape {list(raw.shape)} where this base model needs {list(shape)}; "
            "was it trained on another model?"
        )
    return raw.tensor()


def allow_only(path: str, parts: Parts, allowed: frozenset[str]) -> None:
    if not allowed.issuperset(parts):
        raise AdapterError(f"{path}.{min(parts.keys() - allowed)} cannot be applied to this kind of module")
