"""The gated delta net against its formula and transformers, in a pool that starts full of NaN."""

import inspect
from itertools import pairwise

import pytest
import torch
from torch.nn import functional

from lora_kernels import load_backend
from lora_kernels.metadata import StatePlace
from lora_kernels.pool import ceil_div
from tests.kernels.harness import CPU, Pages, assert_close, random_delta_net

SEQ_LENS = (9, 5, 3)
STEPS = [
    [range(6), range(2), range(1)],
    [range(6, 8), range(2, 4), range(1, 2)],
    [range(8, 9), range(4, 5), range(2, 3)],
]
"""The positions that each step computes for each sequence."""
NUM_Z_COLUMNS = 3

backends_with_fixed_bits = pytest.mark.parametrize("backend", ["cpu", "triton"], indirect=True)
"""The portable backend is not one: torch rounds a tensor's last few elements in another way."""


def make_layer(
    num_key_heads=1,
    num_value_heads=2,
    key_dim=8,
    value_dim=12,
    conv_width=4,
    first_cell=0,
    cells_per_page=1,
):
    pages_per_block = ceil_div(first_cell + num_value_heads, cells_per_page)
    place = StatePlace(0, pages_per_block, first_cell, cells_per_page)
    return random_delta_net(num_key_heads, num_value_heads, key_dim, value_dim, place, conv_width)


def make_pages(layer):
    page_bytes = layer.cell_bytes * layer.place.cells_per_page
    return Pages.full_of_nan(page_bytes=page_bytes, num_pages=60)


def take_block_tables(pages, layer, num_seqs=3):
    """Give each sequence one block, which it both reads and writes."""
    return [2 * pages.take(layer.place.pages_per_block) for _ in range(num_seqs)]


def split_heads(channels, layer):
    """Cut [tokens, channels] into q, k and v, each [tokens, heads, dim]."""
    key_size = layer.num_key_heads * layer.key_dim
    q, k, v = channels.tensor_split([key_size, 2 * key_size], dim=1)
    key_shape = (layer.num_key_heads, layer.key_dim)
    value_shape = (layer.num_value_heads, layer.value_dim)
    return q.unflatten(1, key_shape), k.unflatten(1, key_shape), v.unflatten(1, value_shape)


def delta_net_by_formula(qkv, zba, layer):
    """Run one whole sequence in float64, with each token's update written as a matrix."""
    conv_width = len(layer.conv_weight)
    windows = functional.pad(qkv.double(), (0, 0, conv_width - 1, 0)).unfold(0, conv_width, 1)
    convolved = torch.einsum("tcw,wc->tc", windows, layer.conv_weight.double())
    q, k, v = split_heads(convolved * convolved.sigmoid(), layer)
    q = q / (q.square().sum(dim=-1, keepdim=True) + 1e-6).sqrt() / layer.key_dim**0.5
    k = k / (k.square().sum(dim=-1, keepdim=True) + 1e-6).sqrt()
    b, a = zba[:, NUM_Z_COLUMNS:].double().chunk(2, dim=1)
    beta = b.sigmoid()
    alpha = (1 + (a + layer.dt_bias).exp()) ** -layer.decay_rate.double()

    y = torch.empty_like(v)
    identity = torch.eye(layer.key_dim)
    for head in range(layer.num_value_heads):
        key_head = head * layer.num_key_heads // layer.num_value_heads
        state = torch.zeros(layer.key_dim, layer.value_dim, dtype=torch.float64)
        for t, key in enumerate(k[:, key_head]):
            erase = identity - beta[t, head] * key.outer(key)
            state = alpha[t, head] * erase @ state + beta[t, head] * key.outer(v[t, head])
            y[t, head] = q[t, key_head] @ state
    return y.flatten(1)


def delta_net_by_transformers(qkv, zba, layer):
    """Run one whole sequence as `Qwen3_5GatedDeltaNet` does in decode, in its plain torch."""
    from transformers.models.qwen3_5 import modeling_qwen3_5

    convolve = inspect.unwrap(modeling_qwen3_5.causal_conv1d_fn)
    recur = inspect.unwrap(modeling_qwen3_5.torch_recurrent_gated_delta_rule)
    convolved = convolve(qkv.T[None], layer.conv_weight.T, activation="silu")
    q, k, v = split_heads(convolved[0].T, layer)
    b, a = zba[None, :, NUM_Z_COLUMNS:].chunk(2, dim=-1)
    g = -layer.decay_rate * functional.softplus(a + layer.dt_bias)
    y, _ = recur(q[None], k[None], v[None], g, b.sigmoid(), use_qk_l2norm_in_kernel=True)
    return y[0].flatten(1)


