"""The line that the log has for each request."""

import asyncio
import json
import logging

import pytest

from lora_serve.cluster.logs import JsonFormatter
from lora_serve.engine.request import Output, Timing, Token
from lora_serve.errors import GenerationError
from tests.api.serving import wait_until

PHASES = [f"{phase}_seconds" for phase in ("prepare", "adapter", "queue", "prefill", "decode")]


@pytest.fixture
def logged(caplog):
    """Wait for the one line of a request, and give its text and its JSON."""
    caplog.set_level(logging.INFO, "lora_serve")

    def line_of(request_id):
        def records():
            return [r for r in caplog.records if getattr(r, "fields", {}).get("id") == request_id]

        (record,) = wait_until(records)
        return record.getMessage(), json.loads(JsonFormatter().format(record))

    return line_of


def test_a_line_says_what_answered_and_counts_as_usage_does(scripted, logged):
    reply = scripted.complete(model="poet", prompt=["a b c", "d"], n=2, max_tokens=3)
    text, line = logged(reply.headers["x-request-id"])
    usage = reply.json()["usage"]
    expected = {
        "level": "INFO",
        "message": "request",
        "path": "/v1/completions",
        "status": 200,
        "model": "poet",
        "digest": scripted.service.requests[0].adapter.digest,
        "prompt_tokens": usage["prompt_tokens"],
        "output_tokens": 12,
    }
    assert line.items() >= expected.items()
    assert f" model=poet digest={line['digest']} prompt_tokens={usage['prompt_tokens']} " in text


def test_a_slow_request_is_explained_and_its_first_read_counts_towards_its_first_token(
    scripted, logged, monkeypatch
):
    """Sleeps are lower bounds, and the phases add up, so no time can hide in the wrong one."""
    resolve = scripted.service.resolve

    async def read_slowly(*arguments):
        await asyncio.sleep(0.2)
        return await resolve(*arguments)

    async def script(request):
        await asyncio.sleep(0.15)
        yield Output(request.id, (Token(70),), timing=Timing(0.03, 0.02), replica="first")
        await asyncio.sleep(0.05)
        yield Output(request.id, (Token(70),), "length", replica="second")

    monkeypatch.setattr(scripted.service, "bindings", dict)  # No adapter has been read yet.
    monkeypatch.setattr(scripted.service, "resolve", read_slowly)
    scripted.service.script = script
    _, line = logged(scripted.complete(model="org/clerk").headers["x-request-id"])
    assert line["replica"] == "first,second"
    assert line["adapter_seconds"] >= 0.229
    assert line["queue_seconds"] >= 0.099
    assert line["prefill_seconds"] == 0.02
    assert line["decode_seconds"] >= 0.049
    assert 0 <= line["prepare_seconds"] <= sum(map(line.get, PHASES)) <= line["seconds"] + 0.004

    first_token_sum = 'lora_serve_time_to_first_token_seconds_sum{model="org/clerk"} '
    metrics = scripted.http.get("/metrics").text
    assert float(metrics.partition(first_token_sum)[2].split()[0]) >= 0.349
    latency = scripted.http.get("/v1/traffic").json()["latency"]["org/clerk"]
    assert latency["first_token"]["p95"] >= latency["first_token"]["p50"] > 0.25


def test_a_stream_that_fails_or_is_left_has_its_tokens_so_far(scripted, logged):
    scripted.service.misbehave(2, GenerationError("the replica died"))
    _, line = logged(scripted.complete(stream=True).headers["x-request-id"])
    assert (line["status"], line["error"], line["output_tokens"]) == (200, "generation_failed", 2)

    scripted.service.misbehave(1)
    body = {"model": "base", "prompt": "hi", "stream": True}
    with scripted.http.stream("POST", "/v1/completions", json=body) as reply:
        next(reply.iter_lines())
    _, line = logged(reply.headers["x-request-id"])
    assert (line["status"], line["output_tokens"]) == (499, 1)


def test_a_models_name_forges_no_field_and_no_line(scripted, logged):
    name = "x tenant=acme\n\x1b[31mé"
    text, line = logged(scripted.complete(model=name).headers["x-request-id"])
    assert text.endswith(r" error=model_not_found model='x tenant=acme\n\x1b[31m\xe9'")
    assert line["model"] == name
    assert "tenant" not in line
