"""Storing KV and attending to it, against the formula, in a pool that starts full of NaN."""

import pytest
import torch

from lora_kernels import load_backend
from lora_kernels.metadata import AttentionLayer, KVPlace
from lora_kernels.pool import BLOCK_SIZE, ceil_div
from tests.kernels.harness import CPU, Pages, assert_close, kv_bytes, random_cos_sin

SEQ_LENS = (50, 17, 4)
STEPS = [
    [range(21), range(15), range(1)],
    [range(21, 49), range(15, 16), range(1, 3)],
    [range(49, 50), range(16, 17), range(3, 4)],
]
"""The positions that each step computes for each sequence."""
WHOLE_PAGE = KVPlace(group=0, pages_per_block=1, page=0, offset=0)


def rotate(heads, cos_sin):
    """Turn the first features of each head, by a complex product."""
    rotary_dim = cos_sin.shape[1]
    turns = torch.complex(*cos_sin[: len(heads), None].double().chunk(2, dim=-1))
    turned = torch.complex(*heads[..., :rotary_dim].chunk(2, dim=-1)) * turns
    return torch.cat([turned.real, turned.imag, heads[..., rotary_dim:]], dim=-1)


def attention_by_formula(qkv, cos_sin, layer):
    """Attend over one whole sequence, in float64."""
    heads = qkv.double().view(len(qkv), -1, layer.head_dim)
    q, k, v = heads.split([layer.num_heads, layer.num_kv_heads, layer.num_kv_heads], dim=1)
    if cos_sin is not None:
        q, k = rotate(q, cos_sin), rotate(k, cos_sin)
    group_size = layer.num_heads // layer.num_kv_heads
    k = k.repeat_interleave(group_size, dim=1)
    v = v.repeat_interleave(group_size, dim=1)

    scores = torch.einsum("qhd,khd->hqk", q, k) * layer.scale
    if layer.softcap:
        scores = layer.softcap * (scores / layer.softcap).tanh()
    distance = torch.arange(len(qkv))[:, None] - torch.arange(len(qkv))
    scores[:, (distance < 0) | (distance >= (layer.window or len(qkv)))] = -torch.inf
    return torch.einsum("hqk,khd->qhd", scores.softmax(dim=-1), v).flatten(1)


class Sequences:
    """Random inputs of one layer for whole sequences, and what attention should make of them."""

    def __init__(self, layer, seq_lens=SEQ_LENS, rotary_dim=None):
        self.layer = layer
        self.cos_sin = random_cos_sin(max(seq_lens), rotary_dim or layer.head_dim)
        width = (layer.num_heads + 2 * layer.num_kv_heads) * layer.head_dim
        self.inputs = [torch.randn(seq_len, width) for seq_len in seq_lens]
        self.outputs = [attention_by_formula(qkv, self.cos_sin, layer) for qkv in self.inputs]

    def check_step(self, backend, chunks, batch):
        qkv = torch.cat([qkv[chunk] for qkv, chunk in zip(self.inputs, chunks, strict=True)])
        expected = torch.cat([y[chunk] for y, chunk in zip(self.outputs, chunks, strict=True)])
        backend.store_kv(qkv, self.cos_sin, self.layer, batch)
        assert_close(backend.attend(qkv, self.layer, batch), expected)


def take_block_tables(pages, seq_lens=SEQ_LENS, pages_per_block=1):
    return [pages.take(ceil_div(seq_len, BLOCK_SIZE) * pages_per_block) for seq_len in seq_lens]


def check_steps(backend, layer, rotary_dim=None):
    pages = Pages.full_of_nan(page_bytes=kv_bytes(layer.num_kv_heads, layer.head_dim), num_pages=9)
    block_tables = take_block_tables(pages)
    sequences = Sequences(layer, rotary_dim=rotary_dim)
    for chunks in STEPS:
        sequences.check_step(backend, chunks, pages.batch(chunks, block_tables))


@pytest.mark.parametrize(
    "layer",
    [
        AttentionLayer(2, 2, 12, scale=12**-0.5, window=None, place=WHOLE_PAGE),
        AttentionLayer(6, 2, 64, scale=64**-0.5, window=None, place=WHOLE_PAGE),
        AttentionLayer(7, 1, 40, scale=40**-0.5, window=19, place=WHOLE_PAGE),
        AttentionLayer(4, 2, 16, scale=1.0, window=None, place=WHOLE_PAGE),
        AttentionLayer(4, 2, 16, scale=0.7, window=19, place=WHOLE_PAGE, softcap=2.5),
    ],
    ids=["multi-head", "grouped", "window", "unscaled", "capped"],
)
def test_attention(backend, layer):
    check_steps(backend, layer)


@pytest.mark.parametrize(
    ("num_heads", "head_dim", "rotary_dim"),
    [(2, 8, 2), (3, 40, 38), (1, 96, 72), (4, 256, 64), (2, 512, 512)],
)
def test_head_sizes_and_partial_rope(backend, num_heads, head_dim, rotary_dim):
    layer = AttentionLayer(num_heads, 1, head_dim, head_dim**-0.5, None, WHOLE_PAGE)
    check_steps(backend, layer, rotary_dim)


