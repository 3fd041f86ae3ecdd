"""Gemma 4's per-layer inputs: a small embedding of the token, which each layer adds in its way."""

from torch import Tensor

from lora_kernels.interface import Backend
from lora_serve.checkpoint.spec import Role, Site
from lora_serve.model.build_context import BuildContext
from lora_serve.model.forward_batch import ForwardBatch, InputIds
from lora_serve.model.layers.embedding import Embedding
from lora_serve.model.layers.linear import AdaptedLinear
from lora_serve.model.layers.norm import AdaptedNorm, HeadNorms
from lora_serve.model.lora.mapping import LoRABatch


class PerLayerEmbedding:
    """Mixes a row of a second table with a projection of the token's ordinary embedding."""

    def __init__(self, context: BuildContext) -> None:
        spec = context.spec
        self._num_layers = spec.num_layers
        self._projection_scale = spec.hidden_size**-0.5
        multiplier = spec.layers[0].per_layer_input_size ** 0.5
        self._table = Embedding(context, Role.PER_LAYER_EMBEDDING, multiplier)
        self._projection = AdaptedLinear(context, [Role.PER_LAYER_INPUT], layer=None)
        self._norm = HeadNorms(context, [Site(Role.PER_LAYER_INPUT_NORM)])

    def __call__(
        self, input_ids: InputIds, hidden_states: Tensor, loras: LoRABatch, backend: Backend
    ) -> Tensor:
        """Return [num_layers, num_tokens, per_layer_input_size], as a view."""
        projected = backend.linear(hidden_states, self._projection.base)
        self._projection.sites.adapt_linear(projected, hidden_states, loras.metadata, backend)
        projected = self._norm(projected * self._projection_scale, loras.metadata, backend)
        mixed = (projected + self._table(input_ids, loras, backend)) * 2**-0.5
        return mixed.unflatten(1, (self._num_layers, -1)).transpose(0, 1)


class PerLayerInput:
    """Turns one layer's input into an update, gated by the residual. Every shard has all of it."""

    def __init__(self, context: BuildContext, layer: int) -> None:
        self._layer = layer
        self.gate_proj = AdaptedLinear(context, [Role.PER_LAYER_GATE], layer)
        self.out_proj = AdaptedLinear(context, [Role.PER_LAYER_OUTPUT], layer)
        self.norm = AdaptedNorm(context, Site(Role.PER_LAYER_OUTPUT_NORM, layer))

    def __call__(self, residual: Tensor, batch: ForwardBatch) -> Tensor:
        gates = self.gate_proj(residual, batch)
        gated = batch.backend.gate(batch.per_layer_inputs[self._layer], gates, "gelu_tanh")
        return self.norm(self.out_proj(gated, batch), None, batch)
