"""Every way in which a reply ends, and what its text then holds."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lora_serve import SamplingParams
from lora_serve.engine.admission import ModelLimits, admit
from lora_serve.engine.request import Output, Token
from lora_serve.text.output_processor import Finish, OutputProcessor, TextOptions
from lora_serve.text.tokenizer import Tokenizer
from tests.text.vocabularies import save_byte_level


def new_processor(tokenizer, stop=(), ignore_eos=False, stop_token_ids=(), min_tokens=0, **options):
    """For a prompt of special tokens alone, so that the reply opens the text."""
    end_token_id = tokenizer.vocabulary.token_id(tokenizer.named_tokens["eos_token"])
    limits = ModelLimits(100, 10**6, frozenset([end_token_id]))
    params = SamplingParams(
        max_tokens=99,
        min_tokens=min_tokens,
        stop=stop,
        stop_token_ids=stop_token_ids,
        ignore_eos=ignore_eos,
    )
    request = admit([end_token_id], params, None, limits)
    return OutputProcessor(tokenizer.vocabulary, request, TextOptions(**options))


def output_of(token_ids, finish_reason=None):
    return Output("id", tuple(map(Token, token_ids)), finish_reason)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(
    text=st.text("the 日", max_size=20),
    stop=st.lists(st.text("the 日", min_size=1, max_size=4), max_size=3),
    per_output=st.integers(1, 4),
)
def test_stop_strings_agree_with_a_search_of_every_prefix(pair, text, stop, per_output):
    ours, _ = pair
    token_ids = ours.encode(text, add_special_tokens=False)
    whole = ours.decode(token_ids)
    hits = [
        (end, end - len(stop_string), stop_string)
        for end in range(len(whole) + 1)
        for stop_string in stop
        if whole[:end].endswith(stop_string)
    ]
    starts = range(0, len(token_ids), per_output)
    outputs = [output_of(token_ids[start : start + per_output]) for start in starts]

    processor = new_processor(ours, stop)
    shown = ""
    for output in [*outputs, output_of([], "length")]:
        delta = processor.process(output)
        shown += delta.text
        if delta.finish:
            break
    if hits:
        _, start, stop_string = min(hits)
        assert (shown, delta.finish) == (whole[:start], Finish("stop", stop_string=stop_string))
    else:
        assert (shown, delta.finish) == (whole, Finish("length"))


def test_only_what_may_begin_a_stop_string_is_held_back(pair):
    ours, _ = pair
    processor = new_processor(ours, ["stop here"])
    delta = processor.process(output_of(ours.encode("a stop then stop h")))
    assert (delta.text, "".join(delta.token_texts)) == ("a stop then ", "a stop then stop h")
    assert processor.process(output_of([], "length")).text == "stop h"


@pytest.mark.parametrize(
    ("settings", "text", "token_texts", "finish"),
    [
        ({}, "AB", ["A", "B", ""], Finish("stop", end_token_id=1)),
        ({"stop": ["BX"]}, "AB", ["A", "B", ""], Finish("stop", end_token_id=1)),
        ({"stop": ["B"]}, "A", ["A", "B"], Finish("stop", stop_string="B")),
        ({"stop": ["A", "B"], "min_tokens": 1}, "A", ["A", "B"], Finish("stop", stop_string="B")),
        ({"stop": ["AB"], "min_tokens": 1}, "", ["A", "B"], Finish("stop", stop_string="AB")),
        ({"stop": ["AB"], "min_tokens": 2}, "AB", ["A", "B", ""], Finish("stop", end_token_id=1)),
        ({"ignore_eos": True}, "ABC\ufffd", ["A", "B", "", "C", "\ufffd"], Finish("length")),
        (
            {"ignore_eos": True, "stop_token_ids": {1}},
            "AB",
            ["A", "B", ""],
            Finish("stop", end_token_id=1),
        ),
    ],
)
def test_the_finish_names_what_ended_the_reply(tmp_path, settings, text, token_texts, finish):
    tokenizer = Tokenizer(save_byte_level(tmp_path))
    token_ids = tokenizer.encode("AB</s>C🙂")[:-3]
    delta = new_processor(tokenizer, **settings).process(output_of(token_ids, "length"))
    assert (delta.text, delta.token_texts, delta.finish) == (text, token_texts, finish)
    assert [token.id for token in delta.tokens] == token_ids[: len(token_texts)]
