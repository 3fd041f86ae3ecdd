"""/v1/messages and its count_tokens, with replies that the test controls."""

import inspect

import anthropic
import pytest
from anthropic.resources.messages import Messages
from pydantic import BaseModel

from lora_serve.engine.request import Output, Token
from lora_serve.errors import GenerationError, OverloadedError, UnavailableError
from lora_serve.serving import limits
from tests.api.agents.common import (
    ANTHROPIC_TOOL,
    CUT_CALL,
    EVERY_PART,
    QUESTION,
    THOUGHT,
    anthropic_client,
    call_of,
    last_prompt,
    named_events,
)
from tests.api.scripted import ScriptedService
from tests.api.serving import serving

CONVERSATION = {"model": "base", "messages": QUESTION, "tools": [ANTHROPIC_TOOL]}
REQUEST = CONVERSATION | {"max_tokens": 500}


@pytest.fixture
def messages(server, anthropic_sdk):
    return anthropic_sdk.messages


@pytest.fixture(params=["whole", "streamed"])
def create(request, messages):
    def final_message(**fields):
        if request.param == "whole":
            return messages.create(**REQUEST | fields)
        with messages.stream(**REQUEST | fields) as stream:
            return stream.get_final_message()

    return final_message


def post(server, **fields):
    return server.http.post("/v1/messages", json=REQUEST | fields)


@pytest.mark.parametrize("per_output", [1, 7, 1000])
def test_thinking_text_and_calls_are_blocks(server, create, per_output):
    server.service.say(EVERY_PART, per_output)
    message = create()
    thinking, text, *calls = message.content
    assert (thinking.thinking, text.text) == ("Two cities.", "Looking.")
    assert thinking.signature
    assert [(call.name, call.input) for call in calls] == [
        ("weather", {"city": "Oslo"}),
        ("weather", {"city": "Lima"}),
    ]
    assert calls[0].id != calls[1].id

    encode = server.service.tokenizer.encode
    assert message.usage.output_tokens == len(encode(EVERY_PART)) + 1
    assert message.usage.output_tokens_details.thinking_tokens == len(encode(THOUGHT))


def test_the_events_in_order(server):
    server.service.say(EVERY_PART, per_output=1000)
    events = named_events(post(server, stream=True))
    assert [event.get("delta", {}).get("type", event["type"]) for event in events] == [
        "message_start",
        *("content_block_start", "thinking_delta", "signature_delta", "content_block_stop"),
        *("content_block_start", "text_delta", "content_block_stop"),
        *("content_block_start", "input_json_delta", "content_block_stop") * 2,
        "message_delta",
        "message_stop",
    ]


