"""A template in the sandbox gives the text that it gives in transformers."""

import dataclasses
import enum

import numpy as np
import pydantic
import pytest
from transformers import AutoTokenizer

from lora_serve.errors import RequestError
from lora_serve.text.tokenizer import ChatOptions, Tokenizer
from tests.text.vocabularies import CHATML, HERMES, save_byte_level

MESSAGES = [
    {"role": "user", "content": "naïve <b> & 日本", "name": None},
    {"role": "assistant", "content": "Once ", "reasoning_content": "hm"},
]
TOOLS = [
    {"type": "function", "function": {"name": "é", "parameters": {"z": 1, "a": [1.5, None, True]}}}
]
TEMPLATES = {
    "chatml": CHATML,
    "tools": HERMES,
    "special-tokens": (
        "{{ bos_token }}{{ messages[1].content }}{{ eos_token }}{{ pad_token is defined }}"
    ),
    "whole-messages": "{{ messages }} {{ tools }} {{ documents }} {{ mood }} content",
    "blocks": (
        " {% for m in messages %}\n"
        " {% generation %}{{ m.content }}{% endgeneration %}\n"
        "{% endfor %}\n"
    ),
    "extensions": (
        "{% for m in messages[::-1] %}{{ m.content | tojson(indent=2) }}{% break %}{% endfor %}"
    ),
    "date": "{{ strftime_now('%Y') }}{{ messages[-1].content | trim }}",
}


def both(folder, template):
    save_byte_level(folder, template)
    return Tokenizer(folder), AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
def test_the_text_is_that_of_transformers(tmp_path, template):
    ours, theirs = both(tmp_path, template)
    variables = {"mood": ["calm", {"1": 2}], "eos_token": "<end>"}
    for opens, continues, tools, given in [
        (True, False, TOOLS, {}),
        (False, True, None, variables),
    ]:
        expected = theirs.apply_chat_template(
            MESSAGES,
            tools,
            tokenize=False,
            add_generation_prompt=opens,
            continue_final_message=continues,
            **given,
        )
        assert (
            ours.render_chat(MESSAGES, tools, ChatOptions(opens, continues, given)).result()
            == expected
        )


def test_a_callers_own_types_are_seen_as_transformers_sees_them(tmp_path):
    class Role(enum.StrEnum):
        USER = "user"

    class Function(pydantic.BaseModel):
        name: str

    @dataclasses.dataclass
    class Call:
        function: Function

    messages = [
        {"role": Role.USER, "calls": [Call(Function(name="f"))], "n": np.int64(3), "x": np.ones(2)}
    ]
    ours, theirs = both(tmp_path, "{{ messages }}")
    assert ours.render_chat(messages).result() == theirs.apply_chat_template(
        messages, tokenize=False
    )


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("{{ messages[0].content * 1000000000 }}", "needs more than 512 MiB of memory"),
        ("{{ messages[0].content * 2000000 }}", "gives more than 20971520 characters"),
        ("{{ raise_exception(messages[0].content * 100000) }}", "refused the messages: naïve"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_greedy_template_is_refused_briefly(tmp_path, template, reason):
    with pytest.raises(RequestError, match=reason) as refusal:
        Tokenizer(save_byte_level(tmp_path, template)).encode_chat(MESSAGES)
    assert len(str(refusal.value)) < 1100
