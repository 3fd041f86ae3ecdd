"""How attention's work is cut: every position once, within the bounds, and evenly."""

import random
from collections import defaultdict

import pytest
import torch

from lora_kernels.metadata import AttentionLayer, KVPlace
from lora_kernels.pool import ceil_div
from lora_kernels.triton import TritonBackend
from lora_kernels.triton.attention.plan import Cut, Task, make_plan
from lora_kernels.triton.chip import H100, L4
from lora_kernels.triton.jit import Kernel
from tests.interpreter import DEVICE
from tests.kernels.harness import Pages

pytestmark = pytest.mark.usefixtures("launches")

LLAMA = AttentionLayer(32, 8, 128, scale=0.1, window=None, place=KVPlace(0, 1, 0, 0))


def batch_of(chunks):
    return Pages.full_of_nan(num_pages=1, device=DEVICE).batch(chunks, [[0]] * len(chunks))


def live_tasks(table):
    tasks = (Task(*row) for row in table.tolist())
    return [task for task in tasks if task.num_tokens]


@pytest.mark.parametrize("seed", range(6))
def test_the_tasks_cover_what_each_token_sees_once(seed):
    rng = random.Random(seed)
    window = rng.choice([None, 70, 900])
    starts = [rng.choice([0, rng.randrange(100), rng.randrange(5000)]) for _ in range(7)]
    chunks = [range(start, start + rng.choice([1, 1, 3, 5, 150])) for start in starts]
    cuts = (
        Cut(range(5, 151), rng.choice([1, 32]), 32, window, 2, 400, 400, max_splits=3),
        Cut(range(1, 5), rng.choice([2, 4]), 16, window, 1, 3, 20, max_splits=64),
    )
    batch = batch_of(chunks)
    plan = make_plan(cuts, batch)

    spans = defaultdict(list)
    partials = defaultdict(list)
    for task in live_tasks(torch.cat(plan.tasks)):
        for offset in range(task.num_tokens):
            token = task.first_token + offset
            assert batch.token_seq_indices[token] == task.seq
            assert batch.positions[token] == task.first_position + offset
            spans[token] += range(task.start, task.end)
            if task.num_splits > 1:
                partials[token].append(task.first_partial + offset * task.num_splits)

    for token, position in enumerate(batch.positions.tolist()):
        visible = range(max(0, position - window + 1) if window else 0, position + 1)
        assert [seen for seen in spans[token] if seen in visible] == list(visible)
        first, count = plan.token_partials[token].tolist()
        assert partials[token] == list(range(first, first + count))
    rows = [row for of_token in partials.values() for row in of_token]
    assert len(set(rows)) == len(rows) > 0
    assert max(rows) < plan.num_partials


@pytest.fixture
def tables(monkeypatch):
    """The tables of tasks that attention is launched with. Only the planner runs."""
    tables = []
    launch = Kernel.__getitem__

    def only_plan(kernel, grid):
        if kernel.name == "plan_tasks":
            return launch(kernel, grid)
        if kernel.name == "attend_to_pages":
            return lambda *args, **kwargs: tables.append(args[4])
        return lambda *args, **kwargs: None

    monkeypatch.setattr(Kernel, "__getitem__", only_plan)
    return tables


def attend(backend, batch, layer=LLAMA):
    backend.attend(torch.empty(len(batch.positions), 1, dtype=torch.half), layer, batch)


def turns(table):
    return [ceil_div(task.end - task.start, 64) for task in live_tasks(table)]


@pytest.mark.parametrize(("chip", "prompts"), [(H100, [range(100)]), (L4, [])])
def test_one_long_context_does_not_hold_up_the_short_ones(tables, chip, prompts):
    chunks = [range(499, 500)] * 63 + [range(7999, 8000)] + prompts
    attend(TritonBackend(DEVICE, torch.half, chip), batch_of(chunks))
    of_decodes = turns(tables[-1])
    assert sum(of_decodes) == 63 * 8 + 125
    assert max(of_decodes) <= 2 * sum(of_decodes) / len(of_decodes)


@pytest.mark.parametrize("chunk", [range(7999, 8000), range(7940, 8000)], ids=["decode", "prompt"])
def test_one_sequence_is_cut_for_the_chip(tables, chunk):
    for chip in H100, L4:
        attend(TritonBackend(DEVICE, torch.half, chip), batch_of([chunk]))
        num_programs = len(live_tasks(tables[-1])) * LLAMA.num_kv_heads
        assert 1.5 < num_programs / chip.num_multiprocessors < 2.5


def test_a_step_is_planned_once_for_each_kind_of_layer(tables, launches):
    backend = TritonBackend(DEVICE, torch.half)
    batch = batch_of([range(999, 1000)])
    layers = [
        LLAMA._replace(window=window, place=KVPlace(0, 1, 0, offset))
        for offset, window in enumerate([None, 128, None, 128])
    ]
    for layer in layers:
        attend(backend, batch, layer)
    batch.positions.fill_(63)  # As a graph's buffers are overwritten.
    for layer in layers:
        attend(backend, batch, layer)
    assert len(launches) == 4
    assert [sum(turns(table)) for table in tables] == [16, 2, 16, 2, 1, 1, 1, 1]
