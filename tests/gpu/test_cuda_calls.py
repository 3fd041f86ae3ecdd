"""The calls that need a GPU, against mocks with torch's signatures. This shows only their order."""

from unittest.mock import MagicMock, create_autospec

import pytest
import torch

from lora_kernels import load_backend
from lora_serve.worker.cuda.device import Cuda

DEVICE = torch.device("cuda", 1)
USED = [
    "set_device",
    "default_stream",
    "current_stream",
    "stream",
    "graph",
    "graph_pool_handle",
    "synchronize",
    "Stream",
    "Event",
    "CUDAGraph",
    "mem_get_info",
    "empty_cache",
    "get_device_capability",
    "get_device_name",
]


@pytest.fixture
def calls(monkeypatch):
    calls = MagicMock()
    for name in USED:
        mock = create_autospec(getattr(torch.cuda, name))
        calls.attach_mock(mock, name)
        monkeypatch.setattr(torch.cuda, name, mock)
    monkeypatch.setattr("lora_serve.worker.cuda.device.StagingRing", calls.StagingRing)
    calls.stream.return_value = calls.side = MagicMock()
    return calls


def in_order(calls, *endings):
    names = iter(name for name, _, _ in calls.mock_calls)
    return all(any(name.endswith(ending) for name in names) for ending in endings)


def test_a_copy_waits_for_earlier_steps_and_then_for_itself(calls):
    cuda = Cuda(DEVICE)
    calls.mock_calls.clear()
    cuda.copy(calls.adapter, None, [3])
    assert in_order(
        calls, "set_device", "wait_stream", "__enter__", "adapter.write", "__exit__", "synchronize"
    )


def test_a_download_waits_for_its_own_event_and_only_when_asked(calls):
    wait = Cuda(DEVICE).download(calls.output)
    calls.output.to.assert_called_once_with("cpu", non_blocking=True)
    assert in_order(calls, "output.to", "record") and not in_order(calls, "synchronize")
    assert wait() is calls.output.to.return_value
    assert in_order(calls, "record", "Event().synchronize") and not calls.synchronize.called


def test_work_runs_once_before_it_is_recorded(calls):
    replay = Cuda(DEVICE).capture(calls.work)
    assert in_order(calls, "wait_stream", "work", "graph().__enter__", "work", "graph().__exit__")
    assert replay() is calls.work.return_value
    assert calls.work.call_count == 2 and in_order(calls, "graph().__exit__", "replay")


def test_a_tenth_of_the_memory_stays_free(calls):
    calls.mem_get_info.return_value = 700, 1000
    cuda = Cuda(DEVICE)
    assert cuda.spare_bytes() == 600
    cuda.release()
    assert in_order(calls, "mem_get_info", "empty_cache", "graph_pool_handle")


def test_an_old_gpu_is_refused_by_name(calls):
    calls.get_device_capability.return_value = (7, 5)
    calls.get_device_name.return_value = "Tesla T4"
    with pytest.raises(RuntimeError, match=r"Tesla T4 .* 8\.0"):
        load_backend("triton", DEVICE, torch.float16)
