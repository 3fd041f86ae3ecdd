"""Parameters that OpenAI's routes refuse, and those that they accept and ignore."""

import inspect

import pytest
from openai.resources.chat.completions import Completions as ChatCompletions
from openai.resources.completions import Completions

from lora_serve.serving import limits

IMAGE = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
TOOL = {"type": "function", "function": {"name": "now"}}


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        ("complete", {"model": None}, "model"),
        ("complete", {"prompt": ""}, "prompt"),
        ("complete", {"prompt": []}, "prompt"),
        ("complete", {"prompt": [5, 9999]}, "prompt"),
        ("complete", {"prompt": [[5, -1]]}, "prompt[0][1]"),
        ("complete", {"prompt": "Z" * 5000}, "prompt"),
        ("complete", {"prompt": "Z" * 10_000_000}, "prompt"),
        ("complete", {"prompt": ["a"] * (limits.MAX_SEQUENCES + 1)}, "prompt"),
        ("complete", {"prompt": ["a"] * 9, "n": limits.MAX_N}, "n"),
        ("complete", {"n": limits.MAX_N + 1}, "n"),
        ("complete", {"max_tokens": 5000}, "max_tokens"),
        ("complete", {"max_tokens": True}, "max_tokens"),
        ("complete", {"temperature": -1}, "temperature"),
        ("complete", {"temperature": "hot"}, "temperature"),
        ("complete", {"logprobs": 21}, "logprobs"),
        ("complete", {"prompt": [5] * 4000, "n": 128, "echo": True, "logprobs": 20}, "logprobs"),
        ("complete", {"logit_bias": {"9999": 1}}, "logit_bias"),
        ("complete", {"logit_bias": {"cat": 1}}, "logit_bias.cat"),
        ("complete", {"min_tokens": 17}, "min_tokens"),
        ("complete", {"stop_token_ids": [7] * (limits.MAX_STOP_TOKEN_IDS + 1)}, "stop_token_ids"),
        ("complete", {"stop": ["a"] * (limits.MAX_STOPS + 1)}, "stop"),
        ("complete", {"stop": "a" * (limits.MAX_STOP_LENGTH + 1)}, "stop"),
        ("complete", {"suffix": "end"}, "suffix"),
        ("complete", {"best_of": 2}, "best_of"),
        ("complete", {"guided_regex": "a+"}, "guided_regex"),
        ("complete", {"model": "poet", "adapters": [{"name": "poet"}]}, "adapters"),
        ("complete", {"adapters": [{"name": "base"}]}, "adapters"),
        ("complete", {"adapters": [{"scale": 1}]}, "adapters[0].name"),
        ("chat", {"messages": []}, "messages"),
        ("chat", {"messages": [{"role": "robot"}]}, "messages[0].role"),
        ("chat", {"messages": [IMAGE]}, "messages[0].content[0].type"),
        ("chat", {"top_logprobs": 2}, "top_logprobs"),
        ("chat", {"reasoning_effort": "some"}, "reasoning_effort"),
        ("chat", {"functions": [TOOL["function"]]}, "functions"),
        ("chat", {"moderation": {"model": "omni-moderation-latest"}}, "moderation"),
        ("chat", {"modalities": ["audio"]}, "modalities"),
        ("chat", {"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs"),
        ("chat", {"response_format": {"type": "json_schema"}}, "response_format"),
        (
            "chat",
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}},
            "response_format",
        ),
        ("chat", {"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
        ("chat", {"tools": [TOOL, TOOL], "tool_choice": "required"}, "tools"),
        ("chat", {"tool_choice": "required"}, "tool_choice"),
        ("chat", {"tool_choice": TOOL}, "tool_choice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_a_400_that_names_the_field(scripted, route, fields, param):
    response = getattr(scripted, route)(**fields)
    error = response.json()["error"]
    assert response.status_code == 400
    assert error["param"] == param
    assert error["type"] == "invalid_request_error"
    assert len(error["message"]) < 500
    assert not scripted.service.requests


@pytest.mark.parametrize(
    ("route", "resource"), [("complete", Completions), ("chat", ChatCompletions)]
)
def test_every_parameter_of_the_client_may_be_null(scripted, route, resource):
    names = inspect.signature(resource.create).parameters.keys() - {
        "self",
        "model",
        "prompt",
        "messages",
    }
    assert getattr(scripted, route)(**dict.fromkeys(names)).status_code == 200


def test_parameters_that_change_nothing_are_accepted(scripted):
    assert scripted.chat(
        user="u", store=True, metadata={"a": "b"}, best_of=1, modalities=["text"]
    ).is_success


@pytest.mark.parametrize(
    "fields", [{"prompt": [5] * 4096}, {"prompt": "Z" * 1_000_000}, {"max_tokens": 5000}]
)
def test_an_overflow_has_the_code_and_the_words_that_gateways_look_for(scripted, fields):
    """LiteLLM knows OpenAI's words. LangChain sees only the message too, and knows Anthropic's."""
    error = scripted.complete(**fields).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert "this model's maximum context length is 4096 tokens" in error["message"]
    assert "prompt is too long" in error["message"]
    assert [error["param"]] == list(fields)
