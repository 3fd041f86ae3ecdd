"""Medusa heads: guesses at the tokens after the next one. The model checks them in the following step."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from lora_kernels.interface import Backend
from lora_kernels.packed_adapter import BIAS_COLUMNS
from lora_kernels.pool import Pool
from lora_serve.engine.plan import StepPlan
from lora_serve.model.forward_batch import LoadedAdapter, LoRABatch, upload
from lora_serve.model.layers.embedding import LMHead


def draft(
    plan: StepPlan, hidden: Tensor, picks: Tensor, rows: LoRABatch, head: LMHead, backend: Backend
) -> Tensor:
    """[drafters, the most heads], padded with -1. `hidden`, `picks` and `rows` are those of the logits."""
    states = hidden[_last_accepted(plan, picks)]
    firsts = [logit for logit, _ in plan.drafters]
    entries, latest_tokens = rows.entries[firsts], plan.input_ids[plan.logits_indices[firsts]]

    def guess(entry: int, states: Tensor) -> Tensor:
        adapter, latest = rows.installed[entry], int(latest_tokens[entries == entry].max())
        logits = _logits(states, adapter, rows.pool, head, backend, latest)
        return backend.argmax(logits[:, : adapter.contents.vocab_size]).view(-1, states.shape[0]).T

    if len(distinct := dict.fromkeys(entries.tolist())) == 1:
        return guess(entries[0], states)
    most_heads = max(len(rows.installed[entry].contents.medusa_heads) for entry in distinct)
    drafts = torch.full((len(entries), most_heads), -1, device=hidden.device)
    for entry in distinct:
        (own,) = upload(hidden.device, np.flatnonzero(entries == entry))
        guesses = guess(entry, states[own])
        drafts[own, : guesses.shape[1]] = guesses
    return drafts


def _last_accepted(plan: StepPlan, picks: Tensor) -> Tensor:
    """For each drafter, the logit of the last row whose token was right."""
    firsts, counts = np.array(plan.drafters).T
    offsets = np.arange(counts.max())
    logits = np.minimum(firsts[:, None] + offsets, len(plan.logits_indices) - 1)
    following = plan.input_ids[np.minimum(plan.logits_indices[logits] + 1, len(plan.input_ids) - 1)]
    drafts = np.where(offsets < counts[:, None], following, -2)
    first, checked, fed = upload(picks.device, firsts, logits, drafts)
    return first + (picks[checked] == fed).cumprod(dim=1).sum(dim=1)


def _logits(
    states: Tensor,
    adapter: LoadedAdapter,
    pool: Pool,
    head: LMHead,
    backend: Backend,
    latest_token: int,
) -> Tensor:
    """One Medusa head's after another."""
    descriptor, heads = adapter.descriptor, adapter.contents.medusa_heads
    ends = []
    for blocks, output in heads:
        x = states
        for block in blocks:
            with_ones = pad(x, (0, BIAS_COLUMNS), value=1)
            x = x + silu(backend.paged_linear(with_ones, pool, descriptor, block))
        ends.append(backend.paged_linear(x, pool, descriptor, output) if output else x)
    if heads[0].output:
        return head.gather(torch.cat(ends))
    return head.draft_logits(torch.cat(ends), latest_token)
