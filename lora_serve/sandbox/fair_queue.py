"""The order in which jobs get a worker, such that an owner with slow jobs delays only itself."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from enum import IntEnum
from itertools import count
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")

_MAX_REMEMBERED_OWNERS = 16384


class Standing(IntEnum):
    """What an owner's last job says of its next. Lower goes first."""

    QUICK = 0
    UNKNOWN = 1
    SLOW = 2


class Turn(NamedTuple, Generic[T]):
    """A job that has been given a worker."""

    job: T
    owner: Hashable
    standing: Standing


class _Waiting(NamedTuple, Generic[T]):
    size_class: int
    arrival: int
    job: T


class _Record(NamedTuple):
    standing: Standing
    last_turn: int


class FairQueue(Generic[T]):
    """Owners take turns. The caller provides the lock.

    Slow owners share a quarter of the workers, and the last worker is kept for owners known to be quick. So
    these never wait for a slow job, however many owners send one.
    """

    def __init__(self, num_workers: int, max_per_owner: int) -> None:
        self._num_workers = num_workers
        self._max_per_owner = max_per_owner
        self._waiting: dict[Hashable, list[_Waiting[T]]] = {}
        self._records: OrderedDict[Hashable, _Record] = OrderedDict()
        self._running_by_owner: Counter[Hashable] = Counter()
        self._running_by_standing: Counter[Standing] = Counter()
        self._clock = count()

    def put(self, job: T, owner: Hashable, size: int = 0) -> None:
        """Of one owner's jobs, the much smaller go first."""
        entry = _Waiting((size >> 16).bit_length(), next(self._clock), job)
        heapq.heappush(self._waiting.setdefault(owner, []), entry)

    def take(self) -> Turn[T] | None:
        """The next job that may start. The caller must `finish` its turn."""
        if self._running_by_standing.total() >= self._num_workers:
            return None
        ready = [owner for owner in self._waiting if self._may_start(owner)]
        if not ready:
            return None
        owner = min(ready, key=self._rank)
        job = heapq.heappop(self._waiting[owner]).job
        if not self._waiting[owner]:
            del self._waiting[owner]
        standing = self._standing(owner)
        self._remember(owner, standing)
        self._running_by_owner[owner] += 1
        self._running_by_standing[standing] += 1
        return Turn(job, owner, standing)

    def finish(self, turn: Turn[T], standing: Standing | None) -> None:
        """End a turn. None means that the job said nothing of its owner."""
        self._running_by_standing[turn.standing] -= 1
        self._running_by_owner[turn.owner] -= 1
        if not self._running_by_owner[turn.owner]:
            del self._running_by_owner[turn.owner]
        if standing is not None:
            self._remember(turn.owner, standing)

    def remove_if(self, is_unwanted: Callable[[T], bool]) -> list[T]:
        removed = []
        for owner, entries in list(self._waiting.items()):
            kept = []
            for entry in entries:
                if is_unwanted(entry.job):
                    removed.append(entry.job)
                else:
                    kept.append(entry)
            heapq.heapify(kept)
            self._waiting[owner] = kept
            if not kept:
                del self._waiting[owner]
        return removed

    def _standing(self, owner: Hashable) -> Standing:
        record = self._records.get(owner)
        return record.standing if record else Standing.UNKNOWN

    def _may_start(self, owner: Hashable) -> bool:
        standing = self._standing(owner)
        if standing is Standing.QUICK:
            return self._running_by_owner[owner] < self._max_per_owner
        if self._running_by_owner[owner]:
            return False
        num_slow = self._running_by_standing[Standing.SLOW]
        num_unknown = self._running_by_standing[Standing.UNKNOWN]
        if standing is Standing.SLOW and num_slow >= max(self._num_workers // 4, 1):
            return False
        return num_slow + num_unknown < max(self._num_workers - 1, 1)

    def _rank(self, owner: Hashable) -> tuple[Standing, int]:
        standing = self._standing(owner)
        if standing is Standing.UNKNOWN:
            # The newest first, so that a newcomer does not wait while a burst of slow owners is found out.
            return standing, -self._waiting[owner][0].arrival
        return standing, self._records[owner].last_turn

    def _remember(self, owner: Hashable, standing: Standing) -> None:
        self._records[owner] = _Record(standing, next(self._clock))
        self._records.move_to_end(owner)
        if len(self._records) > _MAX_REMEMBERED_OWNERS:
            self._records.popitem(last=False)
