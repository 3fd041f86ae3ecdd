"""A tokenizer's ids, its tokens' bytes, and its failures."""

import pytest
from hypothesis import given
from transformers import AutoTokenizer

from lora_serve.errors import ConfigError, RequestError
from lora_serve.text.tokenizer import Tokenizer
from tests.text.strategies import quick, texts
from tests.text.vocabularies import save_byte_level, save_sentencepiece


@quick
@given(text=texts)
def test_ids_are_those_of_transformers(pair, text):
    ours, theirs = pair
    messages = [{"role": "user", "content": text}]
    assert ours.encode(text) == theirs.encode(text)
    assert (
        ours.encode_chat(messages)
        == theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    )


@pytest.mark.parametrize("save", [save_byte_level, save_sentencepiece])
def test_every_byte_has_its_token(tmp_path, save):
    ours = Tokenizer(save(tmp_path))
    pieces = {ours.vocabulary.token_bytes(token_id) for token_id in range(400)}
    assert pieces >= {bytes([byte]) for byte in range(256)}


def test_saved_truncation_and_padding_are_dropped(tmp_path):
    trained = AutoTokenizer.from_pretrained(save_byte_level(tmp_path))
    trained.backend_tokenizer.enable_truncation(2)
    trained.backend_tokenizer.enable_padding(length=99)
    trained.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    ours = Tokenizer(tmp_path)
    assert ours.decode(ours.encode("the quick brown fox")) == "the quick brown fox"


def test_failures_name_their_cause(tmp_path):
    with pytest.raises(ConfigError, match="tokenizer"):
        Tokenizer(tmp_path)
    plain = Tokenizer(save_byte_level(tmp_path / "plain", chat_template=None))
    with pytest.raises(RequestError, match="no chat template"):
        plain.encode_chat([{"role": "user", "content": "hi"}])
    with pytest.raises(RequestError, match="Unicode"):
        plain.encode("\ud800")
    strict = Tokenizer(
        save_byte_level(tmp_path / "strict", "{{ raise_exception('roles must alternate') }}")
    )
    with pytest.raises(RequestError, match="roles must alternate"):
        strict.encode_chat([{"role": "user", "content": "hi"}])