def test_rope_positions_choose_the_angles_and_nothing_else(backend):
    layer = AttentionLayer(2, 1, 16, scale=0.25, window=19, place=WHOLE_PAGE)
    pages = Pages.full_of_nan()
    block_tables = take_block_tables(pages)
    sequences = Sequences(layer)
    second_table = random_cos_sin(max(SEQ_LENS), layer.head_dim)
    sequences.cos_sin = torch.cat([sequences.cos_sin, second_table])
    sequences.outputs[0] = attention_by_formula(sequences.inputs[0], second_table, layer)
    for chunks in STEPS:
        batch = pages.batch(chunks, block_tables, rope_shifts=[max(SEQ_LENS), 0, 0])
        sequences.check_step(backend, chunks, batch)


@pytest.mark.parametrize("has_rope", [True, False], ids=["rope", "no-rope"])
def test_a_layer_that_shares_kv_brings_only_queries_and_stores_nothing(backend, has_rope):
    owner = AttentionLayer(4, 2, 24, scale=0.2, window=19, place=WHOLE_PAGE)
    q_width = owner.num_heads * owner.head_dim
    of_owner = Sequences(owner, rotary_dim=10)
    of_sharer = Sequences(owner._replace(shares_kv=True))
    cos_sin = of_owner.cos_sin if has_rope else None
    of_owner.cos_sin = of_sharer.cos_sin = cos_sin
    for seq, qkv in enumerate(of_owner.inputs):
        q = torch.randn(len(qkv), q_width)
        with_owners_kv = torch.cat([q, qkv[:, q_width:]], dim=1)
        of_owner.outputs[seq] = attention_by_formula(qkv, cos_sin, owner)
        of_sharer.inputs[seq] = q
        of_sharer.outputs[seq] = attention_by_formula(with_owners_kv, cos_sin, owner)

    pages = Pages.full_of_nan(num_pages=9)
    block_tables = take_block_tables(pages)
    for chunks in STEPS:
        batch = pages.batch(chunks, block_tables)
        of_owner.check_step(backend, chunks, batch)
        before = pages.pool.bytes.clone()
        of_sharer.check_step(backend, chunks, batch)
        assert torch.equal(pages.pool.bytes, before)


def test_layers_of_several_groups_and_sizes_keep_to_their_places(backend):
    small = kv_bytes(num_kv_heads=1, head_dim=10)
    large = kv_bytes(num_kv_heads=2, head_dim=24)
    layers = [
        AttentionLayer(2, 1, 10, 0.3, None, KVPlace(0, pages_per_block=1, page=0, offset=0)),
        AttentionLayer(2, 2, 24, 0.2, None, KVPlace(0, pages_per_block=1, page=0, offset=small)),
        AttentionLayer(2, 2, 24, 0.2, 19, KVPlace(1, pages_per_block=3, page=0, offset=0)),
        AttentionLayer(2, 2, 24, 0.2, 19, KVPlace(1, pages_per_block=3, page=2, offset=0)),
        AttentionLayer(2, 1, 10, 0.3, 19, KVPlace(1, pages_per_block=3, page=2, offset=large)),
    ]
    pages = Pages.full_of_nan(page_bytes=small + large)
    groups = take_block_tables(pages), take_block_tables(pages, pages_per_block=3)
    of_layers = [Sequences(layer) for layer in layers]
    for chunks in STEPS:
        batch = pages.batch(chunks, *groups)
        for sequences in of_layers:
            sequences.check_step(backend, chunks, batch)

    unnamed_by_any_place = [page for table in groups[1] for page in table[1::3]]
    assert pages.pool.kv[unnamed_by_any_place + pages.free].isnan().all()


@pytest.mark.parametrize("window", [1, 16, 17, 23])
def test_the_blocks_that_a_window_has_left_may_hold_nan(backend, window):
    place = KVPlace(group=0, pages_per_block=2, page=1, offset=0)
    layer = AttentionLayer(3, 1, 16, scale=0.25, window=window, place=place)
    seq_lens = (90, 50, 5)
    pages = Pages.full_of_nan()
    block_tables = take_block_tables(pages, seq_lens, place.pages_per_block)
    sequences = Sequences(layer, seq_lens)
    for chunks in [
        [range(47), range(31), range(1)],
        [range(47, 48), range(31, 32), range(1, 2)],
        [range(48, 86), range(32, 49), range(2, 3)],
        [range(86, 90), range(49, 50), range(3, 5)],
    ]:
        for table, chunk in zip(block_tables, chunks, strict=True):
            num_left_blocks = max(0, chunk.start - window + 1) // BLOCK_SIZE
            num_left_pages = num_left_blocks * place.pages_per_block
            table[:num_left_pages] = [pages.pool.spare_page] * num_left_pages
        sequences.check_step(backend, chunks, pages.batch(chunks, block_tables))
    assert pages.pool.spare_page in block_tables[0]


def test_kv_past_two_to_the_31_elements():
    backend = load_backend("cpu", CPU, torch.float32)
    pages = Pages.past_two_to_the_31_words(torch.bfloat16, torch.float32)
    layer = AttentionLayer(1, 1, 16, scale=0.25, window=None, place=WHOLE_PAGE)
    batch = pages.batch([range(1)], [pages.take(1)])
    qkv = torch.randn(1, 48)
    backend.store_kv(qkv, None, layer, batch)
    assert_close(backend.attend(qkv, layer, batch), qkv[:, 32:])
