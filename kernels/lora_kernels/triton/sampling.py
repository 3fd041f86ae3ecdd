"""Penalties and filters. No kernel is compiled for a width, since adapters may add tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lora_kernels import metadata
from lora_kernels.metadata import Filters, PenaltyMetadata
from lora_kernels.pool import ceil_div
from lora_kernels.triton.jit import ELEMENTS_PER_PROGRAM, kernel

_REPETITION = tl.constexpr(metadata.REPETITION)
_FREQUENCY = tl.constexpr(metadata.FREQUENCY)
_PRESENCE = tl.constexpr(metadata.PRESENCE)
_NUM_STRENGTHS = tl.constexpr(metadata.NUM_STRENGTHS)
_BLOCK = tl.constexpr(ELEMENTS_PER_PROGRAM)

_IN_PROMPT = tl.constexpr(1)
_IN_OUTPUT = tl.constexpr(2)
"""A token's tally is this for each time that it is in the output, plus `_IN_PROMPT` if it is."""

_FILTER_BLOCK = tl.constexpr(4096)
_FILTER_WARPS = 16
_DIGIT_BITS = tl.constexpr(3)
_NUM_DIGITS = tl.constexpr(10)
"""The bits of a float32 from 0 to 1 are so many digits, and order it as they do an integer."""
_NUM_PIVOTS = tl.constexpr(1 << _DIGIT_BITS.value)


def apply_penalties(logits: Tensor, penalties: PenaltyMetadata) -> None:
    """Tally each row's history, change the logits that have a tally, and then add the biases."""
    num_rows = len(penalties.rows)
    vocab_size = logits.shape[1]
    tallies = torch.zeros(num_rows, vocab_size, dtype=torch.int32, device=logits.device)
    tally_tokens[num_rows, ceil_div(penalties.max_seq_len, _BLOCK.value)](
        tallies,
        penalties.histories,
        penalties.slots,
        penalties.seq_lens,
        penalties.prompt_lens,
        penalties.histories.shape[1],
        vocab_size,
    )
    penalise_tallied[num_rows, ceil_div(vocab_size, _BLOCK.value)](
        logits, tallies, penalties.rows, penalties.strengths, vocab_size
    )
    if penalties.max_bias_count:
        add_biases[num_rows, ceil_div(penalties.max_bias_count, _BLOCK.value)](
            logits,
            penalties.rows,
            penalties.bias_starts,
            penalties.bias_counts,
            penalties.biased_token_ids,
            penalties.biases,
            vocab_size,
        )


def truncate(probs: Tensor, filters: Filters) -> None:
    """Launch `drop_unlikely`, with one program for each row that asks."""
    drop_unlikely[len(filters.rows),](probs, *filters, probs.shape[1], num_warps=_FILTER_WARPS)


@kernel()
def tally_tokens(
    tallies: tl.tensor,
    histories: tl.tensor,
    slots: tl.tensor,
    seq_lens: tl.tensor,
    prompt_lens: tl.tensor,
    history_stride: tl.int32,
    vocab_size: tl.int32,
) -> None:
    """Tally one block of a history. The atomics are on integers, so their order changes nothing."""
    index = tl.program_id(0).to(tl.int64)
    positions = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    history = histories + tl.load(slots + index).to(tl.int64) * history_stride
    tokens = tl.load(history + positions, mask=positions < tl.load(seq_lens + index), other=-1)
    is_token = (tokens >= 0) & (tokens < vocab_size)
    is_output = positions >= tl.load(prompt_lens + index)
    places = tallies + index * vocab_size + tokens
    tl.atomic_or(places, _IN_PROMPT, mask=is_token & ~is_output, sem="relaxed")
    tl.atomic_add(places, _IN_OUTPUT, mask=is_token & is_output, sem="relaxed")


