"""What OpenAI's completions and chat completions have in common."""

import time
from collections.abc import AsyncGenerator, Callable, Sequence, Set
from contextlib import aclosing
from functools import partial
from typing import Annotated, Any, Literal, Self

from fastapi import Response
from pydantic import Field, model_validator

from lora_serve.adapters.limits import SUM_PARTS
from lora_serve.api.http.body import Name, RequestModel, Seed, Stop, Stops, TokenIds, only
from lora_serve.api.http.json_pieces import LazyArray, built_if_small
from lora_serve.api.http.routes import EventStream, json_reply
from lora_serve.engine.sampling_params import SamplingParams
from lora_serve.errors import RequestError
from lora_serve.serving import limits
from lora_serve.serving.choice import Choice, Delta, TextOptions
from lora_serve.serving.model_resolver import ModelResolver, ResolvedModel
from lora_serve.serving.pipeline import Generation

Fields = dict[str, Any]

_TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
_PASSED_ON = (
    *("temperature", "top_k", "top_p", "min_p", "seed", "ignore_eos"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)


class ScaledAdapter(RequestModel):
    name: Name
    scale: float = 1.0


class StreamOptions(RequestModel):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Any = None


class JsonSchema(RequestModel):
    definition: Fields = Field({}, alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = True
    """The schema is enforced either way."""


class ResponseFormat(RequestModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _match_type(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("must have a json_schema exactly when that is its type")
        return self


class GenerationRequest(RequestModel):
    """The ranges of the sampling parameters are checked by `SamplingParams`."""

    model: Name
    adapters: list[ScaledAdapter] = Field([], max_length=SUM_PARTS, fail_fast=True)
    n: int = Field(1, ge=1, le=limits.MAX_N)
    temperature: float = 1.0
    top_k: int = Field(0, lt=2**31)
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[_TokenKey, float] = Field(
        {}, max_length=limits.MAX_LOGIT_BIASES, fail_fast=True
    )
    seed: Seed | None = None
    response_format: ResponseFormat | None = None

    stop: Stop | Stops = Field([])
    stop_token_ids: TokenIds = Field([])
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    cache_salt: str = Field("", max_length=limits.MAX_NAME_LENGTH)

    best_of: Annotated[int, only(1)] = 1
    min_tokens: Annotated[int, only(0)] = 0
    use_beam_search: Annotated[bool, only(False)] = False
    user: Any = None

    async def target(self, catalog: ModelResolver) -> ResolvedModel:
        if not self.adapters:
            return await catalog.find(self.model)
        if self.model != catalog.base_name:
            raise RequestError(
                f"with adapters, model must be the base, {catalog.base_name!r}", "adapters"
            )
        return await catalog.find_sum(
            [(part.name, part.scale) for part in self.adapters], "adapters"
        )

    def answer_schema(self) -> Fields | None:
        if self.response_format is None or self.response_format.type == "text":
            return None
        given = self.response_format.json_schema
        return given.definition if given else {"type": "object"}

    def sampling(self, **particular: Any) -> SamplingParams:
        return SamplingParams(
            **{name: getattr(self, name) for name in _PASSED_ON},
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop),
            **particular,
        )

    def text_options(self, target: ResolvedModel, shown: Set[int] = frozenset()) -> TextOptions:
        return TextOptions(
            stop_tokens=frozenset(self.stop_token_ids),
            shown_special_tokens=shown
            if self.skip_special_tokens
            else target.tokenizer.special_ids,
            include_stop_string=self.include_stop_str_in_output,
        )


async def reply(
    body: GenerationRequest,
    generation: Generation,
    reply_id: str,
    kind: str,
    describe: Callable[[Delta], Fields],
    *,
    echoes: bool = False,
) -> Response:
    """Run `generation`, and answer with a stream or a whole reply.

    `describe` gives the fields of a choice that are particular to the route. `echoes` says that they repeat
    the prompt.
    """
    head = {"id": reply_id, "object": kind, "created": int(time.time()), "model": body.model}

    def choice_of(delta: Delta) -> Fields:
        fields = {
            "index": delta.choice.index,
            "finish_reason": delta.finish_reason,
            **describe(delta),
        }
        if body.return_token_ids:
            fields["token_ids"] = LazyArray(token.id for token in delta.tokens)
            if delta.is_first:
                fields["prompt_token_ids"] = delta.choice.request.prompt_token_ids
        return fields

    def size_of(delta: Delta) -> int:
        request = delta.choice.request
        num_tokens = len(delta.tokens)
        if delta.is_first and (echoes or body.return_token_ids):
            num_tokens += len(request.prompt_token_ids)
        return num_tokens * (1 + (request.params.logprobs or 0)) + len(delta.text) // 16

    async def chunks() -> AsyncGenerator[object, None]:
        options = body.stream_options
        usage = _Usage(generation.choices)
        fields: Fields = {**head, "usage": None} if options.include_usage else head

        def chunk_of(delta: Delta) -> Fields:
            chunk = {**fields, "choices": [choice_of(delta)]}
            if options.continuous_usage_stats:
                chunk["usage"] = usage.as_fields()
            return chunk

        async with aclosing(generation.stream()) as deltas:
            async for delta in deltas:
                usage.add(delta)
                yield built_if_small(size_of(delta), partial(chunk_of, delta))
        if options.include_usage:
            yield {**fields, "choices": [], "usage": usage.as_fields()}

    if body.stream:
        return EventStream(chunks(), b"data: [DONE]\n\n")
    deltas = await generation.complete()

    def whole() -> Fields:
        usage = _Usage(generation.choices)
        for delta in deltas:
            usage.add(delta)
        return {**head, "choices": LazyArray(map(choice_of, deltas), 1), "usage": usage.as_fields()}

    return json_reply(built_if_small(sum(map(size_of, deltas)), whole))


class _Usage:
    """The totals of the deltas so far. A prompt counts once, however many choices it has."""

    def __init__(self, choices: Sequence[Choice]) -> None:
        requests = [choice.request for choice in choices]
        self._num_prompt_tokens = sum(
            len(request.prompt_token_ids) for request in requests if request.choice == 0
        )
        self._num_cached_tokens = 0
        self._num_generated = 0
        self._num_drafted = 0
        self._num_accepted = 0

    def add(self, delta: Delta) -> None:
        if delta.is_first and delta.choice.request.choice == 0:
            self._num_cached_tokens += delta.choice.num_cached_tokens
        self._num_generated += len(delta.tokens)
        self._num_drafted += delta.num_drafted
        self._num_accepted += delta.num_accepted

    def as_fields(self) -> Fields:
        return {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": self._num_generated,
            "total_tokens": self._num_prompt_tokens + self._num_generated,
            "prompt_tokens_details": {"cached_tokens": self._num_cached_tokens},
            "completion_tokens_details": {
                "accepted_prediction_tokens": self._num_accepted,
                "rejected_prediction_tokens": self._num_drafted - self._num_accepted,
            },
        }
