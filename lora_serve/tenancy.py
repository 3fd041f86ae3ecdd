"""Sharing an ingress's threads, sandboxes and queues between tenants, so that none can fill one.

Work is done for the `current_tenant`. That is a context variable, and not an argument, so that a
new route or a new use of a sandbox is counted without anyone's having to remember it.
"""

import asyncio
import os
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")

current_tenant: ContextVar[str] = ContextVar("current_tenant", default="")
"""The name of the running request's tenant. Empty where there are none, and nothing is shared."""


class TenantSlots:
    """Lets each tenant have a few calls under way. Its further ones wait only behind its own."""

    def __init__(self, num_per_tenant: int) -> None:
        self._num_per_tenant = num_per_tenant
        self._semaphores: WeakValueDictionary[tuple[int, str], asyncio.Semaphore]
        self._semaphores = WeakValueDictionary()
        """By the event loop and the tenant."""
        self._detached: set[asyncio.Task[Any]] = set()
        """The event loop holds a task only weakly."""

    async def run(self, call: Callable[[], Awaitable[T]]) -> T:
        """Make a call in one of the current tenant's slots."""
        semaphore = self._semaphore()
        if semaphore is None:
            return await call()
        async with semaphore:
            return await call()

    async def run_to_end(self, call: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Do as `run` does, but once a call has begun, it keeps its slot if the caller leaves.

        This is for work that cannot be taken back, which impatient clients would otherwise pile up.
        """
        semaphore = self._semaphore()
        if semaphore is None:
            return await call()

        def release(task: asyncio.Task[T]) -> None:
            semaphore.release()
            self._detached.remove(task)
            if not task.cancelled():
                task.exception()  # If the caller has left, asyncio would log it as forgotten.

        await semaphore.acquire()
        # In the request's context, Serve would cancel the task's calls along with the request.
        task = asyncio.create_task(call(), context=Context())
        self._detached.add(task)
        task.add_done_callback(release)
        return await asyncio.shield(task)

    def _semaphore(self) -> asyncio.Semaphore | None:
        tenant = current_tenant.get()
        if not tenant:
            return None
        key = id(asyncio.get_running_loop()), tenant
        return self._semaphores.setdefault(key, asyncio.Semaphore(self._num_per_tenant))


_NUM_DEFAULT_THREADS = min(32, (os.cpu_count() or 1) + 4)
"""The size of asyncio's pool."""
_thread_slots = TenantSlots(_NUM_DEFAULT_THREADS // 3)


async def to_thread(work: Callable[[], T]) -> T:
    """Do as `asyncio.to_thread` does, but let no tenant hold more than a third of the threads."""
    return await _thread_slots.run(partial(asyncio.to_thread, work))


class SharedLimit:
    """A limit on the requests in a queue, which one tenant cannot reach on the others' behalf.

    A full queue still takes a request that leaves its tenant within an equal share of it. So n
    tenants can together pass the limit, by a factor of at most 1 + ln n. Where there are none, the
    models stand in for them.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._total = 0
        self._by_tenant: Counter[str] = Counter()

    def has_room(self, tenant: str) -> bool:
        if self._total < self._limit:
            return True
        num_tenants = len(self._by_tenant) + (tenant not in self._by_tenant)
        return (self._by_tenant[tenant] + 1) * num_tenants <= self._limit

    @contextmanager
    def holding(self, tenant: str) -> Iterator[None]:
        """Count one request of a tenant within the block."""
        self._total += 1
        self._by_tenant[tenant] += 1
        try:
            yield
        finally:
            self._total -= 1
            self._by_tenant[tenant] -= 1
            if not self._by_tenant[tenant]:
                del self._by_tenant[tenant]
