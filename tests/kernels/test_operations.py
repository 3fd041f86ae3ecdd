"""Each operation of each backend against its formula, at awkward sizes, in a pool that starts full of NaN."""

import random
from contextlib import nullcontext

import pytest
import torch
from torch.nn import functional

from lora_kernels import load_backend
from lora_kernels.interface import Norm
from lora_kernels.metadata import (
    AttentionLayer,
    AttentionMetadata,
    LoRAMapping,
    Projection,
    Segments,
)
from lora_kernels.packed_adapter import AdapterPacker
from lora_kernels.pool import BLOCK_SIZE, Pool, PoolLayout, ceil_div
from tests.interpreter import checked_interpreter

CPU = torch.device("cpu")
SETUPS = [
    ("cpu", torch.float32),
    ("cpu", torch.bfloat16),
    ("cpu", torch.float16),
    ("portable", torch.float32),
    ("portable", torch.bfloat16),
    ("triton", torch.float16),
    pytest.param(("triton", torch.float32), marks=pytest.mark.exhaustive, id="triton-float32"),
    pytest.param(("triton", torch.bfloat16), marks=pytest.mark.exhaustive, id="triton-bfloat16"),
]


@pytest.fixture(
    params=SETUPS, ids=lambda setup: f"{setup[0]}-{str(setup[1]).removeprefix('torch.')}"
)
def backend(request):
    name, dtype = request.param
    torch.manual_seed(0)
    with checked_interpreter() if name == "triton" else nullcontext():
        yield load_backend(name, CPU, dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def weights(backend, *shape):
    return (torch.randn(shape) / shape[-1] ** 0.5).to(backend.weight_dtype).float()


class Shelf:
    """A pool whose pages are handed out in a shuffled order."""

    def __init__(self, backend, sites=8, kv_elements=4096, pages=400):
        self.backend = backend
        self.pool = Pool(
            PoolLayout.smallest(sites, backend.weight_dtype, backend.dtype, 4 * kv_elements),
            pages,
            CPU,
        )
        self.pool.bytes.fill_(0xFF)
        self.free = random.Random(0).sample(range(pages), pages)

    def take(self, count):
        return [self.free.pop() for _ in range(count)]

    def builder(self):
        return AdapterPacker(self.pool.layout)

    def write(self, builder):
        image = builder.build()
        image.write(self.pool, pages := self.take(image.num_pages))
        return pages[0]

    def add_factors(self, ranks, inputs, widths):
        """An adapter with a rank at each site, of which 0 leaves the site out, and its dense updates."""
        builder, updates = self.builder(), []
        for site, (rank, width) in enumerate(zip(ranks, widths, strict=True)):
            a, b = weights(self.backend, rank, inputs), weights(self.backend, width, rank)
            if rank:
                builder.add_factors(site, a, b, scale=0.5 + site)
            updates.append((0.5 + site) * b @ a)
        return self.write(builder), updates

    def table(self, descriptors, row_entries, max_rank=0):
        segments = Segments.group(ints(row_entries), len(descriptors), self.backend.segment_rows)
        return LoRAMapping(
            self.pool, ints([[d, 0] for d in descriptors]), ints(row_entries), segments, max_rank
        )


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 7, 5), (2, 64, 96), (3, 33, 47), (17, 70, 130)]
)
def test_linear(backend, rows, inputs, outputs):
    x, weight, bias = (
        torch.randn(rows, inputs),
        weights(backend, outputs, inputs),
        torch.randn(outputs),
    )
    close(backend.linear(x, backend.pack(weight)), x @ weight.T)
    close(backend.linear(x, backend.pack(weight, bias)), x @ weight.T + bias)


def test_grouped_linear(backend):
    experts = ints([2, 0, 2, 4] + [1] * 70)
    x, weight = torch.randn(len(experts), 37), weights(backend, 5, 45, 37)
    y = backend.grouped_linear(
        x, backend.pack(weight), Segments.group(experts, 5, backend.segment_rows)
    )
    close(y, torch.einsum("ri,roi->ro", x, weight[experts]))


