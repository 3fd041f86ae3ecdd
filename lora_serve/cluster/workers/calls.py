"""The calls that a replica makes to each of its workers.

They are pickled: both ends are on one node, and have shown each other a key.
"""

from dataclasses import dataclass

from lora_serve.engine.cache.adapter_cache import AdapterHandle
from lora_serve.engine.plan import StepPlan
from lora_serve.identity import AdapterInfo, Digest


@dataclass(frozen=True, slots=True)
class Step:
    plan: StepPlan


@dataclass(frozen=True, slots=True)
class ReadAdapter:
    info: AdapterInfo


@dataclass(frozen=True, slots=True)
class CopyAdapter:
    info: AdapterInfo
    pages: list[int]
    handle: AdapterHandle


@dataclass(frozen=True, slots=True)
class DropAdapter:
    handle: AdapterHandle | None
    host_copy: Digest | None


@dataclass(frozen=True, slots=True)
class Ping:
    """Asks only for a reply, which shows that the worker's process is not hung."""


Call = Step | ReadAdapter | CopyAdapter | DropAdapter | Ping
"""Each gets one reply: the result of the `Worker` method of the same name, or an exception."""
