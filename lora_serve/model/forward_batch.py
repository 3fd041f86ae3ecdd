"""The one input of the decoder layers, whether a step is eager, recorded or captured."""

from dataclasses import dataclass

from torch import Tensor

from lora_kernels.interface import Backend
from lora_kernels.metadata import AttentionMetadata
from lora_serve.model.lora.mapping import LoRAMetadata


@dataclass(frozen=True, slots=True)
class ForwardBatch:
    """A step's tokens on the device. `worker/input_batch.py` builds it from a `StepPlan`."""

    inputs_embeds: Tensor
    """[num_tokens, hidden_size] The layers overwrite it: it becomes the residual stream."""
    attn_metadata: AttentionMetadata
    lora: LoRAMetadata | None
    """None if no token has an adapter that acts in the layers."""
    backend: Backend
    """Runs every operation. It travels with the batch, so that a self-check can swap it."""
