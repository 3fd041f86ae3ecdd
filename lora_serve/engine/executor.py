"""What the engine asks of a replica's shards."""

from typing import Protocol

from lora_serve.engine.cache.adapter_cache import AdapterHandle, AdapterSize
from lora_serve.engine.plan import StepPlan, StepResult
from lora_serve.identity import AdapterInfo, Digest


class ExecutorLostError(Exception):
    """A shard died or hung, which ends its replica."""


class Executor(Protocol):
    """Every call blocks. `step` comes from one thread, and the rest from others at the same time."""

    def step(self, plan: StepPlan) -> StepResult: ...

    def read_adapter(self, info: AdapterInfo) -> AdapterSize:
        """Bring an adapter from the store into host memory, sliced and packed."""

    def copy_adapter(self, info: AdapterInfo, pages: list[int], entry: AdapterHandle) -> None: ...

    def drop_adapter(self, entry: AdapterHandle | None, host_copy: Digest | None) -> None:
        """Refuse `entry` from now on, and forget `host_copy`."""
