"""One shard of a replica: its slice of the model, its page pool, and the adapters that lie there."""

import threading
from collections.abc import Callable
from typing import Protocol

import torch

from lora_kernels.pool import BLOCK_TOKENS, Pool, PoolLayout
from lora_serve.adapters.canonical import Adapter, Factors, Update
from lora_serve.checkpoint.spec import ModelSpec, Role
from lora_serve.checkpoint.weights import Weights
from lora_serve.config import EngineConfig
from lora_serve.engine.capacity import Capacity
from lora_serve.engine.plan import InvalidPlanError, StepPlan, StepResult
from lora_serve.engine.rehearsal import warm_up_plans
from lora_serve.engine.residency import Entry, Footprint, Resident
from lora_serve.identity import AdapterInfo, Digest
from lora_serve.model import settings
from lora_serve.model.batch import Installed
from lora_serve.model.collective import Collective
from lora_serve.model.host_cache import HostCache
from lora_serve.model.layers import Parts
from lora_serve.model.packing import Packed, pack
from lora_serve.model.runner import Runner, read_result
from lora_serve.model.sharding import ShardMap


class AdapterSource(Protocol):
    def load(self, info: AdapterInfo, base: Weights) -> Adapter: ...


class Shard:
    """An `Executor`. With several shards, all must be made at once and be given the same calls."""

    def __init__(
        self,
        config: EngineConfig,
        open_weights: Callable[[], Weights],
        adapters: AdapterSource,
        collective: Collective,
        device: torch.device,
    ) -> None:
        # Adapters get a mapping of their own, so that the pages read to load the model are let go.
        self._base = open_weights()
        spec = self._base.spec
        self._source = adapters
        self._map = ShardMap(spec, collective.rank, collective.size)
        backend = settings.choose_backend(config, spec, device)
        self.runner = Runner(
            Parts(open_weights(), self._map, backend, collective), config.context_length(spec)
        )

        kv_elements = spec.layers * 2 * self._map.most_kv_heads * BLOCK_TOKENS * spec.head_size
        layout = PoolLayout(len(self._map.numbers), kv_elements, backend.weight_dtype, backend.dtype)
        pool_bytes = config.pool_memory or settings.default_cpu_pool_bytes(
            layout, config.context_length(spec)
        )
        self.capacity: Capacity = settings.capacity_of(
            config, spec, device, layout, pool_bytes // layout.page_bytes
        )
        settings.require_room_for_longest(self.capacity)
        self.pool = Pool(layout, self.capacity.pages, device)
        self.host_cache = HostCache(settings.host_cache_bytes(device))
        self._installed: dict[int, tuple[int, Installed]] = {}
        self._lock = threading.Lock()

    def warm_up(self) -> None:
        """Run the largest steps once, so that compilation and a lack of memory show before any request."""
        packed = self._pack(_stand_in_adapter(self._map.spec))
        entry, pages = Entry(0, generation=0), list(range(packed.image.pages))
        self._install(packed, pages, entry)
        resident = Resident(AdapterInfo(Digest(""), 0, self._map.spec.vocab_size), entry, pages)
        for plan in warm_up_plans(self.capacity, resident, range(len(pages), self.capacity.pages)):
            self.step(plan)
        self.drop_adapter(entry, None)

    def step(self, plan: StepPlan) -> StepResult:
        plan.validate(self.capacity.pages, self.capacity.max_model_len)
        return read_result(
            plan, self.runner.run(plan, [self._look_up(entry) for entry in plan.entries], self.pool)
        )

    def read_adapter(self, info: AdapterInfo) -> Footprint:
        image, contents = self._read(info)
        return Footprint(image.pages, len(contents.medusa_heads))

    def copy_adapter(self, info: AdapterInfo, pages: list[int], entry: Entry) -> None:
        self._install(self._read(info), pages, entry)

    def drop_adapter(self, entry: Entry, host_copy: Digest | None) -> None:
        with self._lock:
            if self._installed.get(entry.descriptor, (None,))[0] == entry.generation:
                del self._installed[entry.descriptor]
        if host_copy:
            self.host_cache.discard(host_copy)

    def _look_up(self, entry: Entry) -> Installed:
        generation, installed = self._installed.get(entry.descriptor, (None, None))
        if installed is None or generation != entry.generation:
            raise InvalidPlanError(
                f"the step plan names {entry}, but that page holds generation {generation}"
            )
        return installed

    def _read(self, info: AdapterInfo) -> Packed:
        if (packed := self.host_cache.get(info.digest)) is None:
            packed = self._pack(self._source.load(info, self._base))
            self.host_cache.put(info.digest, packed)
        return packed

    def _pack(self, adapter: Adapter) -> Packed:
        return pack(adapter, self._map, self.pool.layout, pinned=self.pool.bytes.is_cuda)

    def _install(self, packed: Packed, pages: list[int], entry: Entry) -> None:
        packed.image.write(self.pool, pages)
        with self._lock:
            self._installed[entry.descriptor] = entry.generation, Installed(entry.descriptor, packed.contents)


def _stand_in_adapter(spec: ModelSpec) -> Adapter:
    """A rank-1 LoRA on the first layer's linears, which is enough to run every kernel that a plain one does."""
    updates = {
        site: Update(
            Factors(torch.zeros(1, module.inputs), torch.zeros(module.outputs // len(module.sites), 1), 1)
        )
        for module in spec.modules.values()
        for site in module.sites
        if site.layer == 0 and not site.expert and not site.role.is_norm and site.role != Role.ROUTER
    }
    return Adapter(updates, spec.vocab_size)
