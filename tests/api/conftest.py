import pytest

from lora_serve.text.tokenizer import Tokenizer
from tests import tiny
from tests.api.engine_service import EngineService
from tests.api.scripted import ScriptedService
from tests.api.serving import serving
from tests.text.vocabularies import save_byte_level


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    return Tokenizer(save_byte_level(tmp_path_factory.mktemp("tokenizer")))


@pytest.fixture(scope="module")
def _scripted(tokenizer):
    with serving(ScriptedService(tokenizer), tokenizer) as server:
        yield server


@pytest.fixture
def scripted(_scripted):
    _scripted.service.reset()
    return _scripted


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """A tiny model under "base", and its adapters."""
    root = tmp_path_factory.mktemp("tiny")
    model = tiny.make_model(root / "base", max_position_embeddings=1024)
    return {
        "base": model,
        "wide": tiny.make_adapter(root / "wide", model, 1, r=8),
        "narrow": tiny.make_adapter(
            root / "narrow", model, 2, r=2, target_modules=["q_proj", "v_proj"]
        ),
        "mlp": tiny.make_adapter(
            root / "mlp", model, 3, r=5, target_modules=["up_proj", "down_proj"]
        ),
        "medusa": tiny.make_medusa(root / "medusa", model),
        "chatty": tiny.VARIANTS["larger_vocabulary"](root / "chatty", model),
    }


@pytest.fixture(scope="session")
def real(folders):
    """The API in front of the real engine."""
    adapters = {name: folder for name, folder in folders.items() if name != "base"}
    with (
        EngineService(folders["base"], adapters) as service,
        serving(service, Tokenizer(folders["base"])) as server,
    ):
        yield server
