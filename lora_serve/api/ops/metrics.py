"""The whole cluster in Prometheus's text format."""

import time
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from lora_serve.api.ops.placement import names_of
from lora_serve.engine.stats import EngineStats
from lora_serve.serving.request_metrics import (
    BUCKET_SECONDS,
    MAX_MODEL_LABELS,
    Histogram,
    RequestMetrics,
)
from lora_serve.serving.service import ClusterStatus

_Reading = tuple[str, Callable[[EngineStats], float]]

_REPLICA_GAUGES: dict[str, _Reading] = {
    "waiting_requests": ("Requests in the queue.", lambda s: s.num_waiting),
    "running_requests": ("Requests in the batch.", lambda s: s.num_running),
    "pool_bytes": ("The page pool of one shard.", lambda s: s.pool_bytes),
    "pool_kv_bytes": ("Of the pool, the KV of running requests.", lambda s: s.kv_bytes),
    "pool_adapter_bytes": ("Of the pool, resident adapters.", lambda s: s.adapter_bytes),
    "adapter_budget_bytes": (
        "Adapters within this never yield to KV.",
        lambda s: s.adapter_budget_bytes,
    ),
    "resident_adapters": ("Adapters in the pool.", lambda s: len(s.resident)),
    "pinned_adapters": ("Adapters that cannot be evicted.", lambda s: len(s.pinned)),
}
_REPLICA_COUNTERS: dict[str, _Reading] = {
    "replica_requests": ("Requests received.", lambda s: s.counters.num_requests),
    "steps": ("Steps of the model.", lambda s: s.counters.num_steps),
    "preemptions": (
        "Requests sent back to the queue to free KV.",
        lambda s: s.counters.num_preemptions,
    ),
    "adapter_hits": (
        "Requests that found their adapter resident.",
        lambda s: s.counters.num_adapter_hits,
    ),
    "adapter_loads": ("Copies of an adapter into the pool.", lambda s: s.counters.num_loads),
    "adapter_load_seconds": ("Time spent loading adapters.", lambda s: s.counters.load_seconds),
    "adapter_evictions": ("Adapters evicted from the pool.", lambda s: s.counters.num_evictions),
}


def render_metrics(
    status: ClusterStatus | None, traffic: RequestMetrics, max_loras: int | None
) -> bytes:
    """Render every metric, or only the traffic if the controller gave no `status`."""

    class Cluster(Collector):
        def collect(self) -> Iterator[Metric]:
            yield GaugeMetricFamily(
                "lora_serve_controller_up", "Whether it answered.", status is not None
            )
            yield from _traffic_metrics(traffic)
            if status:
                yield from _replica_metrics(status)
                yield from _gateway_metrics(status, max_loras)

    return generate_latest(Cluster())


def _traffic_metrics(traffic: RequestMetrics) -> Iterator[Metric]:
    def counter(name: str, meaning: str, label: str, counts: Mapping[Any, float]) -> Metric:
        return _family(CounterMetricFamily, name, meaning, label, counts)

    yield counter(
        "http_replies", "Replies; 499 means that the client left.", "status", traffic.replies
    )
    yield counter("requests", "Sequences asked for.", "model", traffic.requests)
    yield counter("prompt_tokens", "Prompt tokens.", "model", traffic.prompt_tokens)
    yield counter(
        "cached_tokens", "Prompt tokens from the prefix cache.", "model", traffic.cached_tokens
    )
    yield counter("generated_tokens", "Generated tokens.", "model", traffic.generated_tokens)
    yield counter("draft_tokens", "Tokens that Medusa heads proposed.", "outcome", traffic.drafts)
    yield _histogram(
        "time_to_first_token_seconds", "Queue, adapter load and prefill.", traffic.first_token
    )
    yield _histogram(
        "time_per_token_seconds", "Each sequence's mean after its first token.", traffic.per_token
    )


def _replica_metrics(status: ClusterStatus) -> Iterator[Metric]:
    for kind, readings in (
        (GaugeMetricFamily, _REPLICA_GAUGES),
        (CounterMetricFamily, _REPLICA_COUNTERS),
    ):
        for name, (meaning, read) in readings.items():
            yield _family(
                kind, name, meaning, "replica", {r.id: read(r.stats) for r in status.replicas}
            )
    versions = {replica.id: replica.version[1] for replica in status.replicas}
    yield _family(
        GaugeMetricFamily, "applied_table_version", "The table in use.", "replica", versions
    )
    yield GaugeMetricFamily("lora_serve_replicas", "Live replicas.", len(status.replicas))
    yield GaugeMetricFamily(
        "lora_serve_table_epoch", "The placement table's epoch.", status.version[0]
    )
    yield GaugeMetricFamily(
        "lora_serve_table_version", "Its number within the epoch.", status.version[1]
    )


def _gateway_metrics(status: ClusterStatus, max_loras: int | None) -> Iterator[Metric]:
    """Under vLLM's names, which the Kubernetes Gateway inference extension reads."""
    stats = [replica.stats for replica in status.replicas]
    kv_room = sum(s.pool_bytes - s.adapter_bytes for s in stats)
    kv_share = sum(s.kv_bytes for s in stats) / kv_room if kv_room else 0.0
    yield GaugeMetricFamily(
        "vllm:num_requests_waiting", "In all queues.", sum(s.num_waiting for s in stats)
    )
    yield GaugeMetricFamily(
        "vllm:num_requests_running", "In all batches.", sum(s.num_running for s in stats)
    )
    yield GaugeMetricFamily(
        "vllm:kv_cache_usage_perc", "KV's share of what adapters leave, 0 to 1.", kv_share
    )

    resident = names_of(status, frozenset().union(*(s.resident for s in stats)))[:MAX_MODEL_LABELS]
    awaited = names_of(status, frozenset().union(*(s.awaited for s in stats)))[:MAX_MODEL_LABELS]
    # The gateway asks only whether one more adapter fits, and without a cap one always does.
    room = max_loras * len(stats) if max_loras else len(resident) + len(awaited) + 1
    labels = ["max_lora", "running_lora_adapters", "waiting_lora_adapters"]
    info = GaugeMetricFamily(
        "vllm:lora_requests_info", "Resident and awaited adapters.", labels=labels
    )
    info.add_metric([str(room), ",".join(resident), ",".join(awaited)], time.time())
    yield info


def _family(kind: Any, name: str, meaning: str, label: str, values: Mapping[Any, float]) -> Metric:
    family = kind(f"lora_serve_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([str(key)], value)
    return family


def _histogram(name: str, meaning: str, histogram: Histogram) -> Metric:
    bounds = [*(str(float(bound)) for bound in BUCKET_SECONDS), "+Inf"]
    counts = accumulate(histogram.counts[i] for i in range(len(bounds)))
    buckets = list(zip(bounds, counts, strict=True))
    return HistogramMetricFamily(
        f"lora_serve_{name}", meaning, buckets=buckets, sum_value=histogram.total
    )
