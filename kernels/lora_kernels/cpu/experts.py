"""Sending tokens to their experts, and summing what comes back. The experts run in `linear`."""

import numpy as np

from lora_kernels.cpu.runtime.jit import Part, routine
from lora_kernels.cpu.runtime.parts import share
from lora_kernels.cpu.simd.memory import Pointer, is_null
from lora_kernels.cpu.simd.product import MAX_ROWS
from lora_kernels.cpu.simd.vector import LANES, copy, load, store
from lora_kernels.cpu.views import SegmentsView
from lora_kernels.metadata import COUNT, DESCRIPTOR, KEY, LORA_WORDS, SITE_SHIFT, SPAN_WORDS, START


def route(
    part: Part,
    expert_ids: Pointer,
    weights: Pointer,
    router_logits: Pointer,
    num_tokens: int,
    num_experts: int,
    top_k: int,
    renormalise: bool,
    expert_scales: Pointer,
) -> None:
    """Choose each token's `top_k` experts, and weigh them by a softmax of the logits.

    The weights are then multiplied by `expert_scales`, unless that is null.
    """
    for token in share(part, num_tokens):
        logits = router_logits + token * num_experts
        chosen = expert_ids + token * top_k
        _choose_largest(chosen, top_k, logits, num_experts)

        peak = logits[chosen[0]]
        denominator = np.float32(0)
        for i in range(top_k if renormalise else num_experts):
            expert = chosen[i] if renormalise else i
            denominator += np.exp(logits[expert] - peak)
        for i in range(top_k):
            weights[token * top_k + i] = np.exp(logits[chosen[i]] - peak) / denominator
            if not is_null(expert_scales):
                weights[token * top_k + i] *= expert_scales[chosen[i]]


def repeat_rows(part: Part, y: Pointer, x: Pointer, num_rows: int, width: int, times: int) -> None:
    """y[row] = x[row // times], for the `num_rows` rows of y."""
    for row in share(part, num_rows):
        copy(y + row * width, x + row // times * width, width)


def group_rows(
    part: Part, out: SegmentsView, keys: Pointer, num_rows: int, num_keys: int, scratch: Pointer
) -> None:
    """Sort the rows by key, with those at -1 last, and cut each key's rows into segments.

    It is a counting sort, and too little work to share. `scratch` has room for `num_keys + 1`.
    """
    if part.number > 0:
        return
    counts = scratch
    for key in range(num_keys + 1):
        counts[key] = 0
    for row in range(num_rows):
        counts[keys[row] if keys[row] >= 0 else num_keys] += 1

    for word in range(out.num_segments * SPAN_WORDS):
        out.spans[word] = 0
    next_places = scratch  # A key's count is read before this overwrites it.
    span = out.spans
    end = 0
    for key in range(num_keys):
        start = end
        end += counts[key]
        next_places[key] = start
        for segment_start in range(start, end, MAX_ROWS):
            span[KEY] = key
            span[START] = segment_start
            span[COUNT] = min(MAX_ROWS, end - segment_start)
            span = span + SPAN_WORDS
    next_places[num_keys] = end

    for row in range(num_rows):
        key = keys[row] if keys[row] >= 0 else num_keys
        out.rows[next_places[key]] = row
        next_places[key] += 1


def pair_loras_with_experts(
    part: Part, pairs: Pointer, loras: Pointer, num_loras: int, num_experts: int, site_stride: int
) -> None:
    """pairs[lora * num_experts + expert] = the LoRA's descriptor, and expert * site_stride"""
    for lora in share(part, num_loras):
        for expert in range(num_experts):
            pair = pairs + (lora * num_experts + expert) * LORA_WORDS
            pair[DESCRIPTOR] = loras[lora * LORA_WORDS + DESCRIPTOR]
            pair[SITE_SHIFT] = expert * site_stride


def find_pairs(
    part: Part,
    pair_indices: Pointer,
    token_lora_indices: Pointer,
    expert_ids: Pointer,
    num_tokens: int,
    top_k: int,
    num_experts: int,
) -> None:
    """pair_indices[row] = its token's LoRA * num_experts + its expert, or -1 for the base model"""
    for token in share(part, num_tokens):
        lora = token_lora_indices[token]
        for row in range(token * top_k, (token + 1) * top_k):
            pair_indices[row] = -1 if lora < 0 else lora * num_experts + expert_ids[row]


def combine(
    part: Part, y: Pointer, x: Pointer, weights: Pointer, num_tokens: int, top_k: int, width: int
) -> None:
    """y[token] = sum over k of weights[token, k] * x[token * top_k + k], in the order of k."""
    for token in share(part, num_tokens):
        first_row = token * top_k
        for i in range(0, width, LANES):
            sums = load(x + first_row * width, i, width, 0) * weights[first_row]
            for row in range(first_row + 1, first_row + top_k):
                sums = sums + load(x + row * width, i, width, 0) * weights[row]
            store(y + token * width, i, width, sums)


@routine
def _choose_largest(chosen: Pointer, top_k: int, values: Pointer, num_values: int) -> None:
    """Fill `chosen` with the indices of the largest values, by an insertion sort."""
    for index in range(num_values):
        place = min(index, top_k)
        while place > 0 and _outranks(values[index], values[chosen[place - 1]]):
            if place < top_k:
                chosen[place] = chosen[place - 1]
            place -= 1
        if place < top_k:
            chosen[place] = index


@routine
def _outranks(value: float, other: float) -> bool:
    return value > other or (np.isnan(value) and not np.isnan(other))
