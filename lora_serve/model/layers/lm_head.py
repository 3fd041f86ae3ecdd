"""The head, where an adapter may replace rows, add tokens or add a LoRA."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from lora_kernels.interface import Backend
from lora_serve.checkpoint.spec import Role
from lora_serve.model.build_context import BuildContext
from lora_serve.model.layers.linear import AdaptedLinear
from lora_serve.model.lora.mapping import LoRABatch
from lora_serve.model.sharding import even_part
from lora_serve.model.transfer import upload, upload_all

NUM_COMMON_TOKENS = 8192
"""Drafts choose among so many tokens, or a sixth of the vocabulary if that is more."""


class LMHead:
    """Turns hidden states into logits. Each shard computes its share of the vocabulary."""

    def __init__(self, context: BuildContext) -> None:
        self._tp_group = context.tp_group
        self._vocab_size = context.spec.vocab_size
        self._multiplier = context.spec.logit_multiplier
        self._softcap = context.spec.logit_softcap
        self._linear = AdaptedLinear(context, [Role.HEAD], layer=None)
        base = self._linear.base
        num_common_tokens = min(max(NUM_COMMON_TOKENS, self._vocab_size // 6), base.out_features)
        self._common_tokens = context.backend.first_outputs(base, num_common_tokens)

    def __call__(self, hidden_states: Tensor, loras: LoRABatch, backend: Backend) -> Tensor:
        """Return float32 logits. The columns past a row's own vocabulary hold nothing of use."""
        local_logits = backend.linear(hidden_states, self._linear.base)
        self._replace_rows(local_logits, hidden_states, loras, backend)
        if loras.sites.overlaps(self._linear.sites.mask):
            self._linear.sites.adapt_linear(local_logits, hidden_states, loras.metadata, backend)
        logits = self.gather(local_logits).float()
        logits = self._append_added_tokens(logits, hidden_states, loras, backend)
        if self._multiplier != 1:
            backend.scale(logits, self._multiplier)
        if self._softcap:
            backend.softcap(logits, self._softcap)
        return logits

    def draft_logits(self, hidden_states: Tensor, latest_token: int, backend: Backend) -> Tensor:
        """Return the base's logits of the common tokens, to spare most of a pass over the weight.

        Tokenizers number common tokens first. A rare `latest_token` may mean another language, and
        then all the logits are returned.
        """
        if self._tp_group.tp_size == 1 and latest_token < self._common_tokens.out_features:
            return backend.linear(hidden_states, self._common_tokens)
        return self.gather(backend.linear(hidden_states, self._linear.base))

    def gather(self, local_logits: Tensor) -> Tensor:
        """Return every shard's share of the logits, side by side."""
        tp_size = self._tp_group.tp_size
        if tp_size == 1:
            return local_logits
        widths = [len(even_part(self._vocab_size, tp_size, tp_rank)) for tp_rank in range(tp_size)]
        padded = pad(local_logits, (0, max(widths) - local_logits.shape[1]))
        shares = self._tp_group.all_gather(padded)
        unpadded = [logits[:, :width] for logits, width in zip(shares, widths, strict=True)]
        return torch.cat(unpadded, dim=1)

    def _replace_rows(
        self, local_logits: Tensor, hidden_states: Tensor, loras: LoRABatch, backend: Backend
    ) -> None:
        """Compute again the logits of the tokens for which an adapter has weights of its own."""
        for adapter, tokens in loras.by_adapter(lambda layout: Role.HEAD in layout.replaced_rows):
            replaced = adapter.layout.replaced_rows[Role.HEAD]
            rows, columns = upload_all(backend.device, tokens, replaced.ids)
            local_logits[rows[:, None], columns] = backend.paged_linear(
                hidden_states[rows], loras.pool, adapter.descriptor_page, replaced.values
            )

    def _append_added_tokens(
        self, logits: Tensor, hidden_states: Tensor, loras: LoRABatch, backend: Backend
    ) -> Tensor:
        """Widen `logits` by the tokens that adapters add to the base's vocabulary."""
        for adapter, tokens in loras.by_adapter(lambda layout: layout.added_head_rows):
            weight = adapter.layout.added_head_rows
            assert weight
            vocab_size = adapter.layout.vocab_size
            rows = upload(backend.device, tokens)
            added = backend.paged_linear(
                hidden_states[rows], loras.pool, adapter.descriptor_page, weight
            )
            logits = pad(logits, (0, max(0, vocab_size - logits.shape[1])))
            logits[rows, self._vocab_size : vocab_size] = added.float()
        return logits
