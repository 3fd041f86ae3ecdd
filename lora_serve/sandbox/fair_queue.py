"""A queue in which an owner with slow jobs delays only itself."""

import heapq
from collections import Counter
from collections.abc import Callable, Hashable
from enum import IntEnum
from itertools import count
from typing import Generic, NamedTuple, TypeVar

from cachetools import LRUCache

T = TypeVar("T")

_MAX_REMEMBERED_OWNERS = 16384


class Standing(IntEnum):
    """What an owner's last job says of its next. Lower goes first."""

    QUICK = 0
    UNKNOWN = 1
    SLOW = 2


class Owner(NamedTuple):
    """Whose jobs take a turn together: one tenant's, for one model, tokenizer or grammar."""

    tenant: str
    subject: Hashable


class Turn(NamedTuple, Generic[T]):
    """A job that has left the queue and runs."""

    job: T
    owner: Owner
    standing: Standing


class _Waiting(NamedTuple, Generic[T]):
    """A job in its owner's heap, which these fields order."""

    size_class: int
    arrival: int
    job: T


class _Record(NamedTuple):
    """What is remembered of an owner between its jobs."""

    standing: Standing
    last_turn: int


class FairQueue(Generic[T]):
    """Lets owners take turns at running up to `max_running` jobs. The caller provides the lock.

    Slow owners share a quarter of the places, and the last place is kept for owners known to be
    quick. So a quick owner never waits for a slow job, however many owners send one.

    Tenants take turns before their owners do, and each may hold half of the places. So a tenant
    gains nothing by having many owners, and cannot make an owner that it shares seem slow.
    """

    def __init__(self, max_running: int, max_per_owner: int) -> None:
        self._max_running = max_running
        self._max_per_owner = max_per_owner
        self._waiting: dict[Owner, list[_Waiting[T]]] = {}
        self._records: LRUCache[Owner, _Record] = LRUCache(_MAX_REMEMBERED_OWNERS)
        self._running_by_owner: Counter[Owner] = Counter()
        self._running_by_standing: Counter[Standing] = Counter()
        self._running_by_tenant: Counter[str] = Counter()
        self._last_turn_by_tenant: dict[str, int] = {}
        self._clock = count()

    def put(self, job: T, owner: Hashable, size: int = 0, tenant: str = "") -> None:
        """Add a job. Of one owner's jobs, those of a much smaller `size` go first."""
        size_class = (size >> 16).bit_length()
        waiting = _Waiting(size_class, next(self._clock), job)
        heapq.heappush(self._waiting.setdefault(Owner(tenant, owner), []), waiting)

    def take(self) -> Turn[T] | None:
        """Remove and return the next job that may start. The caller must `finish` its turn."""
        if self._running_by_standing.total() >= self._max_running:
            return None
        ready = [owner for owner in self._waiting if self._may_start(owner)]
        if not ready:
            return None
        owner = min(ready, key=self._priority)
        job = heapq.heappop(self._waiting[owner]).job
        if not self._waiting[owner]:
            del self._waiting[owner]
        standing = self._standing(owner)
        self._remember(owner, standing)
        self._last_turn_by_tenant[owner.tenant] = next(self._clock)
        self._running_by_tenant[owner.tenant] += 1
        self._running_by_owner[owner] += 1
        self._running_by_standing[standing] += 1
        return Turn(job, owner, standing)

    def finish(self, turn: Turn[T], standing: Standing | None) -> None:
        """End a turn. None means that the job said nothing of its owner."""
        self._running_by_standing[turn.standing] -= 1
        self._running_by_tenant[turn.owner.tenant] -= 1
        self._running_by_owner[turn.owner] -= 1
        if not self._running_by_owner[turn.owner]:
            del self._running_by_owner[turn.owner]
        if standing is not None:
            self._remember(turn.owner, standing)

    def remove_if(self, is_unwanted: Callable[[T], bool]) -> list[T]:
        """Remove and return the waiting jobs that are unwanted."""
        removed = []
        for owner, heap in list(self._waiting.items()):
            kept = []
            for waiting in heap:
                if is_unwanted(waiting.job):
                    removed.append(waiting.job)
                else:
                    kept.append(waiting)
            heapq.heapify(kept)
            self._waiting[owner] = kept
            if not kept:
                del self._waiting[owner]
        return removed

    def _standing(self, owner: Owner) -> Standing:
        record = self._records.get(owner)
        return record.standing if record else Standing.UNKNOWN

    def _may_start(self, owner: Owner) -> bool:
        if owner.tenant and self._running_by_tenant[owner.tenant] >= max(self._max_running // 2, 1):
            return False
        standing = self._standing(owner)
        if standing is Standing.QUICK:
            return self._running_by_owner[owner] < self._max_per_owner
        if self._running_by_owner[owner]:
            return False
        num_slow = self._running_by_standing[Standing.SLOW]
        num_unknown = self._running_by_standing[Standing.UNKNOWN]
        if standing is Standing.SLOW and num_slow >= max(self._max_running // 4, 1):
            return False
        return num_slow + num_unknown < max(self._max_running - 1, 1)

    def _priority(self, owner: Owner) -> tuple[int, Standing, int]:
        """Return the key that orders the owners who may start a job. The lowest goes first."""
        tenants_last_turn = self._last_turn_by_tenant.get(owner.tenant, -1)
        standing = self._standing(owner)
        if standing is Standing.UNKNOWN:
            # The newest first, or a newcomer would wait while a burst of slow owners is found out.
            return tenants_last_turn, standing, -self._waiting[owner][0].arrival
        return tenants_last_turn, standing, self._records[owner].last_turn

    def _remember(self, owner: Owner, standing: Standing) -> None:
        self._records[owner] = _Record(standing, next(self._clock))
