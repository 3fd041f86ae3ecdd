"""The tables of rotary position embeddings. The rotation itself is in `Backend.store_kv`.

Each pair of a head's features is a wave, which turns by its `inv_freq` from token to token.
"""

import math

import torch
from torch import Tensor

from lora_serve.checkpoint.layer_spec import RopeSpec


def compute_cos_sin_cache(rope: RopeSpec, head_dim: int, num_positions: int) -> Tensor:
    """Return float32 [num_positions, rotary_dim]: each position's cosines, and then its sines.

    LongRoPE has two tables. The short one's `original_length` rows come before the long one.
    """
    inv_freq = _compute_inv_freq(rope, head_dim)
    if rope.kind != "longrope":
        return _tabulate(inv_freq, num_positions, rope.amplitude)
    short_inv_freq = inv_freq / torch.tensor(rope.short_factors)
    long_inv_freq = inv_freq / torch.tensor(rope.long_factors)
    short_table = _tabulate(short_inv_freq, rope.original_length, rope.amplitude)
    long_table = _tabulate(long_inv_freq, num_positions, rope.amplitude)
    return torch.cat([short_table, long_table])


def _tabulate(inv_freq: Tensor, num_positions: int, amplitude: float) -> Tensor:
    angles = torch.outer(torch.arange(num_positions).float(), inv_freq)
    # In float64, so that a value's bits do not depend on where in the table a vector loop meets it.
    angles = angles.double()
    return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(amplitude).float()


def _compute_inv_freq(rope: RopeSpec, head_dim: int) -> Tensor:
    rotary_dim = head_dim if rope.kind == "proportional" else int(head_dim * rope.rotary_fraction)
    inv_freq = 1 / rope.theta ** (torch.arange(0, rotary_dim, 2).float() / rotary_dim)
    match rope.kind:
        case "default" | "longrope":
            return inv_freq
        case "linear":
            return inv_freq / rope.factor
        case "proportional":
            # The pairs span the whole head, but only the fastest waves turn.
            inv_freq[int(rope.rotary_fraction * head_dim // 2) :] = 0
            return inv_freq / rope.factor
        case "llama3":
            kept = _share_kept_by_llama3(rope, inv_freq)
        case "yarn":
            kept = _share_kept_by_yarn(rope, rotary_dim)
    # Slow waves are stretched, fast ones are kept, and those between are blended.
    return (1 - kept) * inv_freq / rope.factor + kept * inv_freq


def _share_kept_by_llama3(rope: RopeSpec, inv_freq: Tensor) -> Tensor:
    """Blend linearly in a wave's number of turns."""
    num_turns = rope.original_length * inv_freq / (2 * math.pi)
    return ((num_turns - rope.slow_turns) / (rope.fast_turns - rope.slow_turns)).clamp(0, 1)


def _share_kept_by_yarn(rope: RopeSpec, rotary_dim: int) -> Tensor:
    """Blend linearly in a wave's index."""

    def index_of_wave(num_turns: float) -> float:
        wavelength = rope.original_length / num_turns
        return rotary_dim / 2 * math.log(wavelength / (2 * math.pi), rope.theta)

    first = index_of_wave(rope.fast_turns)
    last = index_of_wave(rope.slow_turns)
    if rope.rounds_band:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rotary_dim - 1)
    stretched = (torch.arange(rotary_dim // 2) - first) / ((last - first) or 0.001)
    return 1 - stretched.clamp(0, 1)
