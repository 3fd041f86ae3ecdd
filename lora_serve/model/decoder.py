"""The decoder of every supported family, as its `LayerSpec`s describe it.

Everything here and in the layers it builds must be an operation of `batch.backend`. A CPU step
records those and plays them later, so a torch call between them would run on numbers that do not
exist yet. Warm-up refuses a decoder that makes one.
"""

from torch import Tensor

from lora_serve.checkpoint.layer_spec import DeltaNetSpec
from lora_serve.checkpoint.spec import Role, Site
from lora_serve.model.build_context import BuildContext
from lora_serve.model.forward_batch import ForwardBatch
from lora_serve.model.layers.attention import Attention
from lora_serve.model.layers.delta_net import DeltaNet
from lora_serve.model.layers.mlp import MLP
from lora_serve.model.layers.moe import MoE, NormedMoE
from lora_serve.model.layers.norm import AdaptedNorm
from lora_serve.model.layers.per_layer_input import PerLayerInput


class DecoderLayer:
    """A pre-norm layer. Each norm first adds the update before it to `residual`, in place."""

    def __init__(self, context: BuildContext, layer: int) -> None:
        def norm(role: Role) -> AdaptedNorm:
            return AdaptedNorm(context, Site(role, layer))

        spec = context.spec.layers[layer]
        self._tp_group = context.tp_group
        self._residual_multiplier = spec.residual_multiplier
        self.mixer_norm = norm(Role.ATTENTION_NORM)
        self.mixer = _build_mixer(context, layer)
        self.mixer_output_norm = norm(Role.ATTENTION_OUTPUT_NORM) if spec.has_output_norms else None
        self.mlp_norm = norm(Role.MLP_NORM)
        self.mlp = _build_mlp(context, layer)
        self.mlp_output_norm = norm(Role.MLP_OUTPUT_NORM) if spec.has_output_norms else None
        self.per_layer_input = PerLayerInput(context, layer) if spec.per_layer_input_size else None
        self._output_scale = 1.0
        if spec.has_output_scale:
            self._output_scale = context.weights.constant(Site(Role.LAYER_SCALE, layer)).item()

    def mix(self, residual: Tensor, update: Tensor | None, batch: ForwardBatch) -> Tensor:
        """Take the update of the layer before, and return the mixer's."""
        hidden_states = self.mixer_norm(residual, update, batch)
        output = self._tp_group.all_reduce(self.mixer(hidden_states, batch))
        return self._as_update(output, self.mixer_output_norm, batch)

    def feed_forward(self, residual: Tensor, update: Tensor, batch: ForwardBatch) -> Tensor | None:
        """Take the mixer's update, and return this layer's last if it is not added."""
        hidden_states = self.mlp_norm(residual, update, batch)
        if isinstance(self.mlp, NormedMoE):
            output = self.mlp(hidden_states, residual, batch)
        else:
            output = self._tp_group.all_reduce(self.mlp(hidden_states, batch))
        update = self._as_update(output, self.mlp_output_norm, batch)

        if self.per_layer_input:
            batch.backend.add(residual, update)
            update = self.per_layer_input(residual, batch)
        if self._output_scale == 1:
            return update
        batch.backend.add(residual, update)
        batch.backend.scale(residual, self._output_scale)
        return None

    def _as_update(self, output: Tensor, norm: AdaptedNorm | None, batch: ForwardBatch) -> Tensor:
        """Turn a branch's output into what is added to the residual."""
        if norm:
            output = norm(output, None, batch)
        if self._residual_multiplier != 1:
            batch.backend.scale(output, self._residual_multiplier)
        return output


class Decoder:
    """All the layers, and the final norm."""

    def __init__(self, context: BuildContext) -> None:
        self.layers = [DecoderLayer(context, layer) for layer in range(context.spec.num_layers)]
        self.final_norm = AdaptedNorm(context, Site(Role.FINAL_NORM))

    def __call__(self, batch: ForwardBatch) -> Tensor:
        """Return the last hidden states, [num_tokens, hidden_size]."""
        return self.after_last_mixer(self.through_last_mixer(batch), batch)

    def through_last_mixer(self, batch: ForwardBatch) -> Tensor:
        """Run all that writes the cache, and return the last mixer's update."""
        residual = batch.inputs_embeds
        update = None
        for layer in self.layers[:-1]:
            update = layer.mix(residual, update, batch)
            update = layer.feed_forward(residual, update, batch)
        return self.layers[-1].mix(residual, update, batch)

    def after_last_mixer(self, update: Tensor, batch: ForwardBatch) -> Tensor:
        """Run the rest. Tokens no longer meet there, so `batch` may be any selection of them."""
        residual = batch.inputs_embeds
        last_update = self.layers[-1].feed_forward(residual, update, batch)
        return self.final_norm(residual, last_update, batch)


def _build_mixer(context: BuildContext, layer: int) -> Attention | DeltaNet:
    spec = context.spec.layers[layer].mixer
    if isinstance(spec, DeltaNetSpec):
        return DeltaNet(context, layer, spec)
    return Attention(context, layer, spec)


def _build_mlp(context: BuildContext, layer: int) -> MLP | MoE | NormedMoE:
    moe = context.spec.layers[layer].mlp.moe
    if not moe:
        return MLP(context, layer)
    return NormedMoE(context, layer) if moe.has_branch_norms else MoE(context, layer)
