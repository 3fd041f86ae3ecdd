"""One shard of a replica: its slice of the model, its page pool, and the adapters that lie there."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Protocol

import torch

from lora_kernels.pool import BLOCK_SIZE, Pool, PoolLayout
from lora_serve.adapters.canonical import Adapter, Factors, Update
from lora_serve.checkpoint.spec import ModelSpec, Role
from lora_serve.checkpoint.weights import Weights
from lora_serve.config import EngineConfig
from lora_serve.engine.cache.adapter_cache import AdapterHandle, AdapterSize, CachedAdapter
from lora_serve.engine.capacity import Capacity, PoolFormat
from lora_serve.engine.dummy_batch import warm_up_plans
from lora_serve.engine.plan import InvalidPlanError, StepPlan, StepResult
from lora_serve.errors import ConfigError
from lora_serve.identity import AdapterInfo, Digest
from lora_serve.model.distributed import TPGroup
from lora_serve.model.forward_batch import LoadedAdapter
from lora_serve.model.layers.linear import BuildContext
from lora_serve.model.lora.packing import Packed, format_of, pack
from lora_serve.model.sharding import ShardMap
from lora_serve.worker import memory, settings
from lora_serve.worker.cuda.device import cuda_of
from lora_serve.worker.cuda.dummy_adapters import make_dummy_adapters
from lora_serve.worker.cuda.self_check import WarmupContext, capture_and_check, kv_pages
from lora_serve.worker.graphs import CPU_SIZES, DecodeGraphs
from lora_serve.worker.host_cache import HostCache
from lora_serve.worker.model_runner import ModelRunner, read_result

_TURN_SECONDS = 0.1


class AdapterSource(Protocol):
    def load(self, info: AdapterInfo, base: Weights) -> Adapter: ...


class Worker:
    """An `Executor`. With several shards, all must be made at once and be given the same calls."""

    def __init__(
        self,
        config: EngineConfig,
        open_weights: Callable[[], Weights],
        adapters: AdapterSource,
        collective: TPGroup,
        device: torch.device,
    ) -> None:
        # Adapters get a mapping of their own, so that the pages read to load the model are let go.
        self._base = open_weights()
        spec = self._base.spec
        self._source = adapters
        self._map = ShardMap(spec, collective.tp_rank, collective.tp_size)
        self._config = config
        self._cuda = cuda_of(device)
        backend = settings.choose_backend(config, spec, device)
        self._parts = BuildContext(self._base, self._map, backend, collective)
        with memory.explaining_out_of_memory("the weights", self._remedy_for_weights()):
            self.runner = ModelRunner(
                replace(self._parts, weights=open_weights()), config.context_length(spec)
            )
        self.host_cache = HostCache(settings.host_cache_bytes(device))
        self._installed: dict[int, tuple[int, LoadedAdapter]] = {}
        self._lock, self._reading = threading.Lock(), threading.Lock()

        kv_elements = spec.num_layers * 2 * self._map.max_num_kv_heads * BLOCK_SIZE * spec.head_dim
        layout = PoolLayout.smallest(
            len(self._map.site_indices),
            backend.weight_dtype,
            backend.dtype,
            kv_elements * backend.dtype.itemsize,
        )
        self._allocate(layout, config.pool_memory or self._default_pool_bytes(layout))
        fills_the_gpu = bool(self._cuda) and not config.pool_memory
        self.capacity: Capacity = memory.fit_context(
            self.capacity, config, fills_the_gpu=fills_the_gpu
        )
        if capture := self.runner.capture:
            layers = self.runner.decoder, self._parts
            self.runner.graphs = DecodeGraphs(*layers, self.pool, self.capacity, capture, CPU_SIZES)

    @property
    def pool_format(self) -> PoolFormat:
        return format_of(self.pool.layout)

    def warm_up(self) -> None:
        """Run the largest steps once, so that compilation and a lack of memory show before any request."""
        remedy = memory.SMALLER_STEPS
        if self._config.pool_memory:
            remedy = f"lower --pool-memory, or {remedy}"
        with memory.explaining_out_of_memory("the largest steps", remedy):
            self._run_warm_up()

    def step(self, plan: StepPlan) -> StepResult:
        plan.validate(self.capacity)
        if self._cuda:
            self._cuda.select()
        installed = [self._look_up(entry) for entry in plan.adapters]
        return read_result(plan, self.runner.run(plan, installed, self.pool))

    def read_adapter(self, info: AdapterInfo) -> AdapterSize:
        image, contents = self._read(info)
        return AdapterSize(image.num_pages, len(contents.medusa_heads))

    def copy_adapter(self, info: AdapterInfo, pages: list[int], entry: AdapterHandle) -> None:
        self._install(self._read(info), pages, entry)

    def drop_adapter(self, entry: AdapterHandle | None, host_copy: Digest | None) -> None:
        with self._lock:
            if entry and self._installed.get(entry.descriptor, (None,))[0] == entry.generation:
                del self._installed[entry.descriptor]
        if host_copy:
            self.host_cache.discard(host_copy)

    def _run_warm_up(self) -> None:
        spec = self._map.spec
        if self._cuda and settings.backend_name(self._config, self.pool.bytes.device) == "triton":
            with self._stand_ins(
                make_dummy_adapters(spec), kv_pages(self.capacity).stop
            ) as adapters:
                stage = WarmupContext(
                    self.runner, self._parts, self.pool, self.capacity, adapters, self.step
                )
                capture_and_check(stage, self._cuda)
        with self._stand_ins([_stand_in_adapter(spec)], 0) as (adapter,):
            for plan in warm_up_plans(
                self.capacity, adapter, range(len(adapter.pages), self.capacity.num_pages)
            ):
                self.step(plan)

    def _allocate(self, layout: PoolLayout, pool_bytes: int) -> None:
        device, pages = self._parts.backend.device, max(pool_bytes, 0) // layout.page_bytes
        self.capacity = settings.capacity_of(self._config, self._map.spec, device, layout, pages)
        remedy = "lower --pool-memory" if self._config.pool_memory else self._remedy_for_weights()
        with memory.explaining_out_of_memory(f"a pool of {pool_bytes / 2**20:.0f} MiB", remedy):
            self.pool = Pool(layout, pages, device)

    def _remedy_for_weights(self) -> str:
        remedies = ["end other programs that hold memory"]
        if self._parts.backend.weight_dtype == torch.float32:
            remedies.append("halve the weights with --dtype bfloat16")
        if self._cuda:
            remedies.append(memory.MORE_SHARDS)
        return f"{', '.join(remedies)}, or serve a smaller model"

    def _default_pool_bytes(self, layout: PoolLayout) -> int:
        """On a GPU: what the tightest shard has left after a whole warm-up over a small pool."""
        if not self._cuda:
            return settings.default_cpu_pool_bytes(
                layout, self._config.context_length(self._map.spec)
            )
        self._cuda.release()
        self._allocate(layout, trial_bytes := settings.trial_pool_bytes(layout))
        self.warm_up()
        own = torch.tensor([self._cuda.spare_bytes() + trial_bytes], device=self.pool.bytes.device)
        del self.pool
        self.runner.graphs = None
        self._cuda.release()
        return min(map(int, self._parts.tp_group.all_gather(own)))

    @contextmanager
    def _stand_ins(self, adapters: list[Adapter], first_page: int) -> Iterator[list[CachedAdapter]]:
        residents = []
        for packed in map(self._pack, adapters):
            pages = list(range(first_page, first_page + packed.image.num_pages))
            first_page += len(pages)
            if first_page >= self.capacity.num_pages:
                raise ConfigError("the pool is too small for the warm-up; raise --pool-memory")
            self._install(packed, pages, entry := AdapterHandle(pages[0], generation=0))
            residents.append(
                CachedAdapter(AdapterInfo(Digest(""), 0, self._map.spec.vocab_size), entry, pages)
            )
        yield residents
        for resident in residents:
            self.drop_adapter(resident.handle, None)

    def _look_up(self, entry: AdapterHandle) -> LoadedAdapter:
        generation, installed = self._installed.get(entry.descriptor, (None, None))
        if installed is None or generation != entry.generation:
            raise InvalidPlanError(
                f"the step plan names {entry}, but that page holds generation {generation}"
            )
        return installed

    def _read(self, info: AdapterInfo) -> Packed:
        if (packed := self.host_cache.get(info.digest)) is None:
            with _turn(self._reading):
                packed = self._pack(self._source.load(info, self._base))
            self.host_cache.put(info.digest, packed)
        return packed

    def _pack(self, adapter: Adapter) -> Packed:
        return pack(adapter, self._map, self.pool.layout)

    def _install(self, packed: Packed, pages: list[int], entry: AdapterHandle) -> None:
        if self._cuda:
            self._cuda.copy(packed.image, self.pool, pages)
        else:
            packed.image.write(self.pool, pages)
        with self._lock:
            self._installed[entry.descriptor] = (
                entry.generation,
                LoadedAdapter(entry.descriptor, packed.contents),
            )


@contextmanager
def _turn(lock: threading.Lock) -> Iterator[None]:
    """Reads that share the interpreter all end late, so they take turns. None waits long for a slow one."""
    has_turn = lock.acquire(timeout=_TURN_SECONDS)
    try:
        yield
    finally:
        if has_turn:
            lock.release()


def _stand_in_adapter(spec: ModelSpec) -> Adapter:
    """A rank-1 LoRA on the first layer's linears: enough to run every kernel that a plain one does."""
    updates = {
        site: Update(
            Factors(
                torch.zeros(1, module.in_features),
                torch.zeros(spec.sites[site].out_features, 1),
                1,
            )
        )
        for module in spec.modules.values()
        for site in module.sites
        if site.layer == 0
        and not site.expert
        and not site.role.is_norm
        and site.role != Role.ROUTER
    }
    return Adapter(updates, spec.vocab_size)
