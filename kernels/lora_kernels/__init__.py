"""Kernels for a decoder whose KV and adapters share one page pool.

`interface.Backend` is the contract; `cpu`, `triton` and `portable` each fulfil it.
"""

from importlib import import_module

import torch

from lora_kernels.interface import Backend


def load_backend(name: str, device: torch.device, weight_dtype: torch.dtype) -> Backend:
    """Import only the backend that is asked for: each brings its own compiler."""
    module = import_module(f"lora_kernels.{name}")
    return getattr(module, f"{name.title()}Backend")(device, weight_dtype)
