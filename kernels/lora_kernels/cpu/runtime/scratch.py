"""Activations for recorded launches, whose addresses must stay valid after their tensors go."""

import math
import weakref
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_LINE_ELEMENTS = 16
_NUMPY_TYPES = {torch.float32: np.float32, torch.int32: np.int32}


@dataclass
class _Buffer:
    """Memory that one activation after another uses."""

    memory: np.ndarray
    user: "weakref.ref[np.ndarray] | None" = None
    """The array behind the latest tensor, which lives as long as any view of that tensor does."""

    @property
    def is_free(self) -> bool:
        return self.user is None or self.user() is None


class Scratch:
    """Hands out buffers that are never freed.

    A buffer is reused once its last tensor is dropped, so all layers share a few that stay cached.
    """

    def __init__(self) -> None:
        self._buffers: list[_Buffer] = []

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return an uninitialised tensor of float32 or int32."""
        num_elements = math.prod(shape)
        buffer = self._find_buffer(size=1 << (num_elements - 1).bit_length())
        array = buffer.memory[:num_elements].view(_NUMPY_TYPES[dtype]).reshape(shape)
        buffer.user = weakref.ref(array)
        return torch.from_numpy(array)

    def _find_buffer(self, size: int) -> _Buffer:
        for buffer in self._buffers:
            if len(buffer.memory) == size and buffer.is_free:
                return buffer
        # Warm-up refuses `Tensor.numpy` in a recording, and NumPy does not align to a cache line.
        memory = np.empty(size + _LINE_ELEMENTS, np.float32)
        start = -(memory.ctypes.data // memory.itemsize) % _LINE_ELEMENTS
        self._buffers.append(_Buffer(memory[start : start + size]))
        return self._buffers[-1]
