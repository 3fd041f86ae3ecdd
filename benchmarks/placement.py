"""Simulates a cluster under the real policy, tables and router, and under two simpler routers.

    python benchmarks/placement.py [--replicas 4 16 64] [--shift 0.1 1]

docs/placement.md gives the method and the figures.
"""

import argparse
import hashlib
import heapq
import pickle
import random
import time
from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from lora_serve.adapters.versions import Binding
from lora_serve.identity import AdapterInfo, AdapterName, Digest
from lora_serve.placement.demand import Demand
from lora_serve.placement.hash_slots import ReplicaId
from lora_serve.placement.policy import AdapterBudget, plan
from lora_serve.placement.routing import ReplicaRouter
from lora_serve.placement.table import PlacementTable, TableLog

BYTES_PER_RANK = 5 * 2**20  # About what all the linear layers of an 8B model take, in 16 bits.
RANKS = {8: 0.3, 16: 0.4, 32: 0.2, 64: 0.1}
REQUESTS_PER_SECOND = 16  # Per replica.
MEAN_SECONDS = 2.0  # Of a request, so that a replica runs 32 at once.
REPORT_SECONDS = 1
ROUND_SECONDS = 5
WINDOW_SECONDS = 60
NUM_INGRESSES = 4


@dataclass(frozen=True)
class Scenario:
    """The size of a simulation. Each field is also a flag."""

    replicas: int = 64
    adapters: int = 100_000
    room: int = 100
    """Adapters of the mean size that fit on a replica."""
    seconds: int = 900
    shift: float = 0.1
    """The fraction of the adapters that trade places in the order of popularity, at each shift."""
    shift_seconds: int = 300
    seed: int = 0


class Workload:
    """The adapters, and Poisson arrivals for them with Zipf 1.0 popularity."""

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        rng = random.Random(scenario.seed)
        ranks = rng.choices(list(RANKS), list(RANKS.values()), k=scenario.adapters)
        self.sizes: dict[Digest, int] = {}
        for index, rank in enumerate(ranks):
            digest = hashlib.sha256(f"{scenario.seed} {index}".encode()).hexdigest()
            self.sizes[Digest(digest)] = rank * BYTES_PER_RANK
        self.budget = scenario.room * sum(self.sizes.values()) // scenario.adapters

    def seconds(self) -> Iterator[list[tuple[float, float, Digest]]]:
        """Yield each second's requests as (start, end, adapter), the same on every call."""
        scenario = self.scenario
        rng = np.random.default_rng(scenario.seed)
        by_popularity = np.array(list(self.sizes), dtype=object)
        cumulative = np.cumsum(1 / np.arange(1, scenario.adapters + 1))
        for second in range(scenario.seconds):
            if second and second % scenario.shift_seconds == 0:
                movers = np.flatnonzero(rng.random(scenario.adapters) < scenario.shift)
                if scenario.shift:
                    movers = np.union1d(movers, [0])  # the hottest always moves
                by_popularity[movers] = by_popularity[rng.permutation(movers)]
            num_requests = rng.poisson(REQUESTS_PER_SECOND * scenario.replicas)
            starts = second + np.sort(rng.random(num_requests))
            ends = starts + rng.exponential(MEAN_SECONDS, num_requests)
            digests = by_popularity[
                np.searchsorted(cumulative, rng.random(num_requests) * cumulative[-1])
            ]
            yield list(zip(starts.tolist(), ends.tolist(), digests, strict=True))


def size_of(info: AdapterInfo) -> int:
    return info.num_parameters  # Here a parameter is a byte.


