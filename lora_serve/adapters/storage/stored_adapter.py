"""An adapter as the store keeps it: the trainer's tensors under uniform names, with its config resolved."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor

from lora_serve.adapters.peft.keys import ModuleTensors
from lora_serve.adapters.storage import tensors
from lora_serve.errors import AdapterError


@dataclass(frozen=True, slots=True)
class StoredAdapter:
    """It holds all that changes the result and nothing else, so its bytes are the adapter's identity."""

    modules: Mapping[str, ModuleTensors]
    """By the module's path in the `ModelSpec`, or that of a stack of experts or of a Medusa block."""
    scales: Mapping[str, float]
    """For each module with factors."""
    token_ids: Mapping[str, list[int]] = field(default_factory=dict)
    """For each module with trainable tokens, the rows that they replace."""
    eos_token_ids: tuple[int, ...] = ()
    tokenizer: str | None = None
    """A hash of what its tokenizer does, if that differs from the base's."""

    def pack(self) -> tuple[bytearray, "StoredAdapter"]:
        """Its bytes, and a copy of it whose tensors are views of those bytes."""
        flat = {
            f"{path}.{part}": raw
            for path, parts in self.modules.items()
            for part, raw in parts.items()
        }
        # These keys are hashed into the digest. A new one must be left out where it is absent.
        settings = {
            "scales": self.scales,
            "token_ids": self.token_ids,
            "end_tokens": self.eos_token_ids,
            "tokenizer": self.tokenizer,
        }
        packed, views = tensors.pack(flat, settings)
        return packed, replace(self, modules=_by_module(views))

    @classmethod
    def from_bytes(cls, name: str, data: bytes) -> "StoredAdapter":
        modules = _by_module(tensors.parse(name, data))
        settings = tensors.parse_settings(data)
        return cls(
            modules=modules,
            scales=settings["scales"],
            token_ids=settings["token_ids"],
            eos_token_ids=tuple(settings["end_tokens"]),
            tokenizer=settings["tokenizer"],
        )


def _by_module(flat: Mapping[str, tensors.Raw]) -> dict[str, ModuleTensors]:
    modules: dict[str, ModuleTensors] = {}
    for key in sorted(flat):
        path, _, part = key.rpartition(".")
        modules.setdefault(path, {})[part] = flat[key]
    return modules


def take(path: str, parts: ModuleTensors, part: str, *shape: int) -> Tensor:
    """A tensor that must be there and have this shape."""
    check_shape(path, parts, part, *shape)
    return parts[part].tensor()


def check_shape(path: str, parts: ModuleTensors, part: str, *shape: int) -> None:
    if (raw := parts.get(part)) is None:
        raise AdapterError(f"{path}.{part} is missing")
    if raw.shape != shape:
        raise AdapterError(
            f"{path}.{part} has shape {list(raw.shape)} where this base model needs {list(shape)}; "
            "was it trained on another model?"
        )


def allow_only(path: str, parts: ModuleTensors, allowed: frozenset[str]) -> None:
    if not allowed.issuperset(parts):
        raise AdapterError(
            f"{path}.{min(parts.keys() - allowed)} cannot be applied to this kind of module"
        )
