"""lorax-client, unchanged, against the real engine."""

import asyncio
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from lora_serve import errors
from tests import tiny
from tests.api.serving import events_of

lorax = pytest.importorskip("lorax", reason="pip install --no-deps lorax-client")
pytestmark = pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince20")

SHORT = {"max_new_tokens": 8, "ignore_eos_token": True}


def scored(tokens):
    return [(token.id, token.logprob) for token in tokens]


def test_medusa_three_loras_and_the_base_in_one_batch(real):
    def run(job):
        options = SHORT | {"adapter_id": job[0], "adapter_source": "local", "max_new_tokens": 32}
        reply = lorax.Client(real.url).generate(job[1], **options)
        return tuple(scored(reply.details.tokens))

    kinds = [
        (name, prompt)
        for name in ("medusa", "wide", "narrow", "mlp", None)
        for prompt in ("a", "Hello there")
    ]
    alone = {job: run(job) for job in kinds}
    assert len(set(alone.values())) == 8  # Medusa gives the base's tokens
    jobs = kinds * 10
    random.Random(0).shuffle(jobs)
    real.service.executor.plans.clear()
    with ThreadPoolExecutor(10) as workers:
        assert list(workers.map(run, jobs)) == [alone[job] for job in jobs]
    plans = real.service.executor.plans
    assert any(
        len(plan.adapters) >= 3 and plan.drafters and -1 in plan.token_lora_indices
        for plan in plans
    )


def test_details_match_peft(real, folders):
    options = {
        "decoder_input_details": True,
        "return_k_alternatives": 2,
        "return_full_text": True,
        "truncate": 3,
    }
    reply = lorax.Client(real.url).generate("Hello", adapter_id="wide", **options, **SHORT)
    details = reply.details
    tokens = details.prefill + details.tokens
    expected = tiny.reference_logprobs(
        folders["base"], folders["wide"], [token.id for token in tokens]
    )
    assert [token.text for token in details.prefill] == list("llo")
    for token, row in zip(tokens[1:], expected, strict=False):
        assert token.logprob == pytest.approx(row[token.id].item(), abs=1e-3)
    assert [[other.id for other in t.alternative_tokens] for t in details.tokens] == expected[
        2:-1
    ].topk(2).indices.tolist()
    assert [token.id for token in details.tokens] == expected[2:-1].argmax(-1).tolist()
    assert reply.generated_text == "Hello" + "".join(
        token.text for token in details.tokens if not token.special
    )
    assert details.finish_reason == "length"
    assert details.prompt_tokens == 3
    assert details.generated_tokens == 8
    assert details.seed is None


def test_streams_equal_the_whole_reply_whose_seed_they_reuse(real):
    options = {"adapter_id": "medusa", "temperature": 0.9, **SHORT}
    whole = lorax.Client(real.url).generate("Hello", **options)
    options["seed"] = whole.details.seed

    async def read():
        return [
            event async for event in lorax.AsyncClient(real.url).generate_stream("Hello", **options)
        ]

    for events in (
        list(lorax.Client(real.url).generate_stream("Hello", **options)),
        asyncio.run(read()),
    ):
        assert [event.token for event in events] == whole.details.tokens
        assert [event.generated_text for event in events] == [None] * 7 + [whole.generated_text]
        assert events[-1].details.generated_tokens == 8


def test_a_linear_merge_is_the_weighted_sum(real):
    def merged(strategy):
        merge = lorax.MergedAdapters(
            ids=["wide", "mlp"], weights=[0.5, 2], merge_strategy=strategy, density=0
        )
        return lorax.Client(real.url).generate("Hello", merged_adapters=merge, **SHORT)

    adapters = [{"name": "wide", "scale": 0.5}, {"name": "mlp", "scale": 2}]
    ours = real.complete(
        prompt="Hello", adapters=adapters, temperature=0, max_tokens=8, logprobs=0, ignore_eos=True
    )
    assert [t.logprob for t in merged("linear").details.tokens] == ours.json()["choices"][0][
        "logprobs"
    ]["token_logprobs"]
    with pytest.raises(lorax.errors.ValidationError, match="'ties' is not supported"):
        merged("ties")


def test_response_format(real):
    shape = {
        "type": "json_object",
        "schema": {"type": "array", "items": {"type": "boolean"}, "maxItems": 3},
    }
    reply = lorax.Client(real.url).generate("Hello", response_format=shape)
    assert set(json.loads(reply.generated_text)) <= {True, False}
    assert (reply.details.finish_reason, reply.details.tokens[-1].special) == ("eos_token", True)


def test_the_stop_sequence_stays_in_the_text(scripted):
    scripted.service.say("A🙂BCD", per_output=50)
    reply = lorax.Client(scripted.url).generate("hi", stop_sequences=["BC"])
    assert (reply.generated_text, reply.details.finish_reason) == ("A🙂BC", "stop_sequence")
    assert [token.text for token in reply.details.tokens] == ["A", "", "", "", "🙂", "B", "C"]


def test_the_plain_routes(scripted):
    body = {"inputs": "hi", "parameters": {"adapter_id": "poet"}}
    assert scripted.http.post("/generate", json=body).json() == {
        "generated_text": "the quick brown fox"
    }
    assert (
        events_of(scripted.http.post("/generate_stream", json=body))[-1]["generated_text"]
        == "the quick brown fox"
    )
    assert {request.adapter for request in scripted.service.requests} == {
        scripted.service.adapters["poet"]
    }


@pytest.mark.parametrize(
    ("options", "failure", "raised", "message"),
    [
        ({"adapter_id": "nobody"}, None, "NotFoundError", "nobody"),
        ({"max_new_tokens": 9999}, None, "ValidationError", "context"),
        ({"typical_p": 0.5}, None, "ValidationError", "typical_p"),
        ({"watermark": True}, None, "ValidationError", "watermark"),
        ({"adapter_source": "pbase"}, None, "ValidationError", "adapter_source"),
        ({}, (0, errors.ForbiddenError("not allowed")), "ValidationError", "not allowed"),
        ({}, (0, errors.OverloadedError("full")), "OverloadedError", "full"),
        ({}, (2, errors.GenerationError("not finite")), "GenerationError", "not finite"),
    ],
)
def test_errors_have_the_clients_types(scripted, options, failure, raised, message):
    if failure:
        scripted.service.misbehave(*failure)
    client = lorax.Client(scripted.url)
    for call in (client.generate, client.generate_stream):
        with pytest.raises(getattr(lorax.errors, raised), match=message):
            list(call("hi", **options))