@pytest.mark.parametrize(
    "row_entries",
    [[0, 0, 1], [0, 1, 0], [0, -1, 0], [3, 2, -1, 1, 0], [1] + [2] * 19, [0] * 4 + [-1] + [2] * 5],
    ids=["AAB", "ABA", "A-base-A", "distinct", "one-and-the-rest", "runs"],
)
def test_add_lora(backend, row_entries):
    shelf, inputs, widths = Shelf(backend), 75, (130, 21, 64)
    adapters = [
        shelf.add_factors(r, inputs, widths)
        for r in [(1, 5, 8), (48, 0, 3), (0, 65, 16), (0, 0, 256)]
    ]
    used = adapters[: max(row_entries) + 1]
    table = shelf.table(
        [descriptor for descriptor, _ in used], row_entries, [8, 48, 65, 256][len(used) - 1]
    )
    x, y = torch.randn(len(row_entries), inputs), torch.randn(len(row_entries), sum(widths))
    expected = y.clone()
    for row, entry in enumerate(row_entries):
        if entry >= 0:
            expected[row] += torch.cat(adapters[entry][1]) @ x[row]
    backend.add_lora(y, x, Projection(0, widths), table)
    close(y, expected)


def test_add_lora_on_experts(backend):
    shelf, chosen, row_entries = (
        Shelf(backend),
        torch.tensor([[0, 2], [2, 1], [1, 0], [2, 0]]),
        [0, 1, -1, 0],
    )
    adapters = [
        shelf.add_factors(r, 20, [30] * 6) for r in [(0, 4, 0, 0, 0, 9), (0, 2, 0, 3, 0, 0)]
    ]
    table = shelf.table([descriptor for descriptor, _ in adapters], row_entries, 9)
    x, y = torch.randn(8, 20), torch.zeros(8, 30)
    backend.add_lora(
        y, x, Projection(1, (30,)), table.for_experts(chosen, 3, 2, backend.segment_rows)
    )
    for row, expert in enumerate(chosen.flatten()):
        entry = row_entries[row // 2]
        close(y[row], adapters[entry][1][1 + 2 * expert] @ x[row] * (entry >= 0))


def test_affine(backend):
    shelf, gain, bias = Shelf(backend), torch.randn(150), torch.randn(150)
    builder = shelf.builder()
    builder.add_affine(3, gain, bias)
    table = shelf.table([shelf.write(builder), shelf.write(shelf.builder())], [0, -1, 1, 0])
    x, y = torch.randn(4, 159), torch.randn(4, 159)
    expected = y.clone()
    expected[[0, 3], 9:] = gain * x[[0, 3], 9:] + bias
    backend.affine(y, x, Projection(2, (9, 150)), table)
    close(y, expected)


@pytest.mark.parametrize("rows", [1, 8])
def test_paged_linear_and_gather(backend, rows):
    shelf, x, weight = Shelf(backend), torch.randn(rows, 83), weights(backend, 131, 83)
    builder = shelf.builder()
    matrix = builder.add_matrix(weight)
    descriptor = shelf.write(builder)
    close(backend.paged_linear(x, shelf.pool, descriptor, matrix), x @ weight.T)
    picked = shelf.pool.gather(descriptor, matrix, torch.tensor([[130], [8]]), torch.arange(83))
    assert torch.equal(picked.float(), weight[[130, 8]])


def test_a_page_list_that_outgrows_the_first_page(backend):
    shelf = Shelf(backend, sites=2, kv_elements=64, pages=3200)
    layout = shelf.pool.layout
    builder = AdapterPacker(layout, num_listed_pages=3200)
    # It puts what follows among the pages that the third page of the list names.
    builder.add_matrix(torch.zeros(8, 64 * layout.tiles_per_page * 2 * layout.page_words))
    a, b, weight = weights(backend, 9, 70), weights(backend, 130, 9), weights(backend, 21, 70)
    gain, bias = torch.randn(130), torch.randn(130)
    builder.add_factors(1, a, b, scale=2)
    builder.add_affine(1, gain, bias)
    matrix = builder.add_matrix(weight)
    descriptor = shelf.write(builder)

    x, y = torch.randn(3, 70), torch.zeros(3, 130)
    table = shelf.table([descriptor, descriptor], [0, 1, 1], 9)
    backend.add_lora(y, x, Projection(1, (130,)), table)
    backend.affine(y, y, Projection(1, (130,)), table)
    close(y, gain * (2 * x @ a.T @ b.T) + bias)
    close(backend.paged_linear(x, shelf.pool, descriptor, matrix), x @ weight.T)
    picked = shelf.pool.gather(descriptor, matrix, torch.tensor([[20]]), torch.arange(70))
    assert torch.equal(picked.float(), weight[[20]])


@pytest.mark.parametrize("width", [5, 64, 83])
def test_norm(backend, width):
    x, add, weight, bias = (
        torch.randn(3, width),
        torch.randn(3, width),
        torch.randn(width),
        torch.randn(width),
    )
    summed = x + add
    close(
        backend.norm(x, Norm(weight, None, 1e-5, False), add),
        functional.rms_norm(summed, [width], weight, 1e-5),
    )
    close(x, summed)
    close(
        backend.norm(x, Norm(weight, bias, 1e-5, True)),
        functional.layer_norm(x, [width], weight, bias, 1e-5),
    )


def test_activate(backend):
    x = torch.randn(3, 74) * torch.tensor([[1], [10], [100]])
    close(backend.activate(x, "swiglu"), functional.silu(x[:, :37]) * x[:, 37:])
    close(backend.activate(x, "gelu_tanh"), functional.gelu(x, approximate="tanh"))


def attention_by_formula(qkv, angles, layer):
    q, k, v = qkv.view(len(qkv), -1, layer.head_dim).split(
        [layer.num_heads, layer.num_kv_heads, layer.num_kv_heads], 1
    )
    turn = torch.polar(torch.ones(()), angles[: len(qkv), None])
    q, k = (torch.complex(*t.chunk(2, -1)) * turn for t in (q, k))
    k, v = (t.repeat_interleave(layer.num_heads // layer.num_kv_heads, 1) for t in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k.conj()).real / layer.head_dim**0.5
    distance = torch.arange(len(qkv))[:, None] - torch.arange(len(qkv))
    scores[:, (distance < 0) | (distance >= (layer.window or len(qkv)))] = -torch.inf
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window"),
    [(2, 2, 12, None), (6, 2, 64, None), (7, 1, 40, 19)],
)
def test_attention(backend, heads, kv_heads, head_dim, window):
    layer = AttentionLayer(1, heads, kv_heads, head_dim, window)
    shelf = Shelf(backend, kv_elements=2 * 2 * kv_heads * BLOCK_SIZE * head_dim, pages=12)
    angles = torch.randn(50, head_dim // 2)
    rotary = torch.cat([angles.cos(), angles.sin()], dim=1)
    inputs = [torch.randn(length, (heads + 2 * kv_heads) * head_dim) for length in (50, 17, 4)]
    tables = [shelf.take(ceil_div(len(qkv), BLOCK_SIZE)) for qkv in inputs]
    expected = [attention_by_formula(qkv, angles, layer) for qkv in inputs]

    for chunks in (
        [(0, 21), (0, 15), (0, 1)],
        [(21, 49), (15, 16), (1, 3)],
        [(49, 50), (16, 17), (3, 4)],
    ):
        counts = ints([end - start for start, end in chunks])
        batch = AttentionMetadata(
            shelf.pool,
            positions=ints([p for chunk in chunks for p in range(*chunk)]),
            token_seq_indices=torch.repeat_interleave(counts),
            query_start_loc=ints([0, *counts.cumsum(0)]),
            block_tables=ints([page for table in tables for page in table]),
            block_table_starts=ints([0, 4, 6]),
            max_query_len=int(counts.max()),
            max_seq_len=chunks[0][1],
        )
        qkv, wanted = (
            torch.cat([t[slice(*c)] for t, c in zip(ts, chunks, strict=True)])
            for ts in (inputs, expected)
        )
        backend.store_kv(qkv, rotary, layer, batch)
        close(backend.attend(qkv, layer, batch), wanted)


def test_argmax_and_sort(backend):
    x = torch.tensor([[1.0, 3.0, 3.0, -1.0], [0.0, 9.0, torch.nan, 2.0]])
    assert backend.argmax(x).tolist() == [1, 2]
    assert backend.sort_descending(x[:1]).tolist() == [[3, 3, 1, -1]]


def test_adapter_and_kv_past_two_to_the_31_elements():
    backend = load_backend("cpu", CPU, torch.bfloat16)
    shelf = Shelf(backend, pages=1)
    pages = 2**33 // shelf.pool.layout.page_bytes + 8
    shelf.pool, shelf.free = (
        Pool(shelf.pool.layout, pages, CPU),
        list(range(pages - 6, pages)),
    )  # untouched
    descriptor, (update,) = shelf.add_factors([16], 128, [192])
    x, y = torch.randn(1, 128), torch.zeros(1, 192)
    backend.add_lora(y, x, Projection(0, (192,)), shelf.table([descriptor], [0], 16))
    close(y, x @ update.T)

    layer, qkv = AttentionLayer(0, 1, 1, 16, None), torch.randn(1, 48)
    batch = AttentionMetadata(
        shelf.pool, ints([0]), ints([0]), ints([0, 1]), ints(shelf.take(1)), ints([0]), 1, 1
    )
    backend.store_kv(qkv, None, layer, batch)
    close(backend.attend(qkv, layer, batch), qkv[:, 32:])
