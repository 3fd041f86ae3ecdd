"""What only the triton backend does: splits, pooled programs, 16-bit activations and padding.

These run in the interpreter, or on the GPU if there is one. The reference is the portable backend
in float32.
"""

from dataclasses import replace

import pytest
import torch

from lora_kernels import load_backend
from lora_kernels.interface import NormWeights
from lora_kernels.metadata import (
    SPAN_WORDS,
    AttentionLayer,
    KVPlace,
    Projection,
    Segments,
    StatePlace,
)
from lora_kernels.pool import BLOCK_SIZE, ceil_div
from lora_kernels.portable.delta_net import stored_state
from tests.interpreter import DEVICE, checked_interpreter
from tests.kernels.harness import Pages, ints, kv_bytes, random_cos_sin, random_delta_net

SLOW = () if DEVICE.type == "cuda" else pytest.mark.exhaustive
DTYPES = [
    torch.float16,
    pytest.param(torch.bfloat16, marks=SLOW),
    pytest.param(torch.float32, marks=SLOW),
]
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
FIRST_SITE = 1


@pytest.fixture(params=DTYPES, ids=str)
def backend(request):
    torch.manual_seed(0)
    return load_backend("triton", DEVICE, request.param)


@pytest.fixture
def portable():
    return load_backend("portable", DEVICE, torch.float32)


@pytest.fixture
def pages(backend):
    dtype = backend.activation_dtype
    return Pages.full_of_nan(dtype, dtype, page_bytes=8192, num_pages=600, device=DEVICE)


def random(backend, *shape):
    return torch.randn(shape).to(DEVICE, backend.activation_dtype)


def float_copy(x):
    return x.to(torch.float32, copy=True)


def assert_close(actual, expected):
    tolerance = TOLERANCES[actual.dtype]
    torch.testing.assert_close(actual.float(), expected, rtol=tolerance, atol=tolerance)


def kernel_names(launches):
    return [launch.kernel for launch in launches]


def make_mapping(backend, pages, ranks, in_features, widths, lora_indices):
    """Write an adapter for each of `ranks`, with factors, gains and biases at every site."""
    descriptors = []
    for rank in ranks:
        packer = pages.packer()
        for site, width in enumerate(widths, FIRST_SITE):
            a = torch.randn(rank, in_features) / in_features**0.5
            b = torch.randn(width, rank) / rank**0.5
            packer.add_factors(site, a, b, scale=1 / site)
            packer.add_affine(site, torch.randn(width), torch.randn(width))
        descriptors.append(pages.write(packer))
    return pages.mapping(backend, descriptors, lora_indices, max(ranks))


def check_lora(backend, portable, mapping, in_features, widths, reference_mapping=None):
    num_rows = len(mapping.token_lora_indices)
    projection = Projection(FIRST_SITE, widths)
    x = random(backend, num_rows, in_features)
    y = random(backend, num_rows, sum(widths))
    before = y.clone()
    expected = float_copy(y)
    portable.add_lora(expected, x.float(), projection, reference_mapping or mapping)
    backend.add_lora(y, x, projection, mapping)
    assert_close(y, expected)
    assert torch.equal((y == before).all(dim=1), mapping.token_lora_indices < 0)


def check_affine(backend, portable, mapping, widths):
    projection = Projection(FIRST_SITE, widths)
    x = random(backend, len(mapping.token_lora_indices), sum(widths))
    expected = float_copy(x)
    portable.affine(expected, x.float(), projection, mapping)
    backend.affine(x, x, projection, mapping)
    assert_close(x, expected)


@pytest.mark.parametrize(
    ("ranks", "lora_indices", "in_features", "widths"),
    [
        ((8, 40), [1, -1, 0], 600, (300, 64)),
        ((5, 9), [0, 1] * 3 + [0] * 14, 300, (70,)),
        ((72,), [0, 0], 2100, (70,)),
    ],
    ids=["bgmv", "a-chunk-and-one-row-more", "splits-that-do-not-divide"],
)
def test_split_inputs_in_two_launches(
    backend, portable, pages, launches, ranks, lora_indices, in_features, widths
):
    mapping = make_mapping(backend, pages, ranks, in_features, widths, lora_indices)
    check_lora(backend, portable, mapping, in_features, widths)
    assert kernel_names(launches) == ["shrink", "expand"]
    assert launches[0].grid[1] > ceil_div(max(ranks), 16)


