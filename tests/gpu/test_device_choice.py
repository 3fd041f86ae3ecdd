"""A GPU that torch cannot use is never swapped for the CPU by accident."""

import os

import pytest
import torch

from lora_serve import LLM
from lora_serve.config import EngineConfig
from lora_serve.errors import ConfigError
from lora_serve.worker.startup.settings import choose_device
from tests.tiny import make_model

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use this GPU")
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def set_nvidia_smi(tmp_path, monkeypatch):
    """The machine has an A10G with an old driver, until a test says otherwise."""

    def write(script):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    write("echo 'NVIDIA A10G, 570.133.20'; echo 'NVIDIA A10G, 570.133.20'")
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.version, "cuda", None)
    return write


@pytest.fixture
def cuda_build(monkeypatch):
    def too_old(*args):
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12080).")

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "current_device", too_old)
    monkeypatch.setattr(torch.cuda, "set_device", too_old)


def choose(backend, **options):
    return choose_device(EngineConfig(model="any", kernel_backend=backend), **options)


@pytest.mark.usefixtures("cuda_build")
@pytest.mark.parametrize("backend", ["auto", "triton", "portable"])
def test_an_old_driver_is_refused(model, backend):
    facts = (
        r"CUDA 13\.0.*NVIDIA A10G, driver 570\.133\.20.*too old.*driver 580.*--kernel-backend cpu"
    )
    with pytest.raises(ConfigError, match=facts) as caught:
        LLM(model, kernel_backend=backend)
    assert "TRITON_INTERPRET" not in str(caught.value)


@pytest.mark.usefixtures("cuda_build")
def test_the_cpu_can_be_asked_for(monkeypatch, caplog):
    assert choose("cpu") == CPU
    with monkeypatch.context() as patched:
        patched.setenv("TRITON_INTERPRET", "1")
        assert choose("triton") == CPU
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose("auto") == CPU
    assert not caplog.records


@pytest.mark.usefixtures("cuda_build")
def test_a_machine_without_a_gpu_gets_the_cpu_in_silence(set_nvidia_smi, caplog):
    set_nvidia_smi("echo 'No devices were found'; exit 6")
    assert choose("auto") == CPU
    assert not caplog.records


def test_the_cpu_build_of_torch_runs_on_the_cpu_and_says_so(caplog):
    assert choose("auto") == CPU
    assert "Running on the CPU" in caplog.text
    assert "built for the CPU" in caplog.text
    with pytest.raises(ConfigError, match="built for the CPU"):
        choose("triton")


def test_a_shard_does_not_sit_on_a_gpu_that_it_cannot_use(model, tmp_path, set_nvidia_smi):
    pytest.importorskip("ray")
    from lora_serve.cluster.setup import Setup
    from lora_serve.cluster.workers.worker_actor import build_worker
    from lora_serve.config import ServerConfig

    setup = Setup.of(ServerConfig(model=str(model), state_dir=str(tmp_path)))
    with pytest.raises(ConfigError, match=r"built for the CPU.*570\.133\.20.*--kernel-backend cpu"):
        build_worker(setup, 0, True, "")

    set_nvidia_smi("exit 9")  # A cluster may declare GPUs that it does not have.
    with pytest.raises(ConfigError, match="no NVIDIA driver"):
        choose("auto", reserved_gpu=0)
    assert choose("portable", reserved_gpu=0) == CPU
