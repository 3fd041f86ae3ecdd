"""What the replies of OpenAI's completions and chat completions have in common."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import partial

from lora_serve.api.http.json_pieces import (
    CHARACTERS_PER_TOKEN,
    Fields,
    LargeJson,
    LazyArray,
    built_if_small,
    is_large,
)
from lora_serve.api.openai.logprobs import LogprobsWriter
from lora_serve.api.openai.protocol import GenerationRequest
from lora_serve.serving.choice import Choice, Delta
from lora_serve.serving.generation import Generation
from lora_serve.text.parts import payload_of


class OpenAIFormatter(ABC):
    """A `ReplyFormatter` for all but the fields of a choice that are a route's own.

    `kind` is the reply's `object`. `echoes` says that a choice's first delta repeats the prompt.
    """

    terminator = b"data: [DONE]\n\n"

    def __init__(
        self,
        request: GenerationRequest,
        generation: Generation,
        *,
        reply_id: str,
        kind: str,
        echoes: bool = False,
    ) -> None:
        vocabulary = generation.model.tokenizer.vocabulary
        self.logprobs = LogprobsWriter(vocabulary, spells_ids=request.return_tokens_as_token_ids)
        self._returns_token_ids = request.return_token_ids
        self._repeats_prompt = echoes or request.return_token_ids
        self._stream_options = request.stream_options
        self._usage = Usage(generation.choices)
        self._head: Fields = {
            "id": reply_id,
            "object": kind,
            "created": int(time.time()),
            "model": request.model,
        }
        if generation.model.adapter:
            self._head["system_fingerprint"] = generation.model.adapter.digest
        if request.stream and request.stream_options.include_usage:
            self._head["usage"] = None

    @abstractmethod
    def choice_fields(self, delta: Delta) -> Fields:
        """Return the route's own fields. It is called once for each delta, in order."""

    def reply_fields(self, first: Choice) -> Fields:
        """Return the route's own fields beside `choices`. A stream has them in one chunk."""
        return {}

    def events(self, delta: Delta) -> Iterable[object]:
        self._usage.add(delta)
        if is_large(self._size(delta)):
            return [LargeJson(partial(self._chunk, delta))]
        return [self._chunk(delta)]

    def closing_events(self) -> Iterable[object]:
        if not self._stream_options.include_usage:
            return []
        return [{**self._head, "choices": [], "usage": self._usage.as_fields()}]

    def failure_events(self, body: Fields) -> Iterable[object]:
        return [body]

    def whole(self, deltas: Sequence[Delta]) -> object:
        for delta in deltas:
            self._usage.add(delta)
        choices = LazyArray(map(self._choice, deltas), batch_size=1)
        body = {**self._head, "choices": choices, "usage": self._usage.as_fields()}
        body |= self.reply_fields(deltas[0].choice)
        return built_if_small(sum(map(self._size, deltas)), lambda: body)

    def _chunk(self, delta: Delta) -> Fields:
        chunk = {**self._head, "choices": [self._choice(delta)]}
        if delta.is_first and delta.choice.index == 0:
            chunk |= self.reply_fields(delta.choice)
        if self._stream_options.continuous_usage_stats:
            chunk["usage"] = self._usage.as_fields()
        return chunk

    def _choice(self, delta: Delta) -> Fields:
        fields = {
            "index": delta.choice.index,
            "finish_reason": delta.finish.reason if delta.finish else None,
            **self.choice_fields(delta),
        }
        if self._returns_token_ids:
            fields["token_ids"] = LazyArray(token.id for token in delta.tokens)
            if delta.is_first:
                fields["prompt_token_ids"] = delta.choice.request.prompt_token_ids
        return fields

    def _size(self, delta: Delta) -> int:
        return size_of(delta, repeats_prompt=self._repeats_prompt)


def size_of(delta: Delta, *, repeats_prompt: bool) -> int:
    """Estimate the work of writing a delta, in tokens and alternatives."""
    request = delta.choice.request
    params = request.params
    size = len(delta.tokens) * (1 + (params.logprobs or 0))
    if delta.is_first and (repeats_prompt or params.prompt_logprobs is not None):
        size += len(request.prompt_token_ids) * (1 + (params.prompt_logprobs or 0))
    num_characters = sum(len(payload_of(part)) for part in delta.parts)
    return size + num_characters // CHARACTERS_PER_TOKEN


class Usage:
    """The totals of the deltas so far. A prompt counts once, however many choices it has."""

    def __init__(self, choices: Sequence[Choice]) -> None:
        prompts = (c.request.prompt_token_ids for c in choices if c.request.choice == 0)
        self._num_prompt_tokens = sum(map(len, prompts))
        self._num_cached_tokens = 0
        self._num_output_tokens = 0
        self._num_draft_tokens = 0
        self._num_accepted_tokens = 0

    def add(self, delta: Delta) -> None:
        if delta.is_first and delta.choice.request.choice == 0:
            self._num_cached_tokens += delta.choice.num_cached_tokens
        self._num_output_tokens += len(delta.tokens)
        self._num_draft_tokens += delta.num_draft_tokens
        self._num_accepted_tokens += delta.num_accepted_tokens

    def as_fields(self) -> Fields:
        return {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": self._num_output_tokens,
            "total_tokens": self._num_prompt_tokens + self._num_output_tokens,
            "prompt_tokens_details": {"cached_tokens": self._num_cached_tokens},
            "completion_tokens_details": {
                "accepted_prediction_tokens": self._num_accepted_tokens,
                "rejected_prediction_tokens": self._num_draft_tokens - self._num_accepted_tokens,
            },
        }