@pytest.mark.slow
def test_prefill_tiling(backend, portable, pages, launches):
    lora_indices = [0] * 129 + [-1] * 380 + [1] * 5 + [2]
    widths = (130, 8, 64)
    mapping = make_mapping(backend, pages, (16, 33, 1), 300, widths, lora_indices)
    check_lora(backend, portable, mapping, 300, widths)
    assert launches[0].grid[0] == len(mapping.segments.spans)


@pytest.mark.slow
def test_a_rank_with_more_blocks_than_programs(backend, portable, pages, launches):
    mapping = make_mapping(backend, pages, (1030,), 20, (9,), [0])
    check_lora(backend, portable, mapping, 20, (9,))


def test_a_mapping_padded_as_for_a_graph(backend, portable, pages, launches):
    mapping = make_mapping(backend, pages, (3, 17), 300, (70,), [1, 0, -1, 1])
    rows, spans = mapping.segments
    padding = spans.new_zeros(130, SPAN_WORDS)
    padded = replace(
        mapping,
        loras=torch.cat([mapping.loras, ints([[-7, 0]] * 5, DEVICE)]),
        segments=Segments(rows, torch.cat([padding, spans, padding])),
        max_rank=256,
    )
    check_lora(backend, portable, padded, 300, (70,), reference_mapping=mapping)


def test_the_grid_does_not_grow_with_the_adapters(backend, pages, launches):
    one = make_mapping(backend, pages, (4,), 8, (8,), [0, 0, 0])
    many = replace(one, loras=one.loras.repeat(500, 1))
    y = random(backend, 3, 8)
    x = random(backend, 3, 8)
    for mapping in one, many:
        backend.add_lora(y, x, Projection(FIRST_SITE, (8,)), mapping)
    assert launches[:2] == launches[2:]


