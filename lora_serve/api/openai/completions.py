"""POST /v1/completions."""

import asyncio
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Annotated

from fastapi import Response
from pydantic import Field

from lora_serve.api.context import Context
from lora_serve.api.http.body import TokenIds, only
from lora_serve.api.http.routes import Routes
from lora_serve.api.openai.logprobs import completion_logprobs
from lora_serve.api.openai.protocol import Fields, GenerationRequest, reply
from lora_serve.engine.request import Token
from lora_serve.engine.sampling_params import MAX_TOP_LOGPROBS
from lora_serve.serving import limits
from lora_serve.serving.choice import Delta
from lora_serve.serving.grammars import schema_grammar
from lora_serve.text.detokenizer import Detokenizer
from lora_serve.text.tokenizer import Tokenizer

Prompt = str | TokenIds
_Prompts = Annotated[list[Prompt], Field(max_length=limits.MAX_SEQUENCES, fail_fast=True)]


class CompletionRequest(GenerationRequest):
    prompt: str | TokenIds | _Prompts
    max_tokens: int | None = 16
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False
    add_special_tokens: bool = True
    suffix: Annotated[str, only("")] = ""

    def prompts(self) -> list[Prompt]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else self.prompt  # type: ignore[list-item, return-value]


def add_completions(routes: Routes, context: Context) -> None:
    async def create_completion(body: CompletionRequest, request_id: str) -> Response:
        """Continue one prompt or several, given as text or as token ids."""
        target = await body.target(context.catalog)
        params = body.sampling(
            max_tokens=body.max_tokens,
            logprobs=body.logprobs,
            prompt_logprobs=body.logprobs if body.echo else None,
            grammar=await schema_grammar(body.answer_schema()),
        )
        generation = context.generation(target, request_id)
        options = body.text_options(target)
        for position, prompt in enumerate(body.prompts()):
            if position:
                await asyncio.sleep(0)  # many small prompts add up
            token_ids: Sequence[int]
            if isinstance(prompt, str):
                token_ids = await target.encode(
                    prompt, "prompt", add_special_tokens=body.add_special_tokens
                )
            else:
                token_ids = prompt
            await generation.add_prompt(token_ids, params, options, body.n, body.cache_salt)
        describe = _ChoiceFormatter(body, target.tokenizer)
        reply_id = f"cmpl-{request_id}"
        return await reply(
            body, generation, reply_id, "text_completion", describe, echoes=body.echo
        )

    routes.accept("/v1/completions", CompletionRequest, create_completion)


class _ChoiceFormatter:
    def __init__(self, body: CompletionRequest, tokenizer: Tokenizer) -> None:
        self._body = body
        self._tokenizer = tokenizer
        self._echo_lengths: dict[int, int] = {}

    def __call__(self, delta: Delta) -> Fields:
        choice = delta.choice
        echoes = self._body.echo and delta.is_first
        echoed_text = ""
        echoed_offsets: list[int] = []
        if echoes:
            given = self._body.prompts()[choice.index // self._body.n]
            if isinstance(given, str) and self._body.logprobs is None:
                echoed_text = given
            else:
                echoed_text, echoed_offsets = _lay_out(
                    self._tokenizer, given, choice.request.prompt_token_ids
                )
            self._echo_lengths[choice.index] = len(echoed_text)
        text = echoed_text + delta.text
        if self._body.logprobs is None:
            return {"text": text, "logprobs": None}

        def tokens() -> Iterable[Token]:
            if echoes:
                return chain(
                    [Token(choice.request.prompt_token_ids[0])],
                    choice.prompt_logprobs,
                    delta.tokens,
                )
            return delta.tokens

        shift = self._echo_lengths.get(choice.index, 0)
        offsets = chain(echoed_offsets, (shift + offset for offset in delta.offsets))
        return {"text": text, "logprobs": completion_logprobs(self._tokenizer, tokens, offsets)}


def _lay_out(
    tokenizer: Tokenizer, given: Prompt, token_ids: Sequence[int]
) -> tuple[str, list[int]]:
    """The prompt as text, and where each token begins in it."""
    detokenizer = Detokenizer(tokenizer.vocabulary, shown_special_ids=tokenizer.special_ids)
    length = 0
    offsets, pieces = [], []
    for token_id in token_ids:
        offsets.append(length)
        pieces.append(detokenizer.add(token_id))
        length += len(pieces[-1])
    if not isinstance(given, str):
        return "".join(pieces), offsets
    added_in_front = max(length - len(given), 0)
    return given, [max(offset - added_in_front, 0) for offset in offsets]
