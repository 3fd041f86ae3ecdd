import shutil

import pytest

from lora_serve.checkpoint.locate import ModelLocation
from tests.api.registry_service import serving_registry
from tests.api.scripted import VOCAB_SIZE
from tests.tiny import make_adapter, make_model


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    model = make_model(tmp_path_factory.mktemp("model"), vocab_size=VOCAB_SIZE)
    return ModelLocation.find(str(model))


@pytest.fixture(scope="session")
def sources(base, tmp_path_factory):
    return [make_adapter(tmp_path_factory.mktemp("source"), base.source, seed) for seed in range(4)]


@pytest.fixture
def root(sources, tmp_path):
    """The --adapter-dir, with one adapter."""
    return shutil.copytree(sources[0], tmp_path / "adapters/folder").parent


@pytest.fixture
def server(tokenizer, base, root, tmp_path):
    with serving_registry(tokenizer, base, tmp_path / "state", adapter_dir=str(root)) as server:
        yield server


@pytest.fixture
def http(server):
    return server.http
