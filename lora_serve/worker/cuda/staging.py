"""Copies from ordinary host memory to the GPU, through a small ring of pinned buffers.

Pinning the adapters themselves would cost more: torch rounds pinned blocks up to a power of two
and never frees them, and each new block takes a lock in the driver that stalls the steps.
"""

from itertools import cycle

import torch
from torch import Tensor

NUM_BUFFERS = 4
BUFFER_BYTES = 2**22


class StagingRing:
    """Pinned buffers that are used in turn, by one thread at a time."""

    def __init__(self) -> None:
        buffers = torch.empty(NUM_BUFFERS, BUFFER_BYTES, dtype=torch.uint8, pin_memory=True)
        self._slots = cycle([(buffer, torch.cuda.Event()) for buffer in buffers])

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Queue a copy of bytes on the current stream. One buffer fills while the last is read."""
        targets = target.split(BUFFER_BYTES)
        sources = source.split(BUFFER_BYTES)
        for destination, part in zip(targets, sources, strict=True):
            buffer, was_read = next(self._slots)
            was_read.synchronize()
            staged = buffer[: len(part)].copy_(part)
            destination.copy_(staged, non_blocking=True)
            was_read.record()
