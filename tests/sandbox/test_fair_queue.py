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
