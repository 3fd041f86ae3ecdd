"""The shape of a base model, in terms that every family shares."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal, NamedTuple


class Role(StrEnum):
    """What a weight does in the decoder."""

    EMBEDDING = "embedding"
    POSITIONS = "positions"
    ATTENTION_NORM = "attention_norm"
    Q = "q"
    K = "k"
    V = "v"
    Q_NORM = "q_norm"
    K_NORM = "k_norm"
    O = "o"  # noqa: E741
    MLP_NORM = "mlp_norm"
    ROUTER = "router"
    GATE = "gate"
    UP = "up"
    DOWN = "down"
    FINAL_NORM = "final_norm"
    HEAD = "head"

    @property
    def is_norm(self) -> bool:
        return self.endswith("norm")

    @property
    def is_lookup(self) -> bool:
        return self in (Role.EMBEDDING, Role.POSITIONS)


class Site(NamedTuple):
    """One weight of the model, and so one place where an adapter can act."""

    role: Role
    layer: int | None = None
    expert: int | None = None


@dataclass(frozen=True, slots=True)
class Module:
    """A module as checkpoints and adapters name it.

    A linear's weight is [outputs, inputs], a lookup table's [inputs, outputs] and a norm's [outputs].
    """

    sites: tuple[Site, ...]
    """Several when the module is fused, as GPT-2's `c_attn` is. They share its outputs equally."""
    in_features: int
    out_features: int
    has_bias: bool = False
    transposed: bool = False
    """A linear that the checkpoint stores as [inputs, outputs]."""


@dataclass(frozen=True, slots=True)
class RopeSpec:
    theta: float
    kind: Literal["default", "linear", "llama3"] = "default"
    factor: float = 1.0
    low_frequency_factor: float = 1.0
    high_frequency_factor: float = 4.0
    original_length: int = 0


@dataclass(frozen=True, slots=True)
class MoESpec:
    num_experts: int
    top_k: int
    intermediate_size: int
    renormalise: bool
    """Whether the chosen experts' weights are scaled to sum to one."""


@dataclass(frozen=True, slots=True)
class ModelSpec:
    family: str
    """The `model_type` of its config."""
    vocab_size: int
    hidden_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_position_embeddings: int
    norm_eps: float
    centred_norm: bool
    """LayerNorm, where False is RMSNorm."""
    activation: Literal["swiglu", "gelu_tanh"]
    rope: RopeSpec | None
    windows: tuple[int | None, ...]
    """How many positions each layer attends to, its own included."""
    moe: MoESpec | None
    tie_word_embeddings: bool
    dtype: str
    eos_token_ids: frozenset[int]
    configured_eos_token_ids: frozenset[int]
    """What the configs alone give. An adapter's digest leaves these out, so their meaning must not change."""
    modules: Mapping[str, Module]
    """By path, as in `model.layers.0.self_attn.q_proj`. Experts are listed one by one."""
    has_separate_head: bool = False
    """The config ties the head, but the checkpoint holds two different tables. Only `Weights` can tell."""

    @property
    def shares_table(self) -> bool:
        return self.tie_word_embeddings and not self.has_separate_head

    @property
    def length_limit(self) -> int:
        """The longest context that may be asked for. Linear rope stretches `max_length` by its factor."""
        if self.rope and self.rope.kind == "linear":
            return max(
                self.max_position_embeddings, int(self.max_position_embeddings * self.rope.factor)
            )
        return self.max_position_embeddings
