"""Running the sequences of one HTTP request, and turning their tokens into text."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Sequence, Set
from contextlib import aclosing
from dataclasses import dataclass
from typing import NamedTuple

from lora_serve.api import limits
from lora_serve.api.catalog import Target
from lora_serve.api.service import Service
from lora_serve.api.traffic import Traffic
from lora_serve.engine.admission import admit
from lora_serve.engine.request import FinishReason, Output, Request, SamplingParams, Token
from lora_serve.errors import GenerationError, RequestError
from lora_serve.text.detokenizer import Detokenizer


@dataclass(frozen=True, slots=True, kw_only=True)
class TextOptions:
    stop_tokens: Set[int] = frozenset()
    shown_special_tokens: Set[int] = frozenset()
    include_stop_string: bool = False


class Delta(NamedTuple):
    """What a choice gained: from one step, or from all of them."""

    choice: "Choice"
    text: str
    tokens: list[Token]
    offsets: list[int]
    """Where each token begins in the choice's whole text."""
    is_first: bool
    finish_reason: FinishReason | None


class Choice:
    """One sequence, and its totals so far."""

    def __init__(self, index: int, request: Request, target: Target, options: TextOptions) -> None:
        self.index = index
        self.request = request
        self.prompt_logprobs: tuple[Token, ...] = ()
        self.cached_tokens = self.generated = self.drafted = self.accepted = 0
        self._has_begun = False
        self._options = options
        self._text = Detokenizer(
            target.tokenizer, request.prompt, request.params.stop, shown=options.shown_special_tokens
        )

    @property
    def met_stop_string(self) -> bool:
        return self._text.stopped

    def advance(self, output: Output) -> Delta:
        """Tokens after the one that completes a stop string are dropped."""
        is_first, self._has_begun = not self._has_begun, True
        if is_first:
            self.prompt_logprobs, self.cached_tokens = output.prompt_logprobs, output.cached_tokens
        text, tokens, offsets, reason = "", [], [], output.finish_reason
        for token in output.tokens:
            tokens.append(token)
            offsets.append(self._text.length)
            is_end = self._is_end(token.id)
            if not is_end:
                text += self._text.add(token.id)
            if is_end or self._text.stopped:
                reason = "stop"
                break
        if reason:
            text += self._text.flush()
            if self._options.include_stop_string:
                text += self._text.stop_string or ""
        self.generated += len(tokens)
        self.drafted += output.drafted
        self.accepted += min(output.accepted, len(tokens))
        return Delta(self, text, tokens, offsets, is_first, reason)

    def _is_end(self, token_id: int) -> bool:
        if token_id in self.request.end_tokens and not self.request.params.ignore_eos:
            return True
        return token_id in self._options.stop_tokens


class Generation:
    """`n` choices for each prompt. Nothing runs until `stream` or `complete` is awaited."""

    def __init__(self, service: Service, traffic: Traffic, target: Target, request_id: str) -> None:
        self.choices: list[Choice] = []
        self._service = service
        self._traffic = traffic
        self._target = target
        self._prompt_logprobs = 0
        # A client may send one id twice, and the engine needs them distinct.
        self._id = f"{request_id}-{secrets.token_hex(6)}"

    def add_prompt(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        options: TextOptions,
        n: int = 1,
        cache_salt: str = "",
    ) -> None:
        if len(self.choices) + n > limits.MAX_SEQUENCES:
            raise RequestError(f"prompts times n must be at most {limits.MAX_SEQUENCES}", "n")
        if params.grammar and params.ignore_eos:
            raise RequestError("ignore_eos cannot be used with a response format or tools", "ignore_eos")
        if params.prompt_logprobs is not None:
            self._prompt_logprobs += len(prompt) * n * (params.prompt_logprobs + 1)
            if self._prompt_logprobs > limits.MAX_PROMPT_LOGPROBS:
                most = f"{limits.MAX_PROMPT_LOGPROBS} log-probabilities of prompts"
                raise RequestError(f"one reply may hold {most}; send fewer prompts", "logprobs")
        prompt = tuple(prompt)
        for choice in range(n):
            index = len(self.choices)
            request = admit(
                prompt,
                params,
                self._target.adapter,
                self._service.limits,
                request_id=f"{self._id}-{index}",
                choice=choice,
                cache_salt=cache_salt,
            )
            self.choices.append(Choice(index, request, self._target, options))

    def stream(self) -> AsyncGenerator[Delta, None]:
        """Yields nothing until every choice has begun, so that any one can still be refused with a 429."""
        runs = [self._run(choice) for choice in self.choices]
        return runs[0] if len(runs) == 1 else _interleave(runs)

    async def complete(self) -> list[Delta]:
        """Each choice as one delta."""
        parts: list[list[Delta]] = [[] for _ in self.choices]
        async with aclosing(self.stream()) as deltas:
            async for delta in deltas:
                parts[delta.choice.index].append(delta)
        return [_join(deltas) for deltas in parts]

    async def _run(self, choice: Choice) -> AsyncGenerator[Delta, None]:
        traffic = self._traffic
        label = traffic.count_request(self._target.label)
        sent = first = time.monotonic()
        async with aclosing(self._service.generate(choice.request)) as outputs:
            async for output in outputs:
                delta = choice.advance(output)
                traffic.generated_tokens[label] += len(delta.tokens)
                if delta.is_first:
                    first = time.monotonic()
                    traffic.first_token.observe(first - sent)
                    traffic.prompt_tokens[label] += len(choice.request.prompt)
                    traffic.cached_tokens[label] += choice.cached_tokens
                if delta.finish_reason:
                    break
                yield delta
            else:
                raise GenerationError("the sequence ended without a reason")
        if choice.generated > 1:
            traffic.per_token.observe((time.monotonic() - first) / (choice.generated - 1))
        traffic.drafts.update(accepted=choice.accepted, rejected=choice.drafted - choice.accepted)
        # After the close: the engine must not run on past a stop string while a slow client reads.
        yield delta


def _join(deltas: Sequence[Delta]) -> Delta:
    return deltas[-1]._replace(
        text="".join(delta.text for delta in deltas),
        tokens=[token for delta in deltas for token in delta.tokens],
        offsets=[offset for delta in deltas for offset in delta.offsets],
        is_first=True,
    )


async def _interleave(runs: Sequence[AsyncGenerator[Delta, None]]) -> AsyncGenerator[Delta, None]:
    """The first failure cancels the other runs."""
    queue: asyncio.Queue[Delta | Exception] = asyncio.Queue(len(runs))

    async def pump(run: AsyncGenerator[Delta, None]) -> None:
        try:
            async with aclosing(run):
                async for delta in run:
                    await queue.put(delta)
        except Exception as error:
            await queue.put(error)

    pumps = [asyncio.create_task(pump(run)) for run in runs]
    begun, finished, held = 0, 0, []
    try:
        while finished < len(runs):
            if isinstance(item := await queue.get(), Exception):
                raise item
            begun += item.is_first
            finished += item.finish_reason is not None
            held.append(item)
            if begun == len(runs):
                for delta in held:
                    yield delta
                held.clear()
    finally:
        for task in pumps:
            task.cancel()
        await asyncio.wait(pumps)
