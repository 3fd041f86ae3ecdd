"""What the HTTP layer asks of the cluster behind it."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from lora_serve.engine.admission import ModelLimits
from lora_serve.engine.request import Output, Request
from lora_serve.engine.stats import EngineStats
from lora_serve.identity import AdapterInfo, AdapterName, Digest, NamedAdapter


@dataclass(frozen=True, slots=True)
class ReplicaStatus:
    id: str
    version: tuple[int, int]
    """The placement table that it has applied."""
    shards: tuple[tuple[str, int], ...]
    """Each shard's node and process id."""
    stats: EngineStats


@dataclass(frozen=True, slots=True)
class ClusterStatus:
    """At most two seconds old."""

    version: tuple[int, int]
    replicas: tuple[ReplicaStatus, ...]
    names: Mapping[Digest, Sequence[AdapterName]]
    """The names of the digests in the replicas' stats. An unloaded adapter that still runs has none."""
    other_ingresses: tuple[Any, ...] = ()
    """The traffic snapshot that each of the other ingresses last reported."""


class Service(Protocol):
    """Every method fails with a `LoraServeError`."""

    @property
    def limits(self) -> ModelLimits: ...

    def is_ready(self) -> bool:
        """Whether a request would be served."""

    def adapter_names(self) -> list[AdapterName]: ...

    async def resolve(self, name: str) -> NamedAdapter:
        """The adapter now bound to `name`, read first if it is a folder or an allowed Hub repository."""

    async def tokenizer_folder(self, adapter: AdapterInfo) -> Path:
        """A local folder with the whole tokenizer of an adapter that has its own."""

    def generate(self, request: Request) -> AsyncGenerator[Output, None]:
        """Run a request to its end. A failure is raised, never yielded. Closing it cancels the request."""

    async def load(
        self, name: str, path: str, *, replace: bool, pinned: bool | None
    ) -> AdapterInfo:
        """Validate and bind. `pinned=None` keeps the pin of the adapter that it replaces."""

    async def unload(self, name: str) -> None: ...

    async def pin(self, name: str, pinned: bool) -> None: ...

    async def status(self) -> ClusterStatus: ...
