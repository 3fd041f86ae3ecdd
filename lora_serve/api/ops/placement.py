"""Where adapters sit, by name."""

from collections.abc import Iterable
from typing import Any

from lora_serve.identity import Digest
from lora_serve.serving.service import ClusterStatus, ReplicaStatus


def names_of(status: ClusterStatus, digests: Iterable[Digest]) -> list[str]:
    """Return the names that are bound to these digests, in order."""
    return sorted({name for digest in digests for name in status.names.get(digest, ())})


def describe_placement(status: ClusterStatus) -> dict[str, Any]:
    """Return the body of GET /v1/placement."""
    return {
        "version": status.version,
        "replicas": [_describe_replica(status, replica) for replica in status.replicas],
    }


def _describe_replica(status: ClusterStatus, replica: ReplicaStatus) -> dict[str, Any]:
    stats = replica.stats
    return {
        "id": replica.id,
        "version": replica.version,
        "resident": names_of(status, stats.resident),
        "pinned": names_of(status, stats.pinned),
        "pinned_by_operator": names_of(status, stats.pinned & status.operator_pins),
        "loads": stats.counters.num_loads,
        "evictions": stats.counters.num_evictions,
        "requests": stats.counters.num_requests,
        "shards": [{"node": node, "pid": pid} for node, pid in replica.shards],
        "running": stats.num_running,
        "waiting": stats.num_waiting,
        "pool": {
            "bytes": stats.pool_bytes,
            "kv_bytes": stats.kv_bytes,
            "adapter_bytes": stats.adapter_bytes,
        },
    }
