"""A replica's account of itself, for placement, metrics and the status page."""

from dataclasses import dataclass, field

from lora_serve.identity import AdapterInfo, Digest


@dataclass(slots=True)
class Counters:
    """Totals since the replica started. Warm-up adds nothing to them."""

    num_requests: int = 0
    num_steps: int = 0
    num_preemptions: int = 0
    num_adapter_hits: int = 0
    """Requests whose adapter had pages in the pool when they arrived."""
    num_loads: int = 0
    """Copies of an adapter into the pool."""
    load_seconds: float = 0.0
    num_evictions: int = 0


@dataclass(frozen=True, slots=True)
class EngineStats:
    """The queues and the pool at one moment. Sizes are per shard."""

    num_waiting: int = 0
    num_running: int = 0
    pool_bytes: int = 0
    kv_bytes: int = 0
    """Held by running sequences, recurrent states included. Idle prefix blocks do not count."""
    adapter_bytes: int = 0
    adapter_budget_bytes: int = 0
    kv_capacity_tokens: int = 0
    """How many tokens fit beside the adapter budget, in sequences of the full length."""
    resident: frozenset[Digest] = frozenset()
    """Adapters that are in the pool, and ready to use."""
    pinned: frozenset[Digest] = frozenset()
    awaited: frozenset[Digest] = frozenset()
    """Adapters of the waiting requests."""
    counters: Counters = field(default_factory=Counters)


@dataclass(frozen=True, slots=True)
class EngineSnapshot:
    """All that the engine tells its owner about itself."""

    stats: EngineStats
    cached_adapters: tuple[AdapterInfo, ...]
    """Adapters that hold pages, also those that are still being copied."""
    is_loading: bool
    """Whether a read, a copy or a prefetch has yet to end."""
