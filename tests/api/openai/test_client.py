"""The openai package against the real engine, with PEFT as the judge."""

import asyncio
import json
from typing import Literal

import openai
import pydantic
import pytest
from transformers import AutoTokenizer

from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions

HELLO = [{"role": "user", "content": "Hello"}]
IDS = {"return_token_ids": True, "ignore_eos": True}


class Trip(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]
    days: int = pydantic.Field(ge=1, le=9)


def reference(folders, model, token_ids):
    return tiny.reference_logprobs(
        folders["base"], None if model == "base" else folders[model], token_ids
    )


def completion_ids(real, model="base", prompt="Hello", extra=None, **options):
    options = {"temperature": 0} | options
    reply = real.client.completions.create(
        model=model, prompt=prompt, extra_body=IDS | (extra or {}), **options
    )
    return [choice.token_ids for choice in reply.choices]


@pytest.mark.parametrize("max_tokens", [0, 5])
def test_echo_scores_the_prompt_and_the_reply(real, folders, max_tokens):
    prompt = "né<|end|>e"
    (choice,) = real.client.completions.create(
        model="wide",
        prompt=prompt,
        max_tokens=max_tokens,
        echo=True,
        logprobs=3,
        temperature=2,
        seed=1,
        extra_body=IDS,
    ).choices
    token_ids = choice.prompt_token_ids + choice.token_ids
    expected = reference(folders, "wide", token_ids)
    reported = choice.logprobs
    assert (len(choice.token_ids), choice.finish_reason) == (max_tokens, "length")
    assert choice.text == prompt + tiny.make_tokenizer().decode(
        choice.token_ids, skip_special_tokens=True
    )
    assert reported.tokens[:5] == ["n", "bytes:\\xc3", "bytes:\\xa9", "<|end|>", "e"]
    assert reported.text_offset[:6] == [0, 1, 1, 2, 9, 10][: len(token_ids)]
    assert reported.token_logprobs[0] is reported.top_logprobs[0] is None
    for position, token_id in enumerate(token_ids[1:]):
        assert reported.token_logprobs[position + 1] == pytest.approx(
            expected[position, token_id].item(), abs=1e-3
        )
        top = sorted(reported.top_logprobs[position + 1].values(), reverse=True)
        assert top[:3] == pytest.approx(expected[position].topk(3).values.tolist(), abs=1e-3)
    assert (expected - reference(folders, "base", token_ids)).abs().max() > 0.1


@pytest.mark.parametrize("model", ["base", "narrow", "chatty"])
def test_chat_follows_the_template_and_peft(real, folders, model):
    reply = real.client.chat.completions.create(
        model=model,
        messages=HELLO,
        max_completion_tokens=6,
        temperature=0,
        logprobs=True,
        top_logprobs=2,
        extra_body=IDS,
    )
    (choice,) = reply.choices
    tokenizer = AutoTokenizer.from_pretrained(folders["chatty" if model == "chatty" else "base"])
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    expected = reference(folders, model, prompt + choice.token_ids)[len(prompt) - 1 : -1].topk(2)
    assert choice.token_ids == expected.indices[:, 0].tolist()
    assert choice.message.content == tokenizer.decode(choice.token_ids, skip_special_tokens=True)
    for entry, top in zip(choice.logprobs.content, expected.values.tolist(), strict=True):
        assert [entry.logprob, entry.top_logprobs[1].logprob] == pytest.approx(top, abs=1e-3)
    assert reply.model == model
    assert reply.usage.prompt_tokens == len(prompt)
    assert reply.usage.completion_tokens == 6


def test_several_prompts_and_choices_equal_each_prompt_alone(real):
    options = {"n": 3, "temperature": 1, "seed": -5, "max_tokens": 4}
    reply = real.client.completions.create(
        model="wide", prompt=["ab", "cde"], extra_body=IDS, **options
    )
    alone = completion_ids(real, "wide", "ab", **options) + completion_ids(
        real, "wide", [list(b"cde")], **options
    )
    assert [(choice.index, choice.token_ids) for choice in reply.choices] == list(enumerate(alone))
    assert len(set(map(tuple, alone))) == 6
    assert reply.usage.prompt_tokens == 5
    assert reply.usage.completion_tokens == 24
    assert reply.usage.total_tokens == 29


