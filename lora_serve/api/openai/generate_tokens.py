"""POST /inference/v1/generate: vLLM's route for trainers, with tokens in and tokens out."""

import time
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Annotated, Any

from fastapi import Response
from pydantic import Field

from lora_serve.api.context import Context
from lora_serve.api.http.json_pieces import Fields, LazyArray, built_if_small
from lora_serve.api.http.request_model import Name, RequestModel, TokenIds, only
from lora_serve.api.http.routes import Routes
from lora_serve.api.openai.formatter import Usage, size_of
from lora_serve.api.openai.logprobs import LogprobsWriter
from lora_serve.api.openai.protocol import NumAlternatives, StreamOptions
from lora_serve.api.reply import reply
from lora_serve.api.sampling import CacheSalt, Priority, SamplingFields
from lora_serve.serving import limits
from lora_serve.serving.choice import Delta
from lora_serve.serving.generation import Generation
from lora_serve.serving.inputs import GenerationInput, RequestInfo


class TokenSamplingParams(SamplingFields):
    """How to continue the tokens."""

    n: int = Field(1, ge=1, le=limits.MAX_N)
    max_tokens: int | None = None
    logprobs: NumAlternatives | None = None
    prompt_logprobs: NumAlternatives | None = None

    # These steer parts of vLLM's replies that this route does not have.
    detokenize: Any = None
    output_kind: Any = None
    routed_experts_prompt_start: Any = None


class TokensRequest(RequestModel):
    """One prompt, as token ids."""

    model: Name | None = None
    """The default is the base model."""
    token_ids: TokenIds = Field(min_length=1)
    sampling_params: TokenSamplingParams
    request_id: Name | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    cache_salt: CacheSalt = ""
    priority: Priority = 0
    output_mode: Annotated[str, only("tokens")] = "tokens"


def add_routes(routes: Routes, context: Context) -> None:
    async def generate_tokens(request: TokensRequest, info: RequestInfo) -> Response:
        """Continue token ids, and answer with token ids."""
        model = request.model or context.config.base_name
        generation = await context.pipeline.prepare(_generation_input(request, model, info))
        formatter = _TokensFormatter(request, model, info, generation)
        return await reply(generation, formatter, stream=request.stream)

    routes.add_post("/inference/v1/generate", TokensRequest, generate_tokens)


def _generation_input(request: TokensRequest, model: str, info: RequestInfo) -> GenerationInput:
    sampling = request.sampling_params
    params = sampling.sampling_params(
        max_tokens=sampling.max_tokens,
        logprobs=sampling.logprobs,
        prompt_logprobs=sampling.prompt_logprobs,
    )
    return GenerationInput(
        info=info,
        model=model,
        prompts=[request.token_ids],
        prompt_param="token_ids",
        params=params,
        n=sampling.n,
        text_options=sampling.text_options(),
        cache_salt=request.cache_salt,
        priority=request.priority,
    )


class _TokensFormatter:
    """Writes each choice's tokens. What concerns the prompt is written once, at the top."""

    terminator = b"data: [DONE]\n\n"

    def __init__(
        self, request: TokensRequest, model: str, info: RequestInfo, generation: Generation
    ) -> None:
        self._request = request
        self._sampling = request.sampling_params
        self._logprobs = LogprobsWriter(generation.model.tokenizer.vocabulary, spells_ids=True)
        self._usage = Usage(generation.choices)
        self._head: Fields = {
            "request_id": request.request_id or info.request_id,
            "model": model,
            "created": int(time.time()),
            "output_mode": "tokens",
        }

    def events(self, delta: Delta) -> Iterable[object]:
        self._usage.add(delta)
        has_usage = self._request.stream_options.continuous_usage_stats
        return [self._body([delta], has_usage=has_usage)]

    def closing_events(self) -> Iterable[object]:
        has_usage = self._request.stream_options.include_usage
        return [self._body([], has_usage=True)] if has_usage else []

    def failure_events(self, body: Fields) -> Iterable[object]:
        return [body]

    def whole(self, deltas: Sequence[Delta]) -> object:
        for delta in deltas:
            self._usage.add(delta)
        return self._body(deltas, has_usage=True)

    def _body(self, deltas: Sequence[Delta], *, has_usage: bool) -> object:
        body = {**self._head, "choices": LazyArray(map(self._choice, deltas), batch_size=1)}
        if has_usage:
            body["usage"] = self._usage.as_fields()
        if deltas and deltas[0].is_first and deltas[0].choice.index == 0:
            first = deltas[0].choice
            if self._request.return_token_ids:
                body["prompt_token_ids"] = first.request.prompt_token_ids
            if (num_alternatives := self._sampling.prompt_logprobs) is not None:
                body["prompt_logprobs"] = self._logprobs.of_prompt(first, num_alternatives)
        size = partial(size_of, repeats_prompt=self._request.return_token_ids)
        return built_if_small(sum(map(size, deltas)), lambda: body)

    def _choice(self, delta: Delta) -> Fields:
        has_logprobs = self._sampling.logprobs is not None
        return {
            "index": delta.choice.index,
            "token_ids": LazyArray(token.id for token in delta.tokens),
            "logprobs": self._logprobs.of_token_ids(delta.tokens) if has_logprobs else None,
            "finish_reason": delta.finish.reason if delta.finish else None,
            "stop_reason": _stop_reason(delta),
        }


def _stop_reason(delta: Delta) -> str | int | None:
    """Return the request's own stop string or stop id that ended a choice, if one did."""
    if delta.finish is None:
        return None
    if delta.finish.end_token_id in delta.choice.request.params.stop_token_ids:
        return delta.finish.end_token_id
    return delta.finish.stop_string
