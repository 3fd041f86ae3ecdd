"""Speculative decoding with an adapter's Medusa heads, which draft the tokens after the next one.

The following step feeds the drafts, and the engine keeps those that the model then samples itself.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from lora_kernels.interface import Backend
from lora_kernels.packed_adapter import BIAS_COLUMNS
from lora_kernels.pool import Pool
from lora_serve.engine.plan import StepPlan
from lora_serve.model.layers.lm_head import LMHead
from lora_serve.model.lora.mapping import LoadedAdapter, LoRABatch
from lora_serve.model.transfer import upload, upload_all

_NO_DRAFT = -2
"""No sampled token equals this, not even the -1 of logits that are not finite."""


def propose(
    plan: StepPlan,
    hidden_states: Tensor,
    sampled_token_ids: Tensor,
    loras: LoRABatch,
    lm_head: LMHead,
    backend: Backend,
) -> Tensor:
    """Return each drafter's drafts, padded with -1. The inputs have the rows of the logits."""
    hidden_states = hidden_states[_last_accepted_rows(plan, sampled_token_ids)]
    first_rows = [drafter.logits_row for drafter in plan.drafters]
    lora_indices = loras.token_lora_indices[first_rows]
    latest_tokens = plan.input_ids[plan.logits_indices[first_rows]]

    def draft_with(lora_index: int, own_states: Tensor) -> Tensor:
        adapter = loras.adapters[lora_index]
        latest_token = int(latest_tokens[lora_indices == lora_index].max())
        logits = _head_logits(own_states, adapter, loras.pool, lm_head, latest_token, backend)
        token_ids = backend.argmax(logits[:, : adapter.layout.vocab_size])
        return token_ids.view(-1, len(own_states)).T

    distinct = list(dict.fromkeys(lora_indices.tolist()))
    if len(distinct) == 1:
        return draft_with(distinct[0], hidden_states)

    max_num_heads = max(len(loras.adapters[index].layout.medusa_heads) for index in distinct)
    drafts = torch.full((len(plan.drafters), max_num_heads), -1, device=backend.device)
    for lora_index in distinct:
        drafters = upload(backend.device, np.flatnonzero(lora_indices == lora_index))
        own_drafts = draft_with(lora_index, hidden_states[drafters])
        drafts[drafters, : own_drafts.shape[1]] = own_drafts
    return drafts


def _last_accepted_rows(plan: StepPlan, sampled_token_ids: Tensor) -> Tensor:
    """Find, for each drafter, the last row of logits whose input token turned out to be right."""
    first_rows, num_drafts = np.array(plan.drafters).T
    offsets = np.arange(num_drafts.max())
    # Both are [num_drafters, the most drafts]: each row, and the draft that was fed after it.
    rows = np.minimum(first_rows[:, None] + offsets, len(plan.logits_indices) - 1)
    next_tokens = np.minimum(plan.logits_indices[rows] + 1, len(plan.input_ids) - 1)
    drafts = np.where(offsets < num_drafts[:, None], plan.input_ids[next_tokens], _NO_DRAFT)

    device_first_rows, device_rows, device_drafts = upload_all(
        sampled_token_ids.device, first_rows, rows, drafts
    )
    is_match = sampled_token_ids[device_rows] == device_drafts
    num_accepted = is_match.cumprod(dim=1).sum(dim=1)
    return device_first_rows + num_accepted


def _head_logits(
    hidden_states: Tensor,
    adapter: LoadedAdapter,
    pool: Pool,
    lm_head: LMHead,
    latest_token: int,
    backend: Backend,
) -> Tensor:
    """Return the logits of all rows for the first Medusa head, then for the second, and so on."""
    heads = adapter.layout.medusa_heads
    outputs = []
    for head in heads:
        x = hidden_states
        for block in head.blocks:
            with_ones = pad(x, (0, BIAS_COLUMNS), value=1)
            x = x + silu(backend.paged_linear(with_ones, pool, adapter.descriptor_page, block))
        if head.output:
            x = backend.paged_linear(x, pool, adapter.descriptor_page, head.output)
        outputs.append(x)
    if heads[0].output:
        return lm_head.gather(torch.cat(outputs))
    return lm_head.draft_logits(torch.cat(outputs), latest_token, backend)
