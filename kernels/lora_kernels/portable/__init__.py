"""Every operation in plain PyTorch, for any device. Shapes never depend on a tensor's values."""

from lora_kernels.portable.backend import PortableBackend

__all__ = ["PortableBackend"]