class Replica:
    """A byte budget that evicts the least recently used adapter that is not pinned."""

    def __init__(self, budget: int) -> None:
        self.free_bytes = budget
        self.resident: OrderedDict[Digest, int] = OrderedDict()
        self.pinned: set[Digest] = set()
        self.loads = 0
        self.loaded_bytes = 0

    def use(self, digest: Digest, size: int) -> None:
        """Touch an adapter, and load it if it is not resident."""
        if digest in self.resident:
            self.resident.move_to_end(digest)
            return
        while self.free_bytes < size:
            victim = next(other for other in self.resident if other not in self.pinned)
            self.free_bytes += self.resident.pop(victim)
        self._load_into_free_room(digest, size)

    def follow(self, pins: list[AdapterInfo], prefetches: list[AdapterInfo]) -> None:
        """Act on a new table: pins may evict, and prefetches only fill free room."""
        self.pinned = {info.digest for info in pins}
        for info in pins:
            if info.digest not in self.resident:
                self.use(info.digest, size_of(info))
        for info in prefetches:
            self._load_into_free_room(info.digest, size_of(info))

    def _load_into_free_room(self, digest: Digest, size: int) -> None:
        if digest not in self.resident and size <= self.free_bytes:
            self.resident[digest] = size
            self.free_bytes -= size
            self.loads += 1
            self.loaded_bytes += size


class Cluster:
    """Replicas and a way to route to them."""

    name: str

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.replicas = {
            f"replica-{i}": Replica(workload.budget) for i in range(workload.scenario.replicas)
        }
        self.random = random.Random(workload.scenario.seed)

    def route(self, start: float, end: float, digest: Digest) -> ReplicaId:
        raise NotImplementedError

    def tick(self, second: int) -> None:
        """Called as each second begins."""


class RandomCluster(Cluster):
    """Sends each request to any replica."""

    name = "random"

    def route(self, start: float, end: float, digest: Digest) -> ReplicaId:
        return f"replica-{self.random.randrange(len(self.replicas))}"


class AffinityCluster(Cluster):
    """Sends all the requests for an adapter to the one replica that its digest picks."""

    name = "affinity"

    def route(self, start: float, end: float, digest: Digest) -> ReplicaId:
        return f"replica-{int(digest, 16) % len(self.replicas)}"


@dataclass
class Ingress:
    """One ingress's router, and its view of the replicas' load."""

    router: ReplicaRouter
    load: Counter[ReplicaId] = field(default_factory=Counter)
    """Its own requests as they are, and the other ingresses' as last reported."""
    own: Counter[ReplicaId] = field(default_factory=Counter)
    arrivals: list[Digest] = field(default_factory=list)


class PlacedCluster(Cluster):
    """The product. Every report and every table takes one reporting period to arrive."""

    name = "lora-serve"

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self.demand = Demand()
        self.log = TableLog(epoch=1)
        self.log.set_replicas(self.replicas)
        infos = [AdapterInfo(digest, size, vocab_size=0) for digest, size in workload.sizes.items()]
        self.log.bind({AdapterName(info.digest[:16]): Binding(info) for info in infos})
        self.table = PlacementTable().apply(self.log.table.whole())
        self.ingresses = [Ingress(ReplicaRouter(seed)) for seed in range(NUM_INGRESSES)]
        self.running: list[tuple[float, int, ReplicaId]] = []
        self.resident: dict[ReplicaId, frozenset[Digest]] = {}
        self.in_transit = self._report()
        self.choice_seconds: list[float] = []
        self.round_seconds: list[float] = []
        self.update_bytes: list[int] = []

    def route(self, start: float, end: float, digest: Digest) -> ReplicaId:
        while self.running and self.running[0][0] <= start:
            _, index, replica = heapq.heappop(self.running)
            self._count(index, replica, -1)
        index = self.random.randrange(NUM_INGRESSES)
        ingress = self.ingresses[index]
        ingress.arrivals.append(digest)
        began = time.perf_counter()
        chosen = ingress.router.choose(self.table, digest, self.resident, ingress.load)
        self.choice_seconds.append(time.perf_counter() - began)
        assert chosen is not None
        self._count(index, chosen, +1)
        heapq.heappush(self.running, (end, index, chosen))
        return chosen

    def tick(self, second: int) -> None:
        if second % REPORT_SECONDS == 0:
            self._deliver_table()
            self._deliver_reports()
        if second % ROUND_SECONDS == 0:
            self._run_round()

    def _count(self, index: int, replica: ReplicaId, change: int) -> None:
        self.ingresses[index].own[replica] += change
        self.ingresses[index].load[replica] += change

    def _report(self) -> tuple[dict[ReplicaId, frozenset[Digest]], list[Counter[ReplicaId]]]:
        resident = {name: frozenset(replica.resident) for name, replica in self.replicas.items()}
        return resident, [ingress.own.copy() for ingress in self.ingresses]

    def _deliver_reports(self) -> None:
        self.resident, loads = self.in_transit
        self.in_transit = self._report()
        total = sum(loads, Counter())
        for ingress, reported in zip(self.ingresses, loads, strict=True):
            ingress.load = total - reported + ingress.own

    def _run_round(self) -> None:
        began = time.process_time()
        for ingress in self.ingresses:
            self.demand.record(ingress.arrivals, len(self.replicas))
            ingress.arrivals.clear()
        capacity = AdapterBudget(self.workload.budget)
        self.log.place(plan(self.log.table, self.demand.estimate(), size_of, capacity))
        self.round_seconds.append(time.process_time() - began)

    def _deliver_table(self) -> None:
        for update in self.log.since(self.table.version):
            self.update_bytes.append(len(pickle.dumps(update)))
            self.table = self.table.apply(update)
            for name, replica in self.replicas.items():
                replica.follow(self.table.pins(name), self.table.prefetches(name))


