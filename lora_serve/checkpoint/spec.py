"""The shape of a base model, in terms that every family shares.

A `ModelSpec` has three views. `layers` says what each layer computes. `sites` lists each weight
with its widths and its sharding. `modules` groups the sites as checkpoints and adapters name them.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from lora_serve.checkpoint.key_map import KeyMap

NormType = Literal["rms_norm", "layer_norm"]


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
        return self in _NORMS

    @property
    def is_lookup(self) -> bool:
        return self in _LOOKUPS


_NORMS = frozenset((Role.ATTENTION_NORM, Role.Q_NORM, Role.K_NORM, Role.MLP_NORM, Role.FINAL_NORM))
_LOOKUPS = frozenset((Role.EMBEDDING, Role.POSITIONS))


class Site(NamedTuple):
    """One weight of the model, and so one place where an adapter can act."""

    role: Role
    layer: int | None = None
    expert: int | None = None


class Sharding(Enum):
    """How tensor parallelism cuts a weight.

    As in Megatron, a column-parallel linear is cut along its outputs. A row-parallel one is cut
    along its inputs, and the shards' results are summed.
    """

    REPLICATED = auto()
    COLUMN = auto()
    COLUMN_BY_HEADS = auto()
    COLUMN_BY_KV_HEADS = auto()
    ROW = auto()
    ROW_BY_HEADS = auto()

    @property
    def is_row_parallel(self) -> bool:
        return self in (Sharding.ROW, Sharding.ROW_BY_HEADS)


@dataclass(frozen=True, slots=True)
class SiteSpec:
    """The widths of one site's whole weight, and how it is sharded.

    A linear's weight is [out_features, in_features], an embedding's [in_features, out_features],
    and a norm's [out_features].
    """

    in_features: int
    out_features: int
    sharding: Sharding = Sharding.REPLICATED
    has_bias: bool = False


@dataclass(frozen=True, slots=True)
class Module:
    """The sites that checkpoints and adapters keep under one path.

    A fused module, such as GPT-2's `c_attn`, has several. Their outputs lie one after another.
    """

    sites: tuple[Site, ...]
    widths: tuple[int, ...]
    """The number of outputs of each site."""
    in_features: int
    has_bias: bool
    is_transposed: bool
    """Whether this is a linear that the checkpoint stores as [in_features, out_features]."""

    @property
    def site(self) -> Site:
        """The first site, which is the only one unless the module is a fused linear."""
        return self.sites[0]

    @property
    def out_features(self) -> int:
        return sum(self.widths)

    def output_slices(self) -> Iterator[tuple[Site, slice]]:
        """Yield each site with its range of the module's outputs."""
        start = 0
        for site, width in zip(self.sites, self.widths, strict=True):
            yield site, slice(start, start + width)
            start += width


@dataclass(frozen=True, slots=True)
class RopeSpec:
    """The frequencies of a rotary embedding. Only `llama3` reads the last three fields."""

    theta: float
    kind: Literal["default", "linear", "llama3"] = "default"
    factor: float = 1.0
    low_frequency_factor: float = 1.0
    high_frequency_factor: float = 4.0
    original_length: int = 0


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    """One layer's causal self-attention."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    """What the scores are multiplied by before the softmax."""
    rope: RopeSpec | None
    window: int | None = None
    """How many positions a token attends to, its own included. None means all."""
    has_qk_norm: bool = False
    """Whether each head's query and key are normalised before the rotation."""
    has_qkv_bias: bool = False
    has_output_bias: bool = False


@dataclass(frozen=True, slots=True)
class MoESpec:
    """How a mixture of experts routes each token."""

    num_experts: int
    top_k: int
    renormalise: bool
    """Whether the chosen experts' weights are scaled to sum to one."""


@dataclass(frozen=True, slots=True)
class MlpSpec:
    """One layer's MLP. With `moe`, the other fields describe each expert."""

    intermediate_size: int
    activation: Literal["swiglu", "gelu_tanh"]
    has_bias: bool = False
    moe: MoESpec | None = None

    @property
    def is_gated(self) -> bool:
        """Whether there is a gate projection beside the up projection."""
        return self.activation == "swiglu"

    @property
    def input_roles(self) -> tuple[Role, ...]:
        """The projections whose outputs go into the activation."""
        return (Role.GATE, Role.UP) if self.is_gated else (Role.UP,)


@dataclass(frozen=True, slots=True)
class LayerSpec:
    """One pre-norm decoder layer: `x += mixer(norm(x))`, then `x += mlp(norm(x))`."""

    mixer: AttentionSpec
    mlp: MlpSpec


@dataclass(frozen=True, slots=True)
class ModelSpec:
    """All that the server knows of a base model, short of its weights and its tokenizer."""

    family: str
    """The `model_type` of its config."""
    vocab_size: int
    hidden_size: int
    max_position_embeddings: int
    layers: tuple[LayerSpec, ...]
    norm_type: NormType
    norm_eps: float
    tie_word_embeddings: bool
    dtype: str
    sites: Mapping[Site, SiteSpec]
    """Every weight, in the order of use. The LoRA kernels rely on that order: q, k and v are
    neighbours, as are gate and up, and a layer's experts follow one another."""
    modules: Mapping[str, Module]
    """By path, as in `model.layers.0.self_attn.q_proj`. Experts are listed one by one."""
    key_map: "KeyMap"
    eos_token_ids: frozenset[int] = frozenset()
    configured_eos_token_ids: frozenset[int] = frozenset()
    """Those that the configs alone give. An adapter's digest leaves these out, so their meaning
    must not change."""
    has_separate_head: bool = False
    """The config ties the head to the embedding, but the checkpoint holds two different weights.
    Only `Weights` can tell."""

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def has_experts(self) -> bool:
        return any(layer.mlp.moe for layer in self.layers)

    @property
    def is_head_tied(self) -> bool:
        """Whether the head and the embedding really are one weight."""
        return self.tie_word_embeddings and not self.has_separate_head

    @property
    def length_limit(self) -> int:
        """The longest context that may be asked for. Linear rope stretches it by its factor."""
        ropes = (layer.mixer.rope for layer in self.layers)
        factors = [rope.factor for rope in ropes if rope and rope.kind == "linear"]
        return int(self.max_position_embeddings * max([1, *factors]))

    @property
    def max_tp_size(self) -> int:
        """The most shards that the model can be cut into. Each needs a head in every layer."""
        return min(layer.mixer.num_heads for layer in self.layers)
