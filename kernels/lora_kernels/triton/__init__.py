"""Triton kernels for NVIDIA GPUs. With TRITON_INTERPRET=1 they also run, slowly, on the CPU.

Three rules hold throughout:

- A kernel is compiled for the model's shapes and never for a batch's, so serving does not stall on
  the compiler.
- Ranks, lengths and segments are read from device memory, so a CUDA graph can replay a launch.
- No two programs add floats to the same place, so every sum has a fixed order.
"""

from lora_kernels.triton.backend import TritonBackend

__all__ = ["TritonBackend"]
