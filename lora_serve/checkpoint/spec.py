"""The shape of a base model, in terms that every family shares.

A `ModelSpec` has three views. `layers` says what each layer computes. `sites` lists each weight
with its widths and its sharding. `modules` groups the sites as checkpoints and adapters name them.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import TYPE_CHECKING, Literal, NamedTuple

from lora_serve.checkpoint.layer_spec import AttentionSpec, LayerSpec, MlpSpec, RopeSpec
from lora_serve.checkpoint.quantization.config import QuantizationSpec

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

    # Gemma 2 and later
    ATTENTION_OUTPUT_NORM = "attention_output_norm"
    MLP_OUTPUT_NORM = "mlp_output_norm"

    # Qwen3.5
    ATTENTION_GATE = "attention_gate"
    SHARED_EXPERT_GATE = "shared_expert_gate"
    DELTA_Q = "delta_q"
    DELTA_K = "delta_k"
    DELTA_V = "delta_v"
    DELTA_Z = "delta_z"
    DELTA_B = "delta_b"
    DELTA_A = "delta_a"
    DELTA_NORM = "delta_norm"
    DELTA_O = "delta_o"

    # Gemma 4
    SHARED_EXPERT_OUTPUT_NORM = "shared_expert_output_norm"
    EXPERTS_NORM = "experts_norm"
    EXPERTS_OUTPUT_NORM = "experts_output_norm"
    PER_LAYER_EMBEDDING = "per_layer_embedding"
    PER_LAYER_INPUT = "per_layer_input"
    PER_LAYER_INPUT_NORM = "per_layer_input_norm"
    PER_LAYER_GATE = "per_layer_gate"
    PER_LAYER_OUTPUT = "per_layer_output"
    PER_LAYER_OUTPUT_NORM = "per_layer_output_norm"

    # Those of `ModelSpec.constants`
    DELTA_CONV = "delta_conv"
    DELTA_A_LOG = "delta_a_log"
    DELTA_DT_BIAS = "delta_dt_bias"
    ROUTER_SCALE = "router_scale"
    EXPERT_SCALES = "expert_scales"
    LAYER_SCALE = "layer_scale"

    @property
    def is_norm(self) -> bool:
        return self in _NORMS

    @property
    def is_lookup(self) -> bool:
        return self in _LOOKUPS


_NORMS = frozenset(role for role in Role if role.endswith("_norm"))
_LOOKUPS = frozenset((Role.EMBEDDING, Role.POSITIONS, Role.PER_LAYER_EMBEDDING))


def mlp_input_roles(mlp: MlpSpec) -> tuple[Role, ...]:
    """Return the projections whose outputs go into the activation."""
    return (Role.GATE, Role.UP) if mlp.is_gated else (Role.UP,)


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
    weight_offset: float = 0.0
    """What a norm adds to its saved weight, in float32. Gemma's multiplies by 1 + weight."""


@dataclass(frozen=True, slots=True)
class Module:
    """The sites that checkpoints and adapters keep under one path.

    A fused module, such as GPT-2's `c_attn`, has several. As a rule their outputs lie one after
    another.
    """

    sites: tuple[Site, ...]
    widths: tuple[int, ...]
    """The number of outputs of each site."""
    in_features: int
    has_bias: bool
    is_transposed: bool
    """Whether this is a linear that the checkpoint stores as [in_features, out_features]."""
    num_interleaved_heads: int = 1
    """The outputs go head by head, with every site's in each, as Qwen3.5's query and gate do."""
    is_repeated: bool = False
    """Whether every site takes all the outputs, as Gemma 4's key and value do."""

    @property
    def site(self) -> Site:
        """The first site, which is the only one unless the module is a fused linear."""
        return self.sites[0]

    @property
    def out_features(self) -> int:
        return self.widths[0] if self.is_repeated else sum(self.widths)


@dataclass(frozen=True, slots=True)
class ModelSpec:
    """All that the server knows of a base model, short of its weights and its tokenizer."""

    family: str
    """The `model_type` of its config."""
    vocab_size: int
    hidden_size: int
    max_position_embeddings: int
    """The context that is served unless another is asked for."""
    length_limit: int
    """The longest context that may be asked for."""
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
    constants: Mapping[Site, tuple[int, ...]]
    """The shapes of the tensors that belong to no module, and that no adapter can change."""
    unused_modules: frozenset[str]
    """The paths of modules that files may hold, though the model never runs them."""
    key_map: "KeyMap"
    embedding_multiplier: float = 1.0
    logit_multiplier: float = 1.0
    logit_softcap: float | None = None
    """If set, a logit x becomes softcap * tanh(x / softcap)."""
    overflows_float16: bool = False
    """Whether the family's activations are known to pass float16's range."""
    length_limit_reason: str = ""
    """Why `length_limit` is below the config's own length, if it is."""
    eos_token_ids: frozenset[int] = frozenset()
    configured_eos_token_ids: frozenset[int] = frozenset()
    """Those that the configs alone give. An adapter's digest leaves these out, so their meaning
    must not change."""
    pad_token_id: int | None = None
    """Only classifiers use it."""
    has_separate_head: bool = False
    """The config ties the head to the embedding, but the checkpoint holds two different weights.
    Only `Weights` can tell."""
    quantization: QuantizationSpec | None = None
    """How the checkpoint's files are quantised. `--quantization` does not show here."""

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def distinct_layers(self) -> set[int]:
        """The index of the first layer of each kind. Later ones launch the same kernels."""
        return {self.layers.index(layer) for layer in self.layers}

    @property
    def has_experts(self) -> bool:
        return any(layer.mlp.moe for layer in self.layers)

    @property
    def quantization_scheme(self) -> str | None:
        return self.quantization.scheme if self.quantization else None

    @property
    def is_head_tied(self) -> bool:
        """Whether the head and the embedding really are one weight."""
        return self.tie_word_embeddings and not self.has_separate_head

    @property
    def ropes(self) -> set[RopeSpec]:
        mixers = [layer.mixer for layer in self.layers]
        return {mixer.rope for mixer in mixers if isinstance(mixer, AttentionSpec) and mixer.rope}

    @property
    def long_rope_len(self) -> int | None:
        """Under LongRoPE, the length past which a sequence is computed with the long table."""
        return next((rope.original_length for rope in self.ropes if rope.kind == "longrope"), None)

    @property
    def max_tp_size(self) -> int:
        """The most shards that the model can be cut into. Each needs a head in every layer."""
        return min(layer.mixer.num_heads for layer in self.layers)
