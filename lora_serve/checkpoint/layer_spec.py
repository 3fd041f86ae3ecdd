"""What one decoder layer computes. A family describes each of its layers with these."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class RopeSpec:
    """A rotary embedding. `model/layers/rotary.py` has each kind's formula."""

    theta: float
    kind: Literal["default", "linear", "llama3", "yarn", "longrope", "proportional"] = "default"
    factor: float = 1.0
    rotary_fraction: float = 1.0
    """The share of a head's features that turn."""
    amplitude: float = 1.0
    """What the cosines and the sines are multiplied by."""
    original_length: int = 0
    """The context that the model had before it was stretched."""
    slow_turns: float = 0.0
    """A wave with fewer turns than this in `original_length` is fully stretched."""
    fast_turns: float = 0.0
    """One with more turns than this is not stretched."""
    rounds_band: bool = False
    """Whether YaRN widens the band between those two to whole waves."""
    short_factors: tuple[float, ...] = ()
    """LongRoPE's stretch of each wave, in a sequence that fits `original_length`."""
    long_factors: tuple[float, ...] = ()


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
    softcap: float | None = None
    """If set, a scaled score s becomes softcap * tanh(s / softcap)."""
    has_qk_norm: bool = False
    """Whether each head's query and key are normalised before the rotation."""
    has_v_norm: bool = False
    """Whether its value is normalised too, without a weight."""
    has_qkv_bias: bool = False
    has_output_bias: bool = False
    has_output_gate: bool = False
    """Whether the heads' outputs are multiplied by a sigmoid, whose input comes with the query."""
    kv_source_layer: int | None = None
    """The earlier layer whose keys and values this one reads, if it has none of its own."""


@dataclass(frozen=True, slots=True)
class DeltaNetSpec:
    """One layer's gated delta net, which keeps a state of fixed size in place of KV.

    `Backend.delta_net` has the formula.
    """

    num_heads: int
    """Value heads, each of which has a state."""
    num_kv_heads: int
    """Key heads. As in grouped attention, neighbouring heads share one."""
    key_dim: int
    value_dim: int
    conv_width: int


@dataclass(frozen=True, slots=True)
class SharedExpertSpec:
    """A dense MLP that every token passes, beside the experts that it is routed to."""

    intermediate_size: int
    style: Literal["gated", "normed"]
    """Qwen's is multiplied by a sigmoid. In Gemma 4, it and the experts have norms of their own."""


@dataclass(frozen=True, slots=True)
class MoESpec:
    """How a mixture of experts routes each token."""

    num_experts: int
    top_k: int
    renormalise: bool
    """Whether the chosen experts' weights are scaled to sum to one."""
    shared_expert: SharedExpertSpec | None = None

    @property
    def has_branch_norms(self) -> bool:
        return self.shared_expert is not None and self.shared_expert.style == "normed"


@dataclass(frozen=True, slots=True)
class MlpSpec:
    """One layer's MLP. With `moe`, the other fields describe each expert."""

    intermediate_size: int
    activation: Literal["swiglu", "geglu_tanh", "gelu_tanh"]
    has_bias: bool = False
    moe: MoESpec | None = None

    @property
    def is_gated(self) -> bool:
        """Whether there is a gate projection beside the up projection."""
        return self.activation != "gelu_tanh"


@dataclass(frozen=True, slots=True)
class LayerSpec:
    """One pre-norm decoder layer: `x += mixer(norm(x))`, then `x += mlp(norm(x))`."""

    mixer: AttentionSpec | DeltaNetSpec
    mlp: MlpSpec
    has_output_norms: bool = False
    """Whether both results are normalised again before they are added, as in Gemma 2."""
    residual_multiplier: float = 1.0
    """What both results are multiplied by before they are added."""
    per_layer_input_size: int = 0
    """The width of the layer's own embedding of the token, which Gemma 4 adds in a third step."""
    has_output_scale: bool = False
    """Whether the layer ends by multiplying x by a number from the checkpoint."""
