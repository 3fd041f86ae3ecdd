"""Running each operation of a step on the portable backend too.

Operations are compared one by one, on the same inputs. Over a whole model, rounding in 16 bits adds up and
can send a row to another expert, so no tolerance would tell a fault from noise.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from lora_kernels.interface import Backend
from lora_kernels.metadata import AttentionMetadata, LoRAMapping
from lora_kernels.pool import Pool
from lora_kernels.portable import PortableBackend

TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
"""Of a row's error, relative to its length."""
_OPERATIONS = (
    "grouped_linear",
    "add_lora",
    "affine",
    "paged_linear",
    "norm",
    "activate",
    "store_kv",
    "attend",
)


class Comparison:
    """`kv_pool` is the reference's own. It needs only the pages in which the steps keep their KV."""

    def __init__(self, backend: Backend, kv_pool: Pool, max_rank: int) -> None:
        self.differences: dict[str, str] = {}
        """The first of each operation."""
        self._backend = backend
        self._reference = PortableBackend(backend.device, backend.weight_dtype)
        self._kv_pool = kv_pool
        self._max_rank = max_rank

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Differences are noted and not raised, since the other shards wait in the step's collectives."""
        for name in _OPERATIONS:
            setattr(
                self._backend, name, partial(self._run_both, name, getattr(self._backend, name))
            )
        try:
            yield
        finally:
            for name in _OPERATIONS:
                delattr(self._backend, name)

    def _run_both(
        self, name: str, operation: Callable[..., Any], first: Tensor, *others: Any
    ) -> Any:
        """An operation returns a tensor, or changes its first argument, or both."""
        if name == "store_kv":
            first.clamp_(
                -8, 8
            )  # Some models have keys so large that their last bit sways the softmax.
        twin = first.clone()
        adapted = (twin if argument is first else self._adapt(argument) for argument in others)
        # A fault in the fused attention that torch would choose, such as cuDNN's, would be blamed on Triton.
        with sdpa_kernel(SDPBackend.MATH):
            expected = getattr(self._reference, name)(twin, *adapted)
        actual = operation(first, *others)
        if name == "store_kv":  # What it leaves in the place of k is each backend's own affair.
            first, twin = (
                qkv[:, : others[1].num_heads * others[1].head_dim] for qkv in (first, twin)
            )
        self._compare(name, first, twin)
        if actual is not None:
            self._compare(name, actual, expected)
        return actual

    def _adapt(self, argument: Any) -> Any:
        """The reference pays for the bounds that a graph leaves loose, and reads unused entries."""
        if isinstance(argument, AttentionMetadata):
            pages = argument.block_tables.clamp(max=self._kv_pool.spare_page)
            return replace(
                argument,
                pool=self._kv_pool,
                block_tables=pages,
                max_seq_len=int(argument.positions.max()) + 1,
            )
        if isinstance(argument, LoRAMapping):
            used = argument.entries[: int(argument.token_lora_indices.max()) + 1]
            return replace(argument, entries=used, max_rank=self._max_rank)
        return argument

    def _compare(self, name: str, actual: Tensor, expected: Tensor) -> None:
        lengths = expected.float().norm(dim=1)
        # A row that happens to be short is held to the scale of the others.
        scales = lengths.maximum(lengths.nanmedian() / 4).clamp(min=1e-6)
        errors = (actual.float() - expected.float()).norm(dim=1) / scales
        errors[~lengths.isfinite()] = (
            0  # A random adapter can take a model beyond the range of float16.
        )
        row = int(errors.argmax())  # NaN counts as the largest
        if not errors[row] <= TOLERANCES[actual.dtype]:
            difference = (
                f"{name} is off by {float(errors[row]):.1%} in row {row} of {list(actual.shape)}"
            )
            self.differences.setdefault(name, difference)
