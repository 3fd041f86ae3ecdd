"""POST /v1/completions."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, chain
from typing import Annotated, NamedTuple

from fastapi import Response
from pydantic import Field

from lora_serve.api.context import Context
from lora_serve.api.http.request_model import TokenIds, only
from lora_serve.api.http.routes import Routes
from lora_serve.api.openai.formatter import Fields, OpenAIFormatter
from lora_serve.api.openai.logprobs import completion_logprobs
from lora_serve.api.openai.protocol import GenerationRequest, Prompts, as_prompt_list
from lora_serve.api.reply import reply
from lora_serve.engine.request import Token
from lora_serve.engine.sampling_params import MAX_TOP_LOGPROBS
from lora_serve.serving.choice import Choice, Delta
from lora_serve.serving.generation import Generation
from lora_serve.serving.inputs import GenerationInput, RequestInfo
from lora_serve.text.detokenizer import Detokenizer


class CompletionRequest(GenerationRequest):
    """One prompt or several, each as text or as token ids."""

    prompt: Prompts
    max_tokens: int | None = 16
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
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
        formatter = _CompletionFormatter(request, info, generation)
        return await reply(generation, formatter, stream=request.stream)

    routes.add_post("/v1/completions", CompletionRequest, create_completion)


def _generation_input(
    request: CompletionRequest, info: RequestInfo, base_name: str
) -> GenerationInput:
    params = request.sampling_params(
        max_tokens=request.max_tokens,
        logprobs=request.logprobs,
        prompt_logprobs=request.logprobs if request.echo else None,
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


class _Echo(NamedTuple):
    """A prompt as text, and where each of its tokens begins in that."""

    text: str = ""
    offsets: Sequence[int] = ()


_NO_ECHO = _Echo()


class _CompletionFormatter(OpenAIFormatter):
    """Writes a choice's `text` and `logprobs`, which `echo` puts the prompt in front of."""

    def __init__(
        self, request: CompletionRequest, info: RequestInfo, generation: Generation
    ) -> None:
        reply_id = f"cmpl-{info.request_id}"
        super().__init__(
            request, generation, reply_id=reply_id, kind="text_completion", echoes=request.echo
        )
        self._request = request
        self._vocabulary = generation.model.tokenizer.vocabulary
        self._next_offsets = [0] * len(generation.choices)
        """For each choice, where its next token will begin."""

    def choice_fields(self, delta: Delta) -> Fields:
        echoes = self._request.echo and delta.is_first
        echo = self._echo(delta.choice) if echoes else _NO_ECHO
        text = echo.text + delta.text
        if self._request.logprobs is None:
            return {"text": text, "logprobs": None}

        def tokens() -> Iterable[Token]:
            return chain(delta.choice.scored_prompt(), delta.tokens) if echoes else delta.tokens

        start = self._next_offsets[delta.choice.index] + len(echo.text)
        offsets = list(accumulate(map(len, delta.token_texts), initial=start))
        self._next_offsets[delta.choice.index] = offsets.pop()
        if echoes:
            offsets = [*echo.offsets, *offsets]
        return {"text": text, "logprobs": completion_logprobs(self._vocabulary, tokens, offsets)}

    def _echo(self, choice: Choice) -> _Echo:
        """Return a choice's prompt. One that came as text is echoed exactly as it came."""
        prompt = self._request.prompts()[choice.index // self._request.n]
        if isinstance(prompt, str) and self._request.logprobs is None:
            return _Echo(prompt)

        detokenizer = Detokenizer(self._vocabulary, shown_special_ids=self._vocabulary.special_ids)
        token_texts = [detokenizer.add(token_id) for token_id in choice.request.prompt_token_ids]
        offsets = list(accumulate(map(len, token_texts), initial=0))
        decoded_length = offsets.pop()
        if not isinstance(prompt, str):
            return _Echo("".join(token_texts), offsets)
        # The tokenizer may have put a start token in front of the text.
        num_added = max(decoded_length - len(prompt), 0)
        return _Echo(prompt, [max(offset - num_added, 0) for offset in offsets])
