"""The one form that every kind of adapter is converted to. The model and the kernels know no other."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from lora_serve.checkpoint.spec import Site


@dataclass(frozen=True, slots=True)
class Factors:
    """The low-rank update `scale * b @ a`."""

    a: Tensor
    """[rank, inputs]"""
    b: Tensor
    """[outputs, rank]"""
    scale: float


@dataclass(frozen=True, slots=True)
class ReplacedRows:
    """Rows of a lookup table or of the head that stand in for the base's. All of them replace the weight."""

    ids: Tensor
    """[n] int64, ascending. Every token that the adapter adds to the vocabulary is among them."""
    values: Tensor
    """[n, hidden]"""


@dataclass(frozen=True, slots=True)
class Update:
    """What an adapter does at one site. With W and b the base's, after any replaced rows:

        linear   y = gain * (W x + b + factors x) + bias
        lookup   y = gain * (W[token] + factors[:, token]) + bias
        norm     y = gain * normalise(x) + bias               in place of the base's weight and bias

    On the head, `factors`, `gain` and `bias` span exactly the base's vocabulary, and the rows of added
    tokens are final. On the embedding, `factors.a` spans the adapter's vocabulary.
    """

    factors: Factors | None = None
    gain: Tensor | None = None
    bias: Tensor | None = None
    rows: ReplacedRows | None = None


@dataclass(frozen=True, slots=True)
class MedusaHead:
    """Drafts one later token from the last hidden state: `x += silu(W x + b)` per block, then a head."""

    blocks: tuple[tuple[Tensor, Tensor], ...]
    output: Tensor | None
    """[base vocabulary, hidden], or None to use the model's head."""


@dataclass(frozen=True, slots=True)
class Adapter:
    """Unsharded, on the CPU, in any floating dtype."""

    updates: Mapping[Site, Update]
    vocab_size: int
    """May be above or below the base's."""
    medusa_heads: tuple[MedusaHead, ...] = ()
