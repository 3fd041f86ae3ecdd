"""Two steps in flight, on the real scheduler: when it runs ahead, and when it must wait."""

import pytest

from lora_serve.engine.cache.spec import CacheGroup
from tests.simulation import FULL, STATE, Simulation, adapter

WINDOW = CacheGroup(window=20)


class OverlappedSimulation(Simulation):
    """Notes for each step whether the one before it was still in flight."""

    def __init__(self, **limits):
        super().__init__(max_in_flight=2, **limits)
        self.overlaps = []
        submit = self.executor.submit

        def note_and_submit(plan):
            self.overlaps.append(bool(self.executor.in_flight))
            submit(plan)

        self.executor.submit = note_and_submit

    def chunk_lens(self):
        return [len(plan.input_ids) for plan in self.executor.plans]


@pytest.mark.parametrize("groups", [(FULL,), (FULL, WINDOW), (FULL, STATE)])
def test_every_step_but_the_first_is_submitted_behind_another_and_none_is_wasted(groups):
    sim = OverlappedSimulation(groups=groups, max_model_len=256)
    request_id = sim.submit([0, 1] * 70, 40, adapter("a"), repetition_penalty=1.1)
    sim.run()
    assert sim.is_right(request_id)
    assert sim.chunk_lens() == [32] * 4 + [12] + [1] * 39
    assert sim.overlaps == [False] + [True] * 43


@pytest.mark.parametrize(
    "options", [{"grammar": "any"}, {"info": adapter("medusa")}, {"info": adapter("embed")}]
)
def test_steps_are_serial_only_while_the_host_needs_a_token(options):
    sim = OverlappedSimulation()
    sim.submit([1], 6, **options)
    while not sim.tokens("0"):
        sim.step()
    sim.submit([2], 20)
    sim.run()
    assert sim.is_right("0") and sim.is_right("1")
    num_serial_steps = len(sim.outputs["0"])
    assert not any(sim.overlaps[: num_serial_steps + 1])
    assert all(sim.overlaps[num_serial_steps + 1 :])


def test_what_an_aborted_request_holds_is_freed_only_after_its_last_step():
    sim = OverlappedSimulation(max_loras=1, max_num_seqs=1)
    first = sim.submit([1], 50, adapter("a"))
    while not sim.tokens(first):
        sim.step()
    sim.abort(first)
    sim.loader.retire("a")
    assert sim.stats.resident == {"a"} and sim.stats.kv_bytes == 1
    assert not sim.scheduler.num_free_slots

    second = sim.submit([1], 4, adapter("b"))
    sim.run()
    assert len(sim.tokens(first)) == 1 and sim.is_right(second)


def test_an_end_token_wastes_one_row_and_gives_no_later_output():
    sim = OverlappedSimulation()
    sim.submit([1], 50, stop_token_ids=range(3))
    sim.run()
    assert (sim.ended, len(sim.tokens("0")), sim.chunk_lens()) == ({"0": "stop"}, 1, [1, 1])
    assert sim.core.allocator.num_held == 0


def test_a_block_is_cached_only_once_its_result_is_in():
    sim = OverlappedSimulation()
    sim.submit([1] * 32, 4)
    sim.step()
    assert sim.executor.in_flight and sim.core.allocator.prefix_cache.num_blocks == 0
    sim.step()
    assert sim.core.allocator.prefix_cache.num_blocks == 2


def test_a_burst_with_one_prompt_waits_for_the_blocks_in_flight():
    sim = OverlappedSimulation()
    choices = [sim.submit([0, 1] * 32, 1) for _ in range(3)]
    sim.run()
    assert [sim.outputs[each][0].num_cached_tokens for each in choices] == [0, 48, 48]


def test_a_crash_names_the_requests_of_both_steps():
    sim = OverlappedSimulation(max_num_batched_tokens=4)
    request_ids = [sim.submit([1] * 4, 1) for _ in range(3)]
    sim.step()
    sim.executor.in_flight.clear()  # The result will be missing.
    sim.executor.submit = lambda plan: None
    with pytest.raises(IndexError):
        sim.step()
    assert sim.core.request_ids_in_flight() == request_ids[:2]
