"""What ingresses, replicas and the controller say to each other."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from lora_serve.engine.stats import EngineStats
from lora_serve.identity import Digest
from lora_serve.placement.seats import ReplicaId
from lora_serve.placement.table import TableUpdate


@dataclass(frozen=True, slots=True)
class ReplicaReport:
    shards: tuple[tuple[str, int], ...]
    """Each one's node and process id."""
    stats: EngineStats
    page_bytes: int
    bytes_per_parameter: int


@dataclass(frozen=True, slots=True)
class IngressReport:
    arrivals: list[Digest | None]
    """Since the last report."""
    in_flight: frozenset[Digest]
    sent: dict[ReplicaId, int]
    """Its own open requests on each replica."""
    traffic: Any


@dataclass(frozen=True, slots=True)
class News:
    updates: list[TableUpdate]
    resident: dict[ReplicaId, frozenset[Digest]]
    """This and the next are for ingresses."""
    others_load: dict[ReplicaId, int]
    """The requests that other ingresses have open."""


class Refusal(Enum):
    """Why a replica did not take a request."""

    WRONG_REPLICA = auto()
    """The one that the ingress chose is starting, draining or gone, and Serve sent the call elsewhere."""
    FULL = auto()
