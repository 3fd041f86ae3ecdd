"""What holds for a backend as a whole."""

import inspect
from unittest.mock import patch

import pytest
import torch

from lora_kernels import load_backend
from lora_kernels.interface import Backend
from lora_kernels.triton.jit import Kernel
from lora_kernels.wrapper import BackendWrapper
from tests.kernels.harness import CPU, assert_close
from tests.kernels.layer import Layer

OPERATIONS = {
    name
    for name, _ in inspect.getmembers(Backend, inspect.isfunction)
    if not name.startswith("_") and name not in ("max_num_segments", "linear_with_lora")
}
NOT_IN_LAYERS = {
    "simplify",
    "first_outputs",
    "paged_linear",
    "argmax",
    "apply_penalties",
    "truncate",
    "draw",
}


class Watcher(BackendWrapper):
    """Notes which operations are called."""

    def __init__(self, inner):
        super().__init__(inner)
        self.operations = set()

    def call(self, operation, *arguments):
        self.operations.add(operation)
        return getattr(self.inner, operation)(*arguments)


def run_layer(backend):
    torch.manual_seed(0)
    layer = Layer(backend)
    x = layer.random(13, layer.sizes.hidden_size)
    return layer(x, *layer.step([range(9), range(1), range(3)], [1, 0, -1]))


@pytest.mark.parametrize("backend", ["cpu", "triton"], indirect=True)
def test_a_whole_layer_agrees_with_the_portable_backend(backend):
    assert_close(run_layer(backend), run_layer(load_backend("portable", CPU, torch.float32)))


@pytest.mark.parametrize("name", ["portable", "triton"])
def test_no_operation_waits_for_the_device(name):
    """Meta tensors have no values: reading one raises, and so does a shape that depends on one."""
    backend = load_backend(name, torch.device("meta"), torch.bfloat16)
    with patch.object(Kernel, "__getitem__"):
        y = run_layer(backend)
    assert y.is_meta
    assert y.dtype == torch.bfloat16


def test_a_wrapper_forwards_every_operation():
    assert set(vars(BackendWrapper)) >= OPERATIONS
    inner = load_backend("portable", CPU, torch.float32)
    watcher = Watcher(inner)
    assert torch.equal(run_layer(watcher), run_layer(inner))
    assert watcher.operations == OPERATIONS - NOT_IN_LAYERS