def test_an_async_stream_adds_up_to_the_whole_reply(real):
    request = {
        "model": "medusa",
        "messages": HELLO,
        "n": 2,
        "seed": 3,
        "max_tokens": 30,
        "extra_body": IDS,
    }

    async def both():
        async with openai.AsyncOpenAI(base_url=f"{real.url}/v1", api_key="unused") as client:
            create = client.chat.completions.create
            stream = await create(**request, stream=True, stream_options={"include_usage": True})
            return [chunk async for chunk in stream], await create(**request)

    (*chunks, last), whole = asyncio.run(both())
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.delta.content for part in parts) == choice.message.content
        assert [token for part in parts for token in part.token_ids] == choice.token_ids
        assert (parts[0].delta.role, parts[-1].finish_reason) == ("assistant", "length")
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_sampling_parameters_reach_the_engine(real):
    greedy = completion_ids(real)
    hot = {"temperature": 5, "seed": 0}
    assert completion_ids(real, **hot) != greedy
    assert completion_ids(real, **hot, extra={"top_k": 1}) == greedy
    assert completion_ids(real, **hot, extra={"min_p": 1}) == greedy
    assert completion_ids(real, **hot, top_p=1e-6) == greedy
    assert completion_ids(real, logit_bias={"65": 100}) == [[65] * 16]
    nudged = {"logit_bias": {"65": 6}, "max_tokens": 40}
    unpunished = completion_ids(real, **nudged)
    for penalty in (
        {"presence_penalty": 2},
        {"frequency_penalty": 2},
        {"extra": {"repetition_penalty": 9}},
    ):
        assert completion_ids(real, **nudged, **penalty) != unpunished


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 5e-324},
        {"temperature": 100, "top_k": 2**31 - 1, "seed": 2**64 - 1},
        {"top_p": 0, "min_p": 1, "seed": -(2**63)},
        {"repetition_penalty": 0.01, "logit_bias": dict.fromkeys(range(tiny.VOCAB_SIZE), -100)},
        {"prompt": [0] * 1023, "max_tokens": None, "logprobs": 20, "echo": True},
        {"max_tokens": 0, "response_format": {"type": "json_object"}},
    ],
    ids=lambda fields: "-".join(fields),
)
def test_the_engine_takes_the_edges_of_what_the_api_accepts(real, fields):
    response = real.complete(**fields)
    assert response.status_code == 200, response.text


def test_the_end_token_ends_a_reply_and_has_no_text(real):
    (choice,) = real.complete(logit_bias={tiny.END_TOKEN: 100}, return_token_ids=True).json()[
        "choices"
    ]
    assert choice["text"] == ""
    assert choice["token_ids"] == [tiny.END_TOKEN]
    assert choice["finish_reason"] == "stop"


def test_usage_counts_cached_tokens_and_accepted_drafts(real):
    def usage(**fields):
        return real.complete(prompt="cached " * 20, **fields).json()["usage"]

    cached = [usage(cache_salt=salt)["prompt_tokens_details"]["cached_tokens"] for salt in "aab"]
    assert cached[0] == cached[2] == 0 < cached[1]
    details = usage(model="medusa", temperature=0, max_tokens=200, ignore_eos=True)[
        "completion_tokens_details"
    ]
    assert details["accepted_prediction_tokens"] > 0


@pytest.mark.filterwarnings(
    "ignore:Found missing adapter keys"
)  # PEFT, of the other adapter's keys
def test_a_weighted_sum_matches_peft(real, folders):
    scales = {"wide": 0.5, "mlp": -1.5}
    model = tiny.reference_model(folders["base"], folders["wide"])
    model.load_adapter(folders["mlp"], "mlp")
    model.add_weighted_adapter(
        ["default", "mlp"], list(scales.values()), "sum", combination_type="cat"
    )
    model.set_adapter("sum")
    adapters = [{"name": name, "scale": scale} for name, scale in scales.items()]
    reply = real.complete(
        prompt="Hello", adapters=adapters, echo=True, logprobs=0, max_tokens=0
    ).json()
    expected = tiny.logprobs_of(model, b"Hello")[range(4), list(b"ello")].tolist()
    assert reply["choices"][0]["logprobs"]["token_logprobs"][1:] == pytest.approx(
        expected, abs=1e-3
    )


@pytest.mark.parametrize("model", ["wide", "medusa", "chatty"])
def test_parse_gets_its_schema_from_a_random_model(real, model):
    reply = real.client.chat.completions.parse(
        model=model, messages=HELLO, response_format=Trip, n=3, seed=0
    )
    assert all(isinstance(choice.message.parsed, Trip) for choice in reply.choices)


def test_json_object(real):
    closing = {ord(character): 8 for character in '"}'}
    reply = real.chat(
        response_format={"type": "json_object"}, logit_bias=closing, seed=0, n=3
    ).json()
    assert all(
        isinstance(json.loads(choice["message"]["content"]), dict) for choice in reply["choices"]
    )


@pytest.mark.parametrize(
    "tool_choice", ["required", {"type": "function", "function": {"name": "book"}}]
)
def test_a_grammar_makes_any_model_call_a_tool(real, tool_choice):
    tools = [openai.pydantic_function_tool(Trip, name=name) for name in ("price", "book")]
    request = {"model": "narrow", "messages": HELLO, "tool_choice": tool_choice, "seed": 1}
    request |= {
        "tools": tools[1:] if tool_choice == "required" else tools,
        "parallel_tool_calls": False,
    }
    with real.client.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    whole = real.client.chat.completions.parse(**request)
    choices = [*streamed.choices, *whole.choices]
    (first,), (second,) = (choice.message.tool_calls for choice in choices)
    assert first.function.name == second.function.name == "book"
    assert Trip.model_validate_json(first.function.arguments) == second.function.parsed_arguments
    assert {choice.finish_reason for choice in choices} == {"tool_calls"}
