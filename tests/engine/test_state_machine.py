"""Random arrivals, cancellations, loads, pins and unloads against a pool that is too small."""

import random

import pytest

from tests.simulation import Simulation, adapter, expected_output

SEEDS = [
    *range(30),
    *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(30, 1000)),
]


@pytest.mark.parametrize("seed", SEEDS)
def test_no_page_is_leaked_or_misshared_no_lease_is_left_and_nobody_starves(seed):
    rng = random.Random(seed)
    cap = rng.choice([None, None, 1, 2, 4])
    sim = Simulation(rng.choice([16, 24, 60]), 96, rng.randint(1, 8), rng.choice([8, 20, 100]), cap)
    scheduler = sim.scheduler
    adapters = [
        adapter(name, rng.randint(1, 6)) for name in ("a", "b", "c", "d", "e", "medusa", "broken")
    ]
    adapters.append(
        adapter("huge", sim.capacity.num_pages - 6)
    )  # with the longest request, the whole pool
    sim.broken = {"broken"}
    stems = [rng.choices(range(3), k=60) for _ in range(2)]

    def submit():
        prompt = rng.choice(stems)[: rng.randint(1, 60)]
        params = rng.choice([{}, {}, {"prompt_logprobs": 0}, {"repetition_penalty": 1.1}])
        sim.submit(
            prompt,
            rng.randint(0, 36),
            rng.choice([None, *adapters]),
            rng.choice(["", "x"]),
            **params,
        )

    def cancel():
        if scheduler.sequences:
            sim.end(rng.choice(list(scheduler.sequences)))

    def finish_a_load():
        if sim.pending:
            sim.pending.pop(rng.randrange(len(sim.pending)))()

    def place():
        pins = rng.sample(adapters[:-1], min(2, (cap or 4) // 2))
        scheduler.adapter_loader.place([info.digest for info in pins], rng.sample(adapters, 3))

    actions = {
        submit: 10,
        cancel: 1,
        finish_a_load: 10,
        place: 1,
        lambda: scheduler.retire(rng.choice(adapters).digest): 1,
        lambda: sim.step(finish_loads=False): 50,
    }
    for action in rng.choices(list(actions), list(actions.values()), k=400):
        action()
        sim.check_accounts()
    sim.run()

    assert "length" in sim.ended.values()
    for request_id, request in sim.requests.items():
        tokens, expected, how = (
            sim.tokens(request_id),
            expected_output(request),
            sim.ended[request_id],
        )
        assert tokens == (expected if how == "length" else expected[: len(tokens)])
        assert how != "rejected"
        if how == "length" and request.params.prompt_logprobs is not None:
            assert [token.id for token in sim.outputs[request_id][0].prompt_logprobs] == list(
                request.prompt_token_ids[1:]
            )
    for info in adapters:
        scheduler.retire(info.digest)
    assert scheduler.allocator.num_held == 0
    assert not scheduler.adapter_loader.wanted
