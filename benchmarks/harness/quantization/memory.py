"""What a process holds once it has loaded a model, and the most that it held on the way."""

import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import NamedTuple

import psutil

from lora_serve import LLM

from ..contenders.processes import MIB, peak_bytes
from ..pairs import Result


class Load(NamedTuple):
    """One start of `LLM`."""

    resident_bytes: int
    peak_bytes: int
    seconds: float


def _load(model: str, quantization: str | None) -> Load:
    start = time.perf_counter()
    with LLM(model, quantization=quantization, pool_memory="256MiB", max_model_len=512):
        return Load(psutil.Process().memory_info().rss, peak_bytes(), time.perf_counter() - start)


def footprints(model: str) -> Iterator[Result]:
    """Load the model in each way, in a new process each time."""
    for quantization in None, "int8", "int4", "nf4":
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            load = process.submit(_load, model, quantization).result()
        label = quantization or "16 bits"
        yield Result(f"{label}, resident", [load.resident_bytes // MIB], unit="MiB")
        yield Result(f"{label}, peak", [load.peak_bytes // MIB], unit="MiB")
        yield Result(f"{label}, start", [load.seconds], unit="s")
