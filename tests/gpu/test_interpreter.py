"""The checks around the interpreter catch planted faults."""

import pytest
import torch
import triton
import triton.language as tl

from lora_kernels import load_backend
from lora_kernels.metadata import AttentionLayer, KVPlace
from lora_kernels.pool import Pool, PoolLayout
from tests.interpreter import DEVICE, OutOfBounds, checked_interpreter
from tests.kernels.harness import Pages

pytestmark = pytest.mark.skipif(DEVICE.type == "cuda", reason="nothing is interpreted")


@triton.jit
def copy(target, source, loaded, stored):
    places = tl.arange(0, 8)
    tl.store(target + places, tl.load(source + places, mask=places < loaded), mask=places < stored)


@pytest.mark.parametrize(("loaded", "stored", "verb"), [(6, 5, "load"), (5, 6, "store")])
def test_one_element_too_many(loaded, stored, verb):
    target, source = torch.zeros(8), torch.ones(8)
    with checked_interpreter():
        copy[1,](target[:5], source[:5], 5, 5)
        with pytest.raises(OutOfBounds, match=f"copy would {verb} outside"):
            copy[1,](target[:5], source[:5], loaded, stored)
    assert target.tolist() == [1] * 5 + [0] * 3


def attend_to_page(page):
    backend = load_backend("triton", DEVICE, torch.float32)
    pool = Pool(PoolLayout.smallest(1, torch.float32, torch.float32), 3, DEVICE)
    layer = AttentionLayer(1, 1, 16, scale=0.25, window=None, place=KVPlace(0, 1, 0, 0))
    return backend.attend(torch.ones(1, 48), layer, Pages(pool).batch([range(1)], [[page]]))


def test_a_page_beyond_the_pool():
    with checked_interpreter(), pytest.raises(OutOfBounds, match="attend_to_pages would load"):
        attend_to_page(4)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_free_page_within_the_pool():
    with checked_interpreter():
        assert attend_to_page(2).isnan().all()
