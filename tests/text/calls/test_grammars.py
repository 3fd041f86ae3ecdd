"""The grammars of calls and of thinking, as llguidance reads them."""

import json
import random
from typing import NamedTuple

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer

from lora_serve.errors import RequestError
from lora_serve.text.calls.formats import GEMMA_4, HERMES, QWEN_XML
from lora_serve.text.reasoning import REASONING_PARSERS, Thinking
from lora_serve.text.reply_format import ReplyFormat
from lora_serve.text.tokenizer import Tokenizer
from lora_serve.text.tool_calls import Function, ToolChoice
from tests.text import vocabularies
from tests.text.calls.formats import FORMATS, parse

END_TOKEN = 1
CITY = {"properties": {"city": {"$ref": "#/$defs/City"}}, "required": ["city"]}
FUNCTIONS = [
    Function("weather", CITY | {"$defs": {"City": {"enum": ["Oslo", "Lima"]}}}, strict=True),
    Function("now"),
]
OSLO, ROME, NOW = ("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"}), ("now", {})
TEXT = {"type": "string"}
NODE = {"$ref": "#/$defs/Node"}
SCHEMAS = {
    "plain": {
        "properties": {
            "text": TEXT,
            "Count": {"type": "integer", "minimum": 3, "maximum": 40},
            "flag": {"type": "boolean"},
            "maybe": {"anyOf": [TEXT, {"type": "null"}]},
            "unit": {"anyOf": [{"type": "string", "enum": ["m", "m s"]}, {"type": "null"}]},
        },
        "required": ["Count"],
    },
    "like-other-types": {
        "properties": {
            "code": {"type": "string", "pattern": "^[0-9]{2}$"},
            "word": {"enum": ["12", "null", '"a"']},
            "either": {"anyOf": [TEXT, {"type": "integer", "minimum": 5, "maximum": 7}]},
        },
        "required": ["code", "word", "either"],
    },
    "recursive": {
        "properties": {"root": NODE},
        "required": ["root"],
        "$defs": {
            "Node": {
                "type": "object",
                "properties": {"name": TEXT, "children": {"type": "array", "items": NODE}},
                "additionalProperties": False,
            }
        },
    },
    "refers-to-a-property": {
        "properties": {"a": {"enum": [1, "x"]}, "b": {"$ref": "#/properties/a"}},
        "required": ["a", "b"],
        "additionalProperties": False,
    },
    "odd-keys": {"properties": {"a>b: c": TEXT}, "required": ["a>b: c"], "maxProperties": 1},
}


