"""Bodies that are malformed, or too large in some way."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lora_serve.api.http.body import count_nodes
from lora_serve.serving import limits


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"{",
        b"[]",
        b"\xff",
        b'{"model": "base", "prompt": "\\ud800"}',
        b'{"model": "base", "prompt": "a", "top_p": NaN}',
    ],
)
def test_a_body_that_is_not_a_json_object(scripted, content):
    assert scripted.http.post("/v1/completions", content=content).status_code == 400


def test_a_file_with_a_byte_order_mark_and_no_content_type_is_read(scripted):
    content = '{"model": "base",\r\n"prompt": "é"}'.encode("utf-8-sig")
    assert scripted.http.post("/v1/completions", content=content).status_code == 200


@pytest.mark.parametrize(
    ("depth", "status"),
    [(limits.MAX_JSON_DEPTH, 200), (limits.MAX_JSON_DEPTH + 2, 400), (10**6, 400)],
)
def test_json_depth(scripted, depth, status):
    content = (
        '{"model": "base", "prompt": "a", "user": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"
    )
    assert scripted.http.post("/v1/completions", content=content).status_code == status


def test_body_size_declared_or_not(scripted):
    megabytes = [b" " * (1 << 20)] * (limits.MAX_BODY_BYTES >> 20)
    for content in (b"".join([*megabytes, b"{}"]), iter([*megabytes, b"{}"])):
        response = scripted.http.post("/v1/completions", content=content)
        assert (response.status_code, response.json()["error"]["code"]) == (413, "body_too_large")


def test_too_many_arrays_are_refused_but_brackets_in_text_are_not(scripted):
    arrays = [[]] * limits.MAX_JSON_NODES
    call = {"function": {"name": "f", "arguments": json.dumps(arrays)}}
    for response in (
        scripted.complete(user=arrays),
        scripted.chat(messages=[{"role": "assistant", "tool_calls": [call]}]),
    ):
        assert response.status_code == 400
        assert "524288 arrays, objects and strings" in response.text
    assert scripted.complete(user=json.dumps(arrays)).is_success


_texts = st.text('[]{}"\\é', max_size=6)
_values = st.recursive(
    _texts, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_texts, inner, max_size=3)
)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(value=_values)
def test_nodes_are_counted_exactly(value):
    def count(value):
        if isinstance(value, str):
            return 1
        return 1 + sum(map(count, [*value, *value.values()] if isinstance(value, dict) else value))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "MAX_JSON_NODES", 0)
        assert count_nodes(json.dumps(value, ensure_ascii=False).encode()) == count(value)
