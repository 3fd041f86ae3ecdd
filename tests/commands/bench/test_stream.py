import pytest

from lora_serve.commands.bench.stream import Recording, Reply
from lora_serve.commands.bench.summary import Summary, format_table
from lora_serve.commands.bench.workloads import Call
from tests.commands.bench.mock_server import event

CALL = Call("a", [1], max_tokens=3)
TEXT = event({"choices": [{"text": "é"}]})
FINISH = event({"choices": [{"text": "", "finish_reason": "length"}]})
USAGE = event({"choices": [], "usage": {"completion_tokens": 3}})


def parse(*reads):
    return Recording(CALL, 0, 99, list(enumerate(reads, 1)), None).parse()


def test_tokens_are_counted_by_usage_and_timed_by_the_chunks_that_hold_output():
    reply = parse(b": ping\n\n", TEXT, TEXT, FINISH, USAGE, b"data: [DONE]\n\n")
    assert (reply.error, reply.num_tokens, reply.arrivals) == (None, 3, [2, 3])


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_an_event_may_be_split_anywhere_and_arrives_with_its_last_byte(newline):
    text = TEXT.replace(b"\n", newline)
    for cut in range(len(text.rstrip())):
        reply = parse(text[:cut], text[cut:] + USAGE)
        assert (reply.error, reply.arrivals) == (None, [2])


def test_a_reply_with_no_text_is_timed_by_its_closing_chunk():
    assert parse(FINISH, USAGE).arrivals == [1]


@pytest.mark.parametrize(
    ("reads", "cause"),
    [
        ([TEXT, FINISH], "without a token count"),
        ([TEXT, event({"error": {"message": "shard died"}}), USAGE], "shard died"),
        ([b"data: <html>\n\n"], "not an OpenAI completion stream"),
        ([b"data: [1]\n\n"], "not an OpenAI completion stream"),
    ],
)
def test_a_broken_stream_is_a_failure(reads, cause):
    assert cause in parse(*reads).error


def test_the_summary_matches_a_worked_example():
    summary = Summary.of(
        [
            Reply(CALL, sent=10, ended=11, num_tokens=3, arrivals=[10.2, 10.3, 11.0]),
            Reply(CALL, sent=11, ended=12, num_tokens=2, arrivals=[11.4, 11.6]),
            Reply(
                Call("b", [1], 3), sent=11, ended=12.5, error="boom", num_tokens=1, arrivals=[12.4]
            ),
        ]
    )
    assert (summary.requests, summary.adapters, summary.errors, summary.cut_short) == (
        3,
        2,
        {"boom": 1},
        1,
    )
    assert (summary.output_tokens, summary.tokens_per_second) == (5, 2)
    assert summary.first_token_ms == pytest.approx({"p50": 300, "p90": 380, "p99": 398})
    assert summary.per_token_ms["p50"] == pytest.approx(300)
    assert summary.chunk_gap_ms == pytest.approx({"p50": 200, "p90": 600, "p99": 690})
    row = format_table({"mine": summary}).splitlines()[-1]
    assert row.split() == [
        "mine",
        "3",
        "1",
        "2",
        "2.0",
        "300/380/398",
        "300/380/398",
        "200/600/690",
    ]
