"""What an adapter is called, what it is, and what is known of it without reading its tensors."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, NewType

AdapterName = NewType("AdapterName", str)
"""What a request asks for. It resolves to a digest once, at admission."""

Digest = NewType("Digest", str)
"""The SHA-256, in hex, of an adapter's tensors and of the settings that change its result."""

Activation = Literal["softmax", "sigmoid", "none"]


@dataclass(frozen=True, slots=True)
class Classifier:
    """What the outputs of a classifier's head mean.

    The fields' names are hashed into its digest, and are keys of `registry.json`.
    """

    num_labels: int
    labels: tuple[str, ...]
    """Empty if they have no names."""
    activation: Activation
    pad_token_id: int | None
    """The head reads the last token that is not this one."""


@dataclass(frozen=True, slots=True)
class AdapterInfo:
    """Describes an adapter. It travels with requests and placement tables, in place of tensors."""

    digest: Digest
    num_parameters: int
    """Numbers in the canonical form, before sharding."""
    vocab_size: int
    has_tokenizer: bool = False
    """Whether the store holds a tokenizer or chat template that differs from the base model's."""
    eos_token_ids: tuple[int, ...] = ()
    """Tokens that end a reply, besides the base model's."""
    unsummable: str | None = None
    """What keeps it out of a weighted sum, as in "DoRA"."""
    parts: tuple[tuple[Digest, float], ...] = ()
    """For a weighted sum, the stored adapters and their scales. The sum itself is never stored."""
    classifier: Classifier | None = None
    """Set if it classifies, and then it cannot generate."""
    trained_on: str | None = field(default=None, compare=False)
    """How the base that it was trained on was quantised, if that shows. No part of the digest."""

    @property
    def stored_digests(self) -> tuple[Digest, ...]:
        """The stored adapters that serving this one reads."""
        return tuple(digest for digest, _ in self.parts) or (self.digest,)


class NamedAdapter(NamedTuple):
    """What a request's `model` resolves to."""

    name: AdapterName
    """The one name that all spellings of a path share."""
    info: AdapterInfo
