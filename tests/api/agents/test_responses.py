"""/v1/responses, with replies that the test controls."""

import inspect

import openai
import pytest
from openai.resources.responses import Responses
from pydantic import BaseModel

from lora_serve.errors import GenerationError
from lora_serve.serving import limits
from tests.api.agents.common import (
    CUT_CALL,
    EVERY_PART,
    RESPONSES_TOOL,
    THOUGHT,
    call_of,
    last_prompt,
    named_events,
)

REQUEST = {"model": "base", "input": "Weather?", "tools": [RESPONSES_TOOL]}


@pytest.fixture
def responses(server, openai_sdk):
    return openai_sdk.responses


@pytest.fixture(params=["whole", "streamed"])
def create(request, responses):
    def final_response(**fields):
        if request.param == "whole":
            return responses.create(**REQUEST | fields)
        *events, last = responses.create(**REQUEST | fields, stream=True)
        assert last.type == f"response.{last.response.status}"
        done = [event.item for event in events if event.type == "response.output_item.done"]
        assert done == last.response.output
        return last.response

    return final_response


def post(server, **fields):
    return server.http.post("/v1/responses", json=REQUEST | fields)


@pytest.mark.parametrize("per_output", [1, 7, 1000])
def test_thinking_text_and_calls_are_items(server, create, per_output):
    server.service.say(EVERY_PART, per_output)
    response = create(metadata={"run": "7"})
    reasoning, message, *calls = response.output
    assert reasoning.content[0].text == "Two cities."
    assert message.content[0].text == response.output_text == "Looking."
    assert [(call.name, call.arguments) for call in calls] == [
        ("weather", '{"city": "Oslo"}'),
        ("weather", '{"city": "Lima"}'),
    ]
    assert len({item.id for item in response.output} | {call.call_id for call in calls}) == 6
    assert (response.metadata, response.tools[0].name) == ({"run": "7"}, "weather")

    encode = server.service.tokenizer.encode
    usage = response.usage
    assert usage.input_tokens == len(server.service.requests[-1].prompt_token_ids)
    assert usage.output_tokens == len(encode(EVERY_PART)) + 1
    assert usage.output_tokens_details.reasoning_tokens == len(encode(THOUGHT))


def test_the_events_in_order(server):
    server.service.say(EVERY_PART, per_output=1000)
    events = named_events(post(server, stream=True))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))

    def text_events(kind):
        inner = ["content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done"]
        return ["output_item.added", *inner, "output_item.done"]

    arguments = ["function_call_arguments.delta", "function_call_arguments.done"]
    assert [event["type"].removeprefix("response.") for event in events] == [
        *("created", "in_progress"),
        *text_events("reasoning_text"),
        *text_events("output_text"),
        *["output_item.added", *arguments, "output_item.done"] * 2,
        "completed",
    ]


def test_the_clients_helper_rebuilds_the_items_from_the_deltas(server, responses):
    server.service.say(EVERY_PART)
    with responses.stream(**REQUEST) as stream:
        snapshots = {e.output_index: e.snapshot for e in stream if hasattr(e, "snapshot")}
        assert stream.get_final_response().output_text == "Looking."
    assert snapshots == {1: "Looking.", 2: '{"city": "Oslo"}', 3: '{"city": "Lima"}'}


@pytest.mark.parametrize(
    ("reply", "fields", "status", "last_item", "text"),
    [
        ("ABC", {}, "completed", "completed", "ABC"),
        ("", {}, "completed", "completed", ""),
        ("ABC", {"stop": "C"}, "completed", "completed", "AB"),
        ("ABC", {"stop_token_ids": "C"}, "completed", "completed", "AB"),
        ("ABC", {"max_output_tokens": 2}, "incomplete", "incomplete", "AB"),
        ("ABC", {"max_output_tokens": 0}, "incomplete", "incomplete", ""),
        ("Z" * 5000, {}, "incomplete", "incomplete", None),
        ("<think>ZZZZZZZZZZZZ", {"max_output_tokens": 12}, "incomplete", "incomplete", ""),
        (call_of("Oslo"), {}, "completed", "completed", ""),
        (call_of("Oslo") + "ZZZ", {"max_output_tokens": -4}, "incomplete", "completed", ""),
        (CUT_CALL + "ZZZ", {"max_output_tokens": -2}, "incomplete", "incomplete", ""),
        (CUT_CALL, {}, "completed", "incomplete", ""),
    ],
    ids=lambda value: "" if len(str(value)) > 30 else str(value),
)
def test_every_way_to_end(server, create, reply, fields, status, last_item, text):
    """A negative limit counts from the end of the reply."""
    encode = server.service.tokenizer.encode
    fields = dict(fields)
    if "stop_token_ids" in fields:
        fields["stop_token_ids"] = encode(fields["stop_token_ids"])
    if fields.get("max_output_tokens", 0) < 0:
        fields["max_output_tokens"] += len(encode(reply))
    server.service.say(reply, per_output=1 + len(reply) // 50)
    response = create(extra_body=fields)
    assert (response.status, response.output[-1].status) == (status, last_item)
    reason = response.incomplete_details and response.incomplete_details.reason
    assert reason == ("max_output_tokens" if status == "incomplete" else None)
    assert response.output_text == text or response.usage.total_tokens == 4096


def test_a_broken_call_is_incomplete_wherever_it_stands(server, create):
    server.service.say(call_of("Oslo").replace('"Oslo"', "Oslo") + call_of("Lima") + "So.")
    assert [item.status for item in create().output] == ["incomplete", "completed", "completed"]


def test_a_response_can_be_sent_back(server, create):
    server.service.say(EVERY_PART)
    output = create().output
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": result}
        for call, result in zip(
            output[2:], ["Rain", [{"type": "input_text", "text": "Sun"}]], strict=True
        )
    ]
    create(input=[{"role": "user", "content": "Weather?"}, *output, *results])
    assert last_prompt(server).endswith(
        f"<s>assistant\n<think>Two cities.</think>Looking.{call_of('Oslo')}{call_of('Lima')}</s>\n"
        f"<s>tool{output[2].call_id}\nRain</s>\n<s>tool{output[3].call_id}\nSun</s>\n<s>assistant\n"
    )


