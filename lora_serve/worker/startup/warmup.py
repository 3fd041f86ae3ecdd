"""The warm-up. It makes compilation, a lack of memory and a stray torch call show at start-up."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, resolve_name

from lora_serve.adapters.canonical import Adapter, Factors, Update
from lora_serve.checkpoint.spec import ModelSpec, Role
from lora_serve.engine.cache.adapter_cache import AdapterHandle, CachedAdapter
from lora_serve.engine.dummy_batch import small_plans, warm_up_plans
from lora_serve.errors import ConfigError
from lora_serve.identity import AdapterInfo, Digest
from lora_serve.worker.model_runner import ModelRunner

_READS_NO_VALUES = {
    "torch.empty",
    "torch.Tensor.__len__",
    "torch.Tensor.data_ptr",
    "torch.Tensor.dtype.__get__",
    "torch.Tensor.is_contiguous",
    "torch.Tensor.numel",
    "torch.Tensor.shape.__get__",
    "torch.Tensor.view",
}


class StrayTorchCallError(Exception):
    """A bug: a layer computes with torch, which a recording of the kernels leaves out."""


def run_steps(runner: ModelRunner) -> None:
    """Run the largest steps that the scheduler can make, and on a CPU the small ones too."""
    adapters = [_smallest_lora(runner.model.shard.spec)]
    with dummy_adapters_loaded(runner, adapters, first_page=0) as (adapter,):
        kv_pages = range(len(adapter.pages), runner.capacity.num_pages)
        plans = warm_up_plans(runner.capacity, adapter, kv_pages)
        if runner.backend.device.type == "cpu":
            plans += small_plans(runner.capacity, adapter, kv_pages)
        for plan in plans:
            runner.step(plan)


def check_recording(runner: ModelRunner) -> None:
    """Prove that a recording holds all that the layers compute, if the runner records every step.

    The layers branch only on the sites at which adapters act, so each variant of graph is recorded
    once, and never played. Checking every recording would slow every prefill.
    """
    config = runner.layers.graph_config
    buffers = runner.layers.buffers
    if not (config and buffers and config.captures_every_step):
        return
    for variant in buffers.variants:
        batch = buffers.view(buffers.shape(buffers.sizes[0], variant))
        config.capture(partial(_call_refusing_torch, partial(runner.model.decoder, batch)))


@contextmanager
def dummy_adapters_loaded(
    runner: ModelRunner, adapters: Sequence[Adapter], first_page: int
) -> Iterator[list[CachedAdapter]]:
    """Keep adapters in the pool, from `first_page` on, without the engine knowing of them."""
    lora_manager = runner.lora_manager
    info = AdapterInfo(Digest(""), 0, runner.model.shard.spec.vocab_size)
    loaded = []
    for adapter in map(lora_manager.pack, adapters):
        pages = list(range(first_page, first_page + adapter.packed.num_pages))
        first_page += len(pages)
        if first_page >= runner.capacity.num_pages:
            raise ConfigError("the pool is too small for the warm-up; raise --pool-memory")
        handle = AdapterHandle(descriptor_page=pages[0], generation=0)
        lora_manager.copy_to_pool(adapter, pages, handle)
        loaded.append(CachedAdapter(info, handle, pages))
    yield loaded
    for cached in loaded:
        lora_manager.drop_from_pool(cached.handle)


def _smallest_lora(spec: ModelSpec) -> Adapter:
    """Return a LoRA of rank 1 on a layer of each kind, which runs all a plain one's kernels."""
    layers = spec.distinct_layers
    updates = {}
    for site, site_spec in spec.sites.items():
        is_projection = not site.role.is_norm and site.role != Role.ROUTER
        if site.layer in layers and not site.expert and is_projection:
            a = torch.zeros(1, site_spec.in_features)
            b = torch.zeros(site_spec.out_features, 1)
            updates[site] = Update(Factors(a, b, scale=1))
    return Adapter(updates, spec.vocab_size)


def _call_refusing_torch(run_layers: Callable[[], torch.Tensor]) -> torch.Tensor:
    with _RefuseTorch():
        return run_layers()


class _RefuseTorch(TorchFunctionMode):
    """Raises at any torch call that reads or writes a tensor's values, `Tensor.numpy` included."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = resolve_name(func)
        if name not in _READS_NO_VALUES:
            raise StrayTorchCallError(
                f"a decoder layer calls {name or func}, which would run before the recorded "
                "kernels have computed its input; make it an operation of the backend"
            )
        return func(*args, **(kwargs or {}))
