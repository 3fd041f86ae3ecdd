"""The operations that a decoder needs. Each docstring holds the operation's formula."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from lora_kernels.metadata import (
    AttentionLayer,
    AttentionMetadata,
    DeltaNetLayer,
    Filters,
    LoRAMapping,
    PenaltyMetadata,
    Projection,
    Routing,
    Segments,
)
from lora_kernels.pool import PagedMatrix, Pool
from lora_kernels.quantized import Weight, dense, fuse, take_rows

Activation = Literal["swiglu", "geglu_tanh", "gelu_tanh"]
Gate = Literal["sigmoid", "silu", "gelu_tanh"]


@dataclass(frozen=True)
class LinearWeights:
    """A base linear, or a stack of experts' linears, as the backend that packed it laid it out."""

    parts: tuple[Any, ...]
    """Weights whose outputs lie side by side. There are several only if they differ in kind."""
    bias: Tensor | None
    out_features: int


def dense_weight(linear: LinearWeights, dtype: torch.dtype) -> Tensor:
    """Return the whole weight of a linear that `Backend.pack` made, in floating point."""
    parts = [dense(part).to(dtype) for part in linear.parts]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-2)


@dataclass(frozen=True)
class NormWeights:
    """A LayerNorm or an RMSNorm. Its tensors are float32, in which Gemma's 1 + w loses no bits."""

    weight: Tensor
    bias: Tensor | None
    eps: float
    subtracts_mean: bool


