"""What the pipeline and the routes ask of the cluster behind them."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from lora_serve.engine.admission import ModelLimits
from lora_serve.engine.request import Output, Request
from lora_serve.engine.stats import EngineStats
from lora_serve.identity import AdapterInfo, AdapterName, Digest, NamedAdapter
from lora_serve.serving.request_metrics import RequestMetrics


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


class Service(Protocol):
    """Runs engine requests, and keeps the adapters' names. A failure is a `LoraServeError`."""

    @property
    def limits(self) -> ModelLimits: ...

    def is_ready(self) -> bool:
        """Return whether a request would be served."""

    def adapter_names(self) -> list[AdapterName]: ...

    async def resolve(self, name: str) -> NamedAdapter:
        """Return the adapter that is now bound to `name`.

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

    async def unload(self, name: str) -> None: ...

    async def pin(self, name: str, pinned: bool) -> None: ...

    async def status(self) -> ClusterStatus: ...
