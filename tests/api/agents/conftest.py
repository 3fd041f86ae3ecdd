import pytest

from lora_serve.text.tokenizer import Tokenizer
from tests.api.agents.common import TEMPLATE, anthropic_client, openai_client
from tests.api.scripted import ScriptedService
from tests.api.serving import serving
from tests.text.vocabularies import save_byte_level


@pytest.fixture(scope="session")
def _server(tmp_path_factory):
    tokenizer = Tokenizer(save_byte_level(tmp_path_factory.mktemp("thinker"), TEMPLATE))
    with serving(ScriptedService(tokenizer), tokenizer, reasoning_parser="qwen3") as server:
        yield server


@pytest.fixture
def server(_server):
    """A scripted model that thinks and calls tools."""
    _server.service.reset()
    return _server


@pytest.fixture(scope="session")
def openai_sdk(_server):
    with openai_client(_server) as client:
        yield client


@pytest.fixture(scope="session")
def anthropic_sdk(_server):
    with anthropic_client(_server) as client:
        yield client