def fill_context(qkv, layer, batch):
    """Write what `store_kv` would with no rotation. The interpreter would take minutes."""
    kv = batch.pool.kv
    num_elements = 2 * layer.num_kv_heads * BLOCK_SIZE * layer.head_dim
    own = kv.narrow(1, layer.place.offset // kv.element_size(), num_elements)
    blocks = own.unflatten(1, (-1, BLOCK_SIZE, layer.head_dim))
    table_starts = batch.block_table_starts[0, batch.token_seq_indices]
    pages = batch.block_tables[table_starts + batch.positions // BLOCK_SIZE]
    heads = qkv.view(len(qkv), -1, layer.head_dim)
    blocks[pages, :, batch.positions % BLOCK_SIZE] = heads[:, layer.num_heads :]


def second_layer_of_a_pool(dtype, num_heads, num_kv_heads, head_dim, window):
    layer_bytes = kv_bytes(num_kv_heads, head_dim, dtype)
    pages = Pages.full_of_nan(dtype, dtype, page_bytes=2 * layer_bytes, device=DEVICE)
    place = KVPlace(group=0, pages_per_block=1, page=0, offset=layer_bytes)
    return pages, AttentionLayer(num_heads, num_kv_heads, head_dim, 0.2, window, place)


WHOLE = ["plan_tasks", "attend_to_pages"]
SPLIT = [*WHOLE, "merge_splits"]
MIXED = ["plan_tasks", *WHOLE, "attend_to_pages"]


@pytest.mark.parametrize(
    ("num_heads", "num_kv_heads", "window", "chunks", "kernels"),
    [
        (4, 2, None, [range(699, 700), range(3, 4), range(127, 129)], SPLIT),
        (5, 1, 200, [range(520, 527), range(130, 131)], SPLIT),
        (20, 1, None, [range(90, 92)], WHOLE),
        (
            6,
            2,
            70,
            [range(9, 10), range(100, 190), range(5), range(6), range(43)],
            MIXED,
        ),
        (4, 1, None, [range(300, 301), range(9), range(600, 640)], [*MIXED, "merge_splits"]),
    ],
    ids=["split", "split-window-drafts", "wide-group", "prefill-beside-decode", "split-mixed"],
)
def test_attention(backend, portable, launches, num_heads, num_kv_heads, window, chunks, kernels):
    head_dim = 24
    width = (num_heads + 2 * num_kv_heads) * head_dim
    sizes = num_heads, num_kv_heads, head_dim, window
    pages, layer = second_layer_of_a_pool(backend.activation_dtype, *sizes)
    exact_pages, exact_layer = second_layer_of_a_pool(torch.float32, *sizes)
    block_tables = [pages.take(ceil_div(chunk.stop, BLOCK_SIZE)) for chunk in chunks]

    pasts = [range(chunk.start) for chunk in chunks]
    qkv = random(backend, sum(map(len, pasts)), width)
    fill_context(qkv, layer, pages.batch(pasts, block_tables))
    portable.store_kv(qkv.float(), None, exact_layer, exact_pages.batch(pasts, block_tables))
    if window:
        for table, chunk in zip(block_tables, chunks, strict=True):
            num_left_blocks = max(0, chunk.start - window + 1) // BLOCK_SIZE
            table[:num_left_blocks] = [pages.pool.spare_page] * num_left_blocks

    cos_sin = random_cos_sin(700, head_dim).to(DEVICE)
    qkv = random(backend, sum(map(len, chunks)), width)
    exact_qkv = float_copy(qkv)
    exact_batch = exact_pages.batch(chunks, block_tables)
    portable.store_kv(exact_qkv, cos_sin, exact_layer, exact_batch)
    expected = portable.attend(exact_qkv, exact_layer, exact_batch)

    batch = pages.batch(chunks, block_tables)
    backend.store_kv(qkv, cos_sin, layer, batch)
    assert_close(backend.attend(qkv, layer, batch), expected)
    assert kernel_names(launches) == ["rotate_and_store", *kernels]


@pytest.mark.parametrize(
    ("head_dim", "rotary_dim", "softcap"), [(96, 96, None), (256, 64, 2.0), (512, 512, None)]
)
def test_wide_heads_in_a_layer_and_in_one_that_shares_its_kv(
    backend, portable, launches, head_dim, rotary_dim, softcap
):
    chunks = [range(35), range(1)]
    cos_sin = random_cos_sin(40, rotary_dim).to(DEVICE)
    qkv = random(backend, 36, 4 * head_dim)
    later_q = random(backend, 36, 2 * head_dim)

    def attend_twice(backend):
        dtype = backend.activation_dtype
        pages, layer = second_layer_of_a_pool(dtype, 2, 1, head_dim, window=None)
        layer = layer._replace(scale=head_dim**-0.5, softcap=softcap)
        batch = pages.batch(chunks, [pages.take(3), pages.take(1)], rope_shifts=[5, 9])
        results = []
        for x, shares_kv in (qkv, False), (later_q, True):
            x = x.to(dtype, copy=True)
            backend.store_kv(x, cos_sin, layer._replace(shares_kv=shares_kv), batch)
            results.append(backend.attend(x, layer._replace(shares_kv=shares_kv), batch))
        return torch.cat(results)

    assert_close(attend_twice(backend), attend_twice(portable))


def check_delta_net(backend, portable, layer, steps, batch_of, exact_batch_of):
    """Run each step's chunks on both backends, and compare the results and what is stored."""
    for chunks in steps:
        batch, exact_batch = batch_of(chunks), exact_batch_of(chunks)
        qkv = random(backend, len(batch.positions), layer.conv_weight.shape[1])
        zba = random(backend, len(qkv), 8 + 2 * layer.num_value_heads)
        expected = portable.delta_net(qkv.float(), zba.float(), layer, exact_batch)
        assert_close(backend.delta_net(qkv, zba, layer, batch), expected)
        stored = zip(stored_state(layer, batch), stored_state(layer, exact_batch), strict=True)
        for actual, exact in stored:
            assert_close(actual, exact)


def test_a_delta_net_whose_heads_are_split_among_programs(backend, portable, launches):
    """The interpreter runs programs in turn, so one that read what another writes would fail."""
    value_dim = 128 if DEVICE.type == "cuda" else 24
    place = StatePlace(group=0, pages_per_block=2, first_cell=1, cells_per_page=2)
    layer = random_delta_net(1, 2, 128, value_dim, place, device=DEVICE)

    def batches_in_a_new_pool():
        pages = Pages.full_of_nan(page_bytes=2 * layer.cell_bytes, num_pages=4, device=DEVICE)
        block_tables = [2 * pages.take(2), 2 * pages.take(2)]
        return lambda chunks: pages.batch(chunks, block_tables)

    steps = [[range(9), range(1)], [range(9, 10), range(1, 3)]]
    check_delta_net(
        backend, portable, layer, steps, batches_in_a_new_pool(), batches_in_a_new_pool()
    )
    assert kernel_names(launches) == ["convolve_inputs", "scan_tokens"] * 2
    assert launches[1].grid[0] > 1


@pytest.mark.parametrize("num_rows", [3, 150])
@pytest.mark.slow
def test_grouped_linear(backend, portable, launches, num_rows):
    x = random(backend, num_rows, 300)
    weight = random(backend, 11, 140, 300) / 17
    segments = backend.group_rows(torch.randint(11, (num_rows,), device=DEVICE), 11)
    expected = portable.grouped_linear(x.float(), portable.pack([weight]), segments)
    assert_close(backend.grouped_linear(x, backend.pack([weight]), segments), expected)
    assert len(launches) == 1


@pytest.mark.parametrize("renormalise", [False, True])
def test_route_and_combine(backend, portable, launches, renormalise):
    logits = random(backend, 21, 60).round(decimals=1)  # Many are equal.
    expert_scales = random(backend, 60).float() if renormalise else None
    routing = backend.route(logits, 4, renormalise, expert_scales)
    expected = portable.route(logits, 4, renormalise, expert_scales)
    assert torch.equal(routing.expert_ids, expected.expert_ids)
    assert_close(routing.weights, expected.weights)

    x = random(backend, 21 * 4, 70)
    assert_close(backend.combine(x, routing.weights), portable.combine(x.float(), routing.weights))
    assert kernel_names(launches) == ["choose_experts", "sum_experts"]


def test_rows_wider_than_a_program(backend, portable, pages, launches):
    x = random(backend, 3, 2200)
    for activation in "swiglu", "geglu_tanh":
        assert_close(backend.activate(x, activation), portable.activate(x.float(), activation))
    for gates in random(backend, 3, 1), random(backend, 3, 2216):
        assert_close(backend.gate(x, gates, "silu"), portable.gate(x.float(), gates, "silu"))

    weight = random(backend, 19, 100).float()
    expected = portable.norm_heads(x.float(), weight, 1e-5)
    assert_close(backend.norm_heads(x, weight, 1e-5), expected)

    add = random(backend, 3, 2200)
    norm = NormWeights(random(backend, 2200).float(), None, 1e-5, subtracts_mean=False)
    expected = portable.norm((x + add).float(), norm)
    assert_close(backend.norm(x, norm, add), expected)

    widths = (1100, 1030, 70)
    mapping = make_mapping(backend, pages, (1,), 8, widths, [0, -1, 0])
    check_affine(backend, portable, mapping, widths)


@pytest.mark.parametrize("width", [1024, 1027], ids=["whole-programs", "a-part-more"])
def test_updates_in_place(backend, launches, width):
    x = random(backend, 2, width)
    other = random(backend, 2, width)
    expected = (x.float() + other) * 0.3
    backend.add(x, other)
    backend.scale(x, 0.3)
    assert_close(x, expected)

    logits = 40 * x.float()
    expected = 30 * torch.tanh(logits / 30)
    backend.softcap(logits, 30)
    assert_close(logits, expected)


def test_offsets_past_two_to_the_31_elements(backend, portable):
    dtype = backend.activation_dtype
    pages = Pages.past_two_to_the_31_words(dtype, dtype, DEVICE)
    with checked_interpreter():  # Not before now, or it would fill the whole pool.
        mapping = make_mapping(backend, pages, (16, 4), 128, (192,), [0, 1, 1])
        check_lora(backend, portable, mapping, 128, (192,))
        check_affine(backend, portable, mapping, (192,))

        layer = AttentionLayer(1, 1, 16, scale=0.25, window=None, place=KVPlace(0, 1, 0, 0))
        batch = pages.batch([range(1)], [pages.take(1)])
        qkv = random(backend, 1, 48)
        backend.store_kv(qkv, None, layer, batch)
        assert_close(backend.attend(qkv, layer, batch), qkv[:, 32:].float())

        delta_net = random_delta_net(1, 1, 16, 16, StatePlace(0, 1, 0, 1), device=DEVICE)
        block_table = 2 * pages.take(1)
        near_pages = Pages.full_of_nan(num_pages=1, device=DEVICE)
        check_delta_net(
            backend,
            portable,
            delta_net,
            steps=[[range(2)], [range(2, 3)]],
            batch_of=lambda chunks: pages.batch(chunks, [block_table]),
            exact_batch_of=lambda chunks: near_pages.batch(chunks, [[0, 0]]),
        )


def test_a_view_is_refused(backend):
    with pytest.raises(ValueError, match="contiguous"):
        backend.activate(random(backend, 4, 8)[:, :4], "swiglu")