class Sequences:
    """Random inputs of one layer for whole sequences."""

    def __init__(self, layer, seq_lens=SEQ_LENS, reference=delta_net_by_formula):
        self.layer = layer
        self.reference = reference
        zba_width = NUM_Z_COLUMNS + 2 * layer.num_value_heads
        self.qkv = [torch.randn(seq_len, layer.conv_weight.shape[1]) for seq_len in seq_lens]
        self.zba = [torch.randn(seq_len, zba_width) for seq_len in seq_lens]

    def run_step(self, backend, chunks, batch):
        qkv = join_chunks(self.qkv, chunks)
        y = backend.delta_net(qkv, join_chunks(self.zba, chunks), self.layer, batch)
        assert torch.equal(qkv, join_chunks(self.qkv, chunks))
        return y

    def check_step(self, backend, chunks, batch):
        inputs = zip(self.qkv, self.zba, strict=True)
        outputs = [self.reference(qkv, zba, self.layer) for qkv, zba in inputs]
        assert_close(self.run_step(backend, chunks, batch), join_chunks(outputs, chunks))

    def redraw(self, seq, start):
        """Give a sequence other tokens from the position `start` on."""
        self.qkv[seq][start:].normal_()
        self.zba[seq][start:].normal_()


def join_chunks(of_seqs, chunks):
    return torch.cat(
        [x[chunk.start : chunk.stop] for x, chunk in zip(of_seqs, chunks, strict=True)]
    )


def check_steps(backend, sequences):
    pages = make_pages(sequences.layer)
    block_tables = take_block_tables(pages, sequences.layer)
    for chunks in STEPS:
        sequences.check_step(backend, chunks, pages.batch(chunks, block_tables))
    assert (pages.pool.bytes[pages.free] == 0xFF).all()


@pytest.mark.parametrize(
    "sizes",
    [
        {"num_key_heads": 2, "num_value_heads": 2, "key_dim": 16, "value_dim": 32},
        {"num_key_heads": 2, "num_value_heads": 6, "key_dim": 19, "value_dim": 5},
        {"num_value_heads": 1, "key_dim": 128, "value_dim": 128},
        {"key_dim": 3, "value_dim": 37, "conv_width": 2},
        {"num_value_heads": 1, "conv_width": 5},
    ],
    ids=["plain", "more-value-heads", "published", "short-convolution", "long-convolution"],
)
def test_delta_net(backend, sizes):
    check_steps(backend, Sequences(make_layer(**sizes)))


def test_delta_net_agrees_with_transformers(backend):
    layer = make_layer(num_key_heads=2, num_value_heads=4)
    check_steps(backend, Sequences(layer, reference=delta_net_by_transformers))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_gates_that_saturate_and_inputs_of_zero(backend):
    sequences = Sequences(make_layer())
    sequences.zba[0] *= 100
    sequences.qkv[1] *= 1e-4  # Here the 1e-6 under the root matters.
    sequences.qkv[2] *= 0
    check_steps(backend, sequences)


def test_layers_of_several_groups_keep_to_their_cells(backend):
    layers = [
        random_delta_net(1, 2, 8, 12, StatePlace(0, 1, first_cell=0, cells_per_page=2)),
        random_delta_net(1, 2, 4, 20, StatePlace(1, 3, first_cell=0, cells_per_page=3)),
        random_delta_net(1, 2, 4, 20, StatePlace(1, 3, first_cell=2, cells_per_page=3)),
        random_delta_net(1, 1, 4, 20, StatePlace(1, 3, first_cell=4, cells_per_page=3)),
    ]
    pages = make_pages(layers[1])
    groups = [take_block_tables(pages, layer) for layer in layers[:2]]
    of_layers = [Sequences(layer) for layer in layers]
    for chunks in STEPS:
        batch = pages.batch(chunks, *groups)
        for sequences in of_layers:
            sequences.check_step(backend, chunks, batch)

    for table in groups[1]:
        assert (pages.pool.bytes[table[1], 2 * layers[1].cell_bytes :] == 0xFF).all()
        assert (pages.pool.bytes[table[2]] == 0xFF).all()


def test_drafts_get_results_but_leave_no_trace_in_the_state(backend):
    layer = make_layer()
    pages = make_pages(layer)
    block_tables = take_block_tables(pages, layer)
    sequences = Sequences(layer, seq_lens=(11, 11, 11))
    starts = [0, 0, 0]
    for query_lens, state_lens in [
        ([6, 3, 1], [4, 1, 1]),
        ([4, 5, 2], [1, 2, 2]),
        ([2, 1, 1], [2, 1, 1]),
    ]:
        chunks = [range(start, start + n) for start, n in zip(starts, query_lens, strict=True)]
        batch = pages.batch(chunks, block_tables, state_lens=state_lens)
        sequences.check_step(backend, chunks, batch)
        for seq, state_len in enumerate(state_lens):
            starts[seq] += state_len
            sequences.redraw(seq, starts[seq])


