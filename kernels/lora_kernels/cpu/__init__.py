"""Vectorised, threaded kernels, compiled by numba for the CPU that they run on.

Every sum runs in an order fixed by the layer's sizes and the token's own position. So a token's
bits do not depend on the other tokens, the thread count or where its pages lie, and SGMV and BGMV
agree exactly.

The kernels are written in the small language of `simd`, and `runtime` compiles and launches them.
"""

from lora_kernels.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
