from contextlib import nullcontext

import pytest
import torch

from lora_kernels import load_backend
from tests.interpreter import checked_interpreter
from tests.kernels.harness import CPU


@pytest.fixture(params=["cpu", "portable", "triton"])
def backend(request):
    """Each backend in turn, on the CPU and with float32 activations."""
    torch.manual_seed(0)
    with checked_interpreter() if request.param == "triton" else nullcontext():
        yield load_backend(request.param, CPU, torch.float32)
