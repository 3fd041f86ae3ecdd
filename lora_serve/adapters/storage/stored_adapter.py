"""An adapter as the store keeps it: the trainer's tensors, with its config resolved."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace

from lora_serve.adapters.peft.keys import ModuleTensors
from lora_serve.adapters.storage import tensors
from lora_serve.adapters.storage.tensors import RawTensor
from lora_serve.identity import Classifier


@dataclass(frozen=True, slots=True)
class StoredAdapter:
    """All that changes an adapter's result and nothing else, so its bytes are its identity."""

    modules: Mapping[str, ModuleTensors]
    """By the module's path in the `ModelSpec`, or that of a stack of experts or of a head."""
    scales: Mapping[str, float]
    """For each module with factors."""
    token_ids: Mapping[str, list[int]] = field(default_factory=dict)
    """For each module with trainable tokens, the rows that they replace."""
    eos_token_ids: tuple[int, ...] = ()
    tokenizer: str | None = None
    """A hash of what its tokenizer does, if that differs from the base's."""
    classifier: Classifier | None = None

    def serialise(self) -> tuple[bytearray, "StoredAdapter"]:
        """Return the store's file for this adapter, and a copy whose tensors are views of it."""
        by_key = {
            f"{path}.{kind}": raw
            for path, module_tensors in self.modules.items()
            for kind, raw in module_tensors.items()
        }
        # These keys are hashed into the digest. A new one must be left out where it is absent.
        settings: dict[str, object] = {
            "scales": self.scales,
            "token_ids": self.token_ids,
            "end_tokens": self.eos_token_ids,
            "tokenizer": self.tokenizer,
        }
        if self.classifier:
            settings["classifier"] = asdict(self.classifier)
        data, views = tensors.serialise(by_key, settings)
        return data, replace(self, modules=_by_module(views))

    @classmethod
    def from_bytes(cls, name: str, data: bytes) -> "StoredAdapter":
        """Parse what `serialise` made. `name` is for error messages."""
        modules = _by_module(tensors.parse(name, data))
        settings = tensors.parse_settings(data)
        classifier = None
        if fields := settings.get("classifier"):
            classifier = Classifier(**fields | {"labels": tuple(fields["labels"])})
        return cls(
            modules=modules,
            scales=settings["scales"],
            token_ids=settings["token_ids"],
            eos_token_ids=tuple(settings["end_tokens"]),
            tokenizer=settings["tokenizer"],
            classifier=classifier,
        )


def _by_module(by_key: Mapping[str, RawTensor]) -> dict[str, ModuleTensors]:
    modules: dict[str, ModuleTensors] = {}
    for key in sorted(by_key):
        path, _, kind = key.rpartition(".")
        modules.setdefault(path, {})[kind] = by_key[key]
    return modules
