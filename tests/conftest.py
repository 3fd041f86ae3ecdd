import os

import pytest

# Tests run side by side, so idle threads must not spin. OpenMP reads this when torch loads it.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import torch

torch.set_num_threads(1)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
# Object-store clients would otherwise ask the cloud metadata addresses for credentials.
os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}


def pytest_addoption(parser):
    parser.addoption(
        "--exhaustive", action="store_true", help="also run whole matrices and the slowest tests"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.path.parent.name == "cluster" and "model" in item.fixturenames:
            item.add_marker("slow")  # it starts a server
        if "real_model" in item.fixturenames:
            item.add_marker("slow")
    if not config.getoption("--exhaustive"):
        left_out = [item for item in items if item.get_closest_marker("exhaustive")]
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]
        config.hook.pytest_deselected(items=left_out)


@pytest.fixture(scope="session")
def real_model():
    """The folder of the example model, downloaded if it is missing."""
    from lora_serve.checkpoint.locate import ModelLocation

    return ModelLocation.find("HuggingFaceTB/SmolLM2-135M-Instruct").folder(weights=True)
