"""What ingresses, replicas and the controller say to each other."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from lora_serve.engine.capacity import PoolFormat
from lora_serve.engine.stats import EngineStats
from lora_serve.identity import Digest
from lora_serve.placement.hash_slots import ReplicaId
from lora_serve.placement.table import TableUpdate

HEARTBEAT_SECONDS = 1
"""How often a replica sends each ingress an empty list of outputs, to show that it is not hung."""


@dataclass(frozen=True, slots=True)
class ReplicaReport:
    shards: tuple[tuple[str, int], ...]
    """Each one's node and process id."""
    stats: EngineStats
    page_bytes: int
    bytes_per_parameter: int
    pool_format: PoolFormat
    max_model_len: int
    """Less than the model's own if that was left unset, and does not fit the pool."""


@dataclass(frozen=True, slots=True)
class IngressReport:
    arrivals: list[Digest | None]
    """Since the last report."""
    in_flight: frozenset[Digest]
    sent: dict[ReplicaId, int]
    """Its own open requests on each replica."""
    traffic: Any
    is_drained: bool = False
    """Whether it refuses new requests, and has none left open."""


@dataclass(frozen=True, slots=True)
class SyncResponse:
    updates: list[TableUpdate]
    resident: dict[ReplicaId, frozenset[Digest]]
    """This and the next are for ingresses."""
    others_load: dict[ReplicaId, int]
    """The requests that other ingresses have open."""
    max_model_len: int | None = None
    """The least among the replicas, if there are any."""
    is_draining: bool = False


class Refusal(Enum):
    """Why a replica did not take a request."""

    WRONG_REPLICA = auto()
    """The one that the ingress chose is starting, draining or gone, and Serve sent the call elsewhere."""
    FULL = auto()
