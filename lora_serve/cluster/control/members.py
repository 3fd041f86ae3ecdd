"""The ingresses and replicas, as the controller knows them."""

import asyncio
import math
import time
from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import Generic, TypeVar

from lora_serve.placement.table import NO_VERSION, Version

Report = TypeVar("Report")


@dataclass(frozen=True, slots=True)
class Member(Generic[Report]):
    """What an ingress or a replica said in its last poll."""

    version: Version
    """The table that it has acknowledged."""
    report: Report | None
    """None if it lives, but has not polled this controller yet."""
    last_heartbeat: float

    @property
    def silent_seconds(self) -> float:
        return time.monotonic() - self.last_heartbeat


class Members(Generic[Report]):
    """Tracks the members of one deployment. `list_living` asks the cluster for their ids.

    Only death ends a membership. Silence does not: a paused ingress would wake with an old table.
    """

    def __init__(self, list_living: Callable[[], Set[str]]) -> None:
        self._list_living = list_living
        # Those that are already there may hold an earlier controller's table.
        self.by_id: dict[str, Member[Report]] = {
            member_id: Member(NO_VERSION, None, time.monotonic()) for member_id in list_living()
        }

    def heartbeat(self, member_id: str, version: Version, report: Report) -> None:
        self.by_id[member_id] = Member(version, report, time.monotonic())

    def reports(self, max_age_seconds: float = math.inf) -> dict[str, Report]:
        """Return the last report of each member that has made one lately."""
        return {
            member_id: member.report
            for member_id, member in self.by_id.items()
            if member.report is not None and member.silent_seconds < max_age_seconds
        }

    def have_all_reported(self, max_age_seconds: float = math.inf) -> bool:
        return len(self.reports(max_age_seconds)) == len(self.by_id)

    def have_all_acknowledged(self, version: Version) -> bool:
        return all(member.version >= version for member in self.by_id.values())

    async def drop_dead(self, min_silent_seconds: float) -> None:
        """Ask the cluster about the members that have fallen silent, and forget the dead ones."""
        silent = {
            member_id
            for member_id, member in self.by_id.items()
            if member.silent_seconds > min_silent_seconds
        }
        if silent:
            living = await asyncio.to_thread(self._list_living)
            for member_id in silent - living:
                self.by_id.pop(member_id, None)
