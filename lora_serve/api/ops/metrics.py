"""The whole cluster in Prometheus's text format."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from lora_serve.api.ops.vllm_metrics import vllm_metrics
from lora_serve.config import ServerConfig
from lora_serve.serving.metering.request_metrics import (
    BUCKET_SECONDS,
    Histogram,
    ModelMetrics,
    RequestMetrics,
)
from lora_serve.serving.service import ClusterStatus, ReplicaStatus

_PREFIX = "lora_serve_"


class _ReplicaMetric(NamedTuple):
    """A metric with a value for each replica."""

    kind: type[GaugeMetricFamily | CounterMetricFamily]
    name: str
    meaning: str
    read: Callable[[ReplicaStatus], float]


_gauge = partial(_ReplicaMetric, GaugeMetricFamily)
_counter = partial(_ReplicaMetric, CounterMetricFamily)
_REPLICA_METRICS = (
    _gauge("waiting_requests", "Requests in the queue.", lambda r: r.stats.num_waiting),
    _gauge("running_requests", "Requests in the batch.", lambda r: r.stats.num_running),
    _gauge("pool_bytes", "The page pool of one shard.", lambda r: r.stats.pool_bytes),
    _gauge("pool_kv_bytes", "Of the pool, the KV of running requests.", lambda r: r.stats.kv_bytes),
    _gauge(
        "pool_adapter_bytes", "Of the pool, resident adapters.", lambda r: r.stats.adapter_bytes
    ),
    _gauge(
        "adapter_budget_bytes",
        "Adapters within this never yield to KV.",
        lambda r: r.stats.adapter_budget_bytes,
    ),
    _gauge("resident_adapters", "Adapters in the pool.", lambda r: len(r.stats.resident)),
    _gauge("pinned_adapters", "Adapters that cannot be evicted.", lambda r: len(r.stats.pinned)),
    _counter("replica_requests", "Requests received.", lambda r: r.stats.counters.num_requests),
    _counter("steps", "Steps of the model.", lambda r: r.stats.counters.num_steps),
    _counter(
        "preemptions",
        "Requests sent back to the queue to free KV.",
        lambda r: r.stats.counters.num_preemptions,
    ),
    _counter(
        "adapter_hits",
        "Requests that found their adapter resident.",
        lambda r: r.stats.counters.num_adapter_hits,
    ),
    _counter(
        "adapter_loads", "Copies of an adapter into the pool.", lambda r: r.stats.counters.num_loads
    ),
    _counter(
        "adapter_load_seconds",
        "Time spent loading adapters.",
        lambda r: r.stats.counters.load_seconds,
    ),
    _counter(
        "adapter_evictions",
        "Adapters evicted from the pool.",
        lambda r: r.stats.counters.num_evictions,
    ),
    _gauge("applied_table_version", "The table in use.", lambda r: r.version[1]),
)


def render_metrics(
    status: ClusterStatus | None, requests: RequestMetrics, config: ServerConfig
) -> bytes:
    """Render every metric, or only those of the requests if the controller gave no `status`."""

    class ClusterCollector(Collector):
        def collect(self) -> Iterator[Metric]:
            is_up = status is not None
            yield GaugeMetricFamily(f"{_PREFIX}controller_up", "Whether it answered.", is_up)
            yield from _request_metrics(requests)
            if status:
                yield from _cluster_metrics(status)
                yield from vllm_metrics(status, config)

    return generate_latest(ClusterCollector())


def _request_metrics(counts: RequestMetrics) -> Iterator[Metric]:
    by_status = partial(_labelled, CounterMetricFamily, "status")
    by_outcome = partial(_labelled, CounterMetricFamily, "outcome")
    yield by_status("http_replies", "Replies; 499 means that the client left.", counts.replies)
    yield by_outcome("draft_tokens", "Tokens that were drafted.", counts.drafts)
    yield _tenant_tokens(counts)
    yield from _model_metrics(counts.models)


def _tenant_tokens(counts: RequestMetrics) -> Metric:
    family = CounterMetricFamily(
        f"{_PREFIX}tenant_tokens", "Tokens, as in the replies' usage.", labels=["tenant", "kind"]
    )
    by_kind = {"prompt": counts.tenant_prompt_tokens, "output": counts.tenant_output_tokens}
    for kind, by_tenant in by_kind.items():
        for tenant, num_tokens in by_tenant.items():
            family.add_metric([tenant, kind], num_tokens)
    return family


def _model_metrics(models: Mapping[str, ModelMetrics]) -> Iterator[Metric]:
    def counter(name: str, meaning: str, read: Callable[[ModelMetrics], int]) -> Metric:
        values = {label: read(model) for label, model in models.items()}
        return _labelled(CounterMetricFamily, "model", name, meaning, values)

    yield counter("requests", "Sequences asked for.", lambda m: m.num_requests)
    yield counter("prompt_tokens", "Prompt tokens.", lambda m: m.num_prompt_tokens)
    yield counter("cached_tokens", "Of those, from the cache.", lambda m: m.num_cached_tokens)
    yield counter("generated_tokens", "Generated tokens.", lambda m: m.num_generated_tokens)
    yield _histograms(
        "time_to_first_token_seconds",
        "From a request's arrival: the adapter's read, the queue and the prefill.",
        {label: model.first_token for label, model in models.items()},
    )
    yield _histograms(
        "time_per_token_seconds",
        "Each sequence's mean after its first token.",
        {label: model.per_token for label, model in models.items()},
    )


def _cluster_metrics(status: ClusterStatus) -> Iterator[Metric]:
    for metric in _REPLICA_METRICS:
        values = {replica.id: metric.read(replica) for replica in status.replicas}
        yield _labelled(metric.kind, "replica", metric.name, metric.meaning, values)
    epoch, number = status.version
    yield GaugeMetricFamily(f"{_PREFIX}replicas", "Live replicas.", len(status.replicas))
    yield GaugeMetricFamily(f"{_PREFIX}table_epoch", "The placement table's epoch.", epoch)
    yield GaugeMetricFamily(f"{_PREFIX}table_version", "Its number within the epoch.", number)


def _labelled(
    kind: type[GaugeMetricFamily | CounterMetricFamily],
    label: str,
    name: str,
    meaning: str,
    values: Mapping[Any, float],
) -> Metric:
    family = kind(_PREFIX + name, meaning, labels=[label])
    for label_value, value in values.items():
        family.add_metric([str(label_value)], value)
    return family


def _histograms(name: str, meaning: str, by_model: Mapping[str, Histogram]) -> Metric:
    family = HistogramMetricFamily(_PREFIX + name, meaning, labels=["model"])
    bounds = [str(float(bound)) for bound in BUCKET_SECONDS] + ["+Inf"]
    for label, histogram in by_model.items():
        buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
        family.add_metric([label], buckets, histogram.total)
    return family
