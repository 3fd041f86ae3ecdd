"""POST /v1/completions."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated

from fastapi import Response
from pydantic import Field

from lora_serve.api import limits
from lora_serve.api.bodies import TokenIds, off_loop_if_large, only
from lora_serve.api.context import Context
from lora_serve.api.generation import Delta
from lora_serve.api.logprobs import completion_logprobs
from lora_serve.api.openai import Fields, GenerationBody, reply
from lora_serve.api.routing import Routes
from lora_serve.engine.request import MAX_TOP_LOGPROBS, Token
from lora_serve.text.detokenizer import Detokenizer
from lora_serve.text.grammar import json_grammar
from lora_serve.text.tokenizer import Tokenizer

Prompt = str | TokenIds
_Prompts = Annotated[list[Prompt], Field(max_length=limits.MAX_SEQUENCES, fail_fast=True)]


class CompletionBody(GenerationBody):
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
    async def create_completion(body: CompletionBody, request_id: str) -> Response:
        """Continue one prompt or several, given as text or as token ids."""
        target = await body.target(context.catalog)
        schema = body.answer_schema()
        params = body.sampling(
            max_tokens=body.max_tokens,
            logprobs=body.logprobs,
            prompt_logprobs=body.logprobs if body.echo else None,
            grammar=None if schema is None else await context.compile(partial(json_grammar, schema)),
        )
        generation, prompts = context.generation(target, request_id), body.prompts()

        def admit_prompts() -> None:
            options = body.text_options(target)
            for prompt in prompts:
                if isinstance(prompt, str):
                    prompt = target.encode(prompt, "prompt", add_special_tokens=body.add_special_tokens)
                generation.add_prompt(prompt, params, options, body.n, body.cache_salt)

        await off_loop_if_large(sum(map(len, prompts)) * body.n, admit_prompts)
        describe = _Describer(body, target.tokenizer)
        return await reply(body, generation, f"cmpl-{request_id}", "text_completion", describe)

    routes.accept("/v1/completions", CompletionBody, create_completion)


class _Describer:
    def __init__(self, body: CompletionBody, tokenizer: Tokenizer) -> None:
        self._body = body
        self._tokenizer = tokenizer
        self._echo_lengths: dict[int, int] = {}

    def __call__(self, delta: Delta) -> Fields:
        if self._body.echo:
            delta = self._after_prompt(delta)
        if self._body.logprobs is None:
            return {"text": delta.text, "logprobs": None}
        return {
            "text": delta.text,
            "logprobs": completion_logprobs(self._tokenizer, delta.tokens, delta.offsets),
        }

    def _after_prompt(self, delta: Delta) -> Delta:
        choice = delta.choice
        text, tokens = "", []
        offsets: list[int] = []
        if delta.is_first:
            given = self._body.prompts()[choice.index // self._body.n]
            text, offsets = _lay_out(self._tokenizer, given, choice.request.prompt)
            tokens = [Token(choice.request.prompt[0]), *choice.prompt_logprobs]
            self._echo_lengths[choice.index] = len(text)
        offsets += [self._echo_lengths[choice.index] + offset for offset in delta.offsets]
        return delta._replace(text=text + delta.text, tokens=tokens + delta.tokens, offsets=offsets)


def _lay_out(tokenizer: Tokenizer, given: Prompt, token_ids: Sequence[int]) -> tuple[str, list[int]]:
    """The prompt as text, and where each token begins in it."""
    detokenizer = Detokenizer(tokenizer, shown=tokenizer.special_ids)
    offsets, pieces = [], []
    for token_id in token_ids:
        offsets.append(detokenizer.length)
        pieces.append(detokenizer.add(token_id))
    if not isinstance(given, str):
        return "".join(pieces), offsets
    added_in_front = max(detokenizer.length - len(given), 0)
    return given, [max(offset - added_in_front, 0) for offset in offsets]