@kernel()
def penalise_tallied(
    logits: tl.tensor,
    tallies: tl.tensor,
    rows: tl.tensor,
    strengths: tl.tensor,
    vocab_size: tl.int32,
) -> None:
    """Apply the three penalties to one block of a row. Only logits with a tally are read."""
    index = tl.program_id(0).to(tl.int64)
    tokens = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    tally = tl.load(tallies + index * vocab_size + tokens, mask=tokens < vocab_size, other=0)
    own_strengths = strengths + index * _NUM_STRENGTHS
    repetition = tl.load(own_strengths + _REPETITION).to(tl.float32)
    frequency = tl.load(own_strengths + _FREQUENCY).to(tl.float32)
    presence = tl.load(own_strengths + _PRESENCE).to(tl.float32)

    places = logits + tl.load(rows + index).to(tl.int64) * vocab_size + tokens
    old = tl.load(places, mask=tally > 0, other=0.0)
    repeated = tl.where(old > 0, old / repetition, old * repetition)
    counts = (tally // _IN_OUTPUT).to(tl.float32)
    shifts = -frequency * counts - presence * tl.minimum(counts, 1.0)
    tl.store(places, repeated + shifts, mask=tally > 0)


@kernel()
def add_biases(
    logits: tl.tensor,
    rows: tl.tensor,
    bias_starts: tl.tensor,
    bias_counts: tl.tensor,
    biased_token_ids: tl.tensor,
    biases: tl.tensor,
    vocab_size: tl.int32,
) -> None:
    """Add one block of a row's biases to its logits."""
    index = tl.program_id(0)
    offsets = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    own = tl.load(bias_starts + index) + offsets
    tokens = tl.load(biased_token_ids + own, mask=offsets < tl.load(bias_counts + index), other=-1)
    is_token = (tokens >= 0) & (tokens < vocab_size)
    places = logits + tl.load(rows + index).to(tl.int64) * vocab_size + tokens
    biased = tl.load(places, mask=is_token) + tl.load(biases + own, mask=is_token)
    tl.store(places, biased, mask=is_token)


@kernel()
def drop_unlikely(
    probs: tl.tensor,
    rows: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    vocab_size: tl.int32,
) -> None:
    """Set to zero the probabilities that a row's top-k, top-p or min-p drops."""
    index = tl.program_id(0)
    row = probs + tl.load(rows + index).to(tl.int64) * vocab_size
    top_k = tl.load(top_ks + index)
    top_p = tl.load(top_ps + index)

    least = tl.zeros([], tl.float32)
    if top_k < vocab_size:
        least = _least_needed(row, vocab_size, top_k.to(tl.float32), BY_COUNT=True)

    peaks = tl.zeros([_FILTER_BLOCK], tl.float32)
    masses = tl.zeros([_FILTER_BLOCK], tl.float32)
    nums_larger = tl.zeros([_FILTER_BLOCK], tl.int32)
    for start in range(0, vocab_size, _FILTER_BLOCK):
        values = _load_block(row, start, vocab_size)
        peaks = tl.maximum(peaks, values)
        masses += tl.where(values > least, values, 0.0)
        nums_larger += (values > least).to(tl.int32)

    if top_p < 1:
        top_k_mass = tl.sum(masses) + (top_k - tl.sum(nums_larger)).to(tl.float32) * least
        least = tl.maximum(
            least, _least_needed(row, vocab_size, top_p * top_k_mass, BY_COUNT=False)
        )
    least = tl.maximum(least, tl.load(min_ps + index) * tl.max(peaks))

    for start in range(0, vocab_size, _FILTER_BLOCK):
        tokens = start + tl.arange(0, _FILTER_BLOCK)
        values = _load_block(row, start, vocab_size)
        tl.store(row + tokens, tl.where(values < least, 0.0, values), mask=tokens < vocab_size)


@triton.jit
def _least_needed(
    row: tl.tensor, vocab_size: tl.tensor, goal: tl.tensor, BY_COUNT: tl.constexpr
) -> tl.tensor:
    """Return the largest p such that the probabilities from p up reach `goal`, in count or sum.

    Each pass over the row tries every value of p's next digit. Sums run in a fixed order, so a
    larger pivot never has the larger sum.
    """
    found = tl.zeros([], tl.int32)
    for digit in range(_NUM_DIGITS):
        shift = (_NUM_DIGITS - 1 - digit) * _DIGIT_BITS
        pivots = found + (tl.arange(0, _NUM_PIVOTS) << shift)
        partial_weights = tl.zeros([_FILTER_BLOCK, _NUM_PIVOTS], tl.float32)
        for start in range(0, vocab_size, _FILTER_BLOCK):
            values = _load_block(row, start, vocab_size)[:, None]
            is_kept = values.to(tl.int32, bitcast=True) >= pivots[None, :]
            partial_weights += tl.where(is_kept, 1.0 if BY_COUNT else values, 0.0)
        weights = tl.sum(partial_weights, axis=0)
        found = tl.max(tl.where((weights >= goal) & (weights > 0), pivots, found))
    return found.to(tl.float32, bitcast=True)


@triton.jit
def _load_block(row: tl.tensor, start: tl.tensor, vocab_size: tl.tensor) -> tl.tensor:
    tokens = start + tl.arange(0, _FILTER_BLOCK)
    return tl.load(row + tokens, mask=tokens < vocab_size, other=0.0)
