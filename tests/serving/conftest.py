import pytest

from lora_serve.text.tokenizer import Tokenizer
from tests.api.scripted import ScriptedService
from tests.text import vocabularies


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    return Tokenizer(vocabularies.save_byte_level(folder, vocabularies.HERMES))


@pytest.fixture
def service(tokenizer):
    return ScriptedService(tokenizer)
