"""Under LongRoPE, a sequence's whole length chooses the rotary table of all its positions."""

import random

import pytest

from tests.simulation import Simulation, adapter

LIMIT = 40
TEXT = random.Random(0).choices(range(3), k=100)


@pytest.mark.parametrize(("length", "rope_offset"), [(LIMIT, 0), (LIMIT + 1, LIMIT)])
def test_a_prompt_has_one_table_from_its_first_chunk(length, rope_offset):
    sim = Simulation(max_num_batched_tokens=8, long_rope_len=LIMIT)
    sim.num_cached_tokens(TEXT[:length])
    assert {plan.rope_offsets.item() for plan in sim.executor.plans} == {rope_offset}


def test_short_and_long_sequences_share_no_prefix():
    sim = Simulation(long_rope_len=LIMIT)
    assert [sim.num_cached_tokens(TEXT[:length]) for length in (35, 60, 36, 61)] == [0, 0, 32, 48]


def test_a_sequence_is_computed_again_once_as_it_crosses_and_that_is_no_preemption():
    sim = Simulation(max_num_batched_tokens=64, long_rope_len=LIMIT)
    sim.num_cached_tokens(TEXT[: LIMIT - 2], 6)
    assert [len(plan.input_ids) for plan in sim.executor.plans] == [LIMIT - 2, 1, 1, 41, 1, 1]
    assert not sim.core.counters.num_preemptions


@pytest.mark.parametrize("length", range(LIMIT - 8, LIMIT + 2))
def test_drafts_never_straddle_the_crossing(length):
    sim = Simulation(long_rope_len=LIMIT)
    sim.num_cached_tokens(TEXT[:length], 20, adapter("medusa"))
    assert sim.outputs["0"][-2].num_draft_tokens
