"""Kernels for a decoder whose KV and adapters share one page pool.

`interface.Backend` is the contract, and `cpu`, `triton` and `portable` each fulfil it.
"""

from importlib import import_module

import torch

from lora_kernels.interface import Backend


def load_backend(name: str, device: torch.device, activation_dtype: torch.dtype) -> Backend:
    """Import and create one backend. The others stay unimported, since each brings a compiler."""
    module = import_module(f"lora_kernels.{name}")
    backend_class = getattr(module, f"{name.title()}Backend")
    return backend_class(device, activation_dtype)
