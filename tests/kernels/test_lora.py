"""The operations that read an adapter from the pool, against their formulas."""

import pytest
import torch

from lora_kernels import load_backend
from lora_kernels.metadata import Projection
from lora_kernels.packed_adapter import AdapterPacker
from lora_kernels.pool import TILE_COLUMNS, TILE_ROWS
from tests.kernels.harness import CPU, Pages, assert_close, every_weight_dtype, ints, random_weight


@every_weight_dtype
@pytest.mark.parametrize(
    "lora_indices",
    [[0, 0, 1], [0, 1, 0], [0, -1, 0], [3, 2, -1, 1, 0], [1] + [2] * 19, [0] * 4 + [-1] + [2] * 5],
    ids=["AAB", "ABA", "A-base-A", "distinct", "one-and-the-rest", "runs"],
)
def test_add_lora(backend, dtype, lora_indices):
    pages = Pages.full_of_nan(dtype)
    widths = (130, 21, 64)
    all_ranks = [(1, 5, 8), (48, 0, 3), (0, 65, 16), (0, 0, 256)][: max(lora_indices) + 1]
    loras = [pages.add_lora(ranks, 75, widths) for ranks in all_ranks]
    descriptors = [lora.descriptor for lora in loras]
    mapping = pages.mapping(backend, descriptors, lora_indices, max(map(max, all_ranks)))

    x = torch.randn(len(lora_indices), 75)
    y = torch.randn(len(lora_indices), sum(widths))
    expected = y.clone()
    for row, index in enumerate(lora_indices):
        if index >= 0:
            expected[row] += torch.cat(loras[index].updates) @ x[row]
    backend.add_lora(y, x, Projection(0, widths), mapping)
    assert_close(y, expected)


@every_weight_dtype
def test_add_lora_on_experts(backend, dtype):
    pages = Pages.full_of_nan(dtype)
    expert_ids = ints([[0, 2], [2, 1], [1, 0], [2, 0]])
    lora_indices = [0, 1, -1, 0]
    all_ranks = [(0, 4, 0, 0, 0, 9), (0, 2, 0, 3, 0, 0)]
    loras = [pages.add_lora(ranks, 20, [30] * 6) for ranks in all_ranks]
    of_tokens = pages.mapping(backend, [lora.descriptor for lora in loras], lora_indices, 9)
    of_rows = backend.map_to_experts(of_tokens, expert_ids, num_experts=3, sites_per_expert=2)

    x = torch.randn(8, 20)
    y = torch.zeros(8, 30)
    expected = y.clone()
    for row, expert in enumerate(expert_ids.flatten()):
        index = lora_indices[row // 2]
        if index >= 0:
            expected[row] = loras[index].updates[1 + 2 * expert] @ x[row]
    backend.add_lora(y, x, Projection(1, (30,)), of_rows)
    assert_close(y, expected)


@every_weight_dtype
@pytest.mark.parametrize("num_further_columns", [0, 21])
def test_affine(backend, dtype, num_further_columns):
    pages = Pages.full_of_nan(dtype)
    gain, bias = torch.randn(2, 150)
    packer = pages.packer()
    packer.add_affine(3, gain, bias)
    with_affine = pages.write(packer)
    without = pages.write(pages.packer())
    mapping = pages.mapping(backend, [with_affine, without], [0, -1, 1, 0])

    x, y = torch.randn(2, 4, 159 + num_further_columns)
    expected = y.clone()
    expected[[0, 3], 9:159] = gain * x[[0, 3], 9:159] + bias
    backend.affine(y, x, Projection(2, (9, 150)), mapping)
    assert_close(y, expected)


@every_weight_dtype
@pytest.mark.parametrize("num_rows", [1, 8])
def test_paged_linear_and_gather(backend, dtype, num_rows):
    pages = Pages.full_of_nan(dtype)
    weight = random_weight(dtype, 131, 83)
    packer = pages.packer()
    matrix = packer.add_matrix(weight)
    descriptor = pages.write(packer)

    x = torch.randn(num_rows, 83)
    assert_close(backend.paged_linear(x, pages.pool, descriptor, matrix), x @ weight.T)
    gathered = pages.pool.gather(descriptor, matrix, torch.tensor([[130], [8]]), torch.arange(83))
    assert torch.equal(gathered.float(), weight[[130, 8]])


@every_weight_dtype
def test_a_page_list_that_outgrows_the_first_page(backend, dtype):
    pages = Pages.full_of_nan(dtype, num_sites=2, page_bytes=0, num_pages=3200)
    layout = pages.pool.layout
    packer = AdapterPacker(layout, num_listed_pages=3200)
    # This filler puts what follows among the pages that the third page of the list names.
    num_filler_tiles = 2 * layout.page_words * layout.tiles_per_page
    packer.add_matrix(torch.zeros(TILE_ROWS, num_filler_tiles * TILE_COLUMNS))
    a = random_weight(dtype, 9, 70)
    b = random_weight(dtype, 130, 9)
    packer.add_factors(1, a, b, scale=2)
    gain, bias = torch.randn(2, 130)
    packer.add_affine(1, gain, bias)
    weight = random_weight(dtype, 21, 70)
    matrix = packer.add_matrix(weight)
    descriptor = pages.write(packer)

    x = torch.randn(3, 70)
    y = torch.zeros(3, 130)
    mapping = pages.mapping(backend, [descriptor, descriptor], [0, 1, 1], 9)
    backend.add_lora(y, x, Projection(1, (130,)), mapping)
    backend.affine(y, y, Projection(1, (130,)), mapping)
    assert_close(y, gain * (2 * x @ a.T @ b.T) + bias)
    assert_close(backend.paged_linear(x, pages.pool, descriptor, matrix), x @ weight.T)
    gathered = pages.pool.gather(descriptor, matrix, torch.tensor([[20]]), torch.arange(70))
    assert torch.equal(gathered.float(), weight[[20]])


def test_an_adapter_past_two_to_the_31_words():
    backend = load_backend("cpu", CPU, torch.float32)
    pages = Pages.past_two_to_the_31_words(torch.bfloat16, torch.float32)
    lora = pages.add_lora([16], 128, [192])
    x = torch.randn(1, 128)
    y = torch.zeros(1, 192)
    mapping = pages.mapping(backend, [lora.descriptor], [0], 16)
    backend.add_lora(y, x, Projection(0, (192,)), mapping)
    assert_close(y, x @ lora.updates[0].T)
