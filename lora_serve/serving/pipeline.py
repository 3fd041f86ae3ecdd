"""Running the sequences of one HTTP request."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import replace
from itertools import chain

from lora_serve.api.http.body import off_loop_if_large
from lora_serve.engine.admission import admit
from lora_serve.engine.request import Output, Request
from lora_serve.engine.sampling_params import SamplingParams
from lora_serve.errors import GenerationError, OverloadedError, RequestError
from lora_serve.serving import limits
from lora_serve.serving.choice import Choice, Delta, TextOptions
from lora_serve.serving.model_resolver import ResolvedModel
from lora_serve.serving.request_metrics import RequestMetrics
from lora_serve.serving.service import Service
from lora_serve.serving.unsent import Backlog, WholeReply

_BYTES_PER_PAUSE = 4 << 20
_BYTES_PER_CALL = 128 << 10
"""About what takes as long to pickle as any call to a replica takes."""
_TOKENS_PER_PAUSE = 4096
_RETRY_SECONDS = 0.25

Deliver = Callable[[Delta], None]


class Generation:
    """`n` choices for each prompt. Nothing runs until `stream` or `complete` is awaited.

    Each choice travels to its replica with its own copy of the prompt, biases and grammar. So where those are
    large, only some choices run at once, and the others follow as they end.
    """

    def __init__(
        self, service: Service, traffic: RequestMetrics, target: ResolvedModel, request_id: str
    ) -> None:
        self.choices: list[Choice] = []
        self._service = service
        self._traffic = traffic
        self._target = target
        self._num_prompt_logprobs = 0
        self._num_bytes_since_pause = 0
        self._starting = asyncio.Lock()
        self._shared_ids: dict[int, int] = {}
        # A client may send one id twice, and the engine needs them distinct.
        self._id = f"{request_id}-{secrets.token_hex(8)}"

    async def add_prompt(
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
            raise RequestError(
                "ignore_eos cannot be used with a response format or tools", "ignore_eos"
            )
        if params.prompt_logprobs is not None:
            self._num_prompt_logprobs += len(prompt) * n * (params.prompt_logprobs + 1)
            if self._num_prompt_logprobs > limits.MAX_PROMPT_LOGPROBS:
                most = f"{limits.MAX_PROMPT_LOGPROBS} log-probabilities of prompts"
                raise RequestError(f"one reply may hold {most}; send fewer prompts", "logprobs")

        def add_choices() -> None:
            first = admit(
                prompt, params, self._target.adapter, self._service.limits, cache_salt=cache_salt
            )
            token_ids = (
                self._share_ids(first.prompt_token_ids) if self.choices else first.prompt_token_ids
            )
            for number in range(n):
                index = len(self.choices)
                request = replace(
                    first, id=f"{self._id}-{index}", prompt_token_ids=token_ids, choice=number
                )
                self.choices.append(Choice(index, request, self._target.tokenizer, options))

        await off_loop_if_large(len(prompt) * n + len(params.logit_bias), add_choices)

    async def stream(self) -> AsyncGenerator[Delta, None]:
        """Yields nothing until the choices that run at once have begun, so that a 429 is still possible."""
        backlog = Backlog(self.choices, self._num_at_once())
        producer = asyncio.create_task(self._run_all(backlog.add))
        producer.add_done_callback(lambda _: backlog.close())
        try:
            while delta := await backlog.take():
                yield delta
            producer.result()
        finally:
            producer.cancel()
            await asyncio.gather(producer, return_exceptions=True)

    async def complete(self) -> list[Delta]:
        """Each choice as one delta."""
        reply = WholeReply(self.choices)
        await self._run_all(reply.add)
        return reply.deltas()

    def _share_ids(self, token_ids: tuple[int, ...]) -> tuple[int, ...]:
        """One object for each distinct id makes many long prompts a fifth of the size."""
        return tuple(map(self._shared_ids.setdefault, token_ids, token_ids))

    def _num_at_once(self) -> int:
        largest = max(_bytes_in_flight(choice.request) for choice in self.choices)
        return min(len(self.choices), max(limits.MAX_BYTES_IN_FLIGHT // largest, 1))

    async def _run_all(self, deliver: Deliver) -> None:
        """The first failure cancels the other choices."""
        if len(self.choices) == 1:
            await self._run(self.choices[0], deliver, waits_for_room=False)
            return
        num_at_once = self._num_at_once()
        later_choices = iter(self.choices[num_at_once:])
        try:
            async with asyncio.TaskGroup() as tasks:
                for choice in self.choices[:num_at_once]:
                    tasks.create_task(self._run_in_turn(choice, later_choices, deliver))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _run_in_turn(
        self, first: Choice, later_choices: Iterator[Choice], deliver: Deliver
    ) -> None:
        for choice in chain([first], later_choices):
            await self._pace(choice)
            await self._run(choice, deliver, waits_for_room=choice is not first)

    async def _pace(self, choice: Choice) -> None:
        """Let other requests in during a burst of starts, since each choice is pickled on the event loop."""
        async with self._starting:
            self._num_bytes_since_pause += _BYTES_PER_CALL + _bytes_in_flight(choice.request)
            if self._num_bytes_since_pause > _BYTES_PER_PAUSE:
                self._num_bytes_since_pause = 0
                await asyncio.sleep(0)

    async def _run(self, choice: Choice, deliver: Deliver, *, waits_for_room: bool) -> None:
        label = self._traffic.count_request(self._target.label)
        while True:
            try:
                return await self._follow(choice, label, deliver)
            except OverloadedError:
                if choice.has_begun or not waits_for_room:
                    raise
            await asyncio.sleep(_RETRY_SECONDS)

    async def _follow(self, choice: Choice, label: str, deliver: Deliver) -> None:
        traffic = self._traffic
        sent = first = time.monotonic()
        async with aclosing(self._service.generate(choice.request)) as outputs:
            async for output in outputs:
                if output.prompt_logprobs and not choice.has_begun:
                    await _keep_prompt_logprobs(choice, output)
                    output = output._replace(prompt_logprobs=())
                delta = choice.advance(output)
                traffic.generated_tokens[label] += len(delta.tokens)
                if delta.is_first:
                    first = time.monotonic()
                    traffic.first_token.observe(first - sent)
                    traffic.prompt_tokens[label] += len(choice.request.prompt_token_ids)
                    traffic.cached_tokens[label] += choice.num_cached_tokens
                if delta.finish_reason:
                    break
                deliver(delta)
            else:
                raise GenerationError("the sequence ended without a reason")
        if choice.num_generated > 1:
            traffic.per_token.observe((time.monotonic() - first) / (choice.num_generated - 1))
        traffic.drafts.update(
            accepted=choice.num_accepted, rejected=choice.num_drafted - choice.num_accepted
        )
        deliver(delta)


async def _keep_prompt_logprobs(choice: Choice, output: Output) -> None:
    for start in range(0, len(output.prompt_logprobs), _TOKENS_PER_PAUSE):
        choice.prompt_logprobs.extend(output.prompt_logprobs[start : start + _TOKENS_PER_PAUSE])
        await asyncio.sleep(0)


def _bytes_in_flight(request: Request) -> int:
    """About what one choice costs a replica: its pickle, and the Python objects that are made from it."""
    params = request.params
    num_characters = len(params.grammar or "") + sum(map(len, params.stop))
    return 48 * len(request.prompt_token_ids) + 128 * len(params.logit_bias) + 4 * num_characters
