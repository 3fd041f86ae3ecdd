"""What the server holds for a request at the limits, and replies that are written in pieces."""

import asyncio
import tracemalloc

import pytest

from lora_serve.api.http import json_pieces
from lora_serve.engine.request import Output, Token
from lora_serve.errors import OverloadedError
from lora_serve.serving import limits
from tests.api.serving import events_of, wait_until

HELLO = [{"role": "user", "content": "hi"}]
ALTERNATIVES = {"logprobs": True, "top_logprobs": 20}


def token_at(position):
    token_id = 3 + position % 290
    return Token(
        token_id, -position / 7, tuple((token_id + i, -position / 7 - i) for i in range(20))
    )


async def to_the_end(request):
    """Makes `max_tokens` tokens, and scores the prompt if asked."""
    scores_prompt = request.params.prompt_logprobs is not None
    scored = tuple(map(token_at, range(len(request.prompt_token_ids) - 1))) if scores_prompt else ()
    for position in range(request.max_tokens):
        reason = "length" if position + 1 == request.max_tokens else None
        yield Output(request.id, (token_at(position),), reason, () if position else scored)


@pytest.mark.slow
def test_a_reply_with_many_log_probabilities_takes_less_memory_than_its_text(scripted):
    scripted.service.script = to_the_end
    body = {"model": "base", "messages": HELLO, "n": 16, "max_tokens": 250, **ALTERNATIVES}
    assert scripted.chat().is_success
    tracemalloc.start()
    try:
        with scripted.http.stream("POST", "/v1/chat/completions", json=body) as response:
            num_bytes = sum(map(len, response.iter_raw()))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert num_bytes > 16 * 250 * 21 * 40
    assert peak < num_bytes


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (
            "/v1/chat/completions",
            {"model": "base", "messages": HELLO, "max_tokens": 70, "n": 2, **ALTERNATIVES},
        ),
        (
            "/v1/completions",
            {"model": "base", "prompt": ["é🙂" * 50, [5] * 300], "echo": True, "logprobs": 20},
        ),
        (
            "/v1/completions",
            {"model": "base", "prompt": "a" * 300, "echo": True, "logprobs": 1, "stream": True},
        ),
        (
            "/",
            {
                "inputs": "a" * 300,
                "parameters": {"max_new_tokens": 40, "decoder_input_details": True},
            },
        ),
        ("/tokenize", {"prompt": "a" * 600}),
    ],
    ids=["chat", "echo", "stream", "lorax", "tokenize"],
)
def test_a_reply_in_pieces_is_the_same_text(scripted, monkeypatch, path, fields):
    scripted.service.script = to_the_end
    monkeypatch.setattr("lora_serve.api.openai.formatter.time.time", lambda: 0)
    monkeypatch.setattr(json_pieces, "_PIECE_LENGTH", 1000)
    texts = []
    for threshold in (10**9, -1):
        monkeypatch.setattr(json_pieces, "_MAX_SMALL_SIZE", threshold)
        response = scripted.http.post(path, json=fields, headers={"X-Request-Id": "same"})
        assert response.is_success
        texts.append(response.text)
    assert "content-length" not in response.headers
    assert texts[0] == texts[1]


def test_packing_changes_no_log_probability(scripted):
    scripted.service.script = to_the_end
    (choice,) = scripted.chat(max_tokens=300, **ALTERNATIVES).json()["choices"]
    reported = [
        [other["logprob"] for other in entry["top_logprobs"]]
        for entry in choice["logprobs"]["content"]
    ]
    assert reported == [
        [logprob for _, logprob in token_at(position).top] for position in range(300)
    ]


def test_the_limit_is_on_what_a_reply_holds_not_on_what_it_could(scripted, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNSENT_BYTES", 1 << 20)
    assert scripted.chat(n=128, **ALTERNATIVES).is_success
    scripted.service.script = to_the_end
    response = scripted.chat(n=128, **ALTERNATIVES)
    assert (response.status_code, scripted.service.running) == (400, 0)
    assert "limit of 1048576 bytes; stream it" in response.text


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "is_whole"), [(limits.MAX_UNSENT_BYTES, True), (1 << 16, False)])
def test_a_client_that_reads_late_gets_every_token_unless_it_falls_too_far_behind(
    scripted, monkeypatch, limit, is_whole
):
    monkeypatch.setattr(limits, "MAX_UNSENT_BYTES", limit)
    # The sockets' buffers may take most of the reply, and only packed deltas count.
    monkeypatch.setattr("lora_serve.serving.unsent._MAX_UNPACKED_DELTAS", 16)
    scripted.service.script = to_the_end
    body = {
        "model": "base",
        "messages": HELLO,
        "n": 4,
        "max_tokens": 2500,
        "stream": True,
        **ALTERNATIVES,
    }
    with scripted.http.stream("POST", "/v1/chat/completions", json=body) as response:
        wait_until(lambda: scripted.service.running == 0)
        response.read()
    *chunks, last, _ = events_of(response)
    if not is_whole:
        assert "bytes behind" in last["error"]["message"]
        return
    choices = [chunk["choices"][0] for chunk in (*chunks, last)]
    for index in range(4):
        logprobs = [c["logprobs"]["content"][0]["logprob"] for c in choices if c["index"] == index]
        assert logprobs == [-position / 7 for position in range(2500)]


@pytest.mark.parametrize("stream", [False, True])
def test_choices_with_a_large_schema_run_a_few_at_a_time_and_wait_for_room(scripted, stream):
    most_at_once = 0
    refused = set()

    async def script(request):
        nonlocal most_at_once
        most_at_once = max(most_at_once, scripted.service.running)
        await asyncio.sleep(0.03)
        if len(scripted.service.requests) > 1000 and not refused:
            refused.add(request.id)
            raise OverloadedError("the queue is full")
        async for output in to_the_end(request):
            yield output

    scripted.service.script = script
    schema = {"enum": [f"{number:040}" for number in range(20_000)]}
    response_format = {"type": "json_schema", "json_schema": {"schema": schema}}
    response = scripted.complete(
        prompt=["a"] * 8, n=128, max_tokens=4, response_format=response_format, stream=stream
    )
    replies = events_of(response)[:-1] if stream else [response.json()]
    finished = [
        choice["index"]
        for reply in replies
        for choice in reply["choices"]
        if choice["finish_reason"]
    ]
    assert sorted(finished) == list(range(1024))
    assert refused
    assert 1 < most_at_once < 80


def test_continuous_usage_counts_what_has_been_sent(scripted):
    scripted.service.script = to_the_end
    response = scripted.complete(
        n=3, max_tokens=5, stream=True, stream_options={"continuous_usage_stats": True}
    )
    assert [chunk["usage"]["completion_tokens"] for chunk in events_of(response)[:-1]] == list(
        range(1, 16)
    )
