"""Activations for recorded launches, whose addresses must stay valid after their tensors are gone."""

import weakref
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass
class _Block:
    memory: Tensor
    user: "weakref.ref[np.ndarray]"


class Scratch:
    """A block is reused once its last tensor is dropped, so all layers share a few that stay cached."""

    def __init__(self) -> None:
        self._blocks: list[_Block] = []

    def empty(self, rows: int, width: int) -> Tensor:
        size = 1 << (rows * width - 1).bit_length()
        block = next((b for b in self._blocks if len(b.memory) == size and b.user() is None), None)
        memory = block.memory if block else torch.empty(size)
        # The array lives for as long as any view of the tensor does.
        array = memory.numpy()[: rows * width].reshape(rows, width)
        if block:
            block.user = weakref.ref(array)
        else:
            self._blocks.append(_Block(memory, weakref.ref(array)))
        return torch.from_numpy(array)
