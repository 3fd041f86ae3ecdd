"""Vectorised, threaded kernels, compiled by numba for the CPU that they run on.

Every sum runs in an order fixed by the layer's sizes and the row's own position. So a row's bits do not
depend on the other rows, the thread count or where its pages lie, and SGMV and BGMV agree exactly.
"""

from lora_kernels.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
