"""Host memory on huge pages. With small ones, a pass over the weights is slowed by page walks."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor

_CHUNK_BYTES = 2**26
_LINE_BYTES = 64


def huge_bytes(count: int) -> Tensor:
    """Zeros. Only what is touched becomes resident."""
    memory = mmap.mmap(-1, count, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # a system without them
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


class Arena:
    """Lays long-lived tensors end to end, since most are too small to fill huge pages of their own."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        count = shape.numel() * dtype.itemsize
        if count > len(self._rest):
            self._rest = huge_bytes(max(count, _CHUNK_BYTES))
        taken, self._rest = self._rest[:count], self._rest[count + -count % _LINE_BYTES :]
        return taken.view(dtype).view(shape)
