"""POST /v1/completions."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, chain
from typing import Annotated, NamedTuple

from fastapi import Response

from lora_serve.api.context import Context
from lora_serve.api.http.json_pieces import Fields
from lora_serve.api.http.request_model import TokenIds, only
from lora_serve.api.http.routes import Routes
from lora_serve.api.openai.formatter import OpenAIFormatter
from lora_serve.api.openai.protocol import (
    GenerationRequest,
    NumAlternatives,
    Prompts,
    as_prompt_list,
)
from lora_serve.api.reply import reply
from lora_serve.engine.request import Token
from lora_serve.serving.choice import Choice, Delta
from lora_serve.serving.generation import Generation
from lora_serve.serving.inputs import GenerationInput, RequestInfo
from lora_serve.text.detokenizer import Detokenizer
from lora_serve.text.tokenizer import Tokenizer


class CompletionRequest(GenerationRequest):
    """One prompt or several, each as text or as token ids."""

    prompt: Prompts
    max_tokens: int | None = 16
    logprobs: NumAlternatives | None = None
    echo: bool = False
    add_special_tokens: bool = True
    suffix: Annotated[str, only("")] = ""

    def prompts(self) -> list[str | TokenIds]:
        return as_prompt_list(self.prompt)


def add_routes(routes: Routes, context: Context) -> None:
    async def create_completion(request: CompletionRequest, info: RequestInfo) -> Response:
        """Continue one prompt or several, given as text or as token ids."""
        given = _generation_input(request, info, context.config.base_name)
        generation = await context.pipeline.prepare(given)
        text_offsets = await _text_offsets(request, generation.model.tokenizer)
        formatter = _CompletionFormatter(request, info, generation, text_offsets)
        return await reply(generation, formatter, stream=request.stream)

    routes.add_post("/v1/completions", CompletionRequest, create_completion)


def _generation_input(
    request: CompletionRequest, info: RequestInfo, base_name: str
) -> GenerationInput:
    asked = (request.prompt_logprobs, request.logprobs if request.echo else None)
    params = request.sampling_params(
        max_tokens=request.max_tokens,
        logprobs=request.logprobs,
        prompt_logprobs=max((num for num in asked if num is not None), default=None),
    )
    return GenerationInput(
        info=info,
        model=request.model_ref(base_name),
        prompts=request.prompts(),
        prompt_param="prompt",
        params=params,
        n=request.n,
        add_special_tokens=request.add_special_tokens,
        schema=request.answer_schema(),
        text_options=request.text_options(),
        cache_salt=request.cache_salt,
        user=request.user_id(),
        priority=request.priority,
    )


async def _text_offsets(
    request: CompletionRequest, tokenizer: Tokenizer
) -> dict[str, Sequence[int]]:
    """Return where the tokens of each text begin, if the reply will say so."""
    offsets: dict[str, Sequence[int]] = {}
    if request.echo and request.logprobs is not None:
        for text in {prompt for prompt in request.prompts() if isinstance(prompt, str)}:
            offsets[text] = await tokenizer.token_offsets_async(
                text, add_special_tokens=request.add_special_tokens
            )
            await asyncio.sleep(0)  # Many small prompts add up to a long stall.
    return offsets


class _Echo(NamedTuple):
    """A prompt as text, and where each of its tokens begins in that."""

    text: str = ""
    offsets: Sequence[int] = ()


_NO_ECHO = _Echo()


class _CompletionFormatter(OpenAIFormatter):
    """Writes a choice's `text` and `logprobs`, which `echo` puts the prompt in front of."""

    def __init__(
        self,
        request: CompletionRequest,
        info: RequestInfo,
        generation: Generation,
        text_offsets: Mapping[str, Sequence[int]],
    ) -> None:
        reply_id = f"cmpl-{request.request_id or info.request_id}"
        super().__init__(
            request, generation, reply_id=reply_id, kind="text_completion", echoes=request.echo
        )
        self._request = request
        self._vocabulary = generation.model.tokenizer.vocabulary
        self._text_offsets = text_offsets
        self._next_offsets = [0] * len(generation.choices)
        """For each choice, where its next token will begin."""

    def choice_fields(self, delta: Delta) -> Fields:
        request = self._request
        echo = self._echo(delta.choice) if request.echo and delta.is_first else _NO_ECHO
        fields: Fields = {"text": echo.text + delta.text, "logprobs": None}
        if request.logprobs is not None:
            fields["logprobs"] = self._logprobs_of(delta, echo, request.logprobs)
        if request.prompt_logprobs is not None and delta.is_first:
            scored = self.logprobs.of_prompt(delta.choice, request.prompt_logprobs)
            fields["prompt_logprobs"] = scored
        return fields

    def _logprobs_of(self, delta: Delta, echo: _Echo, num_alternatives: int) -> Fields:
        def tokens() -> Iterable[Token]:
            return chain(() if echo is _NO_ECHO else delta.choice.scored_prompt(), delta.tokens)

        start = self._next_offsets[delta.choice.index] + len(echo.text)
        offsets = list(accumulate(map(len, delta.token_texts), initial=start))
        self._next_offsets[delta.choice.index] = offsets.pop()
        return self.logprobs.of_completion(tokens, chain(echo.offsets, offsets), num_alternatives)

    def _echo(self, choice: Choice) -> _Echo:
        """Return a choice's prompt. One that came as text is echoed exactly as it came."""
        prompt = self._request.prompts()[choice.index // self._request.n]
        if isinstance(prompt, str):
            return _Echo(prompt, self._text_offsets.get(prompt, ()))

        detokenizer = Detokenizer(self._vocabulary, shown_special_ids=self._vocabulary.special_ids)
        token_texts = [detokenizer.add(token_id) for token_id in choice.request.prompt_token_ids]
        offsets = list(accumulate(map(len, token_texts), initial=0))
        return _Echo("".join(token_texts), offsets[:-1])
