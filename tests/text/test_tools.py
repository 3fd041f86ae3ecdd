"""Parsing tool calls out of a reply, and the grammars that force them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from lora_serve.errors import RequestError
from lora_serve.text.grammar import json_grammar
from lora_serve.text.parts import calls_of, text_of
from lora_serve.text.tokenizer import Tokenizer
from lora_serve.text.tool_calls import HERMES, LLAMA_3, PLAIN, Function, call_format, calls_grammar
from lora_serve.text.tool_parser import ToolParser
from tests.text import vocabularies
from tests.text.strategies import quick

WEATHER = Function(
    "weather",
    parameters={
        "properties": {"city": {"$ref": "#/$defs/City"}},
        "required": ["city"],
        "$defs": {"City": {"enum": ["Oslo", "Lima"]}},
    },
)
OSLO = '{"name": "weather", "arguments": {"city": "Oslo"}}'
NOW = '{"name": "now", "arguments": {}}'
CALLS = [("weather", {"city": "Oslo"}), ("now", {})]


def tagged(call):
    return f"<tool_call>\n{call}\n</tool_call>"


def parse(style, text, size, **options):
    parser = ToolParser(style, {"weather", "now"}, **options)
    content = ""
    calls = []
    for start in range(0, len(text) + 1, size):
        parts = parser.add(text[start : start + size], final=start + size > len(text))
        content += text_of(parts)
        for call in calls_of(parts):
            if call.name:
                calls.append([call.name, ""])
            calls[call.position][1] += call.arguments
    return content, [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.mark.parametrize("size", [1, 3, 1000])
@pytest.mark.parametrize(
    ("style", "text", "content", "calls"),
    [
        (HERMES, f"{tagged(OSLO)}\n{tagged(NOW)}\n", "", CALLS),
        (HERMES, f"If a < b: {tagged(OSLO)} Done <b>", "If a < b:  Done <b>", CALLS[:1]),
        (HERMES, f"<tool_call>{OSLO}", "", CALLS[:1]),
        (HERMES, tagged('{"arguments": {"city": "Oslo"}, "name": "weather"}'), "", CALLS[:1]),
        (HERMES, tagged('{"name": "now"}'), "", CALLS[1:]),
        (LLAMA_3, ' {"name": "weather", "parameters": {"city": "Oslo"}}; ' + NOW, "", CALLS),
        (LLAMA_3, '{"type": "function", "name": "now", "parameters": {}}', "", CALLS[1:]),
        (PLAIN, f"{OSLO}\n{NOW}", "", CALLS),
        (PLAIN, f"{OSLO}\n{NOW[:12]}", "", CALLS[:1]),
    ],
)
def test_calls_are_found_however_the_text_is_cut(style, text, content, calls, size):
    assert parse(style, text, size) == (content, calls)


@quick
@given(
    style=st.sampled_from([HERMES, LLAMA_3]),
    parts=st.lists(
        st.sampled_from(
            [*'{}"\\ <x', "<tool_call>", "</tool_call>", OSLO.replace("weather", "other")]
        )
    ),
)
def test_what_is_not_a_call_comes_back_unchanged(style, parts):
    assert parse(style, "".join(parts), 2) == ("".join(parts), [])


@quick
@given(
    arguments=st.dictionaries(
        st.text('{}"\\é'), st.text('{}"\\\n') | st.just({"a": ["</tool_call>"]})
    )
)
def test_braces_quotes_and_tags_in_arguments_are_data(arguments):
    call = json.dumps({"name": "now", "arguments": arguments})
    assert parse(HERMES, tagged(call), 2) == ("", [("now", arguments)])


def test_arguments_stream_before_the_call_ends():
    (call,) = ToolParser(HERMES, {"weather"}).add(f"<tool_call>{OSLO[:-6]}")
    assert (call.name, call.arguments) == ("weather", '{"city": "O')


def test_only_the_first_call_counts_unless_parallel():
    assert parse(PLAIN, f"{OSLO}\n{NOW}", 5, parallel=False) == ("", CALLS[:1])


def accepts(folder, rules, text):
    tokenizer = Tokenizer(folder)
    matcher = LLMatcher(
        LLTokenizer(str(folder / "tokenizer.json"), eos_token=1), rules, log_level=0
    )
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(tokenizer.encode(text)) and matcher.is_accepting()


@pytest.mark.parametrize(
    "special", [(), ("<tool_call>", "</tool_call>")], ids=["spelt-tags", "token-tags"]
)
def test_hermes_grammars(tmp_path, special):
    tokenizer = Tokenizer(vocabularies.save_byte_level(tmp_path, vocabularies.HERMES, special))
    assert call_format(tokenizer) == HERMES
    functions = [WEATHER, Function("now")]
    one = calls_grammar(tokenizer, HERMES, functions, parallel=False)
    optional = calls_grammar(tokenizer, HERMES, functions, parallel=True, optional=True)
    both = f"{tagged(OSLO)}\n{tagged(NOW)}"
    wrong = tagged(OSLO.replace("Oslo", "Rome"))
    texts = [tagged(OSLO), both, wrong, "No.", f"Well: {both}"]
    assert [accepts(tmp_path, one, text) for text in texts] == [True, False, False, False, False]
    assert [accepts(tmp_path, optional, text) for text in texts] == [True, True, False, True, True]


def test_llama_3_grammars(tmp_path):
    tokenizer = Tokenizer(vocabularies.save_byte_level(tmp_path, vocabularies.LLAMA_3))
    assert call_format(tokenizer) == LLAMA_3
    free = calls_grammar(tokenizer, LLAMA_3, [WEATHER], parallel=True, optional=True)
    shaped = calls_grammar(
        tokenizer,
        LLAMA_3,
        [WEATHER],
        parallel=True,
        optional=True,
        answer_schema={"type": "integer"},
    )
    call = OSLO.replace("arguments", "parameters")
    texts = [call, call.replace("Oslo", "Rome"), "No.", "12"]
    assert [accepts(tmp_path, free, text) for text in texts] == [True, False, True, True]
    assert [accepts(tmp_path, shaped, text) for text in texts] == [True, False, False, True]


def test_a_schema_over_the_size_limit_is_refused():
    with pytest.raises(RequestError, match="larger than") as refusal:
        json_grammar({"enum": ["x" * (1 << 20)]})
    assert refusal.value.param == "response_format"
