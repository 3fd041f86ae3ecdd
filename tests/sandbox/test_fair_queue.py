"""Whose job runs next."""

from lora_serve.sandbox.fair_queue import FairQueue, Standing


def queue_with(standings):
    queue = FairQueue(max_running=4, max_per_owner=2)
    for owner, standing in standings.items():
        queue.put("earlier", owner)
        queue.finish(queue.take(), standing)
    return queue


def started(queue):
    return [turn.job for turn in iter(queue.take, None)]


def test_a_quick_owner_starts_at_once_behind_any_number_of_slow_and_new_ones():
    queue = queue_with({"quick": Standing.QUICK} | {f"slow-{i}": Standing.SLOW for i in range(50)})
    for number in range(50):
        queue.put("slow", f"slow-{number}")
    assert started(queue) == ["slow"]
    for number in range(50):
        queue.put(f"new-{number}", f"new-{number}")
    assert started(queue) == ["new-49", "new-48"]
    queue.put("quick", "quick")
    assert started(queue) == ["quick"]


def test_owners_take_turns_and_small_jobs_go_first():
    queue = queue_with({"busy": Standing.QUICK, "other": Standing.QUICK})
    queue.put("large", "busy", size=1 << 20)
    for job in ("first", "second"):
        queue.put(job, "busy", size=100)
    queue.put("other's", "other")
    assert started(queue) == ["first", "other's", "second"]
    assert queue.remove_if(lambda job: True) == ["large"]


def test_a_tenant_holds_half_of_the_places_however_many_owners_it_has():
    queue = FairQueue(max_running=4, max_per_owner=2)
    queue.put("globex's", "schema", tenant="globex")
    for number in range(50):
        queue.put("acme's", f"schema-{number}", tenant="acme")
    assert sorted(started(queue)) == ["acme's", "acme's", "globex's"]


def test_tenants_take_turns_at_the_one_place_for_slow_work():
    queue = FairQueue(max_running=4, max_per_owner=2)
    owners = [("acme", number) for number in range(5)] + [("globex", 0)]
    for tenant, owner in owners:
        queue.put("earlier", owner, tenant=tenant)
        queue.finish(queue.take(), Standing.SLOW)
    for tenant, owner in owners:
        queue.put(tenant, owner, tenant=tenant)
    order = []
    while turn := queue.take():
        order.append(turn.job)
        queue.finish(turn, Standing.SLOW)
    assert order[:3] == ["acme", "globex", "acme"]


def test_a_tenants_slow_chats_do_not_make_the_base_model_slow_for_another():
    queue = FairQueue(max_running=4, max_per_owner=2)
    queue.put("earlier", "base", tenant="acme")
    queue.finish(queue.take(), Standing.SLOW)
    for tenant in ("acme", "acme", "globex"):
        queue.put(tenant, "base", tenant=tenant)
    assert sorted(started(queue)) == ["acme", "globex"]
