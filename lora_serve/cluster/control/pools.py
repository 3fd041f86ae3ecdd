"""Works out, from the replicas' reports, what their pools can hold."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from lora_serve.cluster.transport.messages import ReplicaReport
from lora_serve.config import ServerConfig
from lora_serve.identity import AdapterInfo
from lora_serve.placement.policy import AdapterBudget, pins_fit
from lora_serve.registry.registry import Pin
from lora_serve.registry.sources.ingest import PoolRoom


class SmallestPool:
    """The pool of the replica with the least room, which admission and placement both go by."""

    def __init__(self, config: ServerConfig, reports: Iterable[ReplicaReport]) -> None:
        report = min(reports, key=lambda report: report.stats.adapter_budget_bytes)
        self._report = report
        self._tp_size = config.tensor_parallel_size
        self.budget = AdapterBudget(report.stats.adapter_budget_bytes, config.max_loras)
        self.room = PoolRoom(self._tp_size, report.pool_format, report.stats.pool_bytes)

    def size_of(self, info: AdapterInfo) -> int:
        """Estimate an adapter's bytes on each shard, in whole pages."""
        # Of each pair of factors, one is split among the shards and one is not.
        share = (1 + 1 / self._tp_size) / 2
        num_bytes = info.num_parameters * self._report.bytes_per_parameter * share
        return math.ceil(num_bytes / self._report.page_bytes) * self._report.page_bytes

    def holds_pins(self, pins: Iterable[AdapterInfo]) -> bool:
        """Whether an operator may pin these. An adapter with several names counts once."""
        return pins_fit(map(self.size_of, set(pins)), self.budget)

    def choose_pins(self, pins: Sequence[Pin]) -> list[AdapterInfo]:
        """List what the pinned names serve, or for a route that has no room, the active version.

        The narrowest routes are given room first, so that a wide one costs only its own name.
        """
        chosen = Counter(info for pin in pins for info in pin.served)
        if self.holds_pins(chosen):
            return list(chosen)
        chosen = Counter(pin.active for pin in pins)
        routed = [pin for pin in pins if pin.served != (pin.active,)]
        for pin in sorted(routed, key=lambda pin: sum(map(self.size_of, pin.served))):
            widened = chosen - Counter([pin.active]) + Counter(pin.served)
            if self.holds_pins(widened):
                chosen = widened
        return list(chosen)
