"""Log-probabilities in OpenAI's two shapes."""

from collections.abc import Callable, Iterable
from typing import Any

from lora_serve.api.http.json_pieces import TOKENS_PER_BATCH, LazyArray, finite_logprob
from lora_serve.engine.request import Token
from lora_serve.text.vocabulary import Vocabulary


def completion_logprobs(
    vocabulary: Vocabulary, tokens: Callable[[], Iterable[Token]], offsets: Iterable[int]
) -> dict[str, Any]:
    """Return a completion's `logprobs`: parallel arrays, for each of which `tokens` is called."""
    alternatives = (_alternatives(vocabulary, token) for token in tokens())
    return {
        "tokens": LazyArray(_spelling(vocabulary, token.id) for token in tokens()),
        "token_logprobs": LazyArray(finite_logprob(token.logprob) for token in tokens()),
        "top_logprobs": LazyArray(alternatives, TOKENS_PER_BATCH),
        "text_offset": LazyArray(offsets),
    }


def chat_logprobs(vocabulary: Vocabulary, tokens: Iterable[Token]) -> dict[str, Any]:
    """Return a chat's `logprobs`: an object for each token."""

    def entry(token_id: int, logprob: float | None) -> dict[str, Any]:
        return {
            "token": _spelling(vocabulary, token_id),
            "logprob": finite_logprob(logprob),
            "bytes": list(vocabulary.token_bytes(token_id)),
        }

    def with_alternatives(token: Token) -> dict[str, Any]:
        fields = entry(token.id, token.logprob)
        fields["top_logprobs"] = [entry(token_id, logprob) for token_id, logprob in token.top]
        return fields

    return {"content": LazyArray(map(with_alternatives, tokens), TOKENS_PER_BATCH)}


def _alternatives(vocabulary: Vocabulary, token: Token) -> dict[str, float | None] | None:
    """Return the likeliest tokens and the chosen one. Of two spelt alike, the likelier stands."""
    if token.logprob is None:
        return None
    alternatives: dict[str, float | None] = {}
    for token_id, logprob in (*token.top, (token.id, token.logprob)):
        alternatives.setdefault(_spelling(vocabulary, token_id), finite_logprob(logprob))
    return alternatives


def _spelling(vocabulary: Vocabulary, token_id: int) -> str:
    """Return a token's text, or a distinct name for it if it is not text on its own."""
    token_bytes = vocabulary.token_bytes(token_id)
    try:
        return token_bytes.decode() or f"token_id:{token_id}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)