@pytest.mark.parametrize(
    ("reply", "fields", "reason", "last_block"),
    [
        ("ABC", {}, "end_turn", "ABC"),
        ("", {}, "end_turn", ""),
        ("ABC", {"stop_sequences": ["X", "C"]}, "stop_sequence", "AB"),
        ("ABC", {"stop_token_ids": "C"}, "end_turn", "AB"),
        ("ABC", {"max_tokens": 2}, "max_tokens", "AB"),
        ("ABC", {"max_tokens": 0}, "max_tokens", ""),
        ("ABC", {"max_tokens": 32000}, "end_turn", "ABC"),
        ("Z" * 5000, {"max_tokens": 5000}, "model_context_window_exceeded", None),
        (call_of("Oslo"), {}, "tool_use", {"city": "Oslo"}),
        (call_of("Oslo") + "Z", {"stop_sequences": ["Z"]}, "tool_use", {"city": "Oslo"}),
        (call_of("Oslo") + "ZZZ", {"max_tokens": -4}, "max_tokens", {"city": "Oslo"}),
        (CUT_CALL + "ZZZ", {"max_tokens": -2}, "max_tokens", {"days": 2}),
        (CUT_CALL + "C", {"stop_sequences": ["C"]}, "stop_sequence", {"days": 2}),
        (CUT_CALL, {}, "end_turn", {"days": 2}),
    ],
    ids=lambda value: "" if len(str(value)) > 30 else str(value),
)
def test_every_way_to_end(server, create, reply, fields, reason, last_block):
    """A negative limit counts from the end of the reply."""
    encode = server.service.tokenizer.encode
    fields = dict(fields)
    if "stop_token_ids" in fields:
        fields["stop_token_ids"] = encode(fields["stop_token_ids"])
    if fields.get("max_tokens", 0) < 0:
        fields["max_tokens"] += len(encode(reply))
    server.service.say(reply, per_output=1 + len(reply) // 50)
    message = create(extra_body=fields)
    assert message.stop_reason == reason
    assert message.stop_sequence == ("C" if reason == "stop_sequence" else None)
    (block,) = message.content
    if last_block is None:
        assert message.usage.input_tokens + message.usage.output_tokens == 4096
    else:
        assert (block.text if block.type == "text" else block.input) == last_block


@pytest.mark.parametrize("arguments", ['{"city": Oslo}', '{"a": 1 "b": 2}', '{"days": 1e999}'])
def test_a_call_whose_input_cannot_be_given_is_not_to_be_run(server, messages, arguments):
    server.service.say(call_of("Oslo").replace('{"city": "Oslo"}', arguments))
    message = messages.create(**REQUEST)
    assert message.stop_reason == "schema_enforcement_failed"
    *_, ending, _ = named_events(post(server, stream=True))
    assert ending["delta"]["stop_reason"] == message.stop_reason


def test_a_tools_examples_reach_the_model(server, messages):
    messages.create(**REQUEST | {"tools": [ANTHROPIC_TOOL | {"input_examples": [{"city": "Rio"}]}]})
    assert '"examples": [{"city": "Rio"}]' in last_prompt(server)


def test_the_client_finds_the_requests_id(messages):
    assert messages.create(**REQUEST, extra_headers={"X-Request-Id": "a"})._request_id == "a"


def test_a_message_can_be_sent_back(server, create):
    server.service.say(EVERY_PART)
    content = create().content
    oslo, lima = content[2].id, content[3].id
    results = [
        {"type": "tool_result", "tool_use_id": oslo, "content": [{"type": "text", "text": "Rain"}]},
        {"type": "tool_result", "tool_use_id": lima, "content": "no such city", "is_error": True},
        {"type": "text", "text": "Well?", "cache_control": {"type": "ephemeral"}},
    ]
    turns = [{"role": "assistant", "content": content}, {"role": "user", "content": results}]
    create(messages=[*QUESTION, *turns])
    assert last_prompt(server).endswith(
        f"<s>assistant\n<think>Two cities.</think>Looking.{call_of('Oslo')}{call_of('Lima')}</s>\n"
        f"<s>tool{oslo}\nRain</s>\n<s>tool{lima}\nError: no such city</s>\n"
        "<s>user\nWell?</s>\n<s>assistant\n"
    )


@pytest.mark.parametrize(
    ("last", "ending"),
    [
        ({"role": "user", "content": "Now."}, "Weather?\nNow.</s>\n<s>assistant\n"),
        ({"role": "assistant", "content": "It is"}, "Weather?</s>\n<s>assistant\nIt is"),
        ({"role": "assistant", "content": ""}, "Weather?</s>\n<s>assistant\n"),
    ],
)
def test_neighbours_of_one_role_are_joined_and_the_assistants_text_is_continued(
    server, last, ending
):
    post(server, messages=[*QUESTION, last], tools=[]).raise_for_status()
    assert last_prompt(server) == f"<s>user\n{ending}"


def test_structured_output_is_parsed_by_the_client(server, messages):
    class Sky(BaseModel):
        is_clear: bool

    server.service.say('{"is_clear": true}')
    assert messages.parse(**REQUEST, output_format=Sky).parsed_output == Sky(is_clear=True)
    assert "is_clear" in server.service.requests[-1].params.grammar


@pytest.mark.parametrize(
    "fields",
    [
        {"system": "Be brief.", "thinking": {"type": "disabled"}},
        {"tool_choice": {"type": "none"}},
        {"tool_choice": {"type": "any"}},
        {"output_config": {"format": {"type": "json_schema", "schema": {"type": "boolean"}}}},
    ],
)
def test_the_count_is_the_length_of_the_prompt(server, messages, fields):
    count = messages.count_tokens(**CONVERSATION | fields).input_tokens
    assert not server.service.requests
    assert messages.create(**REQUEST | fields).usage.input_tokens == count
    assert len(server.service.requests[-1].prompt_token_ids) == count


def test_a_prompt_is_counted_past_the_context_and_up_to_a_limit(messages):
    def count(text):
        return messages.count_tokens(model="base", messages=[{"role": "user", "content": text}])

    assert count("Z" * 100_001).input_tokens == count("Z").input_tokens + 100_000
    with pytest.raises(anthropic.BadRequestError, match=str(limits.MAX_TOKENIZE_LENGTH)):
        count("Z" * limits.MAX_TOKENIZE_LENGTH)


def test_cached_tokens_are_counted_apart(server, create):
    async def script(request):
        yield Output(request.id, (Token(70),), "length", num_cached_tokens=16)

    server.service.script = script
    usage = create().usage
    assert usage.cache_read_input_tokens == 16
    assert usage.input_tokens == len(server.service.requests[-1].prompt_token_ids) - 16


@pytest.mark.parametrize(
    ("num_tokens", "error", "status", "error_type"),
    [
        (0, OverloadedError("the queue is full"), 429, "rate_limit_error"),
        (0, UnavailableError("no replica is ready"), 503, "overloaded_error"),
        (2, GenerationError("the logits are not finite"), None, "api_error"),
    ],
)
def test_a_failure_has_anthropics_shape(server, create, num_tokens, error, status, error_type):
    server.service.misbehave(num_tokens, error)
    with pytest.raises(anthropic.APIStatusError) as failure:
        create()
    expected = {"type": "error", "error": {"type": error_type, "message": str(error)}}
    assert failure.value.body == expected
    assert status in (None, failure.value.status_code)


def test_keys_and_unknown_models(tokenizer):
    with serving(ScriptedService(tokenizer), tokenizer, api_key="api") as server:
        request = REQUEST | {"tools": []}
        with anthropic_client(server, api_key="api") as client:
            assert client.messages.create(**request).stop_reason == "end_turn"
            with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
                client.messages.create(**request | {"model": "claude"})
            with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
                client.with_options(api_key="other").messages.create(**request)


def user_says(block):
    return {"messages": [{"role": "user", "content": [block]}]}


IMAGE = {"type": "image", "source": {"type": "url", "url": "data:,"}}
RESULT = {"type": "tool_result", "tool_use_id": "a"}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": "Z" * 5000}]}, "prompt is too long"),
        (user_says(IMAGE), "messages[0].content[0] has the type 'image'"),
        (user_says({"type": "text"}), "messages[0].content[0].text is required"),
        (user_says({"text": "a"}), "messages[0].content[0] must have a type"),
        (user_says(RESULT | {"content": [IMAGE]}), "content[0].content[0] has the type 'image'"),
        (user_says({"type": "thinking"}), "has the role user, and cannot hold thinking"),
        (
            {"messages": [{"role": "user", "content": [RESULT] * (limits.MAX_MESSAGES + 1)}]},
            f"more than {limits.MAX_MESSAGES} messages",
        ),
        ({"system": [IMAGE]}, "system[0] has the type 'image'"),
        ({"tools": [{"type": "web_search_20250305"}]}, "'web_search_20250305', but only functions"),
        ({"tools": [{"name": "clock"}]}, "tools[0].input_schema is required"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice must have a name"),
        ({"tool_choice": {"type": "tool", "name": "clock"}}, "clock, which is not among"),
        ({"container": "c"}, "container is not supported"),
        ({"mcp_servers": [{"type": "url"}]}, "mcp_servers is not supported"),
        ({"thread": {"type": "create"}}, "thread is not supported"),
        ({"context_management": {"edits": [{"type": "compact"}]}}, "context_management.edits[0]"),
        ({"stop_sequences": ["a"] * (limits.MAX_STOPS + 1)}, "stop_sequences"),
        (
            {
                "tools": [],
                "output_config": {"format": {"type": "json_schema", "schema": {"type": 1}}},
            },
            "output_config.format cannot be enforced",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_field_and_the_cause(server, fields, words):
    response = post(server, **fields)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert words in error["message"]
    assert not server.service.requests


def test_what_changes_nothing_is_accepted(server):
    names = inspect.signature(Messages.create).parameters.keys() - {"self", *REQUEST}
    assert post(server, **dict.fromkeys(names)).is_success
    fields = {
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "cache_control": {"type": "ephemeral"},
        "service_tier": "auto",
        "mcp_servers": [],
    }
    assert server.http.post("/v1/messages?beta=true", json=REQUEST | fields).is_success