class Backend(ABC):
    """The kernels for one kind of device. No operation waits for the device.

    Activations are contiguous [rows, features] tensors in `activation_dtype`, which KV has too.
    Each linear has a dtype of its own, and adapters have their pool's.

    The operations that have a body here are written in plain torch, for the backends to share.
    """

    max_segment_len: int
    """The most rows that a segment may have."""

    def __init__(self, device: torch.device, activation_dtype: torch.dtype) -> None:
        self.device = device
        self.activation_dtype = activation_dtype

    def simplify(self, operation: str) -> str | None:
        """Run an operation in a simpler and slower way from now on, and return what that is.

        It is None if there is no way that is simpler than the present one.
        """
        return None

    # Base weights

    def pack(self, parts: Sequence[Weight], bias: Tensor | None = None) -> LinearWeights:
        """Copy weights to the device as one linear, which keeps their dtypes and their codes.

        Each part is [out_features, in_features], or a stack of those with one for each expert.
        The parts' outputs lie side by side, as those of q, k and v do.
        """
        copies = [part.to(self.device, copy=True) for part in parts]
        fused = [weight.contiguous() for weight in fuse(copies)]
        if bias is not None:
            bias = bias.to(self.device, self.activation_dtype, copy=True)
        return LinearWeights(tuple(fused), bias, sum(part.shape[-2] for part in fused))

    def first_outputs(self, linear: LinearWeights, out_features: int) -> LinearWeights:
        """Return a view of the first outputs of a linear that has one part and no bias."""
        (weight,) = linear.parts
        return LinearWeights((take_rows(weight, slice(out_features)),), None, out_features)

    def linear(self, x: Tensor, linear: LinearWeights) -> Tensor:
        """Return x @ weight.T + bias. Activations are never quantised."""
        return torch.nn.functional.linear(x, dense_weight(linear, x.dtype), linear.bias)

    # Adapters

    @abstractmethod
    def add_lora(self, y: Tensor, x: Tensor, projection: Projection, mapping: LoRAMapping) -> None:
        """y[row, site's columns] += scale * x[row] @ A.T @ B.T

        A row is left alone at the sites where its adapter has no factors.
        """

    def linear_with_lora(
        self, x: Tensor, linear: LinearWeights, projection: Projection, mapping: LoRAMapping
    ) -> Tensor:
        """Return the result of `linear`, after `add_lora`. A backend may overlap the two."""
        y = self.linear(x, linear)
        self.add_lora(y, x, projection, mapping)
        return y

    @abstractmethod
    def affine(self, y: Tensor, x: Tensor, projection: Projection, mapping: LoRAMapping) -> None:
        """y[row, site's columns] = gain * x[row, site's columns] + bias

        A row is left alone at the sites where its adapter has no gain and bias, and in any columns
        past the projection's. `x` may be `y`.
        """

    @abstractmethod
    def paged_linear(self, x: Tensor, pool: Pool, descriptor: int, matrix: PagedMatrix) -> Tensor:
        """Return x @ matrix.T, for a matrix of one adapter."""

    # Norms and activations

    @abstractmethod
    def norm(self, x: Tensor, norm: NormWeights, add: Tensor | None = None) -> Tensor:
        """First x += add, in place. Then return c / sqrt(mean(c * c) + eps) * weight + bias.

        c is x - mean(x) if the norm subtracts the mean, and otherwise x.
        """

    @abstractmethod
    def norm_heads(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Return x, with head h of each row replaced by h / sqrt(mean(h * h) + eps) * weight[h].

        `weight` is float32 [num_heads, head_dim]. Any further heads of x are only copied.
        """

    @abstractmethod
    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        """Return silu(left half) * right half, gelu(left half) * right half, or gelu(x).

        GELU is always its tanh approximation.
        """

    @abstractmethod
    def gate(self, x: Tensor, gates: Tensor, function: Gate) -> Tensor:
        """Return x * function(gates).

        `gates` has one column for all of x's, or one for each and then any that are ignored.
        """

    @abstractmethod
    def scale(self, x: Tensor, factor: float) -> None:
        """x *= factor. x may also be float32 logits."""

    @abstractmethod
    def softcap(self, x: Tensor, cap: float) -> None:
        """x = cap * tanh(x / cap), for float32 logits. A NaN stays one."""

    @abstractmethod
    def add(self, x: Tensor, other: Tensor) -> None:
        """x += other"""

    # Attention

    @abstractmethod
    def store_kv(
        self, qkv: Tensor, cos_sin: Tensor | None, layer: AttentionLayer, batch: AttentionMetadata
    ) -> None:
        """Rotate q in place, and write v and the rotated k to their pages.

        `qkv` is [num_tokens, (num_heads + 2 * num_kv_heads) * head_dim]. `cos_sin` is float32
        [rope positions, rotary_dim]. A head's first rotary_dim features turn, and any others pass.
        A row has the cosines and then the sines of the angles by which the first half of those
        features turns towards the second.
        """

    @abstractmethod
    def attend(self, qkv: Tensor, layer: AttentionLayer, batch: AttentionMetadata) -> Tensor:
        """Return softmax(scale * q @ k.T) @ v, over the stored positions p - window < i <= p.

        The result is [num_tokens, num_heads * head_dim]. The slots past a sequence's last
        position, and the blocks before its first token's window, may hold anything.
        """

    # Recurrent layers

    @abstractmethod
    def delta_net(
        self, qkv: Tensor, zba: Tensor, layer: DeltaNetLayer, batch: AttentionMetadata
    ) -> Tensor:
        """Run a gated delta net over each sequence, and return [num_tokens, value heads * dim].

        `qkv` has all q heads, then all k, then all v. The last columns of `zba` are a b for each
        value head, and then an a for each. Value head j uses key head j * num_key_heads //
        num_value_heads. With S the head's [key_dim, value_dim] state, which starts as zeros, and
        with the convolution seeing zeros before position 0, each token does this in float32:

            q, k, v = silu(causal convolution of qkv, channel by channel)
            q = q / sqrt(q @ q + 1e-6) / sqrt(key_dim)
            k = k / sqrt(k @ k + 1e-6)
            S = S * exp(-decay_rate * softplus(a + dt_bias))
            S = S + outer(k, sigmoid(b) * (v - k @ S))
            result = q @ S

        The state that is stored is the one after `batch.state_lens` tokens. Tokens go one by one in
        a prefill too, so that chunking changes no bit.
        """

    # Mixtures of experts

    @abstractmethod
    def route(
        self,
        router_logits: Tensor,
        top_k: int,
        renormalise: bool,
        expert_scales: Tensor | None = None,
    ) -> Routing:
        """Choose each token's `top_k` largest logits, and weigh them by a softmax.

        The softmax is over the chosen logits if `renormalise`, and otherwise over all. Among equal
        logits the first wins. A NaN counts as the largest, and makes the token's weights NaN. Last,
        each weight is multiplied by its expert's float32 scale, if there are any.
        """

    def repeat_rows(self, x: Tensor, times: int) -> Tensor:
        """Return y, with y[row] = x[row // times]."""
        return x[:, None].expand(-1, times, -1).flatten(0, 1).contiguous()

    def group_rows(self, keys: Tensor, num_keys: int) -> Segments:
        """Group rows into segments by their `keys`, read flat. Rows with the key -1 are in none.

        The result's shape does not depend on the keys' values, so nothing waits for them.
        """
        keys = keys.flatten()
        max_len = self.max_segment_len
        sorted_keys, rows = torch.where(keys < 0, num_keys, keys).sort(stable=True)
        key_starts = torch.searchsorted(sorted_keys, sorted_keys)
        key_ends = torch.searchsorted(sorted_keys, sorted_keys, right=True)

        places = torch.arange(len(keys), device=keys.device)
        opens_segment = ((places - key_starts) % max_len == 0) & (sorted_keys < num_keys)
        starts = (~opens_segment).argsort(stable=True)[: self.max_num_segments(len(keys), num_keys)]
        counts = (key_ends - places).clamp(max=max_len)
        spans = torch.stack([sorted_keys[starts], starts, counts[starts]], dim=1)
        return Segments(rows.int(), (spans * opens_segment[starts, None]).int())

    def max_num_segments(self, num_rows: int, num_keys: int) -> int:
        """Count the segments that rows with any keys could need."""
        return min(num_rows, num_keys + num_rows // self.max_segment_len)

    @abstractmethod
    def grouped_linear(self, x: Tensor, linear: LinearWeights, experts: Segments) -> Tensor:
        """Return y, with y[row] = x[row] @ weight[row's key].T. The segments cover every row."""

    def map_to_experts(
        self, mapping: LoRAMapping, expert_ids: Tensor, num_experts: int, sites_per_expert: int
    ) -> LoRAMapping:
        """Turn the mapping of some tokens into that of the rows which they send to `expert_ids`.

        Each pair of an adapter and an expert becomes an adapter of its own, at the index
        `adapter * num_experts + expert`, with its sites shifted by `expert * sites_per_expert`.
        """
        shifts = torch.arange(num_experts, dtype=torch.int32, device=self.device) * sites_per_expert
        descriptors = mapping.loras[:, :1]
        loras = torch.stack(torch.broadcast_tensors(descriptors, shifts), dim=-1).flatten(0, 1)
        of_tokens = mapping.token_lora_indices[:, None]
        of_rows = torch.where(of_tokens < 0, -1, of_tokens * num_experts + expert_ids).flatten()
        segments = self.group_rows(of_rows, len(loras))
        return LoRAMapping(mapping.pool, loras, of_rows, segments, mapping.max_rank)

    @abstractmethod
    def combine(self, x: Tensor, weights: Tensor) -> Tensor:
        """Return y, with y[token] = sum over k of weights[token, k] * x[token * top_k + k]."""

    # Sampling

    def argmax(self, x: Tensor) -> Tensor:
        """Return the first largest column of each row, or its first NaN."""
        return x.argmax(dim=-1)

    @abstractmethod
    def apply_penalties(self, logits: Tensor, penalties: PenaltyMetadata) -> None:
        """Change each float32 logit x of the rows that `penalties` lists.

        With n the number of times that its token is in the history after the prompt:

            x = x / repetition if x > 0 else x * repetition, if its token is anywhere in the history
            x = x - frequency * n - presence * min(n, 1) + its token's bias

        Tokens outside the vocabulary are ignored.
        """

    @abstractmethod
    def truncate(self, probs: Tensor, filters: Filters) -> None:
        """Set to zero the float32 probabilities that a filter drops, in the rows that it lists.

        With s a row's probabilities from the largest down, those stay that are no less than any of:

            s[top_k - 1]
            s[i], for the first i with sum(s[: i + 1]) >= top_p * sum(s[:top_k]), if top_p < 1
            min_p * s[0]
        """

    def draw(self, probs: Tensor, uniforms: Tensor) -> Tensor:
        """Return each row's first column i with sum(row[: i + 1]) > its uniform number * sum(row).

        The column of a row with a NaN is arbitrary, but it exists.
        """
        cumulative = probs.cumsum(dim=-1)
        goals = uniforms[:, None] * cumulative[:, -1:]
        drawn = torch.searchsorted(cumulative, goals, right=True).clamp(max=probs.shape[1] - 1)
        # A GPU's parallel scan can rise by a rounding error over a token that has no probability.
        is_possible = probs.gather(1, drawn)[:, 0] > 0
        return torch.where(is_possible, drawn[:, 0], probs.argmax(dim=-1))


class RecordingBackend(Backend):
    """A backend that can record its own launches and replay them, as CUDA does with a graph.

    A recording holds nothing but those launches. So the operations that layers call must be
    kernels through and through, and may use torch only to allocate and to take views.
    """

    @abstractmethod
    def capture(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Record the kernels that `work` launches, without running them, and return their replay.

        Recordings share memory, so a result lasts until the next replay.
        """
