"""The load under vLLM's names, which gateways and trainers read."""

import time
from collections.abc import Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from lora_serve.api.ops.placement import names_of
from lora_serve.config import ServerConfig
from lora_serve.engine.cache.spec import BLOCK_SIZE
from lora_serve.engine.stats import EngineStats
from lora_serve.serving.metering.request_metrics import MAX_MODEL_LABELS
from lora_serve.serving.service import ClusterStatus


def vllm_metrics(status: ClusterStatus, config: ServerConfig) -> Iterator[Metric]:
    """Yield a series for each replica, as vLLM does for each engine under data parallelism.

    A gateway holds one series against the limits of one server, which a sum would always pass.
    """
    # A gateway takes a missing series for a fault.
    engines = [replica.stats for replica in status.replicas] or [EngineStats()]

    def by_engine(
        name: str,
        meaning: str,
        read: Callable[[EngineStats], float],
        kind: type[GaugeMetricFamily | CounterMetricFamily] = GaugeMetricFamily,
    ) -> Metric:
        family = kind(f"vllm:{name}", meaning, labels=["model_name", "engine"])
        for index, stats in enumerate(engines):
            family.add_metric([config.base_name, str(index)], read(stats))
        return family

    yield by_engine("num_requests_waiting", "In the queue.", lambda stats: stats.num_waiting)
    yield by_engine("num_requests_running", "In the batch.", lambda stats: stats.num_running)
    yield by_engine("kv_cache_usage_perc", "KV's share of what adapters leave, 0 to 1.", _kv_share)
    yield by_engine(
        "num_preemptions",
        "Requests sent back to the queue to free KV.",
        lambda stats: stats.counters.num_preemptions,
        CounterMetricFamily,
    )
    yield _cache_config(engines)
    yield _adapters(status, config.max_loras)


def _kv_share(stats: EngineStats) -> float:
    room = stats.pool_bytes - stats.adapter_bytes
    return stats.kv_bytes / room if room else 0.0


def _cache_config(engines: list[EngineStats]) -> Metric:
    labels = ["engine", "block_size", "num_gpu_blocks", "kv_cache_size_tokens"]
    family = GaugeMetricFamily(
        "vllm:cache_config_info", "The KV that fits beside the adapter budget.", labels=labels
    )
    for index, stats in enumerate(engines):
        num_tokens = stats.kv_capacity_tokens
        values = (index, BLOCK_SIZE, num_tokens // BLOCK_SIZE, num_tokens)
        family.add_metric(list(map(str, values)), 1)
    return family


def _adapters(status: ClusterStatus, max_loras: int | None) -> Metric:
    """Return vLLM's metric of adapters: the names are its labels, and the time is its value."""
    replicas = status.replicas
    resident_digests = {digest for replica in replicas for digest in replica.stats.resident}
    awaited_digests = {digest for replica in replicas for digest in replica.stats.awaited}
    resident = names_of(status, resident_digests)[:MAX_MODEL_LABELS]
    awaited = names_of(status, awaited_digests)[:MAX_MODEL_LABELS]
    # The gateway asks only whether one more adapter fits, and without a cap one always does.
    room = max_loras * len(replicas) if max_loras else len(resident) + len(awaited) + 1

    labels = ["max_lora", "running_lora_adapters", "waiting_lora_adapters"]
    family = GaugeMetricFamily(
        "vllm:lora_requests_info", "Resident and awaited adapters.", labels=labels
    )
    family.add_metric([str(room), ",".join(resident), ",".join(awaited)], time.time())
    return family
