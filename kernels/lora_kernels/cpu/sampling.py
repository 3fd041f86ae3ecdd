"""Penalties, filters and draws. Each row is one thread's work, so no other row can sway it.

Probabilities are summed in float64 and compared in float32, as torch's `cumsum` does on a CPU.
"""

import numpy as np

from lora_kernels.cpu.runtime.jit import Part, inlined, routine
from lora_kernels.cpu.runtime.parts import claim
from lora_kernels.cpu.simd.memory import Pointer, cast, stack
from lora_kernels.cpu.simd.vector import LANES, larger, largest, load, splat
from lora_kernels.cpu.views import FiltersView, PenaltiesView
from lora_kernels.metadata import FREQUENCY, NUM_STRENGTHS, PRESENCE, REPETITION

_DIGIT_BITS = 10
"""The bits of a float32 from 0 to 1 are three such digits, and order it as they do an integer."""
_NUM_BINS = 1 << _DIGIT_BITS


def apply_penalties(
    part: Part,
    logits: Pointer,
    vocab_size: int,
    penalties: PenaltiesView,
    all_counts: Pointer,
    all_values: Pointer,
) -> None:
    """Change only the logits that a row's history or biases name.

    Each part has `vocab_size` zeros in `all_counts`, and room for a history in `all_values`.
    """
    counts = all_counts + part.number * vocab_size
    values = all_values + part.number * penalties.max_seq_len
    while True:
        index = claim(part)
        if index >= penalties.num_rows:
            return
        row = logits + penalties.rows[index] * vocab_size
        history = penalties.histories + penalties.slots[index] * penalties.history_stride
        seq_len = penalties.seq_lens[index]
        strengths = penalties.strengths + index * NUM_STRENGTHS
        repetition = np.float32(strengths[REPETITION])
        if repetition != 1:
            _penalise_repetition(row, vocab_size, history, seq_len, repetition, values)

        frequency = strengths[FREQUENCY]
        presence = strengths[PRESENCE]
        first_counted = penalties.prompt_lens[index] if frequency or presence else seq_len
        for position in range(first_counted, seq_len):
            if 0 <= history[position] < vocab_size:
                counts[history[position]] += 1

        first_bias = penalties.bias_starts[index]
        for place in range(first_bias, first_bias + penalties.bias_counts[index]):
            token = penalties.biased_token_ids[place]
            if 0 <= token < vocab_size:
                row[token] += (
                    _take_shift(counts, token, frequency, presence) + penalties.biases[place]
                )
        for position in range(first_counted, seq_len):
            token = history[position]
            if 0 <= token < vocab_size:
                row[token] += _take_shift(counts, token, frequency, presence)


def truncate(part: Part, probs: Pointer, vocab_size: int, filters: FiltersView) -> None:
    """Set to zero the probabilities that a row's top-k, top-p or min-p drops."""
    while True:
        index = claim(part)
        if index >= filters.num_rows:
            return
        row = probs + filters.rows[index] * vocab_size
        top_k = filters.top_k[index]
        top_p = filters.top_p[index]
        least_by_min_p = filters.min_p[index] * _peak(row, vocab_size)

        least = np.float32(0)
        if top_k < vocab_size:
            least = _least_needed(row, vocab_size, least, np.float32(top_k), True)
        if top_p < 1:
            goal = top_p * _top_k_mass(row, vocab_size, top_k, least)
            least = max(least, _least_needed(row, vocab_size, least, goal, False))
        least = max(least, least_by_min_p)

        for token in range(vocab_size):
            row[token] = row[token] if row[token] >= least else np.float32(0)


