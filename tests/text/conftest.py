import pytest
from transformers import AutoTokenizer

from lora_serve.text.tokenizer import Tokenizer
from tests.text.vocabularies import save_byte_level, save_sentencepiece


@pytest.fixture(scope="session", params=["byte-level", "sentencepiece", "real"])
def pair(request, tmp_path_factory):
    """Ours, and transformers' own from the same files."""
    if request.param == "real":
        folder = request.getfixturevalue("real_model")
    else:
        save = save_byte_level if request.param == "byte-level" else save_sentencepiece
        folder = save(tmp_path_factory.mktemp("tokenizer"))
    return Tokenizer(folder), AutoTokenizer.from_pretrained(folder)
