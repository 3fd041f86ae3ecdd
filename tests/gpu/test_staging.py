"""Adapters reach the pool through a fixed amount of pinned memory, however far the GPU lags."""

from collections import deque

import pytest
import torch
from torch.overrides import TorchFunctionMode

from lora_kernels.packed_adapter import AdapterPacker
from lora_kernels.pool import Pool, PoolLayout
from lora_serve.worker.cuda import staging


class LaggingDevice(TorchFunctionMode):
    """Puts off each non-blocking copy until something waits for it, and counts pinned bytes."""

    def __init__(self):
        super().__init__()
        self.queue = deque()
        self.pinned_bytes = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if kwargs.pop("non_blocking", False):
            self.queue.append(lambda: function(*args))
            return args[0]
        is_pinned = kwargs.pop("pin_memory", False)
        result = function(*args, **kwargs)
        if is_pinned:
            self.pinned_bytes += result.nbytes
        return result

    def run_until(self, is_done):
        while not is_done():
            self.queue.popleft()()


class Event:
    def __init__(self, device):
        self._device = device
        self._has_passed = True

    def record(self):
        self._has_passed = False
        self._device.queue.append(lambda: setattr(self, "_has_passed", True))

    def synchronize(self):
        self._device.run_until(lambda: self._has_passed)


@pytest.mark.parametrize("buffer_bytes", [5000, 2**16], ids=["under-a-page", "over-a-page"])
def test_an_image_arrives_whole(monkeypatch, buffer_bytes):
    device = LaggingDevice()
    monkeypatch.setattr(torch.cuda, "Event", lambda: Event(device))
    monkeypatch.setattr(staging, "BUFFER_BYTES", buffer_bytes)
    layout = PoolLayout(2, 16384, torch.float32, torch.float32)
    expected, actual = (Pool(layout, 50, torch.device("cpu")) for _ in range(2))

    with device:
        ring = staging.StagingRing()
        builder = AdapterPacker(layout)
        builder.add_factors(1, torch.randn(64, 700), torch.randn(900, 64), scale=2)
        image = builder.build()
        pages = list(range(49, 0, -1))
        image.write(actual, pages, ring.copy)
    assert device.queue, "the last copies are still under way"
    device.run_until(lambda: not device.queue)

    image.write(expected, pages)
    assert torch.equal(actual.bytes, expected.bytes)
    assert device.pinned_bytes == staging.NUM_BUFFERS * buffer_bytes < len(image.bytes)
