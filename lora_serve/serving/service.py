"""What the pipeline and the routes ask of the cluster behind them."""

from collections.abc import AsyncGenerator, AsyncIterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from lora_serve.adapters.versions import Binding
from lora_serve.engine.admission import ModelLimits
from lora_serve.engine.request import Output, Request
from lora_serve.engine.stats import EngineStats
from lora_serve.identity import AdapterInfo, AdapterName, Digest, NamedAdapter
from lora_serve.serving.metering.request_metrics import RequestMetrics
from lora_serve.serving.tenants.tenant import Tenant


class FileChunk(NamedTuple):
    """The next bytes of one file of a push."""

    name: str
    data: bytes


class WeightedModel(NamedTuple):
    """A route's target, as a request would ask for it, and its share."""

    model: str
    weight: float


@dataclass(frozen=True, slots=True)
class ReplicaStatus:
    """One replica, as it last reported itself to the controller."""

    id: str
    version: tuple[int, int]
    """The placement table that it has applied."""
    shards: tuple[tuple[str, int], ...]
    """Each shard's node and process id."""
    stats: EngineStats


@dataclass(frozen=True, slots=True)
class ClusterStatus:
    """The controller's view of the cluster, at most two seconds old."""

    version: tuple[int, int]
    replicas: tuple[ReplicaStatus, ...]
    names: Mapping[Digest, Sequence[AdapterName]]
    """For the digests in the replicas' stats. An unloaded adapter that still runs has no name."""
    other_ingresses: tuple[RequestMetrics, ...] = ()
    """The counts that each of the other ingresses last reported."""
    operator_pins: frozenset[Digest] = frozenset()
    """The pins that an operator asked for. The controller makes the others, by demand."""


class Service(Protocol):
    """Runs engine requests, and keeps the adapters' names. A failure is a `LoraServeError`."""

    @property
    def limits(self) -> ModelLimits: ...

    def is_ready(self) -> bool:
        """Return whether a request would be served."""

    def bindings(self) -> Mapping[AdapterName, Binding]:
        """Return every name as it is now. A later change leaves the mapping as it was."""

    async def canonical_name(self, asked: str, tenant: Tenant) -> str:
        """Put the name in place of a folder's path or a URL, and keep a digest. Nothing is read."""

    async def resolve(self, name: str) -> NamedAdapter:
        """Return the active version of a name, or a `NAME@DIGEST`. Routes play no part.

        A new name of a folder or of an allowed Hub repository is read first.
        """

    async def tokenizer_folder(self, adapter: AdapterInfo) -> Path:
        """Return a local folder with the whole tokenizer of an adapter that has its own."""

    def generate(self, request: Request) -> AsyncGenerator[Output, None]:
        """Run a request to its end. A failure is raised, never yielded.

        Closing the generator aborts the request. No two running requests have the same `id`.
        """

    async def load(
        self, name: str, path: str, *, replace: bool, pinned: bool | None
    ) -> AdapterInfo:
        """Validate an adapter and bind it to `name`. `pinned=None` keeps the name's pin."""

    async def push(
        self, name: str, chunks: AsyncIterable[FileChunk], *, activate: bool, tenant: Tenant
    ) -> AdapterInfo:
        """Validate uploaded files as the name's next version, and with `activate` serve it."""

    async def route(
        self, name: str, targets: Sequence[WeightedModel], tenant: Tenant
    ) -> list[WeightedModel]:
        """Set or remove the route of `name`, and return its targets with their whole digests."""

    async def unload(self, name: str, tenant: Tenant) -> None: ...

    async def pin(self, name: str, pinned: bool) -> None: ...

    async def status(self) -> ClusterStatus: ...
