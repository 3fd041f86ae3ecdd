"""`n`, tools, a template's arguments and the progress bar."""

import io
import json
from dataclasses import replace

import pytest
from transformers import AutoTokenizer

from lora_serve import LoraServeError, SamplingParams
from tests.local import LocalLLM, greedy
from tests.serving.families import template_of
from tests.tiny import make_model

ASK = [{"role": "user", "content": "When?"}]
CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Hull"}}\n</tool_call>'


def tide(port: str):
    """Read the tables.

    Args:
        port: Where.
    """


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("base"), max_position_embeddings=2048)


@pytest.fixture(scope="module")
def llm(model):
    with LocalLLM(model) as llm:
        yield llm


@pytest.fixture(scope="module")
def tokenizer(model):
    return AutoTokenizer.from_pretrained(model)


def saying(text, **params):
    """Parameters under which any model says this."""
    return SamplingParams(grammar=f"start: {json.dumps(text)}", **{"max_tokens": None} | params)


def test_each_prompts_replies_follow_one_another_and_a_seed_fixes_each(llm):
    params = SamplingParams(n=3, seed=1, max_tokens=6, ignore_eos=True)
    *three, other = llm.generate(["a", "b"], [params, replace(params, n=1)])
    assert [reply.prompt_token_ids for reply in (*three, other)] == [(97,)] * 3 + [(98,)]
    assert len({tuple(reply.token_ids) for reply in three}) == 3
    assert llm.generate("a", replace(params, n=2)) == three[:2]


def test_a_stop_id_ends_a_chat_and_is_not_in_its_text(llm):
    (reply,) = llm.chat(ASK, saying("No. Never.", stop_token_ids=[ord(".")]))
    assert (reply.text, reply.token_ids[-1], reply.finish_reason) == ("No", ord("."), "stop")


@pytest.mark.parametrize(
    ("arguments", "variables"),
    [
        ({"tools": [tide], "add_generation_prompt": True}, {"enable_thinking": False}),
        ({"add_generation_prompt": False}, {}),
        ({"continue_final_message": True}, {}),
    ],
)
def test_the_prompt_is_that_of_transformers(llm, tokenizer, arguments, variables):
    messages = [{"role": "developer", "content": "Dropped."}, *ASK]
    messages += [{"role": "assistant", "content": "At"}]
    arguments = {**arguments, "chat_template": template_of("qwen3")}
    (reply,) = llm.chat(messages, greedy(1), **arguments, chat_template_kwargs=variables)
    expected = tokenizer.apply_chat_template(messages, tokenize=False, **arguments, **variables)
    assert tokenizer.decode(reply.prompt_token_ids) == expected


def test_whole_calls_are_returned_as_templates_take_them_back(llm, tokenizer):
    arguments = {"tools": [tide], "chat_template": template_of("qwen3")}
    said = f"<think>{CALL.replace('Hull', 'Cork')}</think>{CALL}"
    whole, cut = llm.chat([ASK, ASK], [saying(said), saying(said, stop="Hull")], **arguments)
    assert (whole.text, cut.tool_calls) == (said, [])
    messages = [*ASK, {"role": "assistant", "content": "", "tool_calls": whole.tool_calls}]
    (reply,) = llm.chat(messages, greedy(1), **arguments)
    prompt = tokenizer.decode(reply.prompt_token_ids)
    assert CALL in prompt and "Cork" not in prompt


def test_tools_reach_a_model_whose_template_has_no_place_for_them(llm, tokenizer):
    call = CALL.splitlines()[1]
    (reply,) = llm.chat(ASK, saying(call), tools=[tide], chat_template=template_of("smollm2"))
    assert [each["function"] for each in reply.tool_calls] == [json.loads(call)]
    assert "Read the tables." in tokenizer.decode(reply.prompt_token_ids)


@pytest.mark.parametrize(
    ("arguments", "param"),
    [
        ({"tools": [tide], "chat_template": "{{ messages[-1].content }}"}, "tools"),
        ({"tools": [lambda port: 0]}, "tools"),
        ({"tools": [{"function": "tide"}]}, "tools"),
        ({"tools": {"name": "tide"}}, "tools"),
        ({"chat_template": "template.jinja"}, "chat_template"),
        ({"chat_template_kwargs": ["enable_thinking"]}, "chat_template_kwargs"),
        ({"chat_template_kwargs": {"tokenize": True}}, "chat_template_kwargs"),
    ],
)
def test_a_bad_argument_is_named(llm, arguments, param):
    with pytest.raises(LoraServeError) as refusal:
        llm.chat(ASK, **arguments)
    assert refusal.value.param == param


@pytest.mark.parametrize(("is_terminal", "use_tqdm"), [(True, True), (True, False), (False, True)])
def test_progress_shows_only_on_a_terminal(llm, monkeypatch, is_terminal, use_tqdm):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", stream)
    llm.generate(["a", "b"], greedy(2, n=2), use_tqdm=use_tqdm)
    assert "0/4" in stream.getvalue() if is_terminal and use_tqdm else not stream.getvalue()
