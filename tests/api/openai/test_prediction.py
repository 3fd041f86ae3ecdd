"""Predicted outputs, through the openai package and the real engine."""

import openai
import pytest

LETTERS = {str(token): 100 for token in range(70, 90)}
"""A bias towards tokens whose text is tokenised into the same tokens again."""


def chat(real, **options):
    return real.client.chat.completions.create(
        model="wide",
        messages=[{"role": "user", "content": "Hello"}],
        max_tokens=48,
        seed=0,
        logit_bias=LETTERS,
        logprobs=True,
        **options,
    )


def counts(usage):
    details = usage.completion_tokens_details
    return details.accepted_prediction_tokens, details.rejected_prediction_tokens


@pytest.fixture(scope="module")
def plain(real):
    reply = chat(real)
    assert counts(reply.usage) == (0, 0)
    return reply.choices[0]


def test_usage_counts_the_right_and_the_wrong_parts_of_a_prediction(real, plain):
    def predicted(content):
        reply = chat(real, prediction={"type": "content", "content": content})
        assert reply.choices == [plain]
        assert reply.usage.completion_tokens == 48
        return counts(reply.usage)

    text = plain.message.content
    accepted, rejected = predicted(text)
    assert accepted >= 40 and rejected == 0
    assert counts(chat(real, prediction=text).usage) == (accepted, rejected)
    parts = [{"type": "text", "text": part} for part in (text[:9], text[9:])]
    assert predicted(parts) == (accepted, 0)

    accepted, rejected = predicted(text[:12] + "!?" + text[13:])
    assert accepted >= 30 and rejected > 0
    accepted, rejected = predicted("!?" * 200_000)
    assert accepted == 0 < rejected < 8


def test_a_stream_gives_the_same_text_and_counts(real, plain):
    prediction = {"type": "content", "content": plain.message.content}
    usage = {"include_usage": True}
    *chunks, last = chat(real, prediction=prediction, stream=True, stream_options=usage)
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.delta.content for choice in choices) == plain.message.content
    assert [
        item for choice in choices for item in choice.logprobs.content
    ] == plain.logprobs.content
    assert counts(last.usage) == counts(chat(real, prediction=prediction).usage) > (0, 0)


@pytest.mark.parametrize(
    "prediction",
    [
        7,
        {"type": "content"},
        {"type": "file", "content": "text"},
        {"type": "content", "content": [{"type": "image_url"}]},
    ],
)
def test_a_prediction_of_another_shape_is_refused(real, prediction):
    with pytest.raises(openai.BadRequestError, match="prediction"):
        chat(real, prediction=prediction)
