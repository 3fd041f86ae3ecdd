"""What the NVIDIA driver says of this machine, and whether torch can use it."""

import os
import subprocess
from typing import NamedTuple

import torch


class Gpu(NamedTuple):
    name: str
    driver_version: str


def find_gpu() -> Gpu | None:
    """Ask the driver for a visible GPU. It lists one even when torch cannot use it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        run = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return None
    name, _, driver_version = run.stdout.partition("\n")[0].rpartition(", ")
    return Gpu(name, driver_version) if name else None


def open_device(index: int | None) -> torch.device:
    """Select a GPU, or the current one, and run a kernel on it. Raises RuntimeError if not."""
    try:
        device = torch.device("cuda", torch.cuda.current_device() if index is None else index)
        torch.cuda.set_device(device)
        torch.ones(1, device=device)
    except (AssertionError, AttributeError) as error:
        # A build without CUDA lacks some of these calls.
        raise RuntimeError("this build of torch has no CUDA") from error
    return device
