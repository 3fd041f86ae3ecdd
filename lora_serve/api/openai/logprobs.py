"""Log-probabilities in OpenAI's two shapes."""

from collections.abc import Callable, Iterable
from typing import Any

from lora_serve.api.http.json_pieces import LazyArray
from lora_serve.engine.request import Token
from lora_serve.text.tokenizer import Tokenizer

_IMPOSSIBLE = -9999.0
TOKENS_PER_BATCH = 32
"""With their alternatives, which may be long."""


def finite(logprob: float | None) -> float | None:
    """JSON has no infinity."""
    return logprob if logprob is None or logprob > _IMPOSSIBLE else _IMPOSSIBLE


def completion_logprobs(
    tokenizer: Tokenizer, tokens: Callable[[], Iterable[Token]], offsets: Iterable[int]
) -> dict[str, Any]:
    """`tokens` is called once for each array."""
    return {
        "tokens": LazyArray(_spelling(tokenizer, token.id) for token in tokens()),
        "token_logprobs": LazyArray(finite(token.logprob) for token in tokens()),
        "top_logprobs": LazyArray(
            (_alternatives(tokenizer, token) for token in tokens()), TOKENS_PER_BATCH
        ),
        "text_offset": LazyArray(offsets),
    }


def chat_logprobs(tokenizer: Tokenizer, tokens: Iterable[Token]) -> dict[str, Any]:
    def entry(token_id: int, logprob: float | None) -> dict[str, Any]:
        spelling, data = _spelling(tokenizer, token_id), tokenizer.token_bytes(token_id)
        return {"token": spelling, "logprob": finite(logprob), "bytes": list(data)}

    def with_alternatives(token: Token) -> dict[str, Any]:
        return {
            **entry(token.id, token.logprob),
            "top_logprobs": [entry(*other) for other in token.top],
        }

    return {"content": LazyArray(map(with_alternatives, tokens), TOKENS_PER_BATCH)}


def _alternatives(tokenizer: Tokenizer, token: Token) -> dict[str, float | None] | None:
    """The likeliest tokens and the chosen one. Of two with one spelling, the likelier stands."""
    if token.logprob is None:
        return None
    alternatives: dict[str, float | None] = {}
    for token_id, logprob in (*token.top, (token.id, token.logprob)):
        alternatives.setdefault(_spelling(tokenizer, token_id), finite(logprob))
    return alternatives


def _spelling(tokenizer: Tokenizer, token_id: int) -> str:
    """Tokens that are not text on their own still get distinct spellings."""
    data = tokenizer.token_bytes(token_id)
    try:
        return data.decode() or f"token_id:{token_id}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
