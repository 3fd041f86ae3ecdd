"""From a `GenerationInput` to deltas, with no protocol and no HTTP."""

import asyncio

import pytest

from lora_serve import SamplingParams
from lora_serve.errors import RequestError
from lora_serve.serving.inputs import GenerationInput, RequestInfo, ToolChoice
from lora_serve.serving.metering.request_metrics import RequestMetrics
from lora_serve.serving.model_resolver import ModelResolver
from lora_serve.serving.pipeline import Pipeline
from lora_serve.text.chat_template import Conversation
from lora_serve.text.output_processor import Finish
from lora_serve.text.tokenizer import ChatOptions
from lora_serve.text.tool_calls import Function

HELLO = [{"role": "user", "content": "hi"}]
MAY_CALL = ToolChoice([Function("now")], is_required=False, allows_parallel_calls=True)


def prepare(service, *, is_large=False, stop=(), **fields):
    if "tool_choice" in fields:
        fields["prompts"] = [Conversation(HELLO, [{"function": {"name": "now"}}])]
    defaults = {
        "info": RequestInfo("trace-1", is_large),
        "model": "",
        "prompts": ["hi"],
        "prompt_param": "prompt",
        "params": SamplingParams(max_tokens=200, stop=stop, logprobs=1),
    }
    resolver = ModelResolver(service, service.tokenizer, "base")
    pipeline = Pipeline(service, resolver, RequestMetrics())
    return asyncio.run(pipeline.prepare(GenerationInput(**defaults | fields)))


def streamed(generation):
    async def read():
        return [delta async for delta in generation.stream()]

    return asyncio.run(read())


@pytest.mark.parametrize("is_large", [False, True])
def test_each_kind_of_prompt_becomes_its_tokens(service, tokenizer, is_large):
    prompts = ["the fox", [5, 6], Conversation(HELLO, [], ChatOptions())]
    generation = prepare(service, prompts=prompts, is_large=is_large)
    assert [list(choice.request.prompt_token_ids) for choice in generation.choices] == [
        tokenizer.encode("the fox"),
        [5, 6],
        tokenizer.encode_chat(HELLO),
    ]


def test_a_bad_last_prompt_is_refused_before_any_choice_runs(service):
    with pytest.raises(RequestError, match="outside the vocabulary"):
        prepare(service, prompts=["fine", [9999]])
    assert service.requests == []


def test_engine_request_ids_begin_with_the_clients_and_never_repeat(service):
    generations = [prepare(service, prompts=["a", "b"], n=2) for _ in range(2)]
    ids = [choice.request.id for generation in generations for choice in generation.choices]
    assert len(set(ids)) == 8
    assert all(request_id.startswith("trace-1-") for request_id in ids)


@pytest.mark.parametrize("per_output", [1, 3, 500])
def test_a_whole_reply_is_its_deltas_joined(service, per_output):
    calls = [f'<tool_call>{{"name": "now", "arguments": {{"é": {i}}}}}</tool_call>' for i in (1, 2)]
    kept = f"Ask 🙂{calls[0]}{calls[1]}END"
    service.say(f"{kept} and more", per_output)
    deltas = streamed(prepare(service, tool_choice=MAY_CALL, stop="END"))
    (whole,) = asyncio.run(prepare(service, tool_choice=MAY_CALL, stop="END").complete())

    assert whole.text == "".join(delta.text for delta in deltas) == "Ask 🙂"
    assert list(whole.tokens) == [token for delta in deltas for token in delta.tokens]
    assert list(whole.token_texts) == [text for delta in deltas for text in delta.token_texts]
    assert "".join(whole.token_texts) == kept
    assert (
        whole.finish == deltas[-1].finish == Finish("stop", stop_string="END", awaits_results=True)
    )
    assert [(call.position, call.name, call.arguments) for call in whole.tool_calls] == [
        (0, "now", '{"é": 1}'),
        (1, "now", '{"é": 2}'),
    ]
    streamed_arguments = "".join(call.arguments for delta in deltas for call in delta.tool_calls)
    assert streamed_arguments == '{"é": 1}{"é": 2}'


def test_a_tool_calls_arguments_count_towards_the_limit_of_a_whole_reply(service, monkeypatch):
    """The limit lies between what the tokens take and what they take with the arguments."""
    monkeypatch.setattr("lora_serve.serving.limits.MAX_UNSENT_BYTES", 7000)
    service.say('<tool_call>{"name": "now", "arguments": {"a": "' + "<added é>" * 120)
    with pytest.raises(RequestError, match="outgrew"):
        asyncio.run(prepare(service, tool_choice=MAY_CALL).complete())
