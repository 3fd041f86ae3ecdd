import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders
from transformers import AutoTokenizer

from lora_serve.errors import ConfigError, RequestError
from lora_serve.text.detokenizer import Detokenizer
from lora_serve.text.tokenizer import Tokenizer
from tests.text.vocabularies import save_byte_level, save_sentencepiece, save_words

quick = settings(derandomize=True, max_examples=100, deadline=None, database=None)
fragments = st.sampled_from(
    [" ", "  ", "the", " the", "日本", "🙂", "é", "\n", "\ufffd", "<s>", "<added é>", "."]
)
texts = st.lists(fragments | st.text(max_size=3), max_size=12).map("".join)


def pieces_of(detokenizer, token_ids):
    return [*map(detokenizer.add, token_ids), detokenizer.flush()]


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


@quick
@given(text=texts, cut=st.integers(0, 12))
def test_reply_continues_the_prompt_wherever_it_is_cut(pair, text, cut):
    ours, theirs = pair
    token_ids = theirs.encode(text)
    prompt, reply = token_ids[:cut], token_ids[cut:]
    shown = "".join(map(Detokenizer(ours.vocabulary).add, prompt))
    added = "".join(pieces_of(Detokenizer(ours.vocabulary, prompt), reply))
    assert shown + added == theirs.decode(token_ids, skip_special_tokens=True)


@quick
@given(data=st.data())
def test_any_byte_level_ids_decode_as_in_transformers(pair, data):
    ours, theirs = pair
    if ours.token_id("<0x00>") is not None:
        pytest.skip(
            "in a broken run of fallback bytes, transformers also replaces the whole characters"
        )
    token_ids = data.draw(
        st.lists(st.integers(0, 330) | st.integers(0, len(theirs) + 5), max_size=20)
    )
    assert "".join(pieces_of(Detokenizer(ours.vocabulary), token_ids)) == theirs.decode(
        token_ids, skip_special_tokens=True
    )


@pytest.mark.parametrize("save", [save_byte_level, save_sentencepiece])
def test_every_byte_has_its_token(tmp_path, save):
    ours = Tokenizer(save(tmp_path))
    pieces = {ours.vocabulary.token_bytes(token_id) for token_id in range(400)}
    assert pieces >= {bytes([byte]) for byte in range(256)}


@pytest.mark.parametrize("decoder", [None, decoders.Metaspace(), decoders.WordPiece()], ids=repr)
def test_decoders_without_bytes_give_the_text_of_transformers(tmp_path, decoder):
    ours = Tokenizer(save_words(tmp_path, decoder))
    token_ids = [2, 1, 3, 4, 2, 5]
    expected = AutoTokenizer.from_pretrained(tmp_path).decode(token_ids)
    assert "".join(pieces_of(Detokenizer(ours.vocabulary), token_ids)) == expected


def test_a_character_comes_whole_and_an_unfinished_one_is_replaced(pair):
    ours, _ = pair
    token_ids = ours.encode("a𓀀")
    assert [piece for piece in pieces_of(Detokenizer(ours.vocabulary), token_ids) if piece] == [
        "a",
        "𓀀",
    ]
    assert "".join(pieces_of(Detokenizer(ours.vocabulary), token_ids[:-1])) == "a\ufffd"


def test_special_tokens_can_be_shown(pair):
    ours, theirs = pair
    assert (
        Detokenizer(ours.vocabulary, shown_special_ids=ours.vocabulary.special_ids).add(
            theirs.eos_token_id
        )
        == theirs.eos_token
    )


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
