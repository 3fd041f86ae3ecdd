import pytest

from lora_serve.text.tokenizer import Tokenizer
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
