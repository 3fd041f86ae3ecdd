"""Recurrent state in the pool: its layout, its snapshots and its drafts."""

import random

import pytest

from lora_serve.engine.cache.snapshots import choose_snapshot_positions
from lora_serve.engine.cache.spec import CacheGroup, LayerCache, LayerState, lay_out_cache
from lora_serve.engine.capacity import Capacity
from tests.simulation import FULL, STATE, Simulation, adapter


def text(length, seed=0):
    return random.Random(seed).choices(range(3), k=length)


def simulation(pages=256, groups=(FULL, STATE), **limits):
    limits = {"max_model_len": 1024, "max_num_batched_tokens": 128} | limits
    return Simulation(pages, groups=groups, **limits)


def num_fed_tokens(sim):
    return sum(len(plan.input_ids) for plan in sim.executor.plans)


def num_snapshots(sim):
    return sum(key.group == 1 for key in sim.core.allocator.prefix_cache._blocks)


@pytest.mark.parametrize("seed", range(10))
def test_every_cell_has_a_place_of_its_own_within_its_block(seed):
    rng = random.Random(seed)
    kinds = [LayerCache(320, None), LayerState(3, 100), LayerState(5, 100), LayerState(2, 700)]
    layers = [kinds[0], *rng.choices(kinds, k=rng.randint(1, 30))]
    spec = lay_out_cache(layers, min_page_bytes=rng.choice([0, 5000]), page_alignment=64)

    cells = []
    for place, layer in zip(spec.places, layers, strict=True):
        group = spec.groups[place.group]
        assert group.is_state == isinstance(layer, LayerState)
        if group.is_state:
            end = place.first_cell + layer.num_cells
            assert end <= place.cells_per_page * group.pages_per_block
            assert place.cells_per_page * layer.cell_bytes <= spec.page_bytes
            cells += [(place.group, cell) for cell in range(place.first_cell, end)]
    assert len(set(cells)) == len(cells)


def test_the_longest_context_leaves_room_for_a_state_and_a_snapshot():
    capacity = Capacity(40, 1, 4096, 8, 64, cache_groups=(FULL, STATE))
    assert capacity.max_kv_tokens == (30 - 2 * 3) * 16


def test_a_decoding_sequence_holds_one_state_and_it_counts_as_kv():
    sim = simulation()
    request = sim.submit(text(310), 8)
    while len(sim.tokens(request)) < 2:
        sim.step()
    assert sim.stats.kv_bytes == 20 + STATE.pages_per_block


def test_a_prompt_of_over_500_tokens_leaves_85_percent_for_the_next_turn_wherever_it_started():
    for length in [*range(501, 1200), 4096, 100_000]:
        for start in range(0, length - 32, 16 if length < 5000 else 1024):
            for kv_hit in start, (start + length) // 32 * 16, (length - 1) // 16 * 16:
                positions = choose_snapshot_positions(length, start, kv_hit)
                assert len(positions) <= 2 and all(start < each for each in positions)
                assert 0.85 * length <= max([start, *positions]) <= length - 32


@pytest.mark.parametrize("groups", [(FULL, STATE), (CacheGroup(window=40), STATE)])
def test_each_turn_of_a_chat_starts_near_the_end_of_the_last_prompt(groups):
    sim = simulation(groups=groups)
    history = text(490)
    think = [0] * 19
    assert sim.num_cached_tokens(history + think, 20) == 0
    for turn in 1, 2:
        last_prompt_len = len(history + think)
        history += [1, *text(100, seed=turn)]
        assert sim.num_cached_tokens(history + think, 20) >= 0.9 * last_prompt_len


def test_a_short_prompt_takes_one_step_and_no_snapshot():
    sim = simulation()
    sim.num_cached_tokens(text(120))
    assert len(sim.executor.plans) == 1 and not num_snapshots(sim)


def test_a_system_prompt_is_reused_once_two_requests_have_shown_where_it_ends():
    sim = simulation()
    cached = [sim.num_cached_tokens(text(130) + text(90, seed)) for seed in range(1, 5)]
    assert cached == [0, 0, 128, 128]
    assert num_snapshots(sim) == 1


