import pickle
from dataclasses import asdict, replace

import numpy as np
import pytest

from lora_serve.engine.cache.adapter_cache import AdapterHandle
from lora_serve.engine.cache.spec import CacheGroup
from lora_serve.engine.capacity import Capacity
from lora_serve.engine.dummy_batch import DummySeq, dummy_plan
from lora_serve.engine.plan import InvalidPlanError
from tests.simulation import FULL, Simulation

GROUPS = (FULL, CacheGroup(window=16, pages_per_block=2))
CAPACITY = Capacity(
    num_pages=16,
    page_bytes=1,
    max_model_len=64,
    max_num_seqs=2,
    max_num_batched_tokens=32,
    cache_groups=GROUPS,
)


@pytest.fixture
def plan():
    """The second sequence feeds positions 31 to 47, so its window has left one block."""
    return dummy_plan([DummySeq(3), DummySeq(17, 31)], range(16), GROUPS)


def test_block_tables_lie_by_group_and_then_by_sequence(plan):
    plan.validate(CAPACITY)
    assert plan.block_table_starts.tolist() == [[0, 1, 4], [4, 6, 12]]
    assert plan.block_tables.tolist() == [0, 3, 4, 5, 1, 2, 6, 7, 8, 9, 10, 11]


@pytest.mark.parametrize(
    ("field", "damage"),
    [
        ("block_tables", lambda pages: pages + 7),
        ("block_tables", lambda pages: pages - 1),
        ("block_tables", lambda pages: pages[:-1]),
        ("block_table_starts", lambda starts: starts[:1]),
        ("block_table_starts", lambda starts: np.minimum(starts, 11)),
        ("positions", lambda positions: positions + 1),
        ("positions", lambda positions: positions[::-1]),
        ("token_lora_indices", lambda indices: indices + 1),
        ("logits_indices", lambda indices: indices + 1),
        ("input_ids", lambda token_ids: token_ids[1:]),
    ],
)
def test_a_damaged_plan_is_refused(plan, field, damage):
    with pytest.raises(InvalidPlanError):
        replace(plan, **{field: damage(getattr(plan, field))}).validate(CAPACITY)


def test_only_a_block_that_the_window_has_left_may_name_the_spare_page(plan):
    allowed = []
    for entry in range(len(plan.block_tables)):
        pages = plan.block_tables.copy()
        pages[entry] = CAPACITY.spare_page
        try:
            replace(plan, block_tables=pages).validate(CAPACITY)
            allowed.append(entry)
        except InvalidPlanError:
            pass
    assert allowed == [6, 7]


def test_a_plan_reaches_the_workers_whole_and_read_only(plan):
    sent = replace(
        plan,
        positions=plan.positions.astype(np.int64),
        adapters=(AdapterHandle(descriptor_page=3, generation=7),),
    )
    received = pickle.loads(pickle.dumps(sent))
    np.testing.assert_equal(asdict(received), asdict(sent))
    assert received.sampling.dtype == plan.sampling.dtype
    assert not received.block_tables.flags.writeable


def test_a_history_its_biases_and_its_grammar_are_not_sent_at_every_step():
    def size_of_third_plan(**params):
        sim = Simulation(max_model_len=512, max_num_batched_tokens=512)
        sim.submit([1] * 400, 3, **params)
        sim.run()
        return len(pickle.dumps(sim.executor.plans[2]))

    costly = {"repetition_penalty": 1.1, "logit_bias": {0: 1, 1: 1, 2: 1}, "grammar": "x" * 9000}
    assert size_of_third_plan(**costly) < size_of_third_plan() + 100
