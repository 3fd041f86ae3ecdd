"""LoRAX's protocol: POST /, /generate and /generate_stream."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from itertools import chain
from typing import Annotated, Any, Literal, Self

from fastapi import Response
from pydantic import Field, field_validator, model_validator

from lora_serve.adapters.limits import SUM_PARTS
from lora_serve.api.context import Context
from lora_serve.api.http.body import Name, RequestModel, Seed, Stops, only
from lora_serve.api.http.json_pieces import LazyArray, built_if_small
from lora_serve.api.http.routes import EventStream, Routes, json_reply
from lora_serve.api.openai.logprobs import TOKENS_PER_BATCH, finite
from lora_serve.engine.request import Token
from lora_serve.engine.sampling_params import MAX_TOP_LOGPROBS, SamplingParams
from lora_serve.errors import RequestError
from lora_serve.serving import limits
from lora_serve.serving.choice import Choice, Delta, TextOptions
from lora_serve.serving.grammars import schema_grammar
from lora_serve.serving.model_resolver import ModelResolver, ResolvedModel
from lora_serve.serving.pipeline import Generation
from lora_serve.text.detokenizer import Detokenizer
from lora_serve.text.tokenizer import Tokenizer


class MergedAdapters(RequestModel):
    ids: list[Name] = Field(min_length=1, max_length=SUM_PARTS, fail_fast=True)
    weights: list[float] = Field(fail_fast=True)
    merge_strategy: Name = "linear"
    density: Any = None
    """Only the other strategies read this and the next."""
    majority_sign_method: Any = None

    @field_validator("merge_strategy")
    @classmethod
    def _refuse_others(cls, strategy: str) -> str:
        if strategy != "linear":
            raise ValueError(f"{strategy!r} is not supported; only 'linear' is")
        return strategy

    @model_validator(mode="after")
    def _match_lengths(self) -> Self:
        if len(self.ids) != len(self.weights):
            raise ValueError("must have one weight for each id")
        return self


class LoraxFormat(RequestModel):
    type: Literal["json_object"]
    definition: dict[str, Any] = Field({"type": "object"}, alias="schema")


class Parameters(RequestModel):
    adapter_id: str = Field("", max_length=limits.MAX_NAME_LENGTH)
    adapter_source: Literal["local", "hub", "s3"] = "hub"
    """The id alone says where the adapter is."""
    merged_adapters: MergedAdapters | None = None
    api_token: Any = None
    """Not used: the server reads the Hub with its own token."""

    max_new_tokens: int | None = Field(None, ge=1)
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = Field(0, lt=2**31)
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    seed: Seed | None = None
    stop: Stops = Field([])
    ignore_eos_token: bool = False
    truncate: int | None = Field(None, ge=1)
    response_format: LoraxFormat | None = None

    return_full_text: bool = False
    details: bool = False
    decoder_input_details: bool = False
    return_k_alternatives: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)

    best_of: Annotated[int, only(1)] = 1
    typical_p: Annotated[float, only(1.0)] = 1.0
    watermark: Annotated[bool, only(False)] = False

    async def target(self, catalog: ModelResolver) -> ResolvedModel:
        if (merged := self.merged_adapters) is None:
            return await catalog.find(self.adapter_id)
        if self.adapter_id:
            raise RequestError("give adapter_id or merged_adapters, not both", "adapter_id")
        return await catalog.find_sum(
            list(zip(merged.ids, merged.weights, strict=True)), "merged_adapters"
        )

    def sampling(self, *, stream: bool, grammar: str | None) -> SamplingParams:
        """As in LoRAX, the default is greedy, and any setting that only sampling reads turns it on."""
        samples = self.do_sample or (self.temperature, self.top_k, self.top_p) != (1.0, 0, 1.0)
        shows_tokens = stream or self.details or self.decoder_input_details
        return SamplingParams(
            max_tokens=self.max_new_tokens,
            temperature=self.temperature if samples else 0.0,
            top_k=self.top_k,
            top_p=self.top_p,
            repetition_penalty=self.repetition_penalty,
            seed=self.seed,
            stop=tuple(self.stop),
            ignore_eos=self.ignore_eos_token,
            logprobs=self.return_k_alternatives if shows_tokens else None,
            prompt_logprobs=0 if self.decoder_input_details else None,
            grammar=grammar,
        )


class GenerateRequest(RequestModel):
    inputs: str = Field(min_length=1)
    parameters: Parameters = Parameters()
    stream: bool = False
    """Read only by POST /."""


def add_lorax(routes: Routes, context: Context) -> None:
    async def start(body: GenerateRequest, request_id: str, *, stream: bool) -> "_Reply":
        given = body.parameters
        if stream and given.decoder_input_details:
            raise RequestError("decoder_input_details cannot be streamed", "decoder_input_details")
        target = await given.target(context.catalog)
        shape = given.response_format
        grammar = await schema_grammar(shape.definition if shape else None)
        prompt = await target.encode(body.inputs, "inputs", add_special_tokens=True)
        generation = context.generation(target, request_id)
        params = given.sampling(stream=stream, grammar=grammar)
        await generation.add_prompt(
            prompt[-(given.truncate or len(prompt)) :], params, TextOptions()
        )
        return _Reply(body, generation, target.tokenizer)

    async def generate(body: GenerateRequest, request_id: str) -> Response:
        """LoRAX's whole reply."""
        reply = await start(body, request_id, stream=False)
        return json_reply(await reply.whole())

    async def generate_stream(body: GenerateRequest, request_id: str) -> Response:
        """LoRAX's stream, with an event for each token."""
        reply = await start(body, request_id, stream=True)
        return EventStream(reply.events())

    async def generate_either(body: GenerateRequest, request_id: str) -> Response:
        """What lorax-client calls. A whole reply comes in an array."""
        reply = await start(body, request_id, stream=body.stream)
        return (
            EventStream(reply.events())
            if body.stream
            else json_reply(await reply.whole(in_array=True))
        )

    routes.accept("/", GenerateRequest, generate_either)
    routes.accept("/generate", GenerateRequest, generate)
    routes.accept("/generate_stream", GenerateRequest, generate_stream)


