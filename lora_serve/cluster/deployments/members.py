"""The ingresses and replicas, as the controller knows them."""

import asyncio
import time
from dataclasses import dataclass
from typing import Generic, TypeVar

from lora_serve.cluster.ray_compat import list_living_replicas
from lora_serve.placement.table import Version

Report = TypeVar("Report")


@dataclass(slots=True)
class Member(Generic[Report]):
    version: Version
    report: Report | None
    heard: float

    @property
    def silence(self) -> float:
        return time.monotonic() - self.heard


class Members(Generic[Report]):
    """One deployment's. Silence does not end a membership: a paused ingress would wake with an old table."""

    def __init__(self, deployment: str) -> None:
        self._deployment = deployment
        # Those that are already there may hold an earlier controller's table.
        self.all: dict[str, Member[Report]] = {
            member: Member(Version(0, 0), None, time.monotonic()) for member in self._living()
        }

    def hear(self, member: str, version: Version, report: Report) -> None:
        self.all[member] = Member(version, report, time.monotonic())

    def reports(self, within: float = float("inf")) -> dict[str, Report]:
        return {
            name: m.report
            for name, m in self.all.items()
            if m.report is not None and m.silence < within
        }

    async def drop_dead(self, after: float) -> None:
        """Ask Ray about those that have been silent for `after` seconds."""
        if silent := [name for name, member in self.all.items() if member.silence > after]:
            for name in set(silent) - await asyncio.to_thread(self._living):
                self.all.pop(name, None)

    def _living(self) -> set[str]:
        return list_living_replicas(self._deployment)
