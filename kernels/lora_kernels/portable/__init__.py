"""Plain PyTorch, for any device. Shapes never depend on tensor values."""

from lora_kernels.portable.backend import PortableBackend

__all__ = ["PortableBackend"]
