"""One module of a stored adapter, whose tensors are checked against the base as they are taken."""

from typing import NamedTuple

from torch import Tensor

from lora_serve.adapters.canonical import Factors
from lora_serve.adapters.peft.keys import ModuleTensors, TensorKind
from lora_serve.adapters.storage.stored_adapter import StoredAdapter
from lora_serve.errors import AdapterError


class SavedModule(NamedTuple):
    """All that an adapter holds for one module. A method that refuses it names the tensor."""

    path: str
    tensors: ModuleTensors
    scale: float
    """The scale of its factors, if it has any."""
    token_ids: list[int]
    """The rows that its trainable tokens replace, if it has any."""

    @classmethod
    def of(cls, stored: StoredAdapter, path: str) -> "SavedModule":
        """Look a module up. One that the adapter leaves alone has no tensors."""
        tensors = stored.modules.get(path, {})
        return cls(path, tensors, stored.scales.get(path, 0.0), stored.token_ids.get(path, []))

    def has(self, kind: TensorKind) -> bool:
        return kind in self.tensors

    def allow_only(self, kinds: frozenset[TensorKind]) -> None:
        """Refuse the module if it has a tensor of any other kind."""
        if not kinds.issuperset(self.tensors):
            kind = min(self.tensors.keys() - kinds)
            raise AdapterError(f"{self.path}.{kind} cannot be applied to this kind of module")

    def check_shape(self, kind: TensorKind, *shape: int) -> None:
        """Require a tensor of this kind and shape, without reading it."""
        raw = self.tensors.get(kind)
        if raw is None:
            raise AdapterError(f"{self.path}.{kind} is missing")
        if raw.shape != shape:
            raise AdapterError(
                f"{self.path}.{kind} has shape {list(raw.shape)} where this base model needs "
                f"{list(shape)}; was it trained on another model?"
            )

    def tensor(self, kind: TensorKind, *shape: int) -> Tensor:
        """Return a tensor that must be there and have this shape."""
        self.check_shape(kind, *shape)
        return self.tensors[kind].tensor()

    def factors(self, in_features: int, out_features: int) -> Factors | None:
        """Return the LoRA factors, if there are any."""
        if TensorKind.A not in self.tensors:
            return None
        rank = self.tensors[TensorKind.A].shape[0]
        a = self.tensor(TensorKind.A, rank, in_features)
        b = self.tensor(TensorKind.B, out_features, rank)
        return Factors(a, b, self.scale)

    def weight_copy(self, *shape: int) -> Tensor | None:
        """Return the saved weight that the module computes with in place of the base's, if any."""
        kinds = (TensorKind.WEIGHT, TensorKind.BASE_WEIGHT)
        copies = [self.tensor(kind, *shape) for kind in kinds if self.has(kind)]
        return copies[0] if copies else None
