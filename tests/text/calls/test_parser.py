"""Parsing tool calls out of a reply."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lora_serve.text.calls.formats import (
    FUNCTOOLS,
    GEMMA_4,
    GRANITE_3,
    HERMES,
    LLAMA_3,
    MISTRAL,
    MISTRAL_LIST,
    PHI_4,
    PLAIN,
    QWEN_XML,
)
from lora_serve.text.calls.parser import ToolParser
from lora_serve.text.tool_calls import Function, ToolChoice
from tests.text.calls.formats import FORMATS, parse
from tests.text.strategies import quick

FUNCTIONS = [Function("weather", {"properties": {"city": {"type": "string"}}}), Function("now")]
OSLO = '{"name": "weather", "arguments": {"city": "Oslo"}}'
NOW = '{"name": "now", "arguments": {}}'
DEFINITION = '{"name": "now", "description": "The time.", "parameters": {"type": "object"}}'
XML_OSLO = "<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>"
CALLS = [("weather", {"city": "Oslo"}), ("now", {})]
each_format = pytest.mark.parametrize("call_format", FORMATS.values(), ids=FORMATS)


def tagged(call):
    return f"<tool_call>\n{call}\n</tool_call>"


@pytest.mark.parametrize(
    ("call_format", "text", "content", "calls"),
    [
        (HERMES, f"{tagged(OSLO)}\n{tagged(NOW)}\n", "", CALLS),
        (HERMES, f"If a < b: {tagged(OSLO)} Done <b>", "If a < b:  Done <b>", CALLS[:1]),
        (HERMES, f"<tool_call>{OSLO}", "", CALLS[:1]),
        (HERMES, tagged('{"arguments": {"city": "Oslo"}, "name": "weather"}'), "", CALLS[:1]),
        (HERMES, tagged('{"name": "now"}'), "", CALLS[1:]),
        (HERMES, tagged('{"name": "now", "arguments": "{}"}'), "", CALLS[1:]),
        (HERMES, tagged(OSLO.replace("sl", "\n")), "", [("weather", {"city": "O\no"})]),
        (LLAMA_3, ' {"name": "weather", "parameters": {"city": "Oslo"}}; ' + NOW, "", CALLS),
        (LLAMA_3, '{"type": "function", "name": "now", "parameters": {}}', "", CALLS[1:]),
        (LLAMA_3, '{"name": "now", "age": 3}', '{"name": "now", "age": 3}', []),
        (PLAIN, DEFINITION, DEFINITION, []),
        (PLAIN, f"{OSLO}\n{NOW}", "", CALLS),
        (PLAIN, f"{OSLO}\n{NOW[:12]}", "", CALLS[:1]),
        (PLAIN, f"Like so:\n```json\n{OSLO}\n```", "Like so:\n", CALLS[:1]),
        (PLAIN, f"<tool_call>[{OSLO}, {NOW}]</tool_call>", "", CALLS),
        (MISTRAL_LIST, f'[TOOL_CALLS] [{OSLO[:-1]}, "id": "abcDEF123"}}, {NOW}]', "", CALLS),
        (MISTRAL, "So.[TOOL_CALLS]now[CALL_ID]abcDEF123[ARGS]{} Done", "So. Done", CALLS[1:]),
        (MISTRAL, f"[TOOL_CALLS][{OSLO}]", "", CALLS[:1]),
        (GRANITE_3, f"<|tool_call|>[{OSLO}, {NOW}]", "", CALLS),
        (GRANITE_3, f"[{OSLO}]", "", CALLS[:1]),
        (GRANITE_3, "[1, 2]", "[1, 2]", []),
        (PHI_4, f"<|tool_call|>[{OSLO}]<|/tool_call|>", "", CALLS[:1]),
        (FUNCTOOLS, f"functools[{NOW}]", "", CALLS[1:]),
        (FUNCTOOLS, "import functools", "import functools", []),
        (QWEN_XML, f"So.{tagged(XML_OSLO)}{tagged(NOW)}", "So.", CALLS),
        (QWEN_XML, tagged(XML_OSLO.replace("\n", "")), "", CALLS[:1]),
        (QWEN_XML, tagged(XML_OSLO.removesuffix("</function>")), "", CALLS[:1]),
        (GEMMA_4, '<|tool_call>call:weather{ "city": "Oslo" }<tool_call|>', "", CALLS[:1]),
    ],
)
def test_calls_are_found_however_the_text_is_cut(call_format, text, content, calls):
    for size in (1, 3, 1000):
        assert parse(call_format, text, FUNCTIONS, size) == (content, calls)


@quick
@given(call_format=st.sampled_from(list(FORMATS.values())), data=st.data())
def test_what_is_not_a_call_comes_back_unchanged(call_format, data):
    other = call_format.write([("other", {"city": "Oslo"})])
    pieces = st.sampled_from([*'{}[]"\\ <x\n', *call_format.tags, other, other[:-3]])
    text = "".join(data.draw(st.lists(pieces)))
    assert parse(call_format, text, FUNCTIONS, 2) == (text, [])


_texts = st.lists(st.sampled_from([*'{}[]":,\\é\n', "</tool_call>", "[ARGS]", "1"])).map("".join)
_values = st.recursive(
    _texts | st.integers() | st.booleans() | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=6,
)


@quick
@given(call_format=st.sampled_from(list(FORMATS.values())), city=_texts, value=_values)
def test_braces_quotes_and_tags_in_arguments_are_data(call_format, city, value):
    calls = [("weather", {"city": city, "more": [value]}), ("now", {})]
    assert parse(call_format, call_format.write(calls), FUNCTIONS, 2) == ("", calls)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, '"a"\n', '"a"\n'),
        ({"type": "string"}, "a </parameter> b", "a </parameter> b"),
        ({"type": "string", "maxLength": 9}, "12", "12"),
        ({"type": "integer"}, "12", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"$ref": "#/$defs/Code"}, "12", "12"),
        ({"$ref": "#/$defs/Loop"}, "12", 12),
        ({"type": "object"}, "{'a': [None]}", {"a": [None]}),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "number"}, "1e999", "1e999"),
        ("not a schema", "[1]", [1]),
    ],
)
def test_the_schema_gives_a_bare_value_its_type(schema, text, value):
    definitions = {"Code": {"enum": ["12"]}, "Loop": {"$ref": "#/$defs/Loop"}}
    function = Function("f", {"properties": {"x": schema}, "$defs": definitions})
    call = tagged(f"<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>")
    assert parse(QWEN_XML, call, [function], 1) == ("", [("f", {"x": value})])


@each_format
def test_arguments_stream_before_the_call_ends(call_format):
    text = call_format.write(CALLS[:1])
    parser = ToolParser(call_format, ToolChoice(FUNCTIONS, False, True))
    (call,) = parser.add(text[: text.index("slo")])
    assert (call.name, call.arguments, parser.is_in_call) == ("weather", '{"city": "O', True)


@each_format
def test_no_part_of_a_forced_call_becomes_content_wherever_it_is_cut(call_format):
    text = call_format.write(CALLS)
    for length in range(len(text)):
        content, _ = parse(call_format, text[:length], FUNCTIONS, is_cut=True, is_required=True)
        assert content == ""


def test_a_cut_drops_the_start_of_a_call_but_not_of_what_may_be_an_answer():
    assert parse(HERMES, f"So.<tool_call>{OSLO[:8]}", FUNCTIONS, is_cut=True) == ("So.", [])
    for text in (OSLO[:8], f"```json\n{OSLO[:8]}"):
        assert parse(PLAIN, text, FUNCTIONS, is_cut=True) == (text, [])


def test_a_call_that_breaks_off_is_the_last_and_is_not_whole():
    text = tagged(XML_OSLO.replace("</function>", "Oh.")) + tagged(NOW)
    content, calls = parse(QWEN_XML, text, FUNCTIONS)
    assert (content.strip(), calls) == ("Oh.\n</tool_call>", [("weather", '{"city": "Oslo"')])


def test_arguments_before_the_name_are_escaped_only_where_they_must_be():
    parser = ToolParser(HERMES, ToolChoice(FUNCTIONS, False, True))
    (call,) = parser.add(tagged('{"arguments": {"a": "Málaga 港 \\ud800"}, "name": "now"}'))
    assert call.arguments == '{"a": "Málaga 港 \\ud800"}'


@each_format
def test_only_the_first_call_counts_unless_parallel(call_format):
    text = call_format.write(CALLS)
    assert parse(call_format, text, FUNCTIONS, 5, allows_parallel_calls=False) == ("", CALLS[:1])


def test_under_a_grammar_only_what_it_has_checked_is_a_call():
    for text in (f"[{OSLO}]", f"So: ```json{OSLO}"):
        assert parse(PLAIN, text, FUNCTIONS, has_grammar=True) == (text, [])
