"""Counts that need no GPU: the turns of attention's programs, and the launches of a step."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime import interpreter

from lora_kernels.triton.chip import Chip
from lora_kernels.triton.jit import Kernel
from lora_serve.adapters.canonical import Adapter, Factors, Update
from lora_serve.config import EngineConfig
from lora_serve.engine.dummy_batch import DummySeq, dummy_plan
from lora_serve.engine.plan import PENDING
from lora_serve.engine.sampling_params import SamplingParams
from lora_serve.model.distributed import SingleRank
from lora_serve.worker.cuda.capture import UNCAPTURED
from lora_serve.worker.cuda.checking import runner_like
from lora_serve.worker.graphs import Replay
from lora_serve.worker.startup.warmup import dummy_adapters_loaded
from lora_serve.worker.worker import Worker

from .kernels import attention
from .model import RandomWeights, projections, spec_of

META = torch.device("meta")
_PRODUCTS_PER_TURN = 2
_ALLOCATIONS = {"empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view"}


def attention_turns(size: attention.Size, step: attention.Step, chip: Chip) -> list[int]:
    """Run attention in the interpreter, and return how often each program that works loops."""
    builder = interpreter.InterpreterBuilder
    create_dot = builder.create_dot
    products: Counter[tuple[object, ...]] = Counter()

    def count(self: Any, left: Any, *others: Any) -> Any:
        launch = len(left.data)  # Narrow and wide programs differ in their lanes.
        products[launch, self.grid_idx] += 1
        return create_dot(self, left, *others)

    with patch.object(Chip, "of", return_value=chip):
        case = attention.Case(torch.device("cpu"), size._replace(num_layers=1), step)
    with patch.object(builder, "create_dot", count):
        error = case.error()
    if error > 0.01:
        raise AssertionError(f"attention is off by {error:.1%}")
    return [num_products // _PRODUCTS_PER_TURN for num_products in products.values()]


class MixedStep:
    """A worker on the meta device, with decodes of distinct adapters and one prompt to admit."""

    def __init__(self, model: dict[str, Any], num_decodes: int, prompt_len: int) -> None:
        spec = spec_of(model)
        config = EngineConfig(model="random", pool_memory="20GiB")
        self._worker = Worker(config, partial(RandomWeights, spec, META), None, SingleRank(), META)
        self._num_decodes = num_decodes
        self._prompt_len = prompt_len
        updates = {
            site: Update(Factors(torch.zeros(1, inputs), torch.zeros(outputs, 1), scale=1))
            for site, (inputs, outputs) in projections(spec).items()
        }
        self._adapter = Adapter(updates, spec.vocab_size)

    def launches(self, params: SamplingParams, *, has_graphs: bool) -> list[str]:
        """Return each kernel and copy that the host launches, but for the graph's own replay.

        The decodes' tokens are pending, as they are when steps overlap.
        """
        graphs = UNCAPTURED._replace(capture=_capture) if has_graphs else None
        runner = runner_like(self._worker.runner, graphs)
        num_decodes = self._num_decodes
        with dummy_adapters_loaded(runner, [self._adapter] * num_decodes, 0) as adapters:
            dummies = [DummySeq(1, 511, adapter, params) for adapter in adapters]
            dummies.append(DummySeq(self._prompt_len, 0, adapters[0], params))
            pages = range(adapters[-1].pages[-1] + 1, runner.capacity.num_pages)
            first = dummy_plan(dummies, pages, runner.capacity.cache_groups)
            input_ids = first.input_ids.copy()
            input_ids[:num_decodes] = PENDING
            pending_rows = np.arange(num_decodes, dtype=np.int32)
            second = replace(first, input_ids=input_ids, pending_rows=pending_rows)

            with _noting_launches():
                runner.execute_model(first)
            with _noting_launches() as launches:
                runner.execute_model(second)
        return [*launches, "download"]


def _capture(work: Replay) -> Replay:
    result = work()
    return lambda: result


@contextmanager
def _noting_launches() -> Iterator[list[str]]:
    launches: list[str] = []

    def note(kernel: Kernel, grid: tuple[int, ...]) -> Callable[..., None]:
        return lambda *arguments, **constants: launches.append(kernel.name)

    with patch.object(Kernel, "__getitem__", note), _NotingTorch(launches):
        yield launches


class _NotingTorch(TorchDispatchMode):
    """Notes torch's work on the device. An operation that is made of others counts as those."""

    def __init__(self, launches: list[str]) -> None:
        super().__init__()
        self._launches = launches

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self:
            result = func.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        result = func(*args, **kwargs)
        name = func.overloadpacket.__name__
        first = result[0] if isinstance(result, tuple | list) else result
        if getattr(first, "is_meta", False) and not func.is_view and name not in _ALLOCATIONS:
            self._launches.append(name)
        return result
