"""Chat, Responses and Messages are one pipeline: the same request, headers, log and limits."""

import logging
import re
from dataclasses import replace

import pytest

from lora_serve.api.http import json_pieces
from tests.api.agents.common import (
    ANTHROPIC_TOOL,
    CITY,
    EVERY_PART,
    FUNCTION,
    QUESTION,
    RESPONSES_TOOL,
    last_prompt,
)
from tests.api.serving import wait_until

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
SAMPLING = {"temperature": 0.7, "top_k": 5, "top_p": 0.9, "seed": 3, "cache_salt": "s"}
ARGUMENTS = '{"city": "Oslo"}'
CALL = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
PLAIN = {
    CHAT: {"messages": QUESTION, "max_tokens": 20},
    RESPONSES: {"input": "Weather?", "max_output_tokens": 20},
    MESSAGES: {"messages": QUESTION, "max_tokens": 20},
}
HISTORY = {
    CHAT: {
        "messages": [
            {"role": "system", "content": "Be brief."},
            *QUESTION,
            {
                "role": "assistant",
                "reasoning_content": "Hm.",
                "content": "So",
                "tool_calls": [CALL],
            },
            {"role": "tool", "tool_call_id": "a", "content": "Rain"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "max_tokens": 20,
    },
    RESPONSES: {
        "instructions": "Be brief.",
        "input": [
            *QUESTION,
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
            {"role": "assistant", "content": [{"type": "output_text", "text": "So"}]},
            {"type": "function_call", "call_id": "a", "name": "weather", "arguments": ARGUMENTS},
            {"type": "function_call_output", "call_id": "a", "output": "Rain"},
        ],
        "tools": [RESPONSES_TOOL],
        "max_output_tokens": 20,
    },
    MESSAGES: {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            *QUESTION,
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm.", "signature": "x"},
                    {"type": "text", "text": "So"},
                    {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Oslo"}},
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "a", "content": "Rain"}],
            },
        ],
        "tools": [ANTHROPIC_TOOL],
        "max_tokens": 20,
    },
}
SETTINGS = {
    "defaults": ({}, {}, {}),
    "no tools": (
        {"tool_choice": "none"},
        {"tool_choice": "none"},
        {"tool_choice": {"type": "none"}},
    ),
    "one forced call": (
        {"tool_choice": "required", "parallel_tool_calls": False},
        {"tool_choice": "required", "parallel_tool_calls": False},
        {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
    ),
    "a named tool": (
        {"tool_choice": {"type": "function", "function": {"name": "weather"}}},
        {"tool_choice": {"type": "function", "name": "weather"}},
        {"tool_choice": {"type": "tool", "name": "weather"}},
    ),
    "a schema": (
        {"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}},
        {"text": {"format": {"type": "json_schema", "name": "city", "schema": CITY}}},
        {"output_config": {"format": {"type": "json_schema", "schema": CITY}}},
    ),
    "no thinking": (
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"reasoning": {"effort": "none"}},
        {"thinking": {"type": "disabled"}},
    ),
    "stops": ({"stop": ["a"]}, {"stop": ["a"]}, {"stop_sequences": ["a"]}),
}
"""Each in the words of chat, of Responses and of Messages."""
NEW_ROUTES = pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
BOTH_WAYS = pytest.mark.parametrize("stream", [False, True])


@pytest.mark.parametrize("setting", SETTINGS)
def test_the_engine_gets_the_same_request(server, setting):
    for path, fields in zip(HISTORY, SETTINGS[setting], strict=True):
        body = {"model": "poet", **SAMPLING, **HISTORY[path], **fields}
        server.http.post(path, json=body).raise_for_status()
    chat, responses, messages = (replace(request, id="") for request in server.service.requests)
    assert chat == responses == messages
    assert "<think>Hm.</think>So<tool_call>" in last_prompt(server)
    assert last_prompt(server).endswith("</think>") == (setting == "no thinking")


def test_a_real_engine_gives_the_same_text(real):
    def post(path, **fields):
        body = {"model": "wide", **SAMPLING, **PLAIN[path], **fields}
        return real.http.post(path, json=body).raise_for_status().json()

    text = post(CHAT)["choices"][0]["message"]["content"]
    assert post(RESPONSES)["output"][0]["content"][0]["text"] == text
    assert post(MESSAGES)["content"][0]["text"] == text
    assert post(MESSAGES, model="base")["content"][0]["text"] != text


@NEW_ROUTES
@BOTH_WAYS
def test_the_digest_is_in_the_header_and_the_log(server, caplog, path, stream):
    caplog.set_level(logging.INFO, "lora_serve.api")
    digest = server.service.adapters["poet"].digest
    body = {"model": "poet", "stream": stream, **PLAIN[path]}
    response = server.http.post(path, json=body, headers={"X-Request-Id": "mine"})
    assert response.headers["x-adapter-digest"] == digest
    assert '"model":"poet"' in response.text
    (line,) = wait_until(lambda: [line for line in caplog.messages if line.startswith("mine ")])
    assert f"digest={digest}" in line
    assert "output_tokens=" in line


@NEW_ROUTES
@BOTH_WAYS
def test_a_disconnect_cancels_the_request(server, path, stream):
    server.service.misbehave(2)
    with server.send_raw(path, {"model": "base", "stream": stream, **PLAIN[path]}):
        wait_until(lambda: server.service.running == 1)
    wait_until(lambda: server.service.running == 0)


@NEW_ROUTES
@BOTH_WAYS
def test_a_reply_in_pieces_is_the_same_text(server, monkeypatch, path, stream):
    server.service.say(EVERY_PART)
    limit = "max_tokens" if path == MESSAGES else "max_output_tokens"
    body = {"model": "base", "stream": stream, **HISTORY[path], limit: 500}
    monkeypatch.setattr(json_pieces, "_PIECE_LENGTH", 10)
    texts = []
    for threshold in (10**9, -1):
        monkeypatch.setattr(json_pieces, "_MAX_SMALL_SIZE", threshold)
        response = server.http.post(path, json=body).raise_for_status()
        texts.append(re.sub(r'(id|created_at)":[^,]*', "", response.text))
    assert "content-length" not in response.headers
    assert texts[0] == texts[1]
