"""Copies of a step's tables to the device, none of which waits for it.

The tables are worked out in NumPy, whose calls cost less than torch's.
"""

from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from lora_kernels.pool import ceil_div


def upload(device: torch.device, array: np.ndarray) -> Tensor:
    """Copy one array to the device."""
    return staged(array.copy(), device).to(device, non_blocking=True)


def upload_all(device: torch.device, *arrays: np.ndarray) -> list[Tensor]:
    """Copy several arrays of one dtype in one transfer."""
    *starts, end = accumulate((aligned(array.size) for array in arrays), initial=0)
    packed = np.zeros(end, arrays[0].dtype)
    for start, array in zip(starts, arrays, strict=True):
        packed[start : start + array.size] = array.ravel()
    on_device = staged(packed, device).to(device, non_blocking=True)
    return [
        on_device[start : start + array.size].view(array.shape)
        for start, array in zip(starts, arrays, strict=True)
    ]


def aligned(num_elements: int) -> int:
    """Round up to where the next table may start. Triton compiles anew for other alignments."""
    return ceil_div(num_elements, 16) * 16


def staged(array: np.ndarray, device: torch.device) -> Tensor:
    """Return `array` in host memory that `device` can copy from while the host goes on."""
    host = torch.from_numpy(array)
    return host.pin_memory() if device.type == "cuda" else host
