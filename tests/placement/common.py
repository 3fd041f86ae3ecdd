"""Adapters whose name is their digest and whose size is their number of parameters."""

from lora_serve.adapters.versions import Binding
from lora_serve.identity import AdapterInfo
from lora_serve.placement.demand import Demand
from lora_serve.placement.policy import AdapterBudget, plan
from lora_serve.placement.table import TableLog

ROOMY = AdapterBudget(10**9)


def info(digest, size=10):
    return AdapterInfo(digest, num_parameters=size, vocab_size=8)


def bound(digest, size=10):
    return Binding(info(digest, size))


def trace(**counts):
    """Each adapter's arrivals, spread evenly through the whole."""
    return [d for _, d in sorted(((i + 0.5) / n, d) for d, n in counts.items() for i in range(n))]


class Controller:
    def __init__(self, adapters, replicas=2, budget=ROOMY, sizes=None, prefix="r"):
        self.budget = budget
        self.demand = Demand()
        self.log = TableLog(epoch=1)
        self.log.set_replicas(f"{prefix}{index}" for index in range(replicas))
        self.log.bind({digest: bound(digest, (sizes or {}).get(digest, 10)) for digest in adapters})

    @property
    def table(self):
        return self.log.table

    def round(self, arrivals=(), pins=()):
        self.demand.record(arrivals, len(self.table.replicas))
        placements = plan(
            self.table, self.demand.estimate(), lambda a: a.num_parameters, self.budget, pins
        )
        return self.log.place(placements)

    def pinned(self):
        """Each replica's pins, by hash slot."""
        return [
            {adapter.digest for adapter in self.table.pins(replica)}
            for replica in self.table.replicas
        ]
