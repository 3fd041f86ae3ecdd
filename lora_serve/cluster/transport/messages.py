"""The messages on the two kinds of TCP connection.

an ingress or a replica -> the controller    Poll, which a SyncResponse answers
an ingress -> a replica                      OpenStream, and then nothing
a replica -> an ingress                      Outputs and Heartbeat, and at worst one Crash
"""

from enum import Enum, auto
from typing import NamedTuple

from msgspec import Struct, field

from lora_serve.engine.capacity import PoolFormat
from lora_serve.engine.request import Output
from lora_serve.engine.stats import EngineStats
from lora_serve.identity import Digest
from lora_serve.placement.hash_slots import ReplicaId
from lora_serve.placement.table import TableUpdate, Version
from lora_serve.serving.metering.request_metrics import RequestMetrics

HEARTBEAT_SECONDS = 1


class WorkerProcess(NamedTuple):
    node: str
    pid: int


class ReplicaReport(Struct, frozen=True, tag=True):
    """What a replica tells the controller about itself, with each poll."""

    workers: tuple[WorkerProcess, ...]
    stats: EngineStats
    page_bytes: int
    bytes_per_parameter: int
    pool_format: PoolFormat
    max_model_len: int
    """Less than the model's own if that was left unset, and does not fit the pool."""


class IngressReport(Struct, frozen=True, tag=True):
    """What an ingress tells the controller about its traffic, with each poll."""

    arrivals: list[Digest | None]
    """The adapter of each request since the last report, or None for the base model."""
    digests_in_use: frozenset[Digest]
    """The stored adapters that its open requests need."""
    load: dict[ReplicaId, int]
    """How many requests it has open on each replica."""
    metrics: RequestMetrics
    is_drained: bool = False
    """Whether it refuses new requests, and has none left open."""


class Poll(Struct, frozen=True):
    """Asks for the updates that follow `version`, and so acknowledges that version."""

    member_id: str
    version: Version
    report: IngressReport | ReplicaReport


class SyncResponse(Struct, frozen=True):
    """Answers a poll. All but `updates` is for ingresses alone."""

    updates: list[TableUpdate]
    resident: dict[ReplicaId, frozenset[Digest]] = field(default_factory=dict)
    """The adapters in each replica's pool."""
    others_load: dict[ReplicaId, int] = field(default_factory=dict)
    """How many requests the other ingresses have open on each replica."""
    max_model_len: int | None = None
    """The least among the replicas, if there are any."""
    is_draining: bool = False
    wakes_on_demand: bool = False
    """Whether Serve may stop the last replica, and would start one for a request."""


class OpenStream(Struct, frozen=True):
    """Names the output stream of this connection. The first heartbeat says that it is open."""

    stream_id: str


class Outputs(Struct, frozen=True, tag=True):
    """What one step added to the requests of one stream.

    Each output comes with the number of its call. A request keeps its id when it is sent again, so
    the id alone would not tell the outputs of an abandoned attempt from those of the next.
    """

    by_call: list[tuple[int, Output]]


class Heartbeat(Struct, frozen=True, tag=True):
    """Shows that the replica is not hung."""


class Crash(Struct, frozen=True, tag=True):
    """The last message of a replica that is about to exit."""

    calls_in_step: list[int]
    """The calls of this stream whose requests were in the step that failed."""


StreamMessage = Outputs | Heartbeat | Crash


class Refusal(Enum):
    """Why a replica did not take a request. It is the result of the Serve call."""

    WRONG_REPLICA = auto()
    """The chosen replica is starting, draining or gone, and Serve sent the call elsewhere."""
    FULL = auto()
    STILL_RUNNING = auto()
    """An earlier attempt at the same request has not left the engine yet."""
