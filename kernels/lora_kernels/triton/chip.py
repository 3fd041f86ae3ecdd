"""What the launches must know of the GPU."""

import os
from typing import NamedTuple

import torch


class Chip(NamedTuple):
    """The sizes that decide how finely work is cut, and how deeply loads are pipelined."""

    num_multiprocessors: int
    shared_bytes: int
    """The most shared memory that one program may have."""
    has_wgmma: bool
    """Whether its tensor cores read shared memory themselves, as Hopper's do."""

    @classmethod
    def of(cls, device: torch.device) -> "Chip":
        """Describe a GPU. The interpreter and the meta device get the launches of an H100."""
        if device.type != "cuda":
            return H100
        properties = torch.cuda.get_device_properties(device)
        reserved_bytes = 1024  # CUDA keeps so much of a multiprocessor's for each program.
        shared_bytes = properties.shared_memory_per_multiprocessor - reserved_bytes
        has_wgmma = properties.major == 9 and os.environ.get("DISABLE_MMA_V3") != "1"
        return cls(properties.multi_processor_count, shared_bytes, has_wgmma)


A100 = Chip(num_multiprocessors=108, shared_bytes=163 * 1024, has_wgmma=False)
L4 = Chip(num_multiprocessors=58, shared_bytes=99 * 1024, has_wgmma=False)
H100 = Chip(num_multiprocessors=132, shared_bytes=227 * 1024, has_wgmma=True)