class Model(NamedTuple):
    tokenizer: Tokenizer
    table: LLTokenizer

    def matcher(self, **fields):
        grammar = ReplyFormat(vocabulary=self.tokenizer.vocabulary, **fields).grammar()
        matcher = LLMatcher(self.table, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def accepted(self, texts, **fields):
        """Return the texts that the masks let through, token by token and to the end."""

        def accepts(matcher, text):
            return all(
                token in allowed(matcher) and (token == END_TOKEN or matcher.consume_token(token))
                for token in [*self.tokenizer.encode(text), END_TOKEN]
            )

        matcher = self.matcher(**fields)
        return [text for text in texts if accepts(matcher.deep_copy(), text)]


def allowed(matcher):
    mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
    return np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist()


@pytest.fixture(scope="module", params=[(), vocabularies.TAGS], ids=["spelt-tags", "token-tags"])
def model(request, tmp_path_factory):
    folder = vocabularies.save_byte_level(tmp_path_factory.mktemp("tags"), special=request.param)
    return Model(
        Tokenizer(folder), LLTokenizer(str(folder / "tokenizer.json"), eos_token=END_TOKEN)
    )


@pytest.mark.parametrize("call_format", FORMATS.values(), ids=FORMATS)
def test_each_choice_of_tools(model, call_format):
    one, two, wrong = map(call_format.write, ([OSLO], [OSLO, NOW], [ROME]))
    texts = [one, two, wrong, "No.", "12", f"Well: {two}"]

    def accepted(is_required, parallel, schema=None):
        choice = ToolChoice(FUNCTIONS, is_required, parallel)
        return model.accepted(texts, call_format=call_format, tool_choice=choice, schema=schema)

    assert accepted(True, False) == [one]
    assert accepted(True, True) == [one, two]
    assert accepted(False, True) == [one, two, "No.", "12", f"Well: {two}"]
    assert accepted(False, False, {"type": "integer"}) == [one, "12"]


@pytest.mark.parametrize("call_format", [QWEN_XML, GEMMA_4], ids=["xml", "gemma"])
@pytest.mark.parametrize("schema", SCHEMAS.values(), ids=SCHEMAS)
def test_whatever_a_grammar_allows_is_parsed_to_arguments_that_fit(model, call_format, schema):
    functions = [Function("f", schema)]
    start = model.matcher(call_format=call_format, tool_choice=ToolChoice(functions, True, False))
    vocabulary = model.tokenizer.vocabulary
    endings = ["\n</parameter>\n", '<|"|>', '"', "]", "}", "12", "null"]
    chance = random.Random(0)
    seen = set()
    for _ in range(25):
        matcher = start.deep_copy()
        tokens = []
        while not matcher.is_stopped():
            ending = model.tokenizer.encode(chance.choice(endings))
            takes_ending = matcher.validate_tokens(ending) == len(ending)
            step = ending if takes_ending else [chance.choice(allowed(matcher))]
            assert matcher.consume_tokens(step), matcher.get_error()
            tokens += step
        text = b"".join(map(vocabulary.token_bytes, tokens)).decode()
        content, ((_, arguments),) = parse(call_format, text, functions, has_grammar=True)
        assert content == ""
        jsonschema.validate(arguments, {"type": "object", **schema})
        seen.add(json.dumps(arguments))
    assert len(seen) > 2


@pytest.mark.parametrize(
    "tags", dict.fromkeys(REASONING_PARSERS.values()), ids=lambda tags: tags.closer
)
def test_a_grammar_begins_after_the_thinking(model, tags):
    answer = '{"ok": true}'
    closed = f"Is it {{}}?\n{tags.closer}\n\n{answer}"
    whole = f"{tags.opener}\n{closed}"
    texts = [answer, closed, whole, "Is it?", f"{tags.opener}Hm{tags.closer}No."]

    def accepted(thinking, returns_reasoning=True):
        fields = {"thinking": thinking, "returns_reasoning": returns_reasoning}
        return model.accepted(texts, schema={"const": {"ok": True}}, think_tags=tags, **fields)

    assert set(accepted(Thinking.OPEN)) - {whole} == {closed}
    assert accepted(Thinking.POSSIBLE) == [answer, whole]
    assert accepted(Thinking.OVER) == accepted(Thinking.POSSIBLE, False) == [answer]


def test_strict_tools_leave_a_model_free_to_think_and_then_check_its_call(model):
    right, wrong = (f"<think>\nHm.\n</think>\n\n{HERMES.write([call])}" for call in (OSLO, ROME))
    answer = "<think>\nHm.\n</think>\n\nNo."
    fields = {"call_format": HERMES, "tool_choice": ToolChoice(FUNCTIONS, False, True)}
    accepted = model.accepted([right, wrong, answer], thinking=Thinking.POSSIBLE, **fields)
    assert accepted == [right, answer]


def test_a_grammar_over_the_size_limit_is_refused(model):
    schema = {"enum": ["x" * (1 << 20)]}
    many_references = {
        "properties": {f"p{i}": {"type": "array", "items": NODE} for i in range(5000)},
        "$defs": {"Node": {"enum": list(range(50_000))}},
    }
    choice = ToolChoice([Function("f", many_references)], True, True)
    for param, fields in [
        ("response_format", {"schema": schema}),
        ("tools", {"tool_choice": choice, "call_format": QWEN_XML}),
    ]:
        with pytest.raises(RequestError, match="larger than") as refusal:
            model.matcher(**fields)
        assert refusal.value.param == param
