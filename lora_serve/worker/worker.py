"""A worker: one shard of the model, its page pool, and the adapters that lie there."""

from collections.abc import Callable
from dataclasses import replace

import torch

from lora_kernels.interface import RecordingBackend
from lora_kernels.pool import Pool
from lora_serve.checkpoint.quantization.at_load import as_served
from lora_serve.checkpoint.weights import Weights
from lora_serve.config import EngineConfig
from lora_serve.engine.cache.adapter_cache import AdapterHandle, AdapterSize
from lora_serve.engine.capacity import Capacity, PoolFormat
from lora_serve.engine.plan import InvalidPlanError, StepPlan, StepResult
from lora_serve.identity import AdapterInfo, Digest
from lora_serve.model.build_context import BuildContext
from lora_serve.model.causal_lm import CausalLM
from lora_serve.model.distributed import TPGroup
from lora_serve.model.lora.packing import format_of
from lora_serve.model.sharding import ShardMap
from lora_serve.worker.cuda.device import cuda_of
from lora_serve.worker.cuda.overlap_check import can_overlap
from lora_serve.worker.cuda.sampler_check import check_sampler
from lora_serve.worker.cuda.self_check import check_and_capture
from lora_serve.worker.graphs import CPU_SIZES, GraphConfig
from lora_serve.worker.lora_manager import AdapterSource, WorkerLoRAManager
from lora_serve.worker.model_runner import LaunchedStep, ModelRunner
from lora_serve.worker.startup import memory, settings, warmup
from lora_serve.worker.startup.remapping import RemappedWeights


