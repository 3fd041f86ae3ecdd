"""What changes logits before they are sampled: penalties, biases and grammars."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lora_kernels.pool import ceil_div
from lora_serve.engine.plan import GrammarMask, Ints, Penalties
from lora_serve.model.transfer import upload, upload_all


class PenaltyInput(NamedTuple):
    """The penalties of one row of logits, and the tokens that they count."""

    logits_row: int
    penalties: Penalties
    history: Ints
    """Every token up to the row's own."""
    num_prompt_tokens: int


class _Edits(NamedTuple):
    """The logits that one row changes."""

    token_ids: NDArray[np.int64]
    repetition_penalties: NDArray[np.float32]
    shifts: NDArray[np.float32]
    """What is added after the repetition penalty."""


def apply_penalties(logits: Tensor, inputs: Sequence[PenaltyInput]) -> None:
    """Apply penalties and biases in place, touching only the logits that they name."""
    edits = [_edits_of(penalty_input) for penalty_input in inputs]
    rows = np.repeat(
        [penalty_input.logits_row for penalty_input in inputs],
        [len(row_edits.token_ids) for row_edits in edits],
    )
    if not len(rows):
        return
    joined = _Edits(*map(np.concatenate, zip(*edits, strict=True)))
    places = tuple(upload_all(logits.device, rows, joined.token_ids))
    penalties, shifts = upload_all(logits.device, joined.repetition_penalties, joined.shifts)
    old = logits[places]
    logits[places] = torch.where(old > 0, old / penalties, old * penalties) + shifts


def apply_grammar_masks(logits: Tensor, masks: Sequence[GrammarMask]) -> None:
    """Set the logits of the tokens that each grammar forbids to minus infinity, in place."""
    vocab_size = logits.shape[1]
    num_bytes = ceil_div(vocab_size, 8)
    rows = upload(logits.device, np.array([mask.logits_row for mask in masks]))
    bits, bitmasks = upload_all(
        logits.device,
        (1 << np.arange(8)).astype(np.uint8),
        np.stack([np.frombuffer(mask.bitmask, np.uint8, num_bytes) for mask in masks]),
    )
    is_forbidden = (bitmasks[:, :, None] & bits).flatten(1)[:, :vocab_size] == 0
    logits[rows] = logits[rows].masked_fill(is_forbidden, -torch.inf)


def _edits_of(penalty_input: PenaltyInput) -> _Edits:
    """Work out one row's edits. Repetition counts the prompt; presence and frequency do not."""
    penalties = penalty_input.penalties
    history = penalty_input.history
    no_tokens = history[:0]
    repeated = history if penalties.repetition != 1 else no_tokens
    counts_output = penalties.presence or penalties.frequency
    output = history[penalty_input.num_prompt_tokens :] if counts_output else no_tokens
    token_ids = np.unique(np.concatenate([repeated, output, penalties.biased_token_ids]))

    repetition_penalties = np.ones(len(token_ids), np.float32)
    repetition_penalties[np.searchsorted(token_ids, repeated)] = penalties.repetition

    counts = np.bincount(np.searchsorted(token_ids, output), minlength=len(token_ids))
    shifts = -penalties.frequency * counts - penalties.presence * (counts > 0)
    shifts = shifts.astype(np.float32)
    shifts[np.searchsorted(token_ids, penalties.biased_token_ids)] += penalties.biases
    return _Edits(token_ids, repetition_penalties, shifts)
