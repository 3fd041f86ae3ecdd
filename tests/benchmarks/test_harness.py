"""The parts of benchmarks/ on which a fair figure depends."""

import mmap
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from benchmarks.harness import cache
from benchmarks.harness.comparison.cases import CASES, labels, sharing_runs
from benchmarks.harness.comparison.runs import SMOKE, Runs
from benchmarks.harness.contenders import stage
from benchmarks.harness.contenders.processes import MIB, family, resident_beyond
from benchmarks.harness.inputs import ranked_adapters
from benchmarks.harness.pairs import Result, interleave, ratios
from tests.cluster import server

eventually = partial(server.eventually, seconds=10)

linux = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")


def test_rounds_alternate_in_direction_and_ratios_pair_within_a_round():
    clock = iter(range(1, 7))
    figures = interleave({"a": lambda: next(clock), "b": lambda: next(clock)}, num_rounds=3)
    assert figures == {"a": [1, 4, 5], "b": [2, 3, 6]}
    result = Result("a to b", ratios(figures["a"], figures["b"]), at_least=0.9)
    assert str(result) == "a to b: 0.83 x (0.50 to 1.33); must be at least 0.9: FAILED"
    assert (Result("", [1, 2, 9], at_most=2).met, Result("", [3], at_most=2).met) == (True, False)


def test_every_run_that_a_case_needs_exists_and_is_measured_in_one_group():
    groups = sharing_runs(CASES.values())
    assert sorted(label for group in groups for label in labels(group)) == sorted(
        Runs(SMOKE).on(None)
    )
    assert sum(map(len, groups)) == len(CASES)


def test_mixed_ranks_weigh_as_much_as_the_even_ones():
    ranks = list(ranked_adapters(16).ranks.values())
    assert (sum(ranks[:16]), set(ranks[:16]), set(ranks[16:])) == (
        sum(ranks[16:]),
        {8, 16, 32, 64},
        {32},
    )


def test_an_interrupted_cache_entry_is_made_again(tmp_path, monkeypatch):
    def interrupted(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    monkeypatch.setattr(cache, "ROOT", tmp_path)
    with pytest.raises(KeyboardInterrupt):
        cache.cached("a/b", interrupted)
    cache.cached("a/b", lambda folder: (folder / "whole").touch())
    assert os.listdir(cache.cached("a/b", interrupted)) == ["whole"]


def parent_and_child():
    process = subprocess.Popen(["sh", "-c", "cat; true"], stdin=subprocess.PIPE)
    assert eventually(lambda: len(family(process.pid)) == 2)
    return SimpleNamespace(pid=process.pid, close=process.communicate)


def stopped(contender):
    return [process.status() == psutil.STATUS_STOPPED for process in family(contender.pid)]


@linux
def test_only_the_contender_in_use_runs_and_all_end_with_the_stage(monkeypatch):
    monkeypatch.setattr(stage, "SETTLE_SECONDS", 0)
    with stage.Stage() as shared:
        first, second = shared.use(parent_and_child), shared.use(lambda: parent_and_child())
        assert eventually(lambda: stopped(first) + stopped(second) == [True, True, False, False])
        assert shared.use(parent_and_child) is first
        assert eventually(lambda: stopped(first) + stopped(second) == [False, False, True, True])
    assert family(first.pid) + family(second.pid) == []


@linux
def test_touching_the_pool_does_not_count_as_memory_beyond_it():
    pool_bytes = 2**31 + 123 * mmap.PAGESIZE
    with mmap.mmap(-1, pool_bytes) as pool:
        before = resident_beyond(psutil.Process(), pool_bytes)
        for _ in range(64):
            pool.write(b"x" * MIB)
        assert resident_beyond(psutil.Process(), pool_bytes) - before < 16 * MIB
        elsewhere = b"x" * (64 * MIB)
        assert resident_beyond(psutil.Process(), pool_bytes) - before > len(elsewhere) / 2


def test_a_programs_peak_leaves_out_that_of_its_parent():
    ballast = b"x" * (256 * MIB)
    script = (
        "from benchmarks.harness.contenders.processes import MIB, peak_bytes\n"
        "len(b'x' * (64 * MIB))\n"
        "print(peak_bytes())"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[2])
    assert 64 * MIB < int(output) < len(ballast)
