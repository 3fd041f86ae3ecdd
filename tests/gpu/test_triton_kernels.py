"""What only the triton backend does: splits, pooled workers, 16-bit activations and padded tables.

These run in the interpreter, or on the GPU if there is one. The reference is the portable backend in float32.
"""

import random
from dataclasses import replace
from itertools import accumulate

import pytest
import torch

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
from tests.interpreter import DEVICE, checked_interpreter

SLOW = () if DEVICE.type == "cuda" else pytest.mark.exhaustive
DTYPES = [
    torch.float16,
    pytest.param(torch.bfloat16, marks=SLOW),
    pytest.param(torch.float32, marks=SLOW),
]
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@pytest.fixture(params=DTYPES, ids=str)
def backend(request):
    torch.manual_seed(0)
    backend = load_backend("triton", DEVICE, request.param)
    backend.dtype = request.param  # as on a GPU
    return backend


@pytest.fixture
def portable():
    return load_backend("portable", DEVICE, torch.float32)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def noise(backend, *shape):
    return torch.randn(shape).to(DEVICE, backend.dtype)


def close(actual, expected):
    tolerance = TOLERANCES[actual.dtype]
    torch.testing.assert_close(actual.float(), expected, rtol=tolerance, atol=tolerance)


def make_pool(backend, pages=600, kv_elements=4096):
    return Pool(
        PoolLayout.smallest(
            4, backend.weight_dtype, backend.dtype, kv_elements * backend.dtype.itemsize
        ),
        pages,
        DEVICE,
    )


def make_table(pool, ranks, inputs, widths, row_entries, free=None):
    """An adapter for each of `ranks`, in shuffled pages."""
    free = free or random.Random(0).sample(range(pool.spare_page), pool.spare_page)
    entries = []
    for rank in ranks:
        builder = AdapterPacker(pool.layout)
        for site, width in enumerate(widths, 1):
            a, b = torch.randn(rank, inputs) / inputs**0.5, torch.randn(width, rank) / rank**0.5
            builder.add_factors(site, a, b, scale=1 / site)
            builder.add_affine(site, torch.randn(width), torch.randn(width))
        image = builder.build()
        image.write(pool, pages := [free.pop() for _ in range(image.num_pages)])
        entries.append([pages[0], 0])
    segments = Segments.group(ints(row_entries), len(ranks), 64)
    return LoRAMapping(pool, ints(entries), ints(row_entries), segments, max(ranks))


def check_lora(backend, portable, table, inputs, widths, reference_table=None):
    x, y = (noise(backend, len(table.token_lora_indices), width) for width in (inputs, sum(widths)))
    before, expected = y.clone(), y.to(torch.float32, copy=True)
    portable.add_lora(expected, x.float(), Projection(1, widths), reference_table or table)
    backend.add_lora(y, x, Projection(1, widths), table)
    close(y, expected)
    assert torch.equal((y == before).all(dim=1), table.token_lora_indices < 0)


@pytest.mark.parametrize(
    ("ranks", "row_entries", "inputs", "widths"),
    [
        ((8, 40), [1, -1, 0], 600, (300, 64)),
        ((5, 9), [0, 1] * 3 + [0] * 14, 300, (70,)),
        ((72,), [0, 0], 2100, (70,)),
    ],
    ids=["bgmv", "a-chunk-and-one-row-more", "splits-that-do-not-divide"],
)
def test_split_inputs_in_two_launches(
    backend, portable, launches, ranks, row_entries, inputs, widths
):
    check_lora(
        backend,
        portable,
        make_table(make_pool(backend), ranks, inputs, widths, row_entries),
        inputs,
        widths,
    )
    assert [launch.kernel for launch in launches] == ["shrink", "expand"]
    assert launches[0].grid[1] > ceil_div(max(ranks), 16)


@pytest.mark.slow
def test_prefill_tiling(backend, portable, launches):
    row_entries, widths = [0] * 129 + [-1] * 380 + [1] * 5 + [2], (130, 8, 64)
    table = make_table(make_pool(backend), (16, 33, 1), 300, widths, row_entries)
    check_lora(backend, portable, table, 300, widths)
    assert launches[0].grid[0] == len(table.segments.spans)


@pytest.mark.slow
def test_a_rank_with_more_blocks_than_workers(backend, portable, launches):
    check_lora(backend, portable, make_table(make_pool(backend), (1030,), 20, (9,), [0]), 20, (9,))


def test_tables_padded_as_for_a_graph(backend, portable, launches):
    table = make_table(make_pool(backend), (3, 17), 300, (70,), [1, 0, -1, 1])
    padding = table.segments.spans.new_zeros(130, 3)
    padded = replace(
        table,
        entries=torch.cat([table.entries, ints([[-7, 0]] * 5)]),
        segments=Segments(table.segments.rows, torch.cat([padding, table.segments.spans, padding])),
        max_rank=256,
    )
    check_lora(backend, portable, padded, 300, (70,), reference_table=table)


def test_the_grid_does_not_grow_with_the_adapters(backend, launches):
    table = make_table(make_pool(backend), (4,), 8, (8,), [0, 0, 0])
    for entries in table.entries, table.entries.repeat(500, 1):
        backend.add_lora(
            noise(backend, 3, 8),
            noise(backend, 3, 8),
            Projection(1, (8,)),
            replace(table, entries=entries),
        )
    assert launches[:2] == launches[2:]


