"""Which drafts are proposed, and which of those the engine feeds."""

import pytest

from lora_serve.engine.spec_decode.lookup import NgramProposer, PredictionProposer
from lora_serve.engine.spec_decode.proposer import DraftLimits
from tests.simulation import FULL, STATE, Simulation, adapter

LONE_REQUEST = DraftLimits(max_num_tokens=99, min_chance=0.2)
PROMPT = [1, 2]
TEXT = list(range(55_200, 55_400))
"""Distinct tokens, among them some whose numbers are Unicode's surrogates."""


def decode(proposer, reply, prompt=PROMPT):
    """Play a model that gives `reply`, and return its number of steps and of rejected drafts."""
    num_tokens = num_steps = num_rejected = 0
    while num_tokens < len(reply):
        drafts = proposer.propose(prompt + reply[:num_tokens], [], LONE_REQUEST).token_ids
        while drafts and reply[num_tokens : num_tokens + 1] == drafts[:1]:
            num_tokens += 1
            drafts = drafts[1:]
        num_tokens += 1
        num_steps += 1
        num_rejected += len(drafts)
    return num_steps, num_rejected


def test_a_right_prediction_is_drafted_whole():
    assert decode(PredictionProposer(TEXT, len(PROMPT)), TEXT) == (26, 0)


@pytest.mark.parametrize(
    "reply",
    [
        pytest.param([7, 8, 9, *TEXT], id="preamble"),
        pytest.param([*TEXT[:90], 7, *TEXT[91:]], id="replaced"),
        pytest.param([*TEXT[:90], 7, 8, 9, *TEXT[90:]], id="inserted"),
        pytest.param(TEXT[:90] + TEXT[110:], id="deleted"),
        pytest.param(TEXT[100:] + TEXT[:100], id="moved"),
    ],
)
def test_a_reply_that_departs_from_its_source_is_found_again(reply):
    predicted, _ = decode(PredictionProposer(TEXT, len(PROMPT)), reply)
    copied, _ = decode(NgramProposer(), reply, prompt=TEXT + PROMPT)
    assert max(predicted, copied) <= 40


def test_of_equal_matches_the_one_after_the_departure_is_taken():
    same = [3] * 8
    source = [*same, 4, *TEXT[:20], 5, *same, 6]
    proposer = PredictionProposer(source, 0)
    proposer.propose(source[:29], [], LONE_REQUEST)
    assert proposer.propose([*source[:29], 9, *same], [], LONE_REQUEST).token_ids == [6]


def test_a_loop_is_drafted_past_the_end_of_the_text():
    assert NgramProposer().propose([5, 6] * 9, [], LONE_REQUEST).token_ids[:5] == [5, 6, 5, 6, 5]


def test_matches_that_keep_failing_are_no_longer_drafted():
    reply = [token for last in TEXT for token in (3, 4, last)]
    _, num_rejected = decode(NgramProposer(), reply)
    assert 0 < num_rejected < 10
    assert decode(NgramProposer(), TEXT) == (len(TEXT), 0)


def drafts_of(sim):
    """Run to the end, and return how many drafts were fed and how many accepted."""
    sim.run()
    assert all(map(sim.is_right, sim.requests))
    outputs = [output for outputs in sim.outputs.values() for output in outputs]
    return sum(o.num_draft_tokens for o in outputs), sum(o.num_accepted_tokens for o in outputs)


@pytest.mark.parametrize("max_in_flight", [1, 2])
@pytest.mark.parametrize("groups", [(FULL,), (FULL, STATE)], ids=["kv", "state"])
@pytest.mark.parametrize("info", [None, adapter("medusa"), adapter("embed")])
def test_a_right_prediction_saves_most_steps(groups, max_in_flight, info):
    sim = Simulation(groups=groups, max_in_flight=max_in_flight)
    sim.submit(PROMPT, 80, info, predict=list)
    num_fed, num_accepted = drafts_of(sim)
    assert num_fed == num_accepted >= 68


def test_overlapped_steps_pause_for_drafts_that_come_up_later_and_then_go_on():
    sim = Simulation(max_in_flight=2, step_overhead=1)
    sim.submit(PROMPT, 120, predict=lambda output: output[30:90])
    _, num_accepted = drafts_of(sim)
    assert num_accepted >= 40
    overlaps = [bool(len(plan.pending_rows)) for plan in sim.executor.plans]
    assert any(overlaps[:10]) and any(overlaps[-10:])


def weak_drafts_each(num_seqs, **options):
    """With three tokens, n-grams always match, and a third of their guesses are right."""
    sim = Simulation(
        400, max_num_seqs=64, max_num_batched_tokens=256, speculative="ngram", **options
    )
    for index in range(num_seqs):
        sim.submit([0, 1, 2] + [index % 3] * (index // 3), 40)
    return drafts_of(sim)[0] / num_seqs


def test_weak_drafts_are_fed_only_where_rows_are_cheap():
    assert weak_drafts_each(1) > 15
    assert weak_drafts_each(24) < 1
    assert weak_drafts_each(24, step_overhead=128) > 15


def test_one_request_does_not_make_a_large_batch_serial():
    def num_accepted(max_in_flight):
        limits = {"max_num_seqs": 64, "max_num_batched_tokens": 256, "step_overhead": 128}
        sim = Simulation(400, max_in_flight=max_in_flight, **limits)
        for _ in range(50):
            sim.submit(PROMPT, 24)
        sim.submit(PROMPT, 20, predict=list)
        return drafts_of(sim)[1]

    assert num_accepted(max_in_flight=1) > 10
    assert num_accepted(max_in_flight=2) == 0


def test_drafts_take_no_decoding_sequence_its_turn():
    sim = Simulation(max_num_seqs=8, max_num_batched_tokens=12, step_overhead=128)
    for _ in range(8):
        sim.submit([1], 60, predict=list)
    assert drafts_of(sim)[1]
    assert {len(plan.query_lens) for plan in sim.executor.plans[4:12]} == {8}
