"""LoRAX's replies."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from lora_serve.api.http.json_pieces import (
    TOKENS_PER_BATCH,
    Fields,
    LazyArray,
    built_if_small,
    finite_logprob,
)
from lora_serve.api.lorax.protocol import GenerateRequest
from lora_serve.serving.choice import Delta
from lora_serve.serving.generation import Generation
from lora_serve.text.output_processor import Finish


class LoraxFormatter:
    """The `ReplyFormatter` of a generation with one choice. `in_array` wraps a whole reply in one.

    LoRAX's text runs to the end of the token that completes a stop string. So it is made of the
    deltas' `token_texts`, and not of their `text`.
    """

    terminator = b""

    def __init__(self, request: GenerateRequest, generation: Generation, *, in_array: bool) -> None:
        self._parameters = request.parameters
        self._choice = generation.choices[0]
        self._vocabulary = generation.model.tokenizer.vocabulary
        self._in_array = in_array
        self._texts = [request.inputs] if request.parameters.return_full_text else []

    def events(self, delta: Delta) -> Iterable[object]:
        """Return an event for each token. The reply's last one also has its whole text."""
        self._texts += delta.token_texts
        events: list[Fields] = [
            {"token": token, "generated_text": None, "details": None}
            for token in self._generated_tokens(delta)
        ]
        if delta.finish:
            events[-1]["generated_text"] = "".join(self._texts)
            if self._parameters.details:
                events[-1]["details"] = self._details(delta.finish)
        return events

    def closing_events(self) -> Iterable[object]:
        return []

    def failure_events(self, body: Fields) -> Iterable[object]:
        return [body]

    def whole(self, deltas: Sequence[Delta]) -> object:
        (delta,) = deltas
        size = len(delta.tokens) * (1 + self._parameters.return_k_alternatives)
        size += len(self._choice.prompt_logprobs)
        return built_if_small(size, partial(self._whole, delta))

    def _whole(self, delta: Delta) -> object:
        assert delta.finish
        self._texts += delta.token_texts
        body: Fields = {"generated_text": "".join(self._texts)}
        if self._parameters.details or self._parameters.decoder_input_details:
            body["details"] = {
                **self._details(delta.finish),
                "prefill": LazyArray(self._prefill_tokens()),
                "tokens": LazyArray(self._generated_tokens(delta), TOKENS_PER_BATCH),
            }
        return [body] if self._in_array else body

    def _details(self, finish: Finish) -> Fields:
        request = self._choice.request
        return {
            "finish_reason": _finish_reason(finish),
            "prompt_tokens": len(request.prompt_token_ids),
            "generated_tokens": self._choice.num_output_tokens,
            "seed": request.seed if request.params.temperature else None,
        }

    def _prefill_tokens(self) -> Iterator[Fields]:
        if self._parameters.decoder_input_details:
            for token in self._choice.scored_prompt():
                yield self._token(token.id, token.logprob)

    def _generated_tokens(self, delta: Delta) -> Iterator[Fields]:
        """Describe each token. A `special` one adds nothing to the text, and shows its name."""
        end_token_id = delta.finish.end_token_id if delta.finish else None
        for token, text in zip(delta.tokens, delta.token_texts, strict=True):
            is_special = token.id == end_token_id or token.id in self._vocabulary.special_ids
            fields = self._token(token.id, token.logprob, None if is_special else text)
            fields["special"] = is_special
            if token.top:
                fields["alternative_tokens"] = [
                    self._token(token_id, logprob) for token_id, logprob in token.top
                ]
            yield fields

    def _token(self, token_id: int, logprob: float | None, text: str | None = None) -> Fields:
        """Describe a token. Without a `text`, it shows the text that it has on its own."""
        if text is None:
            text = self._vocabulary.token_bytes(token_id).decode(errors="replace")
        return {"id": token_id, "text": text, "logprob": finite_logprob(logprob)}


def _finish_reason(finish: Finish) -> str:
    if finish.reason == "length":
        return "length"
    return "eos_token" if finish.stop_string is None else "stop_sequence"