def make_sequences(pool, chunks, free):
    """`chunks` are ranges of positions. A sequence keeps its pages from one call to the next."""
    counts = [len(chunk) for chunk in chunks]
    stride = len(free) // len(chunks)
    return AttentionMetadata(
        pool,
        positions=ints([position for chunk in chunks for position in chunk]),
        token_seq_indices=ints([i for i, count in enumerate(counts) for _ in range(count)]),
        query_start_loc=ints([0, *accumulate(counts)]),
        block_tables=ints(free),
        block_table_starts=ints([i * stride for i in range(len(chunks))]),
        max_query_len=max(counts),
        max_seq_len=max(chunk.stop for chunk in chunks),
    )


def fill_context(layer, batch, qkv):
    """What `store_kv` writes without rotary, for long contexts that the interpreter would take minutes on."""
    size = 2 * layer.num_kv_heads * BLOCK_SIZE * layer.head_dim
    blocks = batch.pool.kv.narrow(1, layer.number * size, size).unflatten(
        1, (-1, BLOCK_SIZE, layer.head_dim)
    )
    pages = batch.block_tables[
        batch.block_table_starts[batch.token_seq_indices] + batch.positions // BLOCK_SIZE
    ]
    blocks[pages, :, batch.positions % BLOCK_SIZE] = qkv.view(len(qkv), -1, layer.head_dim)[
        :, layer.num_heads :
    ]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "window", "chunks", "kernels"),
    [
        (
            4,
            2,
            None,
            [range(699, 700), range(3, 4), range(127, 129)],
            ["attend_to_pages", "merge_splits"],
        ),
        (5, 1, 200, [range(520, 527), range(130, 131)], ["attend_to_pages", "merge_splits"]),
        (20, 1, None, [range(90, 92)], ["attend_to_pages"]),
        (
            6,
            2,
            70,
            [range(9, 10), range(100, 190), range(5), range(6), range(43)],
            ["attend_to_pages"] * 2,
        ),
    ],
    ids=["split", "split-window-drafts", "wide-group", "prefill-beside-decode"],
)
def test_attention(backend, portable, launches, heads, kv_heads, window, chunks, kernels):
    layer, width = AttentionLayer(1, heads, kv_heads, 24, window), (heads + 2 * kv_heads) * 24
    free, kv_elements = random.Random(0).sample(range(150), 150), 2 * 2 * kv_heads * BLOCK_SIZE * 24
    pool, exact = make_pool(backend, 150, kv_elements), make_pool(portable, 150, kv_elements)
    past = make_sequences(pool, [range(chunk.start) for chunk in chunks], free)
    qkv = noise(backend, len(past.positions), width)
    fill_context(layer, past, qkv)
    portable.store_kv(qkv.float(), None, layer, replace(past, pool=exact))

    batch, angles = make_sequences(pool, chunks, free), torch.randn(700, 12, device=DEVICE)
    rotary, qkv = (
        torch.cat([angles.cos(), angles.sin()], dim=1),
        noise(backend, len(batch.positions), width),
    )
    portable.store_kv(
        exact_qkv := qkv.to(torch.float32, copy=True), rotary, layer, replace(batch, pool=exact)
    )
    backend.store_kv(qkv, rotary, layer, batch)
    close(
        backend.attend(qkv, layer, batch),
        portable.attend(exact_qkv, layer, replace(batch, pool=exact)),
    )
    assert [launch.kernel for launch in launches] == ["rotate_and_store", *kernels]


@pytest.mark.parametrize("rows", [3, 150])
@pytest.mark.slow
def test_experts(backend, portable, launches, rows):
    x, weight = noise(backend, rows, 300), noise(backend, 11, 140, 300) / 17
    experts = Segments.group(torch.randint(11, (rows,), device=DEVICE), 11, backend.segment_rows)
    expected = portable.grouped_linear(x.float(), portable.pack(weight), experts)
    close(backend.grouped_linear(x, backend.pack(weight), experts), expected)
    assert len(launches) == 1


def test_rows_wider_than_a_program(backend, portable, launches):
    x, add, weight = noise(backend, 3, 2200), noise(backend, 3, 2200), noise(backend, 2200)
    close(backend.activate(x, "swiglu"), portable.activate(x.float(), "swiglu"))
    expected = portable.norm((x + add).float(), Norm(weight.float(), None, 1e-5, False))
    close(backend.norm(x, Norm(weight, None, 1e-5, False), add), expected)

    projection = Projection(1, (1100, 1030, 70))
    table = make_table(make_pool(backend), (1,), 8, projection.widths, [0, -1, 0])
    portable.affine(expected := x.to(torch.float32, copy=True), x.float(), projection, table)
    backend.affine(x, x, projection, table)
    close(x, expected)


def test_offsets_past_two_to_the_31_elements(backend, portable):
    pages = 2**33 // make_pool(backend, 1).layout.page_bytes + 40
    pool = make_pool(backend, pages)  # On the CPU, the pages that stay untouched take no memory.
    free = list(range(pages - 30, pages))
    assert free[0] * pool.words.shape[1] > 2**31
    with checked_interpreter():
        table = make_table(pool, (16, 4), 128, (192,), [0, 1, 1], free)
        check_lora(backend, portable, table, 128, (192,))

        x = noise(backend, 3, 192)
        portable.affine(
            expected := x.to(torch.float32, copy=True), x.float(), Projection(1, (192,)), table
        )
        backend.affine(x, x, Projection(1, (192,)), table)
        close(x, expected)

        layer, qkv = AttentionLayer(0, 1, 1, 16, None), noise(backend, 1, 48)
        batch = make_sequences(pool, [range(1)], free)
        backend.store_kv(qkv, None, layer, batch)
        close(backend.attend(qkv, layer, batch), qkv[:, 32:].float())


def test_a_view_is_refused(backend):
    with pytest.raises(ValueError, match="contiguous"):
        backend.activate(noise(backend, 4, 8)[:, :4], "swiglu")