def test_sequences_go_on_from_one_saved_state_and_leave_it_as_it_was(backend):
    layer = make_layer(num_value_heads=3, cells_per_page=2)
    pages = make_pages(layer)
    unread, saved, *own_blocks = [pages.take(layer.place.pages_per_block) for _ in range(4)]
    sequences = Sequences(layer, seq_lens=(10, 10))
    sequences.qkv[1][:4] = sequences.qkv[0][:4]
    sequences.zba[1][:4] = sequences.zba[0][:4]
    prefix = Sequences(layer, seq_lens=[4])
    prefix.qkv, prefix.zba = sequences.qkv[:1], sequences.zba[:1]
    prefix.check_step(backend, [range(4)], pages.batch([range(4)], [unread + saved]))
    before = pages.pool.bytes[saved + unread]

    chunks = [range(4, 5), range(4, 9)]
    batch = pages.batch(chunks, [saved + own for own in own_blocks], state_lens=[1, 4])
    sequences.check_step(backend, chunks, batch)
    chunks = [range(5, 8), range(8, 10)]
    sequences.check_step(backend, chunks, pages.batch(chunks, [own + own for own in own_blocks]))
    assert torch.equal(pages.pool.bytes[saved + unread], before)


def test_a_new_sequence_ignores_the_state_that_its_pages_held(backend):
    layer = make_layer()
    pages = make_pages(layer)
    batch = pages.batch(STEPS[0], take_block_tables(pages, layer))
    for _ in range(2):
        Sequences(layer).check_step(backend, STEPS[0], batch)


def test_the_padding_of_a_graph_touches_only_the_spare_page(backend):
    """Padding is tokens at position 0 in the spare page, and then sequences with no tokens."""
    layer = make_layer()
    pages = make_pages(layer)
    spare_table = [pages.pool.spare_page] * 2 * layer.place.pages_per_block
    block_tables = take_block_tables(pages, layer) + [spare_table] * 4
    sequences = Sequences(layer, (*SEQ_LENS, 1, 1, 1, 1))
    inputs = zip(sequences.qkv, sequences.zba, strict=True)
    outputs = [delta_net_by_formula(qkv, zba, layer) for qkv, zba in inputs][: len(SEQ_LENS)]
    for chunks in STEPS:
        padded = [*chunks, range(1), range(1), range(0), range(0)]
        y = sequences.run_step(backend, padded, pages.batch(padded, block_tables))
        assert_close(y[:-2], join_chunks(outputs, chunks))
    assert (pages.pool.bytes[pages.free] == 0xFF).all()


@backends_with_fixed_bits
def test_chunking_changes_no_bit(backend):
    layer = make_layer(key_dim=19, value_dim=21)
    pages = make_pages(layer)
    sequences = Sequences(layer, seq_lens=[75])

    def run_in_chunks(*bounds):
        block_tables = take_block_tables(pages, layer, num_seqs=1)
        steps = [[range(*pair)] for pair in pairwise(bounds)]
        results = [sequences.run_step(backend, s, pages.batch(s, block_tables)) for s in steps]
        return torch.cat(results)

    whole = run_in_chunks(0, 75)
    assert_close(whole, delta_net_by_formula(*sequences.qkv, *sequences.zba, layer))
    assert torch.equal(run_in_chunks(0, 1, 3, 4, 40, 41, 75), whole)


@backends_with_fixed_bits
def test_a_draft_has_the_bits_of_a_token_that_is_kept(backend):
    layer = make_layer(num_value_heads=1)
    pages = make_pages(layer)
    block_tables = take_block_tables(pages, layer, num_seqs=1)
    sequences = Sequences(layer, seq_lens=[40])
    chunks = [range(40)]
    as_kept = sequences.run_step(backend, chunks, pages.batch(chunks, block_tables))
    batch = pages.batch(chunks, block_tables, state_lens=[3])
    assert torch.equal(sequences.run_step(backend, chunks, batch), as_kept)


def test_a_state_past_two_to_the_31_elements():
    backend = load_backend("cpu", CPU, torch.float32)
    pages = Pages.past_two_to_the_31_words(torch.bfloat16, torch.float32)
    layer = make_layer()
    block_tables = take_block_tables(pages, layer)
    sequences = Sequences(layer)
    for chunks in STEPS:
        sequences.check_step(backend, chunks, pages.batch(chunks, block_tables))
    assert pages.pool.floats[block_tables[0]].any()
