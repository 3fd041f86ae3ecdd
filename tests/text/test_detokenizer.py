"""Text that is made a token at a time equals transformers' text of all the tokens."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders
from transformers import AutoTokenizer

from lora_serve.text.detokenizer import Detokenizer
from lora_serve.text.tokenizer import Tokenizer
from tests.text.strategies import quick, texts
from tests.text.vocabularies import save_words


def pieces_of(detokenizer, token_ids):
    return [*map(detokenizer.add, token_ids), detokenizer.flush()]


@quick
@given(text=texts, cut=st.integers(0, 12))
def test_reply_continues_the_prompt_wherever_it_is_cut(pair, text, cut):
    ours, theirs = pair
    token_ids = theirs.encode(text)
    prompt = token_ids[:cut]
    reply = token_ids[cut:]
    shown = "".join(map(Detokenizer(ours.vocabulary).add, prompt))
    added = "".join(pieces_of(Detokenizer(ours.vocabulary, prompt), reply))
    assert shown + added == theirs.decode(token_ids, skip_special_tokens=True)


@quick
@given(data=st.data())
def test_any_byte_level_ids_decode_as_in_transformers(pair, data):
    ours, theirs = pair
    if ours.vocabulary.token_id("<0x00>") is not None:
        pytest.skip(
            "in a broken run of fallback bytes, transformers also replaces the whole characters"
        )
    token_ids = data.draw(
        st.lists(st.integers(0, 330) | st.integers(0, len(theirs) + 5), max_size=20)
    )
    assert "".join(pieces_of(Detokenizer(ours.vocabulary), token_ids)) == theirs.decode(
        token_ids, skip_special_tokens=True
    )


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
