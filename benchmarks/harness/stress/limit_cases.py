"""Requests at the products of the limits in docs/operations.md, in the example model's tokens."""

import random
import string
from collections.abc import Callable
from typing import Any, NamedTuple

Fields = dict[str, Any]

BODY_BYTES = (16 << 20) - 4096
NUM_JSON_NODES = (1 << 19) - 64
VOCAB_SIZE = 49_152
LETTER_A = 81
COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
HELLO = [{"role": "user", "content": "Hello"}]
_EVERY_TOKEN = {"ignore_eos": True, "max_tokens": 1600}


class Case(NamedTuple):
    """One request."""

    path: str
    body: Callable[[int], Fields]
    """Makes the body from the length of the server's context."""
    reads: bool = True
    """Whether the client reads the reply."""


def _ids(count: int) -> list[int]:
    return [300 + position % (VOCAB_SIZE - 400) for position in range(count)]


def _words(count: int, length: int) -> list[str]:
    generator = random.Random(0)
    return ["".join(generator.choices(string.ascii_letters, k=length)) for _ in range(count)]


def _format(schema: Fields) -> Fields:
    return {"type": "json_schema", "json_schema": {"schema": schema}}


def _biases() -> dict[str, float]:
    return dict.fromkeys(map(str, range(VOCAB_SIZE)), 0.5)


def _stops_that_nearly_match() -> list[str]:
    return [f"ab{number:0254}" for number in range(62)] + ["a" * 128 + "b" * 128, "a" * 255 + "b"]


def _tools(count: int) -> list[Fields]:
    parameters = {
        "type": "object",
        "properties": {word: {"type": "string"} for word in _words(4, 20)},
    }
    return [
        {"type": "function", "function": {"name": f"f{i}", "parameters": parameters}}
        for i in range(count)
    ]