class _Reply:
    """LoRAX's text runs to the end of the token that completes a stop sequence, so it is decoded here."""

    def __init__(self, body: GenerateRequest, generation: Generation, tokenizer: Tokenizer) -> None:
        self._given = body.parameters
        self._generation = generation
        self._choice: Choice = generation.choices[0]
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer.vocabulary, self._choice.request.prompt_token_ids)
        self._pieces = [body.inputs] if self._given.return_full_text else []

    async def whole(self, *, in_array: bool = False) -> object:
        (delta,) = await self._generation.complete()

        def build() -> object:
            tokens = LazyArray(self._tokens(delta), TOKENS_PER_BATCH)
            reply: dict[str, Any] = {"generated_text": "".join(self._pieces)}
            if self._given.details or self._given.decoder_input_details:
                reply["details"] = self._details(delta) | {
                    "prefill": self._prefill(),
                    "tokens": tokens,
                }
            return [reply] if in_array else reply

        size = len(delta.tokens) * (1 + self._given.return_k_alternatives) + len(
            self._choice.prompt_logprobs
        )
        return built_if_small(size, build)

    async def events(self) -> AsyncGenerator[dict[str, Any], None]:
        async with aclosing(self._generation.stream()) as deltas:
            async for delta in deltas:
                events: list[dict[str, Any]] = [
                    {"token": token, "generated_text": None, "details": None}
                    for token in self._tokens(delta)
                ]
                if delta.finish_reason:
                    details = self._details(delta) if self._given.details else None
                    events[-1] |= {"generated_text": "".join(self._pieces), "details": details}
                for event in events:
                    yield event

    def _tokens(self, delta: Delta) -> Iterator[dict[str, Any]]:
        """Decodes the delta at once, and describes each token when it is asked for."""
        ends_with_eos = (
            delta.finish_reason is not None and self._finish_reason(delta) == "eos_token"
        )
        end_position = len(delta.tokens) - 1 if ends_with_eos else None
        texts = [
            "" if position == end_position else self._detokenizer.add(token.id)
            for position, token in enumerate(delta.tokens)
        ]
        if texts and delta.finish_reason:
            texts[-1] += self._detokenizer.flush()
        self._pieces += texts
        return (
            self._describe_generated(token, texts[position], is_end=position == end_position)
            for position, token in enumerate(delta.tokens)
        )

    def _describe_generated(self, token: Token, text: str, *, is_end: bool) -> dict[str, Any]:
        fields = self._describe(token.id, token.logprob)
        fields["special"] = is_end or token.id in self._tokenizer.special_ids
        if not fields["special"]:
            fields["text"] = text
        if token.top:
            fields["alternative_tokens"] = [self._describe(*other) for other in token.top]
        return fields

    def _prefill(self) -> LazyArray:
        if not self._given.decoder_input_details:
            return LazyArray(())
        tokens = chain(
            [Token(self._choice.request.prompt_token_ids[0])], self._choice.prompt_logprobs
        )
        return LazyArray(self._describe(token.id, token.logprob) for token in tokens)

    def _describe(self, token_id: int, logprob: float | None) -> dict[str, Any]:
        return {
            "id": token_id,
            "text": self._tokenizer.token_text(token_id),
            "logprob": finite(logprob),
        }

    def _details(self, delta: Delta) -> dict[str, Any]:
        request = self._choice.request
        return {
            "finish_reason": self._finish_reason(delta),
            "prompt_tokens": len(request.prompt_token_ids),
            "generated_tokens": self._choice.num_generated,
            "seed": request.seed if request.params.temperature else None,
        }

    def _finish_reason(self, delta: Delta) -> str:
        if delta.finish_reason == "length":
            return "length"
        return "stop_sequence" if self._choice.met_stop_string else "eos_token"