class Worker:
    """Runs what an `Executor` asks. A replica's workers start together and get the same calls."""

    runner: ModelRunner

    def __init__(
        self,
        config: EngineConfig,
        open_weights: Callable[[], Weights],
        adapter_source: AdapterSource,
        tp_group: TPGroup,
        device: torch.device,
    ) -> None:
        self._config = config
        self._adapter_source = adapter_source
        self._cuda = cuda_of(device)
        self._next_step_id = 0
        # Adapters get a mapping of their own, so that the pages read to load the model are let go.
        self._base = as_served(open_weights(), config.quantization)
        spec = self._base.spec

        shard = ShardMap(spec, tp_group.tp_rank, tp_group.tp_size)
        self._dtypes = settings.choose_dtypes(config, spec, device)
        self._backend = settings.choose_backend(config, device, self._dtypes.activations)
        self._cache_spec, self._pool_layout = memory.lay_out_pool(shard, self._dtypes)
        context = BuildContext(
            weights=self._weights_to_load(open_weights, device),
            shard=shard,
            backend=self._backend,
            tp_group=tp_group,
            dtypes=self._dtypes,
            cache_spec=self._cache_spec,
            max_model_len=config.context_length(spec),
        )
        with memory.explaining_out_of_memory("the weights", self._remedy_for_weights()):
            self._model = CausalLM(context)
        del context  # This unmaps the checkpoint, before the pool takes its memory.

        capacity = self._capacity_of(config.pool_memory or self._default_pool_bytes())
        fills_the_gpu = bool(self._cuda) and not config.pool_memory
        self._allocate(memory.fit_context(capacity, config, fills_the_gpu=fills_the_gpu))

    @property
    def capacity(self) -> Capacity:
        return self.runner.capacity

    @property
    def pool(self) -> Pool:
        return self.runner.lora_manager.pool

    @property
    def pool_format(self) -> PoolFormat:
        return format_of(self._pool_layout)

    def warm_up(self) -> None:
        """Check the kernels, capture the graphs and run the largest steps, before any request."""
        remedy = memory.SMALLER_STEPS
        if self._config.pool_memory:
            remedy = f"lower --pool-memory, or {remedy}"
        with memory.explaining_out_of_memory("the largest steps", remedy):
            if self._cuda and settings.backend_name(self._config, self._backend.device) == "triton":
                self.runner = check_and_capture(self.runner, self._cuda)
                check_sampler(self.runner.sampler, self._base.spec.vocab_size)
            warmup.check_recording(self.runner)
            warmup.run_steps(self.runner)
            if self.capacity.max_in_flight > 1 and not can_overlap(self.runner, self._cuda):
                self.runner.capacity = replace(self.capacity, max_in_flight=1)

    def step(self, plan: StepPlan) -> StepResult:
        """Run a step, and wait for its result."""
        wait_for_result = self.launch(plan)
        return wait_for_result()

    def launch(self, plan: StepPlan) -> LaunchedStep:
        """Queue a step on the device, behind any that still runs. The CPU runs it at once.

        One that is out of turn is refused: KV and slots would lack what it needs.
        """
        if plan.step_id is not None:
            if plan.step_id != self._next_step_id:
                raise InvalidPlanError(f"step {plan.step_id} came in place of {self._next_step_id}")
            self._next_step_id += 1
        if self._cuda:
            self._cuda.select()
        return self.runner.launch(plan, self._cuda)

    def read_adapter(self, info: AdapterInfo) -> AdapterSize:
        adapter = self.runner.lora_manager.read(info)
        layout = adapter.layout
        return AdapterSize(
            adapter.packed.num_pages, len(layout.medusa_heads), layout.adapts_embedding
        )

    def copy_adapter(self, info: AdapterInfo, pages: list[int], handle: AdapterHandle) -> None:
        lora_manager = self.runner.lora_manager
        lora_manager.copy_to_pool(lora_manager.read(info), pages, handle)

    def drop_adapter(self, handle: AdapterHandle | None, host_copy: Digest | None) -> None:
        if handle:
            self.runner.lora_manager.drop_from_pool(handle)
        if host_copy:
            self.runner.lora_manager.drop_from_host(host_copy)

    def _weights_to_load(
        self, open_weights: Callable[[], Weights], device: torch.device
    ) -> Weights:
        quantization = self._config.quantization
        is_quantized = quantization or self._base.spec.quantization
        if is_quantized and device.type == "cpu":
            return as_served(RemappedWeights(open_weights), quantization)
        return as_served(open_weights(), quantization)

    def _capacity_of(self, pool_bytes: int) -> Capacity:
        spec = self._base.spec
        device = self._backend.device
        return settings.capacity_of(self._config, spec, device, self._cache_spec, pool_bytes)

    def _allocate(self, capacity: Capacity) -> None:
        """Allocate the pool, and make the runner that works on it."""
        mebibytes = capacity.num_pages * capacity.page_bytes / 2**20
        remedy = "lower --pool-memory" if self._config.pool_memory else self._remedy_for_weights()
        with memory.explaining_out_of_memory(f"a pool of {mebibytes:.0f} MiB", remedy):
            pool = Pool(self._pool_layout, capacity.num_pages, self._backend.device)
        lora_manager = WorkerLoRAManager(
            self._adapter_source, self._base, self._model.shard, pool, self._cuda
        )
        # A recording cannot hold a collective. A GPU's graphs come later, from `self_check.py`.
        graph_config = None
        if isinstance(self._backend, RecordingBackend) and self._model.tp_group.tp_size == 1:
            graph_config = GraphConfig(
                self._backend.capture, CPU_SIZES, mixed_sizes=CPU_SIZES, captures_every_step=True
            )
        self.runner = ModelRunner(self._model, self._backend, lora_manager, capacity, graph_config)

    def _default_pool_bytes(self) -> int:
        """Size the pool. On a GPU it takes what the tightest shard has left after a trial run."""
        if not self._cuda:
            return memory.default_cpu_pool_bytes(self._capacity_of(pool_bytes=0))
        trial_bytes = memory.trial_pool_bytes(self._cache_spec)
        self._cuda.release()
        self._allocate(self._capacity_of(trial_bytes))
        self.warm_up()
        own_bytes = self._cuda.spare_bytes() + trial_bytes
        del self.runner
        self._cuda.release()
        own = torch.tensor([own_bytes], device=self._backend.device)
        return min(int(num_bytes) for num_bytes in self._model.tp_group.all_gather(own))

    def _remedy_for_weights(self) -> str:
        remedies = ["end other programs that hold memory"]
        if self._dtypes.weights == torch.float32:
            remedies.append("halve the weights with --dtype bfloat16")
        if not (self._config.quantization or self._base.spec.quantization):
            remedies.append("shrink them with --quantization int8 or int4")
        if self._cuda:
            remedies.append(memory.MORE_SHARDS)
        return f"{', '.join(remedies)}, or serve a smaller model"