@dataclass(frozen=True)
class Outcome:
    """What one way of routing cost."""

    requests: int
    loads: int
    """Prefetches included."""
    loaded_bytes: int
    busiest: float
    """The most requests that a replica got in any window, over that window's mean."""


def simulate(cluster: Cluster) -> Outcome:
    """Run the cluster's workload through it."""
    windows: list[Counter[ReplicaId]] = []
    for second, requests in enumerate(cluster.workload.seconds()):
        if second % WINDOW_SECONDS == 0:
            windows.append(Counter())
        cluster.tick(second)
        for start, end, digest in requests:
            replica = cluster.route(start, end, digest)
            cluster.replicas[replica].use(digest, cluster.workload.sizes[digest])
            windows[-1][replica] += 1
    replicas = cluster.replicas.values()
    return Outcome(
        requests=sum(window.total() for window in windows),
        loads=sum(replica.loads for replica in replicas),
        loaded_bytes=sum(replica.loaded_bytes for replica in replicas),
        busiest=max(max(window.values()) * len(replicas) / window.total() for window in windows),
    )


def compare(scenario: Scenario) -> None:
    """Simulate one scenario under each way of routing, and print the figures."""
    workload = Workload(scenario)
    placed = PlacedCluster(workload)
    print(f"\n{scenario}\n{'':12}{'loads':>10}{'per request':>13}{'GiB loaded':>12}{'busiest':>9}")
    for cluster in (RandomCluster(workload), AffinityCluster(workload), placed):
        outcome = simulate(cluster)
        print(
            f"{cluster.name:12}{outcome.loads:10,}{outcome.loads / outcome.requests:13.3f}"
            f"{outcome.loaded_bytes / 2**30:12,.0f}{outcome.busiest:9.2f}",
            flush=True,
        )
    print(f"choice: median {np.median(placed.choice_seconds) * 1e6:.0f} microseconds")
    rounds = placed.round_seconds
    print(f"round: median {np.median(rounds):.2f} CPU s, slowest {max(rounds):.2f}")
    updates = placed.update_bytes
    whole_table_bytes = len(pickle.dumps(placed.table.whole()))
    print(
        f"update: median {np.median(updates):,.0f} bytes, largest {max(updates):,}; "
        f"whole table {whole_table_bytes:,}"
    )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--replicas", type=int, nargs="+", default=[4, 16, 64])
    parser.add_argument(
        "--shift", type=float, nargs="+", default=[0.1, 1.0], help="fraction that moves"
    )
    for name in ("adapters", "room", "seconds", "shift_seconds", "seed"):
        parser.add_argument(
            f"--{name.replace('_', '-')}", type=int, default=getattr(Scenario, name)
        )
    options = vars(parser.parse_args(arguments))
    for replicas in options["replicas"]:
        for shift in options["shift"]:
            compare(Scenario(**options | {"replicas": replicas, "shift": shift}))


if __name__ == "__main__":
    main()
