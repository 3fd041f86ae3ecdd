"""The layout of layers in pages, and sliding windows that give their pages back."""

import random
from itertools import pairwise

import pytest

from lora_serve.engine.cache.spec import CacheGroup, LayerCache, Place, lay_out_cache
from lora_serve.engine.capacity import Capacity
from tests.simulation import FULL, Simulation, expected_output

WINDOW = CacheGroup(window=32)
PROMPT = random.Random(0).choices(range(3), k=200)


def test_layers_that_are_all_alike_share_one_page():
    spec = lay_out_cache([LayerCache(100, None)] * 30, min_page_bytes=0, page_alignment=64)
    assert (spec.page_bytes, spec.groups) == (3008, (FULL,))
    assert spec.places == tuple(Place(0, 0, 100 * layer) for layer in range(30))


def test_five_full_layers_take_one_page_and_twenty_nine_sliding_ones_six():
    layers = [LayerCache(100, None if layer % 6 == 5 else 1024) for layer in range(34)]
    spec = lay_out_cache(layers, min_page_bytes=0, page_alignment=1)
    assert (spec.page_bytes, spec.groups) == (500, (CacheGroup(1024, 6), FULL))


@pytest.mark.parametrize("seed", range(30))
def test_layers_never_overlap_or_straddle_a_page(seed):
    rng = random.Random(seed)
    layers = [
        LayerCache(rng.choice([64, 128, 320]), rng.choice([None, 16, 512]))
        for _ in range(rng.randint(1, 40))
    ]
    min_page_bytes = rng.choice([0, 1000, 50_000])
    spec = lay_out_cache(layers, min_page_bytes, page_alignment=256)

    assert spec.page_bytes >= min_page_bytes and spec.page_bytes % 256 == 0
    placed = sorted(zip(spec.places, layers, strict=True))
    for place, layer in placed:
        group = spec.groups[place.group]
        assert group.window == layer.window and place.page < group.pages_per_block <= 8
        assert place.offset + layer.block_bytes <= spec.page_bytes
    for (place, layer), (next_place, _) in pairwise(placed):
        assert place._replace(offset=place.offset + layer.block_bytes) <= next_place


def test_a_window_lets_a_small_pool_hold_a_long_context():
    def max_kv_tokens(*groups):
        return Capacity(40, 1, 4096, 8, 64, cache_groups=groups).max_kv_tokens

    assert max_kv_tokens(FULL) == 30 * 16
    assert max_kv_tokens(WINDOW) == 4096
    assert max_kv_tokens(FULL, CacheGroup(32, pages_per_block=2)) == (30 - 2 * 7) * 16


def test_a_sequence_longer_than_the_pool_runs_in_a_window_and_a_chunk():
    sim = Simulation(pages=5, max_model_len=512, groups=(WINDOW,))
    request = sim.submit(PROMPT, 300)
    while not sim.tokens(request):
        sim.step()
    while request not in sim.ended:
        assert sim.core.allocator.num_held <= 3
        sim.step()
    assert sim.tokens(request) == expected_output(sim.requests[request])
    assert not sim.core.counters.num_preemptions


@pytest.mark.parametrize("groups", [(WINDOW,), (FULL, CacheGroup(32, pages_per_block=3))])
def test_blocks_that_the_window_has_left_still_serve_a_shorter_prefix(groups):
    sim = Simulation(pages=128, max_model_len=256, groups=groups)
    assert sim.num_cached_tokens(PROMPT) == 0
    assert sim.num_cached_tokens(PROMPT) == 192
    assert sim.num_cached_tokens(PROMPT[:100]) == 96


def test_a_hit_needs_only_its_last_window():
    sim = Simulation(pages=6, max_model_len=256, groups=(WINDOW,))
    sim.num_cached_tokens(PROMPT)
    assert sim.num_cached_tokens(PROMPT) == 192
    assert sim.num_cached_tokens(PROMPT[:100]) == 0


def test_full_blocks_are_no_hit_once_their_window_is_evicted():
    sim = Simulation(pages=19, max_model_len=256, groups=(FULL, WINDOW))
    sim.num_cached_tokens(PROMPT)
    assert sim.num_cached_tokens(PROMPT) == 192
    assert sim.num_cached_tokens(PROMPT[:100]) == 0