def draw(
    part: Part,
    token_ids: Pointer,
    probs: Pointer,
    num_rows: int,
    vocab_size: int,
    uniforms: Pointer,
    scratch: Pointer,
) -> None:
    """Find each row's uniform number in its cumulative distribution.

    `scratch` has room, for each part, for the float64 sum that comes before each vector of a row.
    """
    num_vectors = -(-vocab_size // LANES)
    sums_before = scratch + part.number * num_vectors
    while True:
        index = claim(part)
        if index >= num_rows:
            return
        row = probs + index * vocab_size
        total = 0.0
        for vector in range(num_vectors):
            sums_before[vector] = total
            for token in _tokens_if_above(row, vector * LANES, vocab_size, np.float32(0)):
                total += row[token]
        goal = uniforms[index] * np.float32(total)

        vector = 0
        while vector + 1 < num_vectors and np.float32(sums_before[vector + 1]) <= goal:
            vector += 1
        token = vector * LANES
        cumulative = sums_before[vector] + row[token]
        while token + 1 < vocab_size and np.float32(cumulative) <= goal:
            token += 1
            cumulative += row[token]
        token_ids[index] = token


@inlined
def _penalise_repetition(
    row: Pointer, vocab_size: int, history: Pointer, seq_len: int, penalty: float, values: Pointer
) -> None:
    """Read the history's logits before writing any, so that a token's repeats all write one value.

    Nothing branches on a logit or on a repeat, since a wrong guess would cost more than the work.
    """
    for position in range(seq_len):
        if 0 <= history[position] < vocab_size:
            values[position] = row[history[position]]
    for position in range(seq_len):
        logit = values[position]
        values[position] = logit / penalty if logit > 0 else logit * penalty
    for position in range(seq_len):
        token = history[position]
        if 0 <= token < vocab_size:
            row[token] = values[position]


@inlined
def _take_shift(counts: Pointer, token: int, frequency: float, presence: float) -> np.float32:
    """Return what a token's count adds to its logit, and clear the count so that it adds once."""
    count = counts[token]
    counts[token] = 0
    return np.float32(-frequency * count - presence * min(count, 1))


@routine
def _least_needed(
    row: Pointer, vocab_size: int, floor: float, goal: float, by_count: bool
) -> float:
    """Return the largest p such that the probabilities from p up reach `goal`, in count or sum.

    It is a radix selection: each pass weighs the candidates by their next digit, and keeps the
    digit in which the goal is reached. The answer is known not to lie below `floor`.
    """
    bits = cast(row, np.int32)
    found = stack(1, np.int32)
    weights = stack(_NUM_BINS, np.float64)
    weight_above = 0.0
    for shift in range(2 * _DIGIT_BITS, -1, -_DIGIT_BITS):
        for digit in range(_NUM_BINS):
            weights[digit] = 0
        lowest_bits = found[0]
        lowest = max(floor, cast(found, np.float32)[0])
        for start in range(0, vocab_size, LANES):
            for token in _tokens_if_above(row, start, vocab_size, lowest):
                digit = (bits[token] - lowest_bits) >> shift
                if 0 <= digit < _NUM_BINS:
                    weights[digit] += 1.0 if by_count else row[token]

        digit = _NUM_BINS - 1
        while digit and not (weights[digit] and np.float32(weight_above + weights[digit]) >= goal):
            weight_above += weights[digit]
            digit -= 1
        found[0] += digit << shift
    return cast(found, np.float32)[0]


@routine
def _top_k_mass(row: Pointer, vocab_size: int, top_k: int, least: float) -> np.float32:
    """Sum the `top_k` largest probabilities, of which the last is `least`."""
    mass = 0.0
    num_larger = 0
    for start in range(0, vocab_size, LANES):
        for token in _tokens_if_above(row, start, vocab_size, least):
            is_larger = row[token] > least
            mass += row[token] if is_larger else 0.0
            num_larger += is_larger
    return np.float32(mass + (top_k - num_larger) * np.float64(least))


@inlined
def _peak(row: Pointer, vocab_size: int) -> float:
    peaks = splat(0.0)
    for start in range(0, vocab_size, LANES):
        peaks = larger(peaks, load(row, start, vocab_size, 0))
    return largest(peaks)


@inlined
def _tokens_if_above(row: Pointer, start: int, vocab_size: int, floor: float) -> range:
    """Return the tokens of one vector, or none if all are zero or below `floor`, as most are."""
    peak = largest(load(row, start, vocab_size, 0))
    has_any = peak > 0 and peak >= floor
    return range(start, min(start + LANES, vocab_size) if has_any else start)
