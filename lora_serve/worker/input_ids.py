"""Brings a step's tokens to the device, with those that the host has not yet seen."""

import numpy as np
import torch
from torch import Tensor

from lora_serve.engine.plan import PENDING, InvalidPlanError, StepPlan
from lora_serve.model.distributed import TPGroup
from lora_serve.model.forward_batch import InputIds
from lora_serve.model.lora.mapping import LoRABatch
from lora_serve.model.transfer import upload, upload_all


class InputIdsBuilder:
    """Puts the tokens that the last step sampled in place of `PENDING`, without waiting for it."""

    def __init__(self, tp_group: TPGroup, device: torch.device) -> None:
        self.last_sampled: Tensor | None = None
        """[num_logits] The last step's tokens, on the device. The runner sets them."""
        self._tp_group = tp_group
        self._device = device

    def build(self, plan: StepPlan, loras: LoRABatch, vocab_sizes: np.ndarray) -> InputIds:
        """Check the plan's tokens against their `vocab_sizes`, and return them."""
        on_host = plan.input_ids
        if on_host.min() < PENDING or (on_host >= vocab_sizes).any():
            raise InvalidPlanError("the step plan has a token outside its own vocabulary")
        vocab_size = int(vocab_sizes.max())
        if not len(plan.pending_rows):
            return InputIds(on_host, upload(self._device, on_host), vocab_size)

        pending = np.flatnonzero(on_host == PENDING).astype(np.int32)
        for _, tokens in loras.by_adapter(lambda layout: layout.adapts_embedding):
            if PENDING in on_host[tokens]:
                raise InvalidPlanError("the step plan has a pending token for an adapted embedding")

        on_device, places, rows = upload_all(self._device, on_host, pending, plan.pending_rows)
        on_device[places] = self._agreed_tokens(plan)[rows]
        return InputIds(on_host, on_device, vocab_size)

    def _agreed_tokens(self, plan: StepPlan) -> Tensor:
        """Return the first shard's tokens, which are the ones that the engine is told of."""
        sampled = self.last_sampled
        rows = plan.pending_rows
        if sampled is None or rows.min() < 0 or rows.max() >= len(sampled):
            raise InvalidPlanError("the step plan has a pending token that no step has sampled")
        # Logits that are not finite give -1, and a bad index in the embedding would end the device.
        return self._tp_group.all_gather(sampled.clamp(min=0).int())[0]
