"""The one form that every kind of adapter is converted to. The model knows no other."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor

from lora_serve.checkpoint.spec import Site


@dataclass(frozen=True, slots=True)
class Factors:
    """The low-rank update `scale * b @ a`."""

    a: Tensor
    """[rank, in_features]"""
    b: Tensor
    """[out_features, rank]"""
    scale: float


@dataclass(frozen=True, slots=True)
class ReplacedRows:
    """Rows of an embedding or of the head that the adapter uses in place of the base's."""

    ids: Tensor
    """[num_rows] int64, ascending. Every token that the adapter adds is among them."""
    values: Tensor
    """[num_rows, hidden_size]"""


@dataclass(frozen=True, slots=True)
class Update:
    """What an adapter does at one site. With W and b the base's, after any replaced rows:

        linear   y = gain * (W x + b + factors x) + bias
        lookup   y = gain * (W[token] + factors[:, token]) + bias
        norm     y = gain * normalise(x) + bias       in place of the base's weight and bias

    On the head, `factors`, `gain` and `bias` span exactly the base's vocabulary, and the rows of
    added tokens are final. On a token embedding, `factors.a` spans the adapter's vocabulary.
    """

    factors: Factors | None = None
    gain: Tensor | None = None
    bias: Tensor | None = None
    rows: ReplacedRows | None = None


@dataclass(frozen=True, slots=True)
class MedusaHead:
    """Drafts one later token from the last hidden state, by some blocks and then a head."""

    blocks: tuple[tuple[Tensor, Tensor], ...]
    """Each block's W and b. A block computes `x += silu(W x + b)`."""
    output: Tensor | None
    """[base vocab_size, hidden_size], or None to use the model's head."""


@dataclass(frozen=True, slots=True)
class Adapter:
    """An adapter in canonical form. Its tensors are unsharded, on the CPU, in any float dtype."""

    updates: Mapping[Site, Update]
    vocab_size: int
    """May be above or below the base's."""
    medusa_heads: tuple[MedusaHead, ...] = ()
    score: Tensor | None = None
    """A classifier's head, [num_labels, hidden_size]. It reads the final norm's output."""


def count_parameters(adapter: Adapter) -> int:
    return sum(tensor.numel() for tensor in tensors_of(adapter))


def tensors_of(adapter: Adapter) -> Iterator[Tensor]:
    """Yield every tensor of parameters in the adapter."""
    for update in adapter.updates.values():
        if update.factors:
            yield update.factors.a
            yield update.factors.b
        if update.rows:
            yield update.rows.values
        if update.gain is not None:
            yield update.gain
        if update.bias is not None:
            yield update.bias
    for head in adapter.medusa_heads:
        for block in head.blocks:
            yield from block
        if head.output is not None:
            yield head.output
    if adapter.score is not None:
        yield adapter.score
