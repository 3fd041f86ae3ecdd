"""The tables of rotary position embeddings. The rotation itself is in `Backend.store_kv`."""

import math

import torch
from torch import Tensor

from lora_serve.checkpoint.spec import RopeSpec


def compute_cos_sin_cache(rope: RopeSpec, head_dim: int, num_positions: int) -> Tensor:
    """Return float32 [num_positions, head_dim]: each position's cosines, and then its sines."""
    positions = torch.arange(num_positions).float()
    angles = torch.outer(positions, _compute_inv_freq(rope, head_dim))
    # In float64, so that a value's bits do not depend on where in the table a vector loop meets it.
    angles = angles.double()
    return torch.cat([angles.cos(), angles.sin()], dim=1).float()


def _compute_inv_freq(rope: RopeSpec, head_dim: int) -> Tensor:
    """Return the angle by which each pair of a head's features turns from token to token."""
    inv_freq = 1 / rope.theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
    match rope.kind:
        case "default":
            return inv_freq
        case "linear":
            return inv_freq / rope.factor
        case "llama3":
            # Slow waves are stretched, fast ones are kept, and those between are blended.
            num_turns = rope.original_length * inv_freq / (2 * math.pi)
            band = rope.high_frequency_factor - rope.low_frequency_factor
            kept = ((num_turns - rope.low_frequency_factor) / band).clamp(0, 1)
            return (1 - kept) * inv_freq / rope.factor + kept * inv_freq
