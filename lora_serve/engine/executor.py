"""What the engine asks of a replica's workers."""

from typing import Protocol

from lora_serve.engine.cache.adapter_cache import AdapterHandle, AdapterSize
from lora_serve.engine.plan import StepPlan, StepResult
from lora_serve.identity import AdapterInfo, Digest


class ExecutorLostError(Exception):
    """A worker died or hung, which ends its replica."""


class Executor(Protocol):
    """Gives every worker of a replica the same calls.

    `submit` and `result` come from the step loop. The adapter calls block, and come from other
    threads while steps run.
    """

    def submit(self, plan: StepPlan) -> None:
        """Launch a step, without waiting for the device. Up to `max_in_flight` may be open."""

    def result(self) -> StepResult:
        """Wait for the oldest step in flight, and return its result."""

    def read_adapter(self, info: AdapterInfo) -> AdapterSize:
        """Bring an adapter from the store into host memory, sliced and packed."""

    def copy_adapter(self, info: AdapterInfo, pages: list[int], handle: AdapterHandle) -> None:
        """Copy an adapter into `pages` of the pool. Plans may then name it by `handle`."""

    def drop_adapter(self, handle: AdapterHandle | None, host_copy: Digest | None) -> None:
        """Refuse `handle` from now on, and forget `host_copy`."""
