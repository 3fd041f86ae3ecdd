"""Looks for faster tile sizes, by changing one field of a tiling at a time and keeping any gain."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple, Protocol
from unittest.mock import patch

import torch
from triton.errors import TritonError

from lora_kernels.triton.adapters import lora
from lora_kernels.triton.attention import paged
from lora_kernels.triton.quantized import linear

from . import attention, operator, quantized
from .timer import Timer

_MAX_ERROR = 0.02
_LEAST_GAIN = 1.02
"""A smaller one may be noise."""

_ATTENTION_FIELDS = {
    "step_bytes": (8192, 16384),
    "num_buffers": (1, 2, 3),
    "min_split_len": (64, 128, 256, 512, 1024),
    "min_programs": (1, 2, 3, 4),
}
_PRODUCT_FIELDS = {
    "programs_per_multiprocessor": (1, 2, 3, 4, 6),
    "num_stages": (2, 3, 4, 6),
    "columns": (64, 128, 256),
    "num_warps": (2, 4, 8),
}
_LORA_FIELDS = {
    "num_programs": (512, 1024, 2048, 4096, 8192),
    "max_splits": (4, 8, 16, 32),
    "columns": (128, 256, 512),
    "expand_warps": (4, 8),
}


class Case(Protocol):
    """Some calls of a kernel, and a check of their results."""

    num_calls: int

    def ours(self, call: int, /) -> object: ...

    def error(self) -> float: ...


class Target(NamedTuple):
    """A tiling of the kernels, and how to try others in its place."""

    name: str
    tiling: Any
    using: Callable[[Any], AbstractContextManager[object]]
    fields: dict[str, Sequence[int]]
    """The values to try."""
    make_cases: Callable[[], Sequence[Case]]


class Row(NamedTuple):
    name: str
    gain: float
    """Over the present tiling, in the geometric mean of the cases' times."""
    best: str
    refused: dict[str, str]
    """The tilings that did not compile or were wrong, with the reason."""


def targets(device: torch.device, *, is_smoke: bool) -> list[Target]:
    """List what can be swept. At toy size, each target tries only one field at two values."""
    of_attention = attention.SMOKE if is_smoke else attention.FULL
    of_product = quantized.SMOKE if is_smoke else quantized.FULL
    of_lora = operator.SMOKE if is_smoke else operator.FULL

    def attention_cases(steps: dict[str, attention.Step]) -> list[Case]:
        return [attention.Case(device, of_attention, step) for step in steps.values()]

    def product_cases(num_rows: int) -> list[Case]:
        return [quantized.Case(quantized.Layer(device, of_product, "int4"), num_rows)]

    def lora_cases(*batches: list[int]) -> list[Case]:
        adapters = operator.Adapters(device, of_lora, ranks=(16,))
        return [operator.Case(adapters, batch) for batch in batches]

    def constant(module: Any, name: str, fields: Any, make_cases: Any) -> Target:
        using = partial(patch.object, module, name)
        return Target(f"{module.__name__}.{name}", getattr(module, name), using, fields, make_cases)

    distinct = operator.workloads(min(32, max(of_lora.batches)))["Distinct"]
    prompts = [0] * (2 if is_smoke else 2048) + [1] * (2 if is_smoke else 2048)
    narrow_cases = partial(attention_cases, of_attention.decode_steps)
    wide_cases = partial(attention_cases, of_attention.prompt_steps)
    found = [
        constant(paged, "NARROW", _ATTENTION_FIELDS, narrow_cases),
        constant(paged, "WIDE", _ATTENTION_FIELDS | {"max_lanes": (64, 128)}, wide_cases),
        constant(lora, "DECODE", _LORA_FIELDS, partial(lora_cases, [0], distinct)),
        constant(lora, "PREFILL", _LORA_FIELDS, partial(lora_cases, prompts)),
    ]
    for index, tiling in enumerate(linear.TILINGS):
        cases = partial(product_cases, tiling.rows if index else 1)
        name = f"{linear.__name__}.TILINGS[{index}]"
        found.append(Target(name, tiling, _as_only_product_tiling, _PRODUCT_FIELDS, cases))
    return [_cut_short(target) for target in found] if is_smoke else found


def sweep(timer: Timer, all_targets: Sequence[Target]) -> Iterator[Row]:
    for target in all_targets:
        cases = target.make_cases()
        best = target.tiling
        present_us = best_us = _time(timer, target, best, cases)
        refused = {}
        for field, values in target.fields.items():
            for value in [value for value in values if value != getattr(best, field)]:
                candidate = best._replace(**{field: value})
                try:
                    microseconds = _time(timer, target, candidate, cases)
                except (TritonError, RuntimeError) as error:
                    refused[repr(candidate)] = str(error).strip().partition("\n")[0]
                    continue
                if microseconds * _LEAST_GAIN < best_us:
                    best, best_us = candidate, microseconds
        yield Row(target.name, present_us / best_us, repr(best), refused)


def _time(timer: Timer, target: Target, tiling: Any, cases: Sequence[Case]) -> float:
    with target.using(tiling):
        error = max(case.error() for case in cases)
        if error > _MAX_ERROR:
            raise RuntimeError(f"its results are off by {error:.1%}")
        times = [timer.microseconds(case.ours, case.num_calls) for case in cases]
    return statistics.geometric_mean(times)


def _as_only_product_tiling(tiling: linear.Tiling) -> AbstractContextManager[object]:
    return patch.object(linear, "TILINGS", (tiling,))


def _cut_short(target: Target) -> Target:
    field, values = next(iter(target.fields.items()))
    return target._replace(fields={field: values[:1]})
