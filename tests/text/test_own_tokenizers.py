"""An adapter's tokenizer, which is loaded and run in a sandbox."""

import asyncio

import pytest
from transformers import AutoTokenizer

from lora_serve.errors import AdapterError, RequestError
from lora_serve.text import sandboxed
from lora_serve.text.detokenizer import Detokenizer
from lora_serve.text.tokenizer import Tokenizer
from tests.text import vocabularies

TEXT = " the naïve 日本語 🙂</s> stop<tool_call>"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return Tokenizer(vocabularies.save_byte_level(tmp_path_factory.mktemp("base")))


@pytest.mark.parametrize(
    "save",
    [
        vocabularies.save_sentencepiece,
        lambda folder: vocabularies.save_byte_level(folder, "x", ["<tool_call>"]),
    ],
    ids=["sentencepiece", "added-token"],
)
def test_it_behaves_as_it_does_in_this_process(base, tmp_path, save):
    own = base.of_adapter(save(tmp_path))
    trusted = Tokenizer(tmp_path)
    token_ids = own.encode(TEXT)
    assert token_ids == AutoTokenizer.from_pretrained(tmp_path).encode(TEXT)
    assert own.decode(token_ids) == trusted.decode(token_ids)
    for token_id in range(400):
        assert own.vocabulary.token_bytes(token_id) == trusted.vocabulary.token_bytes(token_id)
        assert Detokenizer(own.vocabulary).add(token_id) == Detokenizer(trusted.vocabulary).add(
            token_id
        )
    assert own.vocabulary.token_id("<tool_call>") == trusted.vocabulary.token_id("<tool_call>")
    assert own.vocabulary.special_ids == trusted.vocabulary.special_ids
    assert own.named_tokens == trusted.named_tokens
    assert own.chat_template() == trusted.chat_template()
    assert own.vocabulary.max_token_length == trusted.vocabulary.max_token_length


def test_one_that_changes_only_the_template_needs_no_process(base, tmp_path, monkeypatch):
    own = base.of_adapter(vocabularies.save_byte_level(tmp_path, "{{ messages[0].content }}!"))
    monkeypatch.delattr(sandboxed, "encode")
    assert own.encode_chat([{"role": "user", "content": "the"}]) == base.encode("the!")
    assert base.chat_template() == vocabularies.CHATML


@pytest.mark.slow
def test_a_normaliser_that_expands_or_backtracks_fails_its_own_request(base, tmp_path):
    rules = {
        "expands": vocabularies.replacing("z", "z" * 10_000, times=3),
        "backtracks": vocabularies.replacing("(z+)+$", ""),
    }
    for name, normalizer in rules.items():
        own = base.of_adapter(vocabularies.save_changed(tmp_path / name, normalizer=normalizer))
        with pytest.raises(RequestError, match=r"memory|CPU time|tokenizer failed"):
            own.encode("z" * 60 + "!")
        assert own.encode("the fox") == base.encode("the fox")


@pytest.mark.slow
def test_a_normaliser_that_expands_an_added_token_is_refused_at_the_load(base, tmp_path):
    vocabularies.save_changed(
        tmp_path, normalizer=vocabularies.replacing("é", "é" * 100_000, times=2)
    )
    with pytest.raises(AdapterError, match="memory"):
        base.of_adapter(tmp_path)


def test_a_decoder_that_expands_is_refused(base, tmp_path):
    decoder = {"type": "Replace", "pattern": {"String": "z"}, "content": "z" * 20_000}
    with pytest.raises(AdapterError, match="over 16384 bytes"):
        base.of_adapter(vocabularies.save_changed(tmp_path, decoder=decoder))


def test_a_long_text_gives_the_same_ids_in_the_sandbox(tmp_path):
    tokenizer = Tokenizer(vocabularies.save_byte_level(tmp_path))
    text = "the lazy dog. " * 40_000
    token_ids = asyncio.run(tokenizer.encode_async(text, "prompt", add_special_tokens=True))
    assert list(token_ids) == AutoTokenizer.from_pretrained(tmp_path).encode(text)


def test_mistrals_own_format_is_not_asked_for(tmp_path, monkeypatch):
    """With mistral-common installed, a tekken.json would give a class with no backend."""
    (vocabularies.save_byte_level(tmp_path) / "tekken.json").write_text("{}")
    calls = []
    load = AutoTokenizer.from_pretrained
    monkeypatch.setattr(
        AutoTokenizer, "from_pretrained", lambda *a, **k: calls.append(k) or load(*a, **k)
    )
    assert Tokenizer(tmp_path).encode("the")
    assert calls[0]["mistral_format"] is False
