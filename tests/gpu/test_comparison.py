"""The self-check's comparison passes the kernels, and names each fault that is planted in one."""

from dataclasses import replace

import pytest
import torch

from lora_kernels import load_backend
from lora_kernels.metadata import AttentionLayer, KVPlace, StatePlace
from lora_kernels.pool import Pool
from lora_kernels.portable.delta_net import stored_state
from lora_kernels.triton import TritonBackend
from lora_serve.worker.cuda.comparison import ComparingBackend
from tests.interpreter import DEVICE
from tests.kernels.harness import Pages, random_cos_sin, random_delta_net
from tests.kernels.quantized_weights import random_quantized

pytestmark = pytest.mark.usefixtures("launches")

NUM_PAGES = 4
ATTENTION = AttentionLayer(1, 1, 16, 1.0, None, KVPlace(0, 1, 0, 0), softcap=1.0)


@pytest.fixture
def pages():
    torch.manual_seed(0)
    return Pages.full_of_nan(kv_dtype=torch.float16, num_pages=NUM_PAGES, device=DEVICE)


@pytest.fixture
def comparing(pages):
    triton = load_backend("triton", DEVICE, torch.float16)
    return ComparingBackend(triton, Pool(pages.pool.layout, NUM_PAGES, DEVICE), max_rank=0)


def random(*shape):
    return torch.randn(shape).to(DEVICE, torch.float16)


def plant(monkeypatch, operation, fault):
    """Have an operation run with the arguments that `fault` makes of its own."""
    run = getattr(TritonBackend, operation)
    monkeypatch.setattr(
        TritonBackend, operation, lambda self, *arguments: run(self, *fault(*arguments))
    )


def run_stateless_operations(backend, pages):
    x = random(3, 16)
    backend.activate(x, "geglu_tanh")
    backend.gate(x, random(3, 1), "sigmoid")
    backend.scale(x, 0.5)
    backend.add(x, random(3, 16))
    backend.softcap(x.float(), 1.0)
    backend.route(x, 2, True, random(16).float())

    batch = pages.batch([range(3)], [[0]], rope_shifts=[2])
    cos_sin = random_cos_sin(5, 8).to(DEVICE)
    backend.store_kv(random(3, 48), cos_sin, ATTENTION, batch)
    sharing = ATTENTION._replace(shares_kv=True)
    backend.store_kv(x, cos_sin, sharing, batch)
    backend.attend(x, sharing, batch)


def without_rope_shifts(qkv, cos_sin, layer, batch):
    return qkv, cos_sin, layer, replace(batch, rope_positions=batch.positions)


FAULTS = {
    "activate": lambda x, activation: (x, "swiglu"),
    "gate": lambda x, gates, function: (x, gates, "silu"),
    "scale": lambda x, factor: (x, factor * 1.1),
    "add": lambda x, other: (x, other.roll(1, 0)),
    "softcap": lambda x, cap: (x, 2 * cap),
    "route": lambda logits, top_k, renormalise, scales: (logits, top_k, renormalise),
    "store_kv": without_rope_shifts,
    "attend": lambda qkv, layer, batch: (qkv, layer._replace(softcap=None), batch),
}


def test_right_kernels_pass(comparing, pages):
    run_stateless_operations(comparing, pages)
    assert not comparing.differences


@pytest.mark.parametrize("operation", FAULTS)
def test_a_fault_is_laid_at_its_operation(comparing, pages, monkeypatch, operation):
    plant(monkeypatch, operation, FAULTS[operation])
    run_stateless_operations(comparing, pages)
    assert next(iter(comparing.differences)) == operation


def run_quantized_products(backend, monkeypatch):
    monkeypatch.setattr("lora_serve.worker.cuda.comparison._WEIGHTS_AT_ONCE", 640)
    parts = [random_quantized("table", (24, 64), 32)[0], random(5, 64) / 8]
    backend.linear(random(70, 64), backend.inner.pack(parts, random(29)))
    stack, _ = random_quantized("int8", (2, 8, 64), 32)
    segments = backend.group_rows(torch.tensor([1, 0, 1], device=DEVICE), 2)
    backend.grouped_linear(random(3, 64), backend.inner.pack([stack]), segments)


def test_quantized_products_are_compared_with_each_of_their_kernels(comparing, monkeypatch):
    run_quantized_products(comparing, monkeypatch)
    assert not comparing.differences

    plant(monkeypatch, "linear", lambda x, linear: (x.flip(0) if len(x) == 32 else x, linear))
    plant(monkeypatch, "grouped_linear", lambda x, linear, experts: (x, linear, None))
    comparing = ComparingBackend(comparing.inner, None, max_rank=0)
    run_quantized_products(comparing, monkeypatch)
    assert comparing.differences["linear"].endswith("of [32, 29]")
    assert comparing.differences["grouped_linear"].startswith("grouped_linear failed (Attribute")


class DeltaNetSteps:
    """A prefill that ends in a draft, and a decode step that is padded as for a graph."""

    def __init__(self):
        self.layer = random_delta_net(1, 1, 8, 8, StatePlace(0, 1, 0, 1), device=DEVICE)
        self._qkv = random(4, 24)
        self._zba = random(4, 2)

    def prefill(self, backend, pages, page):
        batch = pages.batch([range(4)], [[page, page]], state_lens=[3])
        backend.delta_net(self._qkv, self._zba, self.layer, batch)

    def decode(self, backend, pages, page):
        """Return what the one real sequence has stored."""
        spare_table = [pages.pool.spare_page] * 2
        chunks = [range(3, 4), range(1), range(1), range(0)]
        batch = pages.batch(chunks, [[page, page], *[spare_table] * 3])
        backend.delta_net(self._qkv[1:], self._zba[1:], self.layer, batch)
        return [part[0] for part in stored_state(self.layer, batch)]


def test_comparing_advances_a_state_once(comparing, pages):
    steps = DeltaNetSteps()
    steps.prefill(comparing, pages, page=0)
    steps.prefill(comparing.inner, pages, page=1)
    compared = steps.decode(comparing, pages, page=0)
    alone = steps.decode(comparing.inner, pages, page=1)
    assert all(map(torch.equal, compared, alone))
    assert not comparing.differences


def with_faster_decay(qkv, zba, layer, batch):
    return qkv, zba, layer._replace(decay_rate=layer.decay_rate + 1), batch


def with_drafts_kept(qkv, zba, layer, batch):
    return qkv, zba, layer, replace(batch, state_lens=batch.query_start_loc.diff())


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (with_faster_decay, {"delta_net", "delta_net's state"}),
        (with_drafts_kept, {"delta_net's state", "delta_net's convolution state"}),
    ],
)
def test_a_fault_in_a_delta_net_shows_in_that_very_step(
    comparing, pages, monkeypatch, fault, expected
):
    plant(monkeypatch, "delta_net", fault)
    DeltaNetSteps().prefill(comparing, pages, page=0)
    assert set(comparing.differences) == expected
