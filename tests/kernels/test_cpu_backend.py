"""What is particular to the cpu backend: fixed bits, recordings, and blocks sized for the host."""

import os
import platform
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch

from lora_kernels import load_backend
from lora_kernels.cpu.lora import list_factors
from lora_kernels.cpu.views import LINE_BYTES, Ranges, view_mapping, view_projection
from lora_kernels.interface import NormWeights
from lora_kernels.metadata import Projection
from tests.kernels.harness import CPU, Pages
from tests.kernels.layer import Layer, LayerSizes

SEQ_LENS = (41, 1, 18, 7)
LORA_INDICES = (0, 1, -1, 1)
PROMPTS = [range(seq_len) for seq_len in SEQ_LENS]

only_on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")


@pytest.fixture
def backend():
    torch.manual_seed(0)
    return load_backend("cpu", CPU, torch.float32)


@pytest.mark.parametrize("num_threads", [2, 3, 5, 64])
def test_the_thread_count_changes_no_bit(backend, num_threads):
    layer = Layer(backend, LayerSizes(hidden_size=1700))  # So wide a linear is cut into chunks.
    x = layer.random(sum(SEQ_LENS), layer.sizes.hidden_size)
    backend._launch.num_threads = 1
    alone = layer(x, *layer.step(PROMPTS, LORA_INDICES))
    backend._launch.num_threads = num_threads
    assert torch.equal(layer(x, *layer.step(PROMPTS, LORA_INDICES)), alone)


def test_a_token_has_the_same_bits_alone_as_in_a_batch(backend):
    layer = Layer(backend)
    x = layer.random(sum(SEQ_LENS), layer.sizes.hidden_size)
    together = layer(x, *layer.step(PROMPTS, LORA_INDICES))

    alone = []
    tokens = iter(x.split(1))
    for prompt, lora_index in zip(PROMPTS, LORA_INDICES, strict=True):
        block_tables = layer.take_block_tables()
        for position in prompt:
            step = layer.step([range(position, position + 1)], [lora_index], [block_tables])
            alone.append(layer(next(tokens), *step))
    assert torch.equal(torch.cat(alone), together)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("num_threads", [1, 2, 5])
def test_a_streamed_linear_has_the_bits_of_a_blocked_one(backend, dtype, num_threads):
    backend._launch.num_threads = num_threads
    x = torch.randn(9, 77)
    linear = backend.pack([torch.randn(717, 77).to(dtype)], bias=torch.randn(717))
    streamed = [backend.linear(rows, linear) for rows in x.split(2)]
    assert torch.equal(torch.cat(streamed), backend.linear(x, linear))


def test_a_linear_is_told_to_fetch_just_the_factors_that_follow_it(backend):
    pages = Pages.full_of_nan(page_bytes=1 << 20, num_pages=4)
    widths = (100, 30, 70)
    all_ranks = [(9, 0, 3), (0, 17, 8), (0, 0, 0)]
    descriptors = [pages.add_lora(ranks, 150, widths).descriptor for ranks in all_ranks]
    mapping = pages.mapping(backend, descriptors, [0, 1, 2])
    spans = torch.empty(3, 2, dtype=torch.int32)
    ranges = Ranges(pages.pool.words, spans, 3)
    sites = view_projection(Projection(0, widths))
    backend._launch(list_factors, ranges, 150, sites, view_mapping(mapping))

    # Once the ranges are wiped, the adapters must add nothing.
    lines = pages.pool.bytes.view(-1, LINE_BYTES)
    for start, length in spans.tolist():
        assert not lines[start : start + length].view(torch.float32).isnan().any()
        lines[start : start + length] = 0
    tile_lines = pages.pool.layout.tile_bytes // LINE_BYTES
    assert (spans[:, 1] // tile_lines).tolist() == [2 * 5 + 5, 3 * 4 + 5, 0]
    y = torch.zeros(3, sum(widths))
    backend.add_lora(y, torch.randn(3, 150), Projection(0, widths), mapping)
    assert not y.any()


@pytest.mark.parametrize("head_dim", [16, 24, 64, 80, 128, 256])
def test_a_heads_norm_has_the_bits_of_a_rows(backend, head_dim):
    x = torch.randn(5, 3 * head_dim)
    norm = NormWeights(torch.randn(head_dim), None, 1e-6, subtracts_mean=False)
    as_rows = backend.norm(x.view(-1, head_dim), norm).view_as(x)
    assert torch.equal(backend.norm_heads(x, norm.weight.repeat(3, 1), norm.eps), as_rows)


def test_a_recording_replays_a_whole_layer_on_new_inputs(backend):
    layer = Layer(backend)
    x = layer.random(sum(SEQ_LENS), layer.sizes.hidden_size)
    batch, mapping = layer.step(PROMPTS, LORA_INDICES)
    replay = backend.capture(lambda: layer(layer(x, batch, mapping), batch, mapping))

    for lora_indices in LORA_INDICES, (-1, 0, 0, 1):
        new_batch, new_mapping = layer.step(PROMPTS, lora_indices)
        x.normal_()
        batch.block_tables.copy_(new_batch.block_tables)
        mapping.token_lora_indices.copy_(new_mapping.token_lora_indices)
        mapping.segments.rows.copy_(new_mapping.segments.rows)
        mapping.segments.spans.copy_(new_mapping.segments.spans)
        replayed = replay()
        expected = layer(layer(x, new_batch, new_mapping), new_batch, new_mapping)
        assert torch.equal(replayed, expected)


def test_a_recording_reuses_only_dead_activations(backend):
    x = torch.randn(3, 40)
    norm = NormWeights(torch.ones(40), None, 1e-5, subtracts_mean=False)
    first, *others = [backend.pack([torch.randn(40, 40)]) for _ in range(6)]

    def work():
        kept = backend.linear(x, first)
        y = kept
        for linear in others:
            y = backend.norm(backend.linear(y, linear), norm, add=kept)
        return y

    assert torch.equal(backend.capture(work)(), work())
    assert len(backend._scratch._buffers) == 4


def test_the_backend_keeps_no_pool_alive(backend):
    layer = Layer(backend)
    layer(layer.random(1, layer.sizes.hidden_size), *layer.step([range(1)], [0]))
    memory = [weakref.ref(layer.pages.pool.kv), weakref.ref(layer.pages.pool.weights)]
    del layer
    assert [reference() for reference in memory] == [None, None]


def test_other_activations_than_float32_are_refused():
    with pytest.raises(ValueError, match=r"float32, not in torch\.bfloat16"):
        load_backend("cpu", CPU, torch.bfloat16)


def run_on_processor(name, features, *arguments):
    variables = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, *arguments]
    run = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-3000:] + run.stderr[-3000:]


EVERY_FLOAT16 = """
import torch
from lora_kernels import load_backend

backend = load_backend("cpu", torch.device("cpu"), torch.float32)
values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)
widened = backend.linear(torch.ones(1, 1), backend.pack([values[:, None]]))
torch.testing.assert_close(widened[0], values.float(), rtol=0, atol=0, equal_nan=True)
"""


@pytest.mark.slow
@only_on_x86
def test_every_float16_is_read_exactly_without_f16c():
    run_on_processor("x86-64-v2", "", "-c", EVERY_FLOAT16)


@pytest.mark.exhaustive
@only_on_x86
@pytest.mark.parametrize(("name", "features"), [("haswell", "+avx2,+fma,+f16c"), ("x86-64", "")])
def test_the_operations_on_narrower_processors(name, features):
    selection = ["-k", "cpu", "-m", "not slow"]
    run_on_processor(name, features, "-m", "pytest", Path(__file__).parent, *selection)
