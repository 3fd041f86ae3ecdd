"""The executor of `LLM`: one worker, in the engine's own process."""

from collections import deque

from lora_serve.engine.cache.adapter_cache import AdapterHandle, AdapterSize
from lora_serve.engine.plan import StepPlan, StepResult
from lora_serve.identity import AdapterInfo, Digest
from lora_serve.worker.model_runner import LaunchedStep
from lora_serve.worker.worker import Worker


class UniProcExecutor:
    """An `Executor` that calls its worker directly. Only `result` waits for a GPU."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self._in_flight: deque[LaunchedStep] = deque()

    def submit(self, plan: StepPlan) -> None:
        self._in_flight.append(self.worker.launch(plan))

    def result(self) -> StepResult:
        wait_for_result = self._in_flight.popleft()
        return wait_for_result()

    def read_adapter(self, info: AdapterInfo) -> AdapterSize:
        return self.worker.read_adapter(info)

    def copy_adapter(self, info: AdapterInfo, pages: list[int], handle: AdapterHandle) -> None:
        self.worker.copy_adapter(info, pages, handle)

    def drop_adapter(self, handle: AdapterHandle | None, host_copy: Digest | None) -> None:
        self.worker.drop_adapter(handle, host_copy)