def _call(arguments: str) -> list[Fields]:
    return [
        {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    ]


def _call_item(arguments: str) -> Fields:
    return {"type": "function_call", "call_id": "a", "name": "f", "arguments": arguments}


def _scored_prompts(context_len: int, num_alternatives: int, n: int, **fields: Any) -> Fields:
    """Ask for as many log-probabilities of prompts as one request may."""
    num_tokens = (4 << 20) // (n * (num_alternatives + 1))
    length = min(context_len - 1, num_tokens)
    prompts = [_ids(length)] * min(num_tokens // length, 1024 // n)
    return {
        "prompt": prompts,
        "n": n,
        "echo": True,
        "logprobs": num_alternatives,
        "max_tokens": 1,
        **fields,
    }


CASES = {
    # What a reply holds.
    "top-logprobs": Case(
        CHAT,
        lambda _: {
            "messages": HELLO,
            "n": 128,
            "logprobs": True,
            "top_logprobs": 20,
            **_EVERY_TOKEN,
        },
    ),
    "top-logprobs-unread": Case(
        CHAT,
        lambda _: {
            "messages": HELLO,
            "n": 128,
            "logprobs": True,
            "top_logprobs": 20,
            "stream": True,
        },
        reads=False,
    ),
    "whole-context": Case(
        COMPLETIONS, lambda _: {"prompt": ["a"] * 8, "n": 128, "logprobs": 20, "max_tokens": None}
    ),
    "continuous-usage": Case(
        COMPLETIONS,
        lambda _: {
            "prompt": ["a"] * 1024,
            "max_tokens": 200,
            "stream": True,
            "stream_options": {"continuous_usage_stats": True},
        },
    ),
    "echo-alternatives": Case(COMPLETIONS, lambda context_len: _scored_prompts(context_len, 20, 1)),
    "echo-alternatives-stream": Case(
        COMPLETIONS, lambda context_len: _scored_prompts(context_len, 20, 1, stream=True)
    ),
    "echo-n": Case(COMPLETIONS, lambda context_len: _scored_prompts(context_len, 0, 128)),
    "echo-ids": Case(
        COMPLETIONS,
        lambda context_len: {
            "prompt": [_ids(context_len - 1)] * 8,
            "n": 128,
            "echo": True,
            "max_tokens": 1,
        },
    ),
    "prompt-token-ids": Case(
        COMPLETIONS,
        lambda context_len: {
            "prompt": [_ids(context_len - 1)] * 8,
            "n": 128,
            "return_token_ids": True,
            "max_tokens": 1,
        },
    ),
    "lorax-details": Case(
        "/generate",
        lambda context_len: {
            "inputs": "1" * (context_len // 8),
            "parameters": {"decoder_input_details": True, "return_k_alternatives": 20},
        },
    ),
    "tool-parser": Case(
        CHAT, lambda _: {"messages": HELLO, "n": 4, "tools": _tools(1), "tool_choice": "required"}
    ),
    # What each choice carries.
    "enum": Case(
        COMPLETIONS,
        lambda _: {
            "prompt": ["a"] * 8,
            "n": 128,
            "response_format": _format({"enum": _words(20_000, 40)}),
        },
    ),
    "biases": Case(COMPLETIONS, lambda _: {"prompt": ["a"] * 1024, "logit_bias": _biases()}),
    "stop-strings": Case(
        COMPLETIONS,
        lambda _: {
            "prompt": ["a"] * 8,
            "n": 128,
            "max_tokens": 300,
            "logit_bias": {str(LETTER_A): 100},
            "stop": _stops_that_nearly_match(),
        },
    ),
    "stop-token-ids": Case(
        COMPLETIONS,
        lambda _: {"prompt": ["a"] * 8, "n": 128, "stop_token_ids": list(range(10**5, 165536))},
    ),
    "tools": Case(
        CHAT,
        lambda _: {
            "messages": HELLO,
            "n": 128,
            "max_tokens": 8,
            "tools": _tools(512),
            "tool_choice": "required",
        },
    ),
    # What a body holds.
    "text-prompts": Case(
        COMPLETIONS,
        lambda context_len: {
            "prompt": [" a" * (min(context_len - 1, BODY_BYTES // 2048) - 4)] * 1024,
            "max_tokens": 1,
        },
    ),
    "id-prompts": Case(
        COMPLETIONS,
        lambda context_len: {
            "prompt": [[1] * (min(context_len - 1, BODY_BYTES // 2048) - 4)] * 1024,
            "max_tokens": 1,
        },
    ),
    "one-id-prompt": Case(COMPLETIONS, lambda _: {"prompt": [1] * (BODY_BYTES // 2)}),
    "one-text-prompt": Case(
        COMPLETIONS, lambda context_len: {"prompt": "1" * min(context_len * 80, BODY_BYTES)}
    ),
    "arrays": Case(COMPLETIONS, lambda _: {"prompt": "a", "user": [[]] * (BODY_BYTES // 3)}),
    "keys": Case(
        CHAT,
        lambda _: {
            "messages": HELLO,
            "max_tokens": 1,
            "chat_template_kwargs": dict.fromkeys(_words(NUM_JSON_NODES, 26), 0),
        },
    ),
    "strings": Case(
        CHAT,
        lambda _: {
            "messages": HELLO,
            "max_tokens": 1,
            "chat_template_kwargs": {"x": _words(NUM_JSON_NODES, 28)},
        },
    ),
    "too-many-keys": Case(
        COMPLETIONS, lambda _: {"user": dict.fromkeys(_words(BODY_BYTES // 9, 4), 0)}
    ),
    "numbers-in-a-schema": Case(
        COMPLETIONS,
        lambda _: {"prompt": "a", "response_format": _format({"enum": [0.1] * (BODY_BYTES // 4)})},
    ),
    "numbers-in-a-tool": Case(
        CHAT,
        lambda _: {
            "messages": HELLO,
            "tools": [
                {
                    "type": "function",
                    "function": {"name": "f", "parameters": {"x": [0.1] * (BODY_BYTES // 4)}},
                }
            ],
            "tool_choice": "required",
        },
    ),
    "messages": Case(
        CHAT, lambda _: {"messages": [{"role": "user", "content": "word " * 190}] * 16_384}
    ),
    "content-parts": Case(
        CHAT,
        lambda _: {
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": ""}] * (NUM_JSON_NODES // 5)}
            ],
            "max_tokens": 1,
        },
    ),
    "tool-calls": Case(
        CHAT,
        lambda _: {
            "messages": [
                {
                    "role": "assistant",
                    "tool_calls": [{"function": {"name": "f"}}] * (NUM_JSON_NODES // 5),
                }
            ]
        },
    ),
    "arrays-in-a-call": Case(
        CHAT, lambda _: {"messages": _call("[" + "[]," * (BODY_BYTES // 3) + "0]")}
    ),
    "numbers-in-a-call": Case(
        CHAT, lambda _: {"messages": _call("[" + "0.1," * (BODY_BYTES // 4) + "0]")}
    ),
    "response-items": Case(
        RESPONSES, lambda _: {"input": [_call_item("[" + "0.1," * 200 + "0]")] * 16_384}
    ),
    "response-echo": Case(
        RESPONSES,
        lambda _: {
            "input": "a",
            "max_output_tokens": 1,
            "stream": True,
            "tool_choice": "none",
            "tools": [
                {"type": "function", "name": "f", "parameters": {"x": [0.1] * (BODY_BYTES // 4)}}
            ],
        },
    ),
    "message-blocks": Case(
        MESSAGES,
        lambda _: {
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": ""}] * (NUM_JSON_NODES // 5)}
            ],
            "max_tokens": 1,
        },
    ),
    "count-tokens": Case(
        f"{MESSAGES}/count_tokens",
        lambda _: {"messages": [{"role": "user", "content": "1" * ((2 << 20) - 4096)}]},
    ),
    "tokenize": Case("/tokenize", lambda _: {"prompt": "1" * (2 << 20)}),
    "tokenize-wide": Case("/tokenize", lambda _: {"prompt": "\U0001f9a9" * (2 << 20)}),
    "tokenize-wide-in-process": Case("/tokenize", lambda _: {"prompt": "\U0001f9a9" * (512 << 10)}),
    "detokenize": Case("/detokenize", lambda _: {"tokens": _ids(2 << 20)}),
}
