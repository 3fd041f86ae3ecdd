"""No tenant can use up a shared queue, or the shared threads."""

import asyncio
import math
import threading
from contextlib import ExitStack

from lora_serve.tenancy import SharedLimit, current_tenant, to_thread
from tests.asyncio_helpers import in_loop


def fill(limit, tenant, held):
    """Add requests of a tenant until one is refused, and return their number."""
    count = 0
    while limit.has_room(tenant):
        held.enter_context(limit.holding(tenant))
        count += 1
    return count


def test_a_full_queue_has_an_equal_share_for_each_newcomer_and_stays_bounded():
    limit = SharedLimit(120)
    with ExitStack() as held:
        counts = [fill(limit, f"tenant {number}", held) for number in range(40)]
        assert counts[:4] == [120, 60, 40, 30]
        assert sum(counts) <= 120 * (1 + math.log(40))
        assert fill(limit, "tenant 0", held) == 0
    with ExitStack() as held:
        assert [fill(limit, tenant, held) for tenant in "ab"] == [120, 60]


@in_loop
async def test_a_tenants_flood_of_large_work_leaves_threads_for_another():
    async def work_for(tenant, work):
        current_tenant.set(tenant)
        await to_thread(work)

    other_has_run = threading.Event()
    flood = [asyncio.create_task(work_for("acme", other_has_run.wait)) for _ in range(100)]
    try:
        await asyncio.wait_for(asyncio.create_task(work_for("globex", other_has_run.set)), 20)
    finally:
        other_has_run.set()
    await asyncio.gather(*flood)
