"""Log-probabilities in OpenAI's two shapes, and in vLLM's two."""

from collections.abc import Callable, Iterable

from lora_serve.api.http.json_pieces import TOKENS_PER_BATCH, Fields, LazyArray, finite_logprob
from lora_serve.engine.request import Token
from lora_serve.serving.choice import Choice
from lora_serve.text.vocabulary import Vocabulary


class LogprobsWriter:
    """Writes tokens with their log-probabilities. With `spells_ids`, each is `token_id:N`."""

    def __init__(self, vocabulary: Vocabulary, *, spells_ids: bool) -> None:
        self._vocabulary = vocabulary
        self._spells_ids = spells_ids

    def of_completion(
        self, tokens: Callable[[], Iterable[Token]], offsets: Iterable[int], num_alternatives: int
    ) -> Fields:
        """Return a completion's `logprobs`: parallel arrays, each from a call of `tokens`."""
        alternatives = (self._by_spelling(token, num_alternatives) for token in tokens())
        return {
            "tokens": LazyArray(self._spelling(token.id) for token in tokens()),
            "token_logprobs": LazyArray(finite_logprob(token.logprob) for token in tokens()),
            "top_logprobs": LazyArray(alternatives, TOKENS_PER_BATCH),
            "text_offset": LazyArray(offsets),
        }

    def of_chat(self, tokens: Iterable[Token]) -> Fields:
        """Return a chat's `logprobs`: an object for each token."""

        def entry(token_id: int, logprob: float | None) -> Fields:
            return {
                "token": self._spelling(token_id),
                "logprob": finite_logprob(logprob),
                "bytes": list(self._vocabulary.token_bytes(token_id)),
            }

        def with_alternatives(token: Token) -> Fields:
            fields = entry(token.id, token.logprob)
            fields["top_logprobs"] = [entry(token_id, logprob) for token_id, logprob in token.top]
            return fields

        return {"content": LazyArray(map(with_alternatives, tokens), TOKENS_PER_BATCH)}

    def of_token_ids(self, tokens: Iterable[Token]) -> Fields:
        """Return the `logprobs` of /inference/v1/generate. The token leads its own alternatives."""

        def with_alternatives(token: Token) -> Fields:
            # vLLM replaced `token` by `token_id`, and trainers read one or the other.
            entries = [
                {"token_id": token_id, "token": self._spelling(token_id), **entry}
                for token_id, entry in _ranked(token, len(token.top)).items()
            ]
            return {**entries[0], "top_logprobs": entries}

        return {"content": LazyArray(map(with_alternatives, tokens), TOKENS_PER_BATCH)}

    def of_prompt(self, choice: Choice, num_alternatives: int) -> LazyArray:
        """Return `prompt_logprobs`: null, and then for each token its candidates by their ids."""

        def by_id(token: Token) -> Fields | None:
            if token.logprob is None:
                return None
            return {
                str(token_id): {**entry, "decoded_token": self._spelling(token_id)}
                for token_id, entry in _ranked(token, num_alternatives).items()
            }

        return LazyArray(map(by_id, choice.scored_prompt()), TOKENS_PER_BATCH)

    def _by_spelling(self, token: Token, num_alternatives: int) -> Fields | None:
        """Return the likeliest tokens and the chosen one. Of two spelt alike, the first stands."""
        if token.logprob is None:
            return None
        alternatives: Fields = {}
        for token_id, logprob in (*token.top[:num_alternatives], (token.id, token.logprob)):
            alternatives.setdefault(self._spelling(token_id), finite_logprob(logprob))
        return alternatives

    def _spelling(self, token_id: int) -> str:
        """Return a token's text, or a distinct name for it if it is not text on its own."""
        token_bytes = b"" if self._spells_ids else self._vocabulary.token_bytes(token_id)
        try:
            return token_bytes.decode() or f"token_id:{token_id}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)


def _ranked(token: Token, num_alternatives: int) -> dict[int, Fields]:
    """Return a token and then the likeliest others, by id. Only the likeliest have a rank."""
    entries: dict[int, Fields] = {
        token.id: {"logprob": finite_logprob(token.logprob), "rank": None}
    }
    for rank, (token_id, logprob) in enumerate(token.top[:num_alternatives], start=1):
        entries[token_id] = {"logprob": finite_logprob(logprob), "rank": rank}
    return entries