def test_short_questions_after_a_long_system_prompt_add_no_snapshots():
    sim = simulation()
    for seed in range(1, 4):
        sim.num_cached_tokens(text(640) + text(20 * seed, seed))
    assert num_snapshots(sim) == 1


def test_a_snapshot_serves_only_its_own_adapter_and_salt():
    sim = simulation()
    owners = [(adapter("a"), ""), (adapter("b"), ""), (adapter("a"), "x"), (adapter("a"), "")]
    assert [sim.num_cached_tokens(text(300), 1, *owner) for owner in owners] == [0, 0, 0, 256]


def test_the_choices_of_a_request_compute_its_prompt_once_and_hold_nobody_up():
    sim = simulation(max_num_batched_tokens=512)
    choices = [sim.submit(text(400), 3) for _ in range(4)]
    other = sim.submit([1], 1)
    sim.step()
    assert other in sim.ended
    sim.run()
    assert all(sim.is_right(choice) for choice in choices)
    assert [sim.outputs[choice][0].num_cached_tokens for choice in choices] == [0, 368, 368, 368]


def test_a_choice_goes_on_when_the_one_that_it_waits_for_is_aborted():
    sim = simulation(max_num_batched_tokens=512)
    first = sim.submit(text(900), 1)
    second = sim.submit(text(900), 1)
    sim.step()
    sim.abort(first)
    sim.run()
    assert sim.is_right(second)


def test_a_scored_prompt_is_computed_whole_and_leaves_a_snapshot_for_others():
    sim = simulation()
    assert sim.num_cached_tokens(text(300), prompt_logprobs=0) == 0
    assert sim.num_cached_tokens(text(300), prompt_logprobs=0) == 0
    assert len(sim.outputs["1"][0].prompt_logprobs) == 299
    assert sim.num_cached_tokens(text(300)) == 256


def test_a_snapshot_is_left_out_where_there_is_no_room_and_evicted_when_room_is_needed():
    sim = simulation(pages=19 + 3)
    assert [sim.num_cached_tokens(text(300)) for _ in range(2)] == [0, 0]
    assert not sim.core.counters.num_preemptions

    sim = simulation(pages=19 + 2 * 3)
    assert [sim.num_cached_tokens(text(300)) for _ in range(2)] == [0, 256]
    sim.num_cached_tokens(text(10), 340)
    assert not num_snapshots(sim) and not sim.core.counters.num_preemptions


def test_a_snapshot_outlasts_the_traffic_beside_a_long_reply():
    sim = simulation(pages=64)
    chat = sim.submit(text(300), 150)
    while chat not in sim.ended:
        if sim.tokens(chat):
            sim.submit(text(17, seed=len(sim.requests)), 1)
        sim.step()
    assert sim.num_cached_tokens(text(300)) == 256


def test_kv_that_was_computed_again_is_not_evicted_from_under_its_snapshot():
    sim = simulation(pages=64)
    sim.num_cached_tokens(text(100))
    chat = sim.submit(text(300), 150)
    while chat not in sim.ended:
        if sim.tokens(chat):
            sim.submit(text(17, seed=len(sim.requests)), 1)
        sim.step()
    assert sim.num_cached_tokens(text(300)) == 256


def test_a_preempted_sequence_resumes_from_its_snapshot():
    sim = simulation()
    request = sim.submit(text(300), 20)
    while len(sim.tokens(request)) < 10:
        sim.step()
    sim.scheduler.preempt(sim.scheduler.seqs[request])
    sim.run()
    assert sim.is_right(request)
    assert num_fed_tokens(sim) == 319 + (309 - 256)


def test_accepted_drafts_are_fed_again_and_save_as_many_steps_as_without_a_state():
    def run(groups):
        sim = simulation(groups=groups)
        sim.num_cached_tokens(text(20), 200, adapter("medusa"))
        accepted = [output.num_accepted_tokens for output in sim.outputs["0"]]
        return len(sim.executor.plans), num_fed_tokens(sim), sum(accepted[:-1])

    num_steps, num_tokens, num_accepted = run((FULL,))
    assert num_steps < 170
    assert run((FULL, STATE)) == (num_steps, num_tokens + num_accepted, num_accepted)
