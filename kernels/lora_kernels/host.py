"""Host memory on huge pages. With small ones, a pass over the weights is slowed by page walks."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor

_CHUNK_BYTES = 2**26
_LINE_BYTES = 64


def huge_bytes(num_bytes: int) -> Tensor:
    """Allocate zeroed bytes. Only those that are touched take physical memory."""
    memory = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # The system may have no huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


class Arena:
    """Lays long-lived tensors end to end, since most are too small to fill huge pages alone."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        """Allocate a zeroed tensor that starts on a cache line."""
        num_bytes = shape.numel() * dtype.itemsize
        if num_bytes > len(self._free):
            self._free = huge_bytes(max(num_bytes, _CHUNK_BYTES))
        taken = self._free[:num_bytes]
        padding = -num_bytes % _LINE_BYTES
        self._free = self._free[num_bytes + padding :]
        return taken.view(dtype).view(shape)