def test_structured_output_is_parsed_by_the_client(server, responses):
    class Sky(BaseModel):
        is_clear: bool

    server.service.say('{"is_clear": true}')
    parsed = responses.parse(model="base", input="Clear?", text_format=Sky).output_parsed
    assert parsed == Sky(is_clear=True)
    assert "is_clear" in server.service.requests[-1].params.grammar


def test_allowed_tools_narrow_the_grammar_and_not_the_prompt(server):
    tools = [RESPONSES_TOOL, {"type": "function", "name": "clock"}]
    allowed = {"type": "allowed_tools", "mode": "required", "tools": tools[1:]}
    post(server, tools=tools, tool_choice=allowed).raise_for_status()
    grammar = server.service.requests[-1].params.grammar
    assert ("clock" in grammar, "weather" in grammar) == (True, False)
    assert "weather" in last_prompt(server)


def test_a_response_repeats_only_the_tools_of_its_prompt(server):
    tools = [RESPONSES_TOOL | {"output_schema": {"type": "string"}}]
    assert post(server, tools=tools).json()["tools"] == [RESPONSES_TOOL]
    assert post(server, tools=tools, tool_choice="none").json()["tools"] == []


def test_a_failure_in_mid_stream(server, responses):
    server.service.misbehave(2, GenerationError("the logits are not finite"))
    with pytest.raises(openai.APIError, match="not finite"):
        list(responses.create(**REQUEST, stream=True))
    created, *_, error, failed = named_events(post(server, stream=True))
    assert (error["type"], error["code"]) == ("error", "generation_failed")
    assert (failed["type"], failed["response"]["id"]) == (
        "response.failed",
        created["response"]["id"],
    )


def call_with(arguments):
    return {"type": "function_call", "call_id": "a", "name": "weather", "arguments": arguments}


def message_with(part):
    return [{"role": "user", "content": [part]}]


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "whole history"),
        ({"conversation": "conv_1"}, "conversation", "whole history"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt", "stores no"),
        ({"background": True}, "background", "stores no"),
        ({"truncation": "auto"}, "truncation", "never shortened"),
        ({"context_management": [{"type": "compaction"}]}, "context_management", "never"),
        ({"top_logprobs": 2}, "top_logprobs", "/v1/chat/completions"),
        ({"include": ["message.output_text.logprobs"]}, "include[0]", "/v1/chat/completions"),
        ({"include": ["file_search_call.results"]}, "include[0]", "no hosted tool"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]", "'web_search', but only functions"),
        ({"tools": [RESPONSES_TOOL] * 2}, "tools", "distinct"),
        ({"tools": [{"type": "function"}]}, "tools[0].name", "required"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "'file_search'"),
        ({"tool_choice": {"type": "function", "name": "clock"}}, "tool_choice", "clock"),
        ({"input": []}, "input", "no message"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]", "'item_reference'"),
        ({"input": [{"type": "function_call", "name": "a"}]}, "input[0].call_id", "required"),
        ({"input": [{"type": []}]}, "input[0]", "string"),
        ({"input": message_with({"type": "input_image"})}, "input[0].content[0]", "'input_image'"),
        ({"input": message_with({"type": "input_text"})}, "input[0].content[0].text", "required"),
        ({"input": [{"role": "user", "content": ""}] * (limits.MAX_MESSAGES + 1)}, "input", "most"),
        ({"input": [call_with("[" + "[]," * limits.MAX_JSON_NODES + "0]")]}, "input", "arguments"),
        ({"input": "Z" * 5000}, "input", "prompt is too long"),
        ({"max_output_tokens": 5000}, "max_output_tokens", "max_output_tokens adds 5000"),
        ({"max_tokens": 5}, "max_tokens", "max_tokens is not a supported"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "schema"),
        (
            {"tools": [], "text": {"format": {"type": "json_schema", "schema": {"type": 1}}}},
            "text.format",
            "text.format cannot be enforced",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_field_and_the_cause(server, fields, param, words):
    response = post(server, **fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert words in error["message"]
    assert not server.service.requests


def test_the_routes_of_stored_state_say_that_there_is_none(responses, openai_sdk):
    with pytest.raises(openai.NotFoundError, match="stores no conversation"):
        responses.retrieve(responses.create(**REQUEST).id)
    with pytest.raises(openai.NotFoundError, match="stores no conversation"):
        openai_sdk.conversations.create()


def test_what_changes_nothing_is_accepted(server):
    names = inspect.signature(Responses.create).parameters.keys() - {"self", "model", "input"}
    assert post(server, **dict.fromkeys(names)).is_success
    response = post(
        server,
        store=True,
        background=False,
        truncation="disabled",
        include=["reasoning.encrypted_content"],
        reasoning={"summary": "auto"},
        text={"verbosity": "low"},
        prompt_cache_key="k",
    )
    assert response.json()["store"] is False
