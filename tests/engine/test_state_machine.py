"""Random arrivals, aborts, loads, pins and replacements against a pool that is too small."""

import random
from dataclasses import replace

import pytest

from lora_serve.engine.cache import snapshots
from lora_serve.engine.cache.spec import CacheGroup
from lora_serve.engine.sched.fair_share import FairSharePolicy
from lora_serve.engine.sched.policy import FCFSPolicy
from tests.simulation import FULL, STATE, Simulation, adapter, expected_output

MAX_MODEL_LEN = 96
CACHE_GROUPS = [
    (FULL,),
    (CacheGroup(window=20),),
    (FULL, CacheGroup(window=17, pages_per_block=2)),
    (CacheGroup(window=33), CacheGroup(pages_per_block=2), CacheGroup(window=2)),
    (FULL, STATE),
    (FULL, CacheGroup(is_state=True)),
    (CacheGroup(window=20), FULL, STATE, CacheGroup(is_state=True)),
]
SEEDS = [
    *range(42),
    *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(42, 1000)),
]
PARAMS = [{}, {}, {"prompt_logprobs": 0}, {"repetition_penalty": 1.1}]


@pytest.fixture(autouse=True)
def snapshots_in_short_prompts(monkeypatch):
    monkeypatch.setattr(snapshots, "END_MARGIN", 2)
    monkeypatch.setattr(snapshots, "MIN_JUNCTION_GAIN", 16)
    monkeypatch.setattr(snapshots, "MIN_END_GAIN", 32)


def with_mistakes(output):
    return [*output[:9], *output[11:20], 0, 0, *output[20:]]


def small_simulation(rng, groups, max_in_flight):
    """Its pool is sized by the KV of the longest request, whose number of pages is returned too."""
    limits = {
        "max_model_len": MAX_MODEL_LEN,
        "max_num_seqs": rng.randint(1, 8),
        "max_num_batched_tokens": rng.choice([8, 20, 100]),
        "max_loras": rng.choice([None, None, 1, 2, 4]),
        "long_rope_len": rng.choice([None, None, 32, 45]),
        "speculative": rng.choice([None, None, None, "ngram"]),
        "step_overhead": rng.choice([4, 128]),
    }
    policy = rng.choice([FCFSPolicy, FairSharePolicy, FairSharePolicy])()
    capacity = replace(Simulation(**limits).capacity, cache_groups=groups, max_in_flight=2)
    num_kv_pages = capacity.num_pages_for(MAX_MODEL_LEN)
    num_pages = max(16, rng.choice([2, 4, 10]) * num_kv_pages)
    return Simulation(
        num_pages, groups=groups, max_in_flight=max_in_flight, policy=policy, **limits
    ), num_kv_pages


def run_at_random(seed, max_in_flight):
    """The requests and the actions depend on the seed alone, and so are the same at any depth."""
    rng = random.Random(seed)
    groups = CACHE_GROUPS[seed % len(CACHE_GROUPS)]
    sim, num_kv_pages = small_simulation(rng, groups, max_in_flight)
    task_rng = random.Random(seed)
    # One running sequence with any of these makes the steps serial, so some runs have none.
    has_serial_steps = seed % 3 == 0
    params = PARAMS + [{"grammar": "any"}] * has_serial_steps
    params += [own | {"predict": with_mistakes} for own in params] * (seed % 2)
    names = ["a", "b", "c", "d", "broken"] + ["medusa", "embed"] * has_serial_steps
    ordinary = [adapter(name, rng.randint(1, 6)) for name in names]
    # With the longest request, it fills the whole pool.
    adapters = [*ordinary, adapter("huge", sim.capacity.num_pages - num_kv_pages)]
    replaced = []
    sim.executor.broken = {"broken"}
    tenants = rng.choice([[("", 1)], [("small", 0.5), ("large", 2), ("large", 2)]])
    stems = [rng.choices(range(3), k=60) for _ in range(2)]

    def submit():
        prompt = rng.choice(stems)[: rng.randint(1, 60)]
        info = rng.choice([None, *adapters])
        tenant, weight = rng.choice(tenants)
        options = {"tenant": tenant, "weight": weight, "priority": rng.randint(0, 1)}
        sim.submit(prompt, rng.randint(0, 36), info, **options, **rng.choice(params))

    def abort():
        if sim.scheduler.seqs:
            sim.abort(task_rng.choice(list(sim.scheduler.seqs)[:8]))

    def finish_a_task():
        if sim.pending:
            sim.pending.pop(task_rng.randrange(len(sim.pending)))()

    def place():
        pins = rng.sample(ordinary, min(2, (sim.capacity.max_loras or 4) // 2))
        sim.loader.place([info.digest for info in pins], rng.sample(adapters, 3))

    def retire():
        sim.loader.retire(rng.choice(adapters).digest)

    def replace_one():
        """Later requests get a new version. The old one goes as soon as none wants it."""
        index = rng.randrange(4)
        old = adapters[index]
        adapters[index] = ordinary[index] = adapter(old.digest + "'", rng.randint(1, 6))
        replaced.append(old)

    def step():
        for old in replaced:
            sim.loader.retire(old.digest)
        sim.step(finish_tasks=False)

    weights = {
        submit: 10,
        abort: 2,
        finish_a_task: 20,
        place: 1,
        retire: 1,
        replace_one: 1,
        step: 50,
    }
    for action in rng.choices(list(weights), list(weights.values()), k=400):
        action()
        sim.check_accounts()
    sim.run()

    for info in adapters + replaced:
        sim.loader.retire(info.digest)
    assert sim.core.allocator.num_held == 0
    assert not sim.loader.wanted
    return sim


def check_outputs(sim):
    assert "length" in sim.ended.values()
    for request_id, request in sim.requests.items():
        tokens = sim.tokens(request_id)
        is_broken = request.adapter and request.adapter.digest == "broken"
        assert sim.ended[request_id] in ("aborted", "AdapterError" if is_broken else "length")
        expected = expected_output(request, sim.capacity.long_rope_len)
        if sim.ended[request_id] != "length":
            assert tokens == expected[: len(tokens)]
            continue
        assert tokens == expected
        if request.params.prompt_logprobs is not None:
            scored = sim.outputs[request_id][0].prompt_logprobs
            assert tuple(token.id for token in scored) == request.prompt_token_ids[1:]


@pytest.mark.parametrize("seed", SEEDS)
def test_overlapped_or_not_no_page_is_leaked_or_misshared_and_nobody_starves(seed):
    serial = run_at_random(seed, max_in_flight=1)
    overlapped = run_at_random(seed, max_in_flight=2)
    check_outputs(serial)
    check_outputs(overlapped)
    for request_id in serial.requests:
        if serial.ended[request_id] == overlapped.ended[request_id] == "length":
            assert overlapped.tokens(request_id) == serial.tokens(request_id)
    assert any(len(plan.pending_rows) for plan in overlapped.executor.plans)
    assert not any(len(plan.pending_rows) for plan in serial.executor.plans)
