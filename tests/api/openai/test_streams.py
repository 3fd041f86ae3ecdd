"""Stop strings, failures and disconnects, with outputs that the test controls."""

import openai
import pytest

from lora_serve.engine.request import Output, Token
from lora_serve.errors import GenerationError, OverloadedError
from tests.api.serving import events_of, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions


@pytest.mark.parametrize("per_output", [1, 3, 50])
@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_ends_text_ids_and_usage_at_its_last_token(
    scripted, tokenizer, per_output, stream
):
    scripted.service.say("ab🙂 STOP and more", per_output)
    response = scripted.complete(
        stop="STOP",
        max_tokens=99,
        logprobs=0,
        return_token_ids=True,
        stream=stream,
        stream_options={"include_usage": True},
    )
    replies = events_of(response)[:-1] if stream else [response.json()]
    choices = [choice for reply in replies for choice in reply["choices"]]
    kept = tokenizer.encode("ab🙂 STOP")
    assert "".join(choice["text"] for choice in choices) == "ab🙂 "
    assert [token for choice in choices for token in choice["token_ids"]] == kept
    assert sum(len(choice["logprobs"]["tokens"]) for choice in choices) == len(kept)
    assert [choice["finish_reason"] for choice in choices] == [None] * (len(choices) - 1) + ["stop"]
    assert replies[-1]["usage"]["completion_tokens"] == len(kept)
    assert scripted.service.running == 0


def test_the_other_ways_to_stop(scripted, tokenizer):
    def text(**fields):
        return scripted.complete(max_tokens=99, **fields).json()["choices"][0]["text"]

    scripted.service.say("A<s>BCD")
    assert text(stop=["DE"]) == "ABCD"
    assert text(stop=["C"], include_stop_str_in_output=True) == "ABC"
    assert text(stop_token_ids=tokenizer.encode("C")) == "AB"
    assert text(skip_special_tokens=False) == "A<s>BCD"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("n", [1, 3])
def test_overload_of_any_choice_is_a_429_and_cancels_the_rest(scripted, stream, n):
    scripted.service.misbehave(
        0, OverloadedError("the queue is full"), lambda request: request.choice == n - 1
    )
    with pytest.raises(openai.RateLimitError, match="queue is full") as refusal:
        scripted.client.completions.create(model="base", prompt="hi", stream=stream, n=n)
    assert refusal.value.response.headers["retry-after"] == "1"
    assert scripted.service.running == 0


def test_a_failure_in_mid_stream_reaches_the_client(scripted):
    scripted.service.misbehave(2, GenerationError("the logits are not finite"))
    chunks = scripted.client.completions.create(model="base", prompt="hi", stream=True)
    assert next(chunks).choices[0].text == next(chunks).choices[0].text
    with pytest.raises(openai.APIError, match="not finite"):
        next(chunks)


@pytest.mark.parametrize(
    ("tokens_sent", "stream", "n"),
    [(0, True, 1), (2, True, 1), (2, True, 4), (2, False, 1), (0, False, 4)],
)
def test_a_disconnect_cancels_every_choice(scripted, tokens_sent, stream, n):
    scripted.service.misbehave(tokens_sent)
    with scripted.send_raw(
        "/v1/completions", {"model": "base", "prompt": "hi", "stream": stream, "n": n}
    ):
        wait_until(lambda: scripted.service.running == n)
    wait_until(lambda: scripted.service.running == 0)


def test_a_stream_is_ascii_and_has_no_infinity(scripted):
    async def impossible(request):
        tokens = [Token(i, float("-inf")) for i in scripted.service.tokenizer.encode("\u2028")]
        yield Output(request.id, tuple(tokens), "length")

    scripted.service.script = impossible
    choice = events_of(scripted.complete(stream=True, logprobs=0))[0]["choices"][0]
    assert choice["text"] == "\u2028"
    assert choice["logprobs"]["token_logprobs"] == [-9999.0] * 3
    assert choice["logprobs"]["tokens"] == ["bytes:\\xe2", "bytes:\\x80", "bytes:\\xa8"]
