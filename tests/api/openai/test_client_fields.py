"""Fields that real clients send, although they ask for little or nothing."""

import pytest

from lora_serve.text.tokenizer import Tokenizer
from tests.api.scripted import ScriptedService
from tests.api.serving import serving
from tests.text import vocabularies

SWITCHES = "[{{ reasoning_effort }} {{ enable_thinking }}]"
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("tide", "wind")]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("switches")
    tokenizer = Tokenizer(vocabularies.save_byte_level(folder, SWITCHES + vocabularies.CHATML))
    with serving(ScriptedService(tokenizer), tokenizer) as server:
        yield server


def prompt_of(server, **fields):
    reply = server.chat(return_token_ids=True, **fields).raise_for_status().json()
    return server.service.tokenizer.decode(reply["prompt_token_ids"])


@pytest.mark.parametrize("route", ["complete", "chat"])
def test_what_means_nothing_is_accepted(scripted, route):
    harmless = {"stop": "", "spaces_between_special_tokens": False, "nvext": {}, "priority": 0}
    if route == "chat":
        harmless |= {"verbosity": "low", "functions": [], "function_call": "none"}
    response = getattr(scripted, route)(max_tokens=2.0, top_k=-1.0, request_id="mine", **harmless)
    assert response.raise_for_status().json()["id"].endswith("cmpl-mine")
    params = scripted.service.requests[0].params
    assert (params.max_tokens, params.stop) == (2, ())
    assert getattr(scripted, route)(max_tokens=2.5).status_code == 400


def test_reasoning_effort_switches_the_templates_thinking(server):
    assert prompt_of(server).startswith("[ ]")
    assert prompt_of(server, reasoning_effort="none").startswith("[none False]")
    assert prompt_of(server, reasoning_effort="high").startswith("[high True]")
    own = {"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": False}}
    assert prompt_of(server, **own).startswith("[high False]")


def test_a_refusal_and_a_repeated_type_leave_the_prompt_as_it_would_be(server):
    def history(content):
        return [{"role": "assistant", "content": content}, {"role": "user", "content": "Please?"}]

    refusal = [{"type": "refusal", "refusal": "No."}]
    assert prompt_of(server, messages=history(refusal)) == prompt_of(
        server, messages=history("No.")
    )

    repeated = [{**tool, "function": {"type": "function", **tool["function"]}} for tool in TOOLS]
    prompts = {prompt_of(server, tools=own, tool_choice="required") for own in (TOOLS, repeated)}
    assert len(prompts) == 1


def test_allowed_tools_narrow_the_calls_and_not_the_prompt(server):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    prompt = prompt_of(server, tools=TOOLS, tool_choice=choice)
    grammar = server.service.requests[-1].params.grammar
    assert "tide" in prompt and "wind" in grammar and "tide" not in grammar
